"""Keeps compiled graphs true to fused functions whose captured values change."""

from collections.abc import Hashable, Sequence
from typing import Any

from dlbridge.interop.torch.fakes import Outline, outline_of
from dlbridge.kernels.frontend.captures import Captures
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
        self._made[call, request.operands, *request.flags.items()] = request, outline, captures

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


def deferred_change(captures: Captures, statics: Sequence[object]) -> str:
    """What the code that Dynamo is tracing has changed of these captures, if anything.

    Dynamo makes such changes only after the graph has run, so the fused function would read the old value.
    """
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        effects: Any = InstructionTranslator.current_tx().output.side_effects
        changed = {key: each for key, each in effects.id_to_variable.items() if effects.is_modified(each)}
        changes = [(key, each, effects.store_attr_mutations.get(each, ())) for key, each in changed.items()]
        is_new = {key: "New" in type(each.mutation_type).__name__ for key, each in changed.items()}
    except (ImportError, AttributeError):
        return "" if captures.reads is not None else "state that cannot be checked"
    for key, variable, names in changes:
        if is_new[key] and not any(getattr(variable, "value", None) is each for each in statics):
            continue
        if captures.reads is None:
            return "state that cannot be checked"
        is_global = "Global" in type(variable).__name__
        for _, owner, name, _ in captures.reads:
            owned = key == id(owner) or (is_global and type(owner) is dict and name in names)
            if owned and (not names or name in names or name is None):
                return repr(name) if name and name != "cell_contents" else "a captured value"
    return ""
