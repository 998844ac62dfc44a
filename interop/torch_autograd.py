"""Ops and wrapped functions as nodes of torch's autograd graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dlbridge._lookup import adapter_named
from dlbridge.interop._convert import may_overlap, outline, to_torch
from dlbridge.interop.torch_gradients import Outline, backpropagate, call_for_torch, is_array, reads
from dlbridge.interop.torch_stepwise import Stepwise
from dlbridge.interop.wrapping import Wrapped, arrays_in, map_arrays
from dlbridge.kernels._dispatch import Op
from dlbridge.kernels.definition import Definition
from dlbridge.kernels.namespace import xp
from dlbridge.kernels.tapes import tape_of


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("dlbridge's gradients are not differentiable in turn; drop create_graph=True")


def _for_backward(array: Any) -> torch.Tensor:
    """torch notices writes to its own tensors only, so another framework's array is saved as a copy."""
    return array if isinstance(array, torch.Tensor) else to_torch(array, copy=True)


def _dense(grad: torch.Tensor) -> torch.Tensor:
    """Some of torch's own rules give a sparse gradient, or zeros that have no memory."""
    if grad.layout != torch.strided:
        return grad.to_dense()
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device) if grad._is_zerotensor() else grad


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _OpNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, parameters: Mapping[str, Any], *operands: Any) -> Any:
        result = call_for_torch(op, operands, parameters)
        if not _is_differentiable(result):
            ctx.mark_non_differentiable(result)
            return result
        if any(result is operand for operand in operands):
            result = xp.copy(result)  # astype(copy=False): torch would need a view, which is its own op
        values = (*operands, result)
        ctx.op, ctx.parameters = op, parameters
        ctx.saved_positions = [each for each in reads(op, ctx.needs_input_grad[2:]) if is_array(values[each])]
        ctx.save_for_backward(*(_for_backward(values[position]) for position in ctx.saved_positions))
        ctx.outlines = [Outline(*outline(value)) if is_array(value) else value for value in values]
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _refuse_second_derivative()
        values = list(ctx.outlines)
        for position, saved in zip(ctx.saved_positions, ctx.saved_tensors, strict=True):
            values[position] = saved
        *operands, result = values
        needed = ctx.needs_input_grad[2:]
        return None, None, *backpropagate(ctx.op, operands, ctx.parameters, result, _dense(grad), needed)


def _record_fused(op: Op, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
    needed = tuple(isinstance(operand, torch.Tensor) and operand.requires_grad for operand in operands)
    with torch.no_grad():
        tape = tape_of(op.definition, operands, parameters)
    if tape is not None:
        return _OpNode.apply(tape.op_for(needed), {}, *operands)
    arguments = [Stepwise(_for_backward(operand)) if is_array(operand) else operand for operand in operands]
    returned = op.definition.inline(arguments, parameters)
    return tuple(each.tensor for each in returned) if isinstance(returned, tuple | list) else returned.tensor


def record(op: Op, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
    if not isinstance(op.definition, Definition):
        return _record_fused(op, operands, parameters)
    if op.definition.gradient is not None:
        return _OpNode.apply(op, parameters, *operands)
    with torch.no_grad():
        return call_for_torch(op, operands, parameters)


def _refilled(structure: Any, arrays: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), structure)


def _hollowed(structure: Any) -> Any:
    """The structure as it is now, which keeps no array alive."""
    return map_arrays(lambda _: _PLACEHOLDER, structure, copies_containers=True)


_PLACEHOLDER = torch.empty(0, device="cpu")


class _WrappedNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapped: Wrapped, call: Any, returned: list[Any], *arrays: Any) -> Any:
        args, kwargs = _refilled(call, arrays)
        ctx.save_for_backward(*map(_for_backward, arrays))
        result = wrapped.run(wrapped.function, args, kwargs, arrays[0], adapter_named("torch"))
        ctx.wrapped, ctx.call, ctx.result = wrapped, call, _hollowed(result)
        returned.append(ctx.result)
        results = [_apart_from(arrays, each) for each in arrays_in(result)]
        if not results:
            raise TypeError(
                f"a function with a gradient must return arrays, alone or in tuples, lists or dicts, "
                f"not a {type(result).__name__}"
            )
        ctx.mark_non_differentiable(*(each for each in results if not _is_differentiable(each)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _refuse_second_derivative()
        inputs, wrapped = ctx.saved_tensors, ctx.wrapped
        # Copies, so that the function may write to them: torch shares one gradient among several nodes.
        compact = [xp.copy(_dense(grad), layout="C") for grad in grads]
        args, kwargs = _refilled(ctx.call, inputs)
        returned = wrapped.run(
            wrapped.backward,
            (_refilled(ctx.result, compact), *args),
            kwargs,
            compact[0],
            adapter_named("torch"),
        )
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(gradients) != len(inputs):
            raise ValueError(
                f"backward returned {len(gradients)} gradients for {len(inputs)} array arguments; "
                "return one for each, in order, with None where there is none"
            )
        # Copies again: torch adds into a gradient that it believes to be the only user of its memory.
        copies = [
            xp.copy(gradient) if needed and gradient is not None else None
            for gradient, needed in zip(gradients, ctx.needs_input_grad[3:], strict=True)
        ]
        return None, None, None, *copies


def _apart_from(inputs: Sequence[Any], result: torch.Tensor) -> Any:
    """torch cannot see that a result is a view of an input, so a write to it would go unnoticed."""
    return xp.copy(result) if any(may_overlap(result, array) for array in inputs) else result


def record_wrapped(wrapped: Wrapped, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    returned: list[Any] = []
    results = _WrappedNode.apply(wrapped, _hollowed((args, kwargs)), returned, *arrays_in((args, kwargs)))
    return _refilled(returned[0], results)
