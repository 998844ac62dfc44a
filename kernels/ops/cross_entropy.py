"""cross_entropy, as a reduction over the classes that compares each position with the label."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels.frontend.definition import Definition, array_operand, bare_signature, define
from dlbridge.kernels.frontend.derivatives import traced_op
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.frontend.planner import plan_graph
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.nodes import Function, Node, Reducer, Value
from dlbridge.kernels.graph.shapes import Shape, collapsed, without_axes
from dlbridge.kernels.ops.reductions import reduce_node
from dlbridge.kernels.ops.softmax import host_softmax
from dlbridge.kernels.runtime.plan import Plan, Request


def _class_axis(logits_shape: Shape) -> int:
    return min(len(logits_shape) - 1, 1)


def _host_losses(
    logits: NDArray[Any], labels: NDArray[Any], axes: Shape, dtype: np.dtype[Any]
) -> NDArray[Any]:
    (axis,) = axes
    scores = np.empty_like(logits, dtype)
    host_softmax(logits, scores, axis, dtype, logarithm=True)
    labels = np.expand_dims(labels, axis)
    known = (labels >= 0) & (labels < logits.shape[axis])
    picked = np.take_along_axis(scores, np.where(known, labels, 0).astype(np.intp), axis)
    return np.where(known, -picked, np.nan)


@define("logits", "labels")
def _sample_losses(logits: Value, labels: Value, /) -> Node:
    logits, labels = (array_operand(operand, "cross_entropy") for operand in (logits, labels))
    if graph.common_dtype([logits]).kind != "float" or not promotion.is_integer(graph.common_dtype([labels])):
        raise TypeError(
            f"cross_entropy takes float logits and integer labels, not {logits.dtype} and {labels.dtype}; "
            "convert them with astype"
        )
    axis = _class_axis(logits.shape)
    if axis < 0 or logits.shape[axis] == 0 or labels.shape != without_axes(logits.shape, [axis]):
        raise ValueError(
            "cross_entropy takes logits of shape (N, C, ...) with labels of shape (N, ...), or (C,) with (), "
            f"and at least one class; got {logits.shape} and {labels.shape}"
        )
    strides = (*labels.strides[:axis], 0, *labels.strides[axis:])
    column = dataclasses.replace(labels, shape=collapsed(logits.shape, [axis]), strides=strides)
    reducer, loop = Reducer("CrossEntropy", _host_losses), promotion.compute_dtype(logits.dtype)
    classes = graph.position_along(axis, logits.shape)
    return reduce_node(reducer, [logits, column], (axis,), False, loop, logits.dtype, classes)


@define("logits", "column")
def _one_hot(logits: Node, column: Node, /) -> Node:
    classes = graph.position_along(_class_axis(logits.shape), logits.shape)
    loop = (promotion.INT64, promotion.INT64, promotion.BOOL)
    return graph.apply(Function("{0} == {1}", np.equal), [classes, column], loop, promotion.BOOL)


_losses_op, _one_hot_op = _sample_losses.op(), _one_hot.op()
_backward = traced_op("cross_entropy_backward", lambda p, one_hot, g, count: (p - one_hot) * (g / count), 4)


def _gradient(
    grad: Any, result: Any, logits: Any, labels: Any, *, reduction: str = "mean"
) -> tuple[Callable[[], Any], None]:
    def of_logits() -> Any:
        axis = _class_axis(logits.shape)
        column = collapsed(logits.shape, [axis])
        return _backward(
            xp.softmax(logits, axis),
            _one_hot_op(logits, labels.reshape(column)),
            grad.reshape(column) if reduction == "none" else grad,
            labels.size if reduction == "mean" else 1,
        )

    return of_logits, None


def _plan(definition: Definition, request: Request) -> Plan:
    reduction = request.parameters["reduction"]
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    losses = _sample_losses.node_for(request._replace(parameters={}))
    if reduction == "none":
        return plan_graph(definition.name, [losses], request)
    reduce = getattr(xp, reduction)
    return Plan(composite=lambda logits, labels, out: reduce(_losses_op(logits, labels), out=out))


CROSS_ENTROPY = Definition(
    "cross_entropy",
    "The loss of logits (N, C, ...) against integer labels (N, ...). A label outside [0, C) gives NaN.",
    bare_signature(lambda logits, labels, /, *, reduction="mean": None),
    ("logits", "labels"),
    build=None,
    gradient=_gradient,
    gradient_reads=(("logits", "labels"), ()),
    planner=_plan,
)
