"""softmax and log_softmax."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels.cpu.sums import add_up
from dlbridge.kernels.cuda.index_space import Buffer, Space
from dlbridge.kernels.cuda.softmax import softmax_launches
from dlbridge.kernels.frontend.definition import Definition, array_operand, bare_signature
from dlbridge.kernels.frontend.derivatives import traced_op
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.frontend.planner import result_alignment
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.nodes import Load
from dlbridge.kernels.graph.shapes import broadcast_strides, inherited_strides, normalize_axis
from dlbridge.kernels.ops.rules import REALS, Rule
from dlbridge.kernels.runtime.plan import Plan, Request, Slot, result_layout

_RULE = Rule(("bool", *REALS), computes="floating")
_SIGNATURE = bare_signature(lambda x, /, axis=-1: None)


def host_softmax(
    x: NDArray[Any], out: NDArray[Any], axis: int, dtype: np.dtype[Any], logarithm: bool
) -> None:
    values = out if out.dtype == dtype else np.empty_like(out, dtype)
    peak = np.maximum.reduce(x, axis, dtype, keepdims=True, initial=-np.inf)
    np.subtract(x, peak, values, dtype=dtype, casting="unsafe")
    if logarithm:
        values -= np.log(add_up(np.exp(values), (axis,), dtype))
    else:
        values /= add_up(np.exp(values, values), (axis,), dtype)
    if values is not out:
        np.copyto(out, values, casting="unsafe")


def _plan(definition: Definition, request: Request, logarithm: bool) -> Plan:
    x = array_operand(graph.operand_value(0, request.operands[0]), definition.name)
    assert isinstance(x, Load)
    dtype, rank = _RULE.common_dtype(definition.name, (x,)), len(x.shape)
    axis = normalize_axis(request.parameters["axis"], rank)
    layout = result_layout(request.out, x.shape, inherited_strides(x.shape, [x.strides_at(rank)]), dtype)
    if request.device_id is None:
        loop = promotion.compute_dtype(dtype).numpy
        host = functools.partial(host_softmax, axis=axis, dtype=loop, logarithm=logarithm)
        return Plan([layout], in_place=True, host=host)
    if 0 in x.shape:
        return Plan([layout])
    result = Buffer(broadcast_strides(x.shape, layout.strides, rank), dtype, result_alignment(request))
    space = Space(x.shape, [Buffer(x.strides_at(rank), x.dtype, x.alignment), result])
    launches, nbytes = softmax_launches(definition.name, space, axis, logarithm, request.device_id, Slot(2))
    return Plan([layout], in_place=True, launches=launches, workspace_bytes=nbytes)


_softmax_backward = traced_op("softmax_backward", lambda g, y, total: y * (g - total), 3)
_log_softmax_backward = traced_op("log_softmax_backward", lambda g, y, total: g - xp.exp(y) * total, 3)


def _softmax_gradient(grad: Any, result: Any, x: Any, axis: int = -1) -> tuple[Callable[[], Any]]:
    return (lambda: _softmax_backward(grad, result, xp.sum(grad * result, axis=axis, keepdims=True)),)


def _log_softmax_gradient(grad: Any, result: Any, x: Any, axis: int = -1) -> tuple[Callable[[], Any]]:
    return (lambda: _log_softmax_backward(grad, result, xp.sum(grad, axis=axis, keepdims=True)),)


SOFTMAX = tuple(
    Definition(
        name,
        summary,
        _SIGNATURE,
        ("x",),
        None,
        gradient,
        functools.partial(_plan, logarithm=logarithm),
        (("result",),),
    )
    for name, summary, gradient, logarithm in (
        ("softmax", "exp(x) scaled to sum to 1 along an axis.", _softmax_gradient, False),
        ("log_softmax", "The logarithm of softmax, without underflow.", _log_softmax_gradient, True),
    )
)
