"""The ops that copy, convert and fill."""

import dataclasses
from collections.abc import Callable
from typing import Any

from dlbridge._dtype import DType, as_dtype
from dlbridge.kernels.frontend.definition import Definition, array_operand, define, positional_signature
from dlbridge.kernels.frontend.planner import plan_graph, result_alignment
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.nodes import Load, Node, Value
from dlbridge.kernels.graph.shapes import Shape, broadcast_shapes, inherited_strides
from dlbridge.kernels.runtime.plan import Array, Plan, Request, result_layout
from dlbridge.layouts import dense_strides

_WORDS = tuple(map(as_dtype, ("complex128", "uint64", "uint32", "uint16", "uint8")))


def _pass_gradient(grad: Any, *_: Any, **__: Any) -> tuple[Callable[[], Any]]:
    return (lambda: grad,)


def _spread(node: Node, shape: Shape, strides: Shape) -> Node:
    """A fresh node with its value broadcast to `shape`."""
    if broadcast_shapes([node.shape, shape]) != shape:
        raise ValueError(f"a value of shape {node.shape} does not broadcast to shape {shape}")
    return dataclasses.replace(node, shape=shape, strides=strides)


def _plan_node(name: str, node: Node, request: Request) -> Plan:
    (source,) = node.arguments
    if request.device_id is None or not isinstance(source, Load) or source.dtype is not node.dtype:
        return plan_graph(name, [node], request)

    # A plain copy moves whole words, which keeps every bit and lets all dtypes share a few kernels.
    layout = result_layout(request.out, node.shape, node.strides, node.dtype)
    word = next(word for word in _WORDS if node.dtype.itemsize % word.itemsize == 0)
    words = node.dtype.itemsize // word.itemsize

    def in_words(strides: Shape) -> Shape:
        return (*(stride * words for stride in strides), 1)

    source = dataclasses.replace(
        source, shape=(*source.shape, words), strides=in_words(source.strides), dtype=word
    )
    out = Array((*node.shape, words), in_words(layout.strides), word, result_alignment(request))
    plan = plan_graph(name, [_spread(cast(source, word), out.shape, out.strides)], request._replace(out=out))
    return dataclasses.replace(plan, results=[layout])


def _plan_copy(definition: Definition, request: Request) -> Plan:
    return _plan_node(definition.name, definition.node_for(request), request)


def _plan_astype(definition: Definition, request: Request) -> Plan:
    _check_device(request)
    node = definition.node_for(request)
    if not request.parameters["copy"] and request.out is None and node.arguments[0].dtype is node.dtype:
        return Plan(composite=lambda x, out: x)
    return _plan_node(definition.name, node, request)


def _plan_like(definition: Definition, request: Request) -> Plan:
    _check_device(request)
    return plan_graph(definition.name, [definition.node_for(request)], request)


def _plan_empty(definition: Definition, request: Request) -> Plan:
    _check_device(request)
    x = array_operand(graph.operand_value(0, request.operands[0]), definition.name)
    dtype = _dtype_like(x, request.parameters["dtype"])
    return Plan([result_layout(request.out, x.shape, _strides_like(x), dtype)], host=lambda x, out: None)


def _plan_assign(definition: Definition, request: Request) -> Plan:
    out, value = request.out, graph.operand_value(0, request.operands[0])
    if out is None or value is None:
        raise TypeError("assignment needs an array or a number, and an array to write it to")
    if isinstance(value, Load) and set(value.shape[: -len(out.shape) or None]) == {1}:
        # As in NumPy, the value may have extra leading axes of length 1. The CPU's copy drops them too.
        extra = len(value.shape) - len(out.shape)
        value = dataclasses.replace(value, shape=value.shape[extra:], strides=value.strides[extra:])
    return _plan_node(definition.name, _spread(cast(value, out.dtype), out.shape, out.strides), request)


def _check_device(request: Request) -> None:
    device = request.parameters["device"]
    here = "cpu" if request.device_id is None else f"cuda:{request.device_id}"
    if device is not None and str(device) != here:
        raise ValueError(
            f"an op's result stays on its operand's device, {here}, so device={device!r} cannot be met; "
            "move the array first, with from_dlpack(x, device=..., copy=None)"
        )


def _dtype_like(x: Node, dtype: object) -> DType:
    return x.dtype if dtype is None else as_dtype(dtype)


def _strides_like(x: Node) -> Shape:
    return inherited_strides(x.shape, [x.strides_at(len(x.shape))])


def _filled(x: Value, value: Value, dtype: object, name: str) -> Node:
    x = array_operand(x, name)
    return _spread(cast(value, _dtype_like(x, dtype)), x.shape, _strides_like(x))


@define("x", gradient=_pass_gradient, reads=((),), planner=_plan_copy)
def copy(x: Value, /, *, layout: str | None = None) -> Node:
    """A bit-exact copy of any dtype: in the axis order of x, or row-major ("C") or column-major ("F")."""
    x = array_operand(x, "copy")
    if layout is None:
        return cast(x, x.dtype)
    if layout not in ("C", "F"):
        raise ValueError(f"layout must be 'C', 'F' or None, not {layout!r}")
    order = range(len(x.shape))[:: 1 if layout == "C" else -1]
    return _spread(cast(x, x.dtype), x.shape, dense_strides(x.shape, order))


@define("x", gradient=_pass_gradient, reads=((),), planner=_plan_astype)
def astype(x: Value, dtype: object, /, *, copy: bool = True, device: object = None) -> Node:
    """x converted to a dtype. With copy=False, x itself if it has that dtype already."""
    return cast(array_operand(x, "astype"), as_dtype(dtype))


@define("x", planner=_plan_empty)
def empty_like(x: Value, /, *, dtype: object = None, device: object = None) -> Node:
    """An uninitialized array with the shape and axis order of x."""
    return _filled(x, graph.constant(False), dtype, "empty_like")


@define("x", planner=_plan_like)
def zeros_like(x: Value, /, *, dtype: object = None, device: object = None) -> Node:
    """Zeros with the shape and axis order of x."""
    return _filled(x, graph.constant(False), dtype, "zeros_like")


@define("x", planner=_plan_like)
def ones_like(x: Value, /, *, dtype: object = None, device: object = None) -> Node:
    """Ones with the shape and axis order of x."""
    return _filled(x, graph.constant(True), dtype, "ones_like")


@define("x", "fill_value", planner=_plan_like)
def full_like(x: Value, /, fill_value: Value, *, dtype: object = None, device: object = None) -> Node:
    """One number, with the shape and axis order of x."""
    if isinstance(fill_value, Node):
        raise TypeError("full_like fills with a Python number, not an array; assign the array to a slice")
    return _filled(x, fill_value, dtype, "full_like")


COPYING = (copy, astype, empty_like, zeros_like, ones_like, full_like)
ASSIGN = Definition(
    "assign",
    "Writes an array or a number to all of out, broadcast and converted to its dtype.",
    positional_signature(["value"]),
    ("value",),
    build=None,
    planner=_plan_assign,
)
