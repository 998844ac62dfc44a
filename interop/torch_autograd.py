"""Ops as nodes of torch's autograd graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dlbridge.interop._convert import outline, to_torch
from dlbridge.interop.torch_gradients import Outline, backpropagate, call_for_torch, is_array, reads
from dlbridge.interop.torch_stepwise import Stepwise
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.frontend.tapes import tape_of
from dlbridge.kernels.runtime._dispatch import Op


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("dlbridge's gradients are not differentiable in turn; drop create_graph=True")


def for_backward(array: Any) -> torch.Tensor:
    """torch notices writes to its own tensors only, so another framework's array is saved as a copy."""
    return array if isinstance(array, torch.Tensor) else to_torch(array, copy=True)


def dense(grad: torch.Tensor) -> torch.Tensor:
    """Some of torch's own rules give a sparse gradient, or zeros that have no memory."""
    if grad.layout != torch.strided:
        return grad.to_dense()
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device) if grad._is_zerotensor() else grad


def is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _OpNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, parameters: Mapping[str, Any], *operands: Any) -> Any:
        result = call_for_torch(op, operands, parameters)
        if not is_differentiable(result):
            ctx.mark_non_differentiable(result)
            return result
        if any(result is operand for operand in operands):
            result = xp.copy(result)  # astype(copy=False): torch would need a view, which is its own op
        values = (*operands, result)
        ctx.op, ctx.parameters = op, parameters
        ctx.saved_positions = [each for each in reads(op, ctx.needs_input_grad[2:]) if is_array(values[each])]
        ctx.save_for_backward(*(for_backward(values[position]) for position in ctx.saved_positions))
        ctx.outlines = [Outline(*outline(value)) if is_array(value) else value for value in values]
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        values = list(ctx.outlines)
        for position, saved in zip(ctx.saved_positions, ctx.saved_tensors, strict=True):
            values[position] = saved
        *operands, result = values
        needed = ctx.needs_input_grad[2:]
        return None, None, *backpropagate(ctx.op, operands, ctx.parameters, result, dense(grad), needed)


def _record_fused(op: Op, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
    needed = tuple(isinstance(operand, torch.Tensor) and operand.requires_grad for operand in operands)
    with torch.no_grad():
        tape = tape_of(op.definition, operands, parameters)
    if tape is not None:
        return _OpNode.apply(tape.op_for(needed), {}, *operands)
    arguments = [Stepwise(for_backward(operand)) if is_array(operand) else operand for operand in operands]
    returned = op.definition.inline(arguments, parameters)
    return tuple(each.tensor for each in returned) if isinstance(returned, tuple | list) else returned.tensor


def record(op: Op, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
    if not isinstance(op.definition, Definition):
        return _record_fused(op, operands, parameters)
    if op.definition.gradient is not None:
        return _OpNode.apply(op, parameters, *operands)
    with torch.no_grad():
        return call_for_torch(op, operands, parameters)
