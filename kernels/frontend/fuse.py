"""@fuse: a Python function of ops, traced into one graph and planned like a single op."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlbridge import tracing as events
from dlbridge.kernels.frontend.captures import Captures
from dlbridge.kernels.frontend.definition import bare_signature, call_by_name, with_out
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.frontend.planner import plan_call
from dlbridge.kernels.frontend.recording import Formula, Graph, Recorded, Recorder, Sizes, Term
from dlbridge.kernels.frontend.symbols import MOST_CALLS, ArraySymbol, ScalarSymbol, Tracing
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.plan import Request


class Fused:
    """The definition of a fused op."""

    def __init__(self, function: Callable[..., Any], static: Sequence[str]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", "fused")
        self.signature = bare_signature(function)
        parameters = self.signature.parameters
        for parameter in parameters.values():
            if parameter.name == "out" or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(
                    f"{self.name} cannot be fused with the parameter {parameter}; name each array and "
                    "scalar, and return the result (the fused function takes out= by itself)"
                )
        if next(iter(parameters), None) == "self" and "self" not in static:
            raise TypeError(
                f"fuse {self.name} once it is bound: self.fused = dlbridge.fuse(self.{self.name})"
            )
        if unknown := [name for name in static if name not in parameters]:
            raise ValueError(f"static names {unknown}, but {self.name} has the parameters {list(parameters)}")
        self.operands = tuple(name for name in parameters if name not in static)
        self.static = tuple(static)
        self._defaults = _defaults_of(function)

    def inline(self, tracing: Tracing, operands: Sequence[Term], parameters: Mapping[str, Any]) -> Any:
        """Run the function on stand-ins of its own. As from a real call, each result is a new array."""
        symbols = [tracing.symbol(operand, is_argument=True) for operand in operands]
        arguments = dict(zip(self.operands, symbols, strict=True))
        returned = call_by_name(self.function, self.signature, {**arguments, **parameters})
        if type(returned) is ArraySymbol or not isinstance(returned, tuple | list):
            return self._result(tracing, returned)
        return tuple(self._result(tracing, each) for each in returned or [None])

    def record(self, request: Request, sizes: Sizes | None = None) -> Graph:
        captures = Captures(self.function, *request.parameters.values())
        tracing = Tracing(Recorder(self.name, request, sizes=sizes), MOST_CALLS)
        tracing.spell_dtype = captures.spell_dtype
        tracing.is_recording = request.is_recording or tracing.is_recording
        operands = [request.flags.get(slot, each) for slot, each in enumerate(tracing.recorder.inputs)]
        self._check_before(captures, operands)
        try:
            returned = self.inline(tracing, operands, request.parameters)
        except (TypeError, AttributeError) as error:
            if "DType" in str(error):
                error.add_note(
                    "In a fused function x.dtype is dlbridge's DType, which equals the frameworks' own. "
                    "For its limits use ml_dtypes.finfo or numpy.iinfo, or pass them as arguments."
                )
            raise
        if captures.array_class and (tracing.was_asked_a_type or captures.uses_type):
            raise TypeError(
                f"{self.name} tests for {captures.array_class}, but it is traced with stand-ins, once for "
                "every framework; test the argument before the call, and pass the answer as a static one"
            )
        captures.close()
        if captures.doubt and events.listeners:
            events.emit("trace", self.name, reason=f"it is traced at every call, as {captures.doubt}")
        returns_tuple = type(returned) is tuple
        results = [each._term for each in (returned if returns_tuple else [returned])]
        return tracing.recorder.graph(results, returns_tuple)._replace(captures=captures)

    def pickled(self) -> tuple[Any, ...]:
        return fused_op, (self.function, self.static)

    def _check_before(self, captures: Captures, operands: Sequence[Term]) -> None:
        if captures.uses_type and captures.names_a_number_class and Formula in map(type, operands):
            raise TypeError(
                f"{self.name} uses type(), which does not work on a scalar argument; use isinstance(), "
                "or name the argument in static="
            )
        if any(old is not new for old, new in zip(self._defaults, _defaults_of(self.function), strict=True)):
            raise TypeError(f"the defaults of {self.name} were replaced after it was fused; fuse it again")

    def _result(self, tracing: Tracing, value: Any) -> Any:
        if type(value) is not ArraySymbol:
            found = "a scalar" if type(value) is ScalarSymbol else f"a {type(value).__name__}"
            raise TypeError(
                f"{self.name} returned {found}; a fused function returns a tensor computed from its "
                "arguments, or a tuple of them"
            )
        array = tracing.term(value)
        assert isinstance(array, Recorded)
        return tracing.symbol(array) if array.call else xp.copy(value)


def _defaults_of(function: object) -> list[object]:
    return [getattr(function, name, None) for name in ("__defaults__", "__kwdefaults__")]


def fused_op(function: Callable[..., Any], static: Sequence[str]) -> Op:
    fused = Fused(function, [static] if isinstance(static, str) else static)
    planner = functools.partial(plan_call, fused.record)
    op = Op(fused.name).define(with_out(fused.signature), fused.operands, planner, fused, static=True)
    functools.update_wrapper(op, function, updated=())
    return op


fused_op.__module__ = "dlbridge.kernels.fusion"  # what a pickle names
