"""The elementwise ops that pick among their operands: where and clip."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlbridge.kernels.frontend.definition import define
from dlbridge.kernels.frontend.derivatives import gradient_rule, selecting
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.nodes import Function, Node, Number, Value
from dlbridge.kernels.ops.rules import REALS, Rule

_SELECT = Function("{0} ? {1} : {2}", "where")
_RAISE, _LOWER = Function("maximum({0}, {1})", np.maximum), Function("minimum({0}, {1})", np.minimum)
_BETWEEN_NUMBERS = Function("minimum(maximum({0}, {1}), {2})", "clip")
_clip_rule = gradient_rule(
    lambda g, y, x, low, high: xp.where((x >= low) & (x <= high), g, 0),
    lambda g, y, x, low, high: xp.where((x < low) & (low < high), g, 0),
    lambda g, y, x, low, high: xp.where((x > high) | (high < low), g, 0),
)


def _where_gradient(grad: Any, result: Any, condition: Any, *_: Any) -> tuple[Callable[[], Any] | None, ...]:
    return (
        None,
        functools.partial(xp.where, condition, grad, 0),
        functools.partial(xp.where, condition, 0, grad),
    )


def _clip_gradient(grad: Any, result: Any, x: Any, low: Any, high: Any) -> Sequence[Callable[[], Any] | None]:
    limits = -np.inf if low is None else low, np.inf if high is None else high
    return selecting(_clip_rule)(grad, result, x, *limits)


@define("condition", "x1", "x2", gradient=_where_gradient)
def where(condition: Value, x1: Value, x2: Value, /) -> Node:
    """x1 where the condition holds, else x2."""
    if (found := graph.common_dtype([condition])) is not promotion.BOOL:
        raise TypeError(f"where needs a bool condition, not {found}; compare it first, as in condition != 0")
    dtype = graph.common_dtype([x1, x2])
    x1, x2 = (cast(value, dtype) if isinstance(value, Number) else value for value in (x1, x2))
    return graph.apply(_SELECT, [condition, x1, x2], (promotion.BOOL, dtype, dtype, dtype), dtype)


@define("x", "min", "max", gradient=_clip_gradient)
def clip(x: Value, /, min: Value | None = None, max: Value | None = None) -> Node:
    """x limited to the range from min to max; None is no limit."""
    values = tuple(value for value in (x, min, max) if value is not None)
    dtype = Rule(REALS).common_dtype("clip", values)
    if len(values) == 1:
        return cast(x, dtype)
    loop = [promotion.compute_dtype(dtype)] * 3
    if min is None or max is None:
        return graph.apply(_LOWER if min is None else _RAISE, values, loop, dtype)
    if promotion.is_integer(dtype) and isinstance(min, Number) and isinstance(max, Number):
        return graph.apply(_BETWEEN_NUMBERS, values, [dtype] * 4, dtype)
    return graph.apply(_LOWER, [graph.apply(_RAISE, [x, min], loop, loop[0]), max], loop, dtype)


SELECTION = (where, clip)
