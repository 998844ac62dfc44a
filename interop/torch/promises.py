"""Keeps compiled graphs true to fused functions whose captured values change."""

from collections.abc import Hashable

from dlbridge.interop.torch.fakes import Outline, outline_of
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.plan import Request, Watched


class Promises:
    """What the compiler was told of one fused function's results. It is the op's `watcher`.

    A captured value that changes only the results' values costs no new graph, as the op runs at each call.
    """

    def __init__(self, op: Op) -> None:
        self._op, self._generation = op, 0
        self._made: dict[Hashable, tuple[Request, Outline, Watched]] = {}

    def add(self, call: str, request: Request, outline: Outline, captures: Watched) -> None:
        self._made[call, request.operands] = request, outline, captures

    def __call__(self) -> str:
        """Another answer once a promise no longer holds, which fails the graphs' guards."""
        for key, (request, outline, captures) in list(self._made.items()):
            # A function that is traced at every call may have side effects, so it is not traced again here.
            if captures.reads is None or captures.unchanged():
                continue
            try:
                current, graph = outline_of(self._op, request)
            except Exception:  # the next trace will report it
                current = None
            if current != outline or graph.captures is None:
                self._generation += 1
                self._made.clear()
                break
            self._made[key] = request, outline, graph.captures
        return str(self._generation or "")
