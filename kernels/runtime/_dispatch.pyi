from collections.abc import Mapping, Sequence
from inspect import Signature
from typing import Any, final

from dlbridge.kernels.frontend.captures import Captures
from dlbridge.kernels.runtime.plan import Planner

by_token: Mapping[str, Op]

class Symbol:
    """A stand-in for an array. An op that gets one as an operand returns `apply`'s answer."""

    def apply(self, op: Op, operands: tuple[Any, ...], parameters: Mapping[str, Any], out: object) -> Any: ...

@final
class Op:
    """A function of arrays that replays one cached plan per signature."""

    __name__: str
    __signature__: Signature
    token: str
    operands: tuple[str, ...]
    definition: Any
    def __new__(cls, name: str) -> Op: ...
    def define(
        self,
        signature: Signature,
        operands: Sequence[str],
        planner: Planner,
        definition: object = None,
        doc: str | None = None,
    ) -> Op:
        """`signature` gives the parameters, with their kinds and defaults; none may be variadic.

        Those named in `operands` take arrays, Python scalars or None; `out` is the destination; the rest must
        be hashable and go to the planner. `definition` is the maker's own record, for other layers to read.
        """
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def invoke(self, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
        """Call with the operands in order, and every other parameter by name."""
    def watch(self, captures: Captures) -> None:
        """Forget all plans whenever something in these Captures has changed."""
