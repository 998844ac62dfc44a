"""Stand-ins for the arguments of a function that is being traced into an expression graph."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dlbridge._dtype import DType
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.nodes import Load, Node, Number, Reduce, Value
from dlbridge.kernels.graph.shapes import Shape
from dlbridge.kernels.runtime._dispatch import Op, Symbol
from dlbridge.kernels.runtime.plan import Array, result_layout

# Computes a scalar from a call's operands.
Formula = Callable[[Sequence[Any]], Any]

_SCALAR_TYPES: tuple[type[Any], ...] = (bool, int, float, complex)
_calls = itertools.count()
# Python's operators, by the name of their special method, and the ops that they stand for.
_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "bitwise_invert"}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_BINARY = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


class Call(NamedTuple):
    """The op call that made a stand-in."""

    number: int  # later calls have higher ones
    op: Op
    operands: tuple[Any, ...]
    parameters: Mapping[str, Any]


class Traced(Symbol):
    """What all stand-ins share: ops and operators record a node, and there is no value to read."""

    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators
    __hash__ = None  # type: ignore[assignment]
    why_no_value: str

    def apply(self, op: Op, operands: tuple[Any, ...], parameters: Mapping[str, Any], out: object) -> Any:
        if out is not None:
            raise TypeError(
                f"{op.__name__}(out=) cannot be fused; return the value, and pass out= to the call"
            )
        if hasattr(op.definition, "inline"):
            return op.definition.inline(operands, parameters)
        if not isinstance(op.definition, Definition):
            raise TypeError(f"{op.__name__} cannot be fused; call it before or after the fused function")
        values = [None if operand is None else _value(operand) for operand in operands]
        if not any(isinstance(value, Node) for value in values):
            raise TypeError(f"{op.__name__}() needs an array; on scalars use Python's operators (s ** 0.5)")
        if any(isinstance(value, Reduce) for value in values):
            raise TypeError(
                f"{op.__name__} follows a reduction, but reductions must come last in a fused function; "
                "return the reduction and continue outside"
            )
        return ArraySymbol(
            op.definition.node(values, parameters), Call(next(_calls), op, operands, parameters)
        )

    def __bool__(self, *_: object) -> NoReturn:
        raise TypeError(self.why_no_value)

    __int__ = __index__ = __float__ = __complex__ = __round__ = __trunc__ = __bool__


class ArraySymbol(Traced):
    why_no_value = (
        "a fused function cannot branch on a tensor's value, or read it: it is traced before the values "
        "exist; select with where(condition, a, b)"
    )

    extent_reads = 0  # so that a trace can tell whether it depends on the sizes

    def __init__(self, node: Node, call: Call | None = None) -> None:
        self.node, self.call = node, call

    @property
    def shape(self) -> Shape:
        ArraySymbol.extent_reads += 1
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("a fused function cannot index a tensor; pass it the view, such as f(x[1:])")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a tensor in a fused function has no attribute {name!r}, only shape, ndim, size and dtype; "
            "use dlbridge's ops and Python's operators"
        )


class ScalarSymbol(Traced):
    """A scalar argument, or Python arithmetic on such arguments, which Python itself redoes at each call."""

    why_no_value = (
        "a fused function cannot branch on a scalar argument or read its value, which may change from call "
        "to call; use operators and where(), or trace once per value with @fuse(static=[its name])"
    )

    def __init__(self, scalar_type: type, formula: Formula, store: Callable[[Formula, DType], Node]) -> None:
        self.type, self.formula, self.store = scalar_type, formula, store

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes isinstance(argument, float) answer as it would outside a trace."""
        return self.type


def _value(operand: object) -> Value:
    if isinstance(operand, ArraySymbol):
        return operand.node
    if isinstance(operand, ScalarSymbol):
        return Number(operand.type, lambda dtype: operand.store(operand.formula, dtype))
    if (number := _plain_number(operand)) is not None:
        return graph.constant(number)
    raise TypeError(
        f"a fused function used a {type(operand).__name__} that is not one of its arguments; "
        "pass arrays as arguments, so that each call sees their current values"
    )


def _plain_number(value: Any) -> complex | None:
    value = value.item() if isinstance(value, np.generic) else value
    return next((kind(value) for kind in _SCALAR_TYPES if isinstance(value, kind)), None)


def _scalar_operation(method: str, operands: Sequence[Any]) -> ScalarSymbol:
    types = [each.type if isinstance(each, ScalarSymbol) else type(_plain_number(each)) for each in operands]
    formulas = [each.formula if isinstance(each, ScalarSymbol) else _fixed(each) for each in operands]
    function = getattr(operator, f"__{method}__")
    store = next(each.store for each in operands if isinstance(each, ScalarSymbol))
    # The result's type follows from a trial on ones, except for a few powers; fusion.py checks for those.
    result_type = type(function(*(kind(1) for kind in types)))
    if method == "pow" and types[1] is int and not isinstance(operands[1], ScalarSymbol) and operands[1] < 0:
        result_type = float if promotion.holds(promotion.FLOAT64, result_type) else result_type
    if len(formulas) == 1:
        return ScalarSymbol(result_type, lambda values: function(formulas[0](values)), store)
    left, right = formulas
    return ScalarSymbol(result_type, lambda values: function(left(values), right(values)), store)


def _fixed(value: object) -> Formula:
    number = _plain_number(value)
    return lambda _: number


def _operator(method: str, op_name: str, reflected: bool) -> Callable[..., Any]:
    def special_method(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        if all(isinstance(each, ScalarSymbol) or _plain_number(each) is not None for each in operands):
            return _scalar_operation(method, operands)
        return getattr(xp, op_name)(*operands)

    return special_method


def _in_place_operator(op_name: str) -> Callable[..., Any]:
    def special_method(target: ArraySymbol, other: object) -> ArraySymbol:
        if isinstance(target.node, Load):
            raise TypeError(
                "a fused function cannot change its argument in place; write x = x + y, not x += y"
            )
        old, new = target.node, getattr(xp, op_name)(target, other).node
        result_layout(Array(old.shape, old.strides, old.dtype, 0), new.shape, new.strides, new.dtype)
        target.node = new
        return target

    return special_method


for _method, _op_name in (_UNARY | _COMPARISONS | _BINARY).items():
    setattr(Traced, f"__{_method}__", _operator(_method, _op_name, reflected=False))
    if _method in _BINARY:
        setattr(Traced, f"__r{_method}__", _operator(_method, _op_name, reflected=True))
        setattr(ArraySymbol, f"__i{_method}__", _in_place_operator(_op_name))
