"""The expression graph that both a single op and a fused function are planned from.

Every node knows the shape, dtype and strides that it would have as the result of an op on its own.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlbridge._dtype import DType
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.shapes import Shape, broadcast_shapes, broadcast_strides, inherited_strides
from dlbridge.kernels.runtime.plan import Array, Operand


class Function(NamedTuple):
    """One elementwise computation, on both devices."""

    cuda: str  # an expression of {0}, {1}, ...
    numpy: Callable[..., object]  # called like a ufunc, as numpy(*operands, out); `out` may be an operand


class Reducer(NamedTuple):
    cuda: str  # a class template of reducers.cuh
    numpy: Callable[..., NDArray[Any]]  # numpy(*operands, axes, dtype), with or without the reduced axes


@dataclass(frozen=True, eq=False)
class Node:
    shape: Shape
    strides: Shape
    dtype: DType
    arguments: tuple["Node", ...]

    def strides_at(self, rank: int) -> Shape:
        return broadcast_strides(self.shape, self.strides, rank)


@dataclass(frozen=True, eq=False)
class Load(Node):
    """An array operand."""

    slot: int
    alignment: int


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    """A Python scalar operand, whose value comes with each call."""

    slot: int


@dataclass(frozen=True, eq=False)
class Constant(Node):
    """A number known when planning. Kernels take it as an argument, so another value needs no compile."""

    value: NDArray[Any]


class Position(Node):
    """An int64 array whose values are its own offsets."""


@dataclass(frozen=True, eq=False)
class Apply(Node):
    function: Function
    loop: tuple[DType, ...]  # what the arguments are converted to, then what the function returns


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    reducer: Reducer
    domain: Shape  # the shape before reducing
    axes: Shape
    loop: DType  # of the accumulator
    position: Position | None  # a last argument that only the CUDA reducer needs


class Number(NamedTuple):
    """A Python scalar before an op has given it a dtype."""

    type: type
    stored_as: Callable[[DType], Node]

    def node(self, dtype: DType) -> Node:
        """A node from which converting to `dtype` loses nothing more than the conversion must."""
        fits = promotion.holds(dtype, self.type)
        return self.stored_as(promotion.compute_dtype(dtype) if fits else promotion.WIDEST[self.type])


Value = Node | Number


def operand_value(slot: int, operand: Operand) -> Value | None:
    if isinstance(operand, Array):
        return Load(operand.shape, operand.strides, operand.dtype, (), slot, operand.alignment)
    return None if operand is None else Number(operand, lambda dtype: Scalar((), (), dtype, (), slot))


def constant(value: complex) -> Number:
    @functools.cache
    def stored_as(dtype: DType) -> Node:
        try:
            with np.errstate(over="ignore"):
                return Constant((), (), dtype, (), np.array(value, dtype.numpy))
        except OverflowError:
            raise ValueError(f"the scalar {value} is out of range for {dtype}; use a wider dtype") from None

    return Number(type(value), stored_as)


def common_dtype(values: Iterable[Value]) -> DType:
    return promotion.result_dtype(value.type if isinstance(value, Number) else value for value in values)


def as_node(value: Value, dtype: DType) -> Node:
    return value.node(dtype) if isinstance(value, Number) else value


def apply(function: Function, values: Sequence[Value], loop: Sequence[DType], dtype: DType) -> Apply:
    """`function` of the broadcast values, rounded to `dtype`."""
    nodes = tuple(map(as_node, values, loop))
    shape = broadcast_shapes([node.shape for node in nodes])
    strides = inherited_strides(shape, [node.strides_at(len(shape)) for node in nodes])
    return Apply(shape, strides, dtype, nodes, function, tuple(loop))


def position_along(axis: int, shape: Shape) -> Position:
    """The index along one axis, ready to broadcast against `shape`."""
    trailing = len(shape) - 1 - axis
    return Position((shape[axis],) + (1,) * trailing, (1,) + (0,) * trailing, promotion.INT64, ())


def walk(results: Iterable[Node]) -> list[Node]:
    """All that the results depend on, each node after its arguments."""
    ordered: dict[Node, None] = {}
    pending = list(results)[::-1]
    while pending:
        if missing := [argument for argument in pending[-1].arguments if argument not in ordered]:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return list(ordered)
