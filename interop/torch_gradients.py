"""The gradients of one op call, as torch tensors. Eager autograd and torch.compile both come here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dlbridge._device import Device
from dlbridge._dtype import DType
from dlbridge._tensor import Tensor
from dlbridge.interop._convert import from_dlpack, own_array, to_torch
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.frontend.tapes import as_gradient_of
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.placement import options
from dlbridge.views import broadcast_to

_SCALARS = (int, float, complex, np.generic)


class Outline(NamedTuple):
    """An array without its values."""

    shape: tuple[int, ...]
    dtype: DType
    device: Device


def is_array(operand: object) -> bool:
    return operand is not None and not isinstance(operand, _SCALARS)


def reads(op: Op, needed: tuple[bool, ...]) -> Sequence[int]:
    """Whose values the needed gradients depend on, as positions among the operands and then the result."""
    names = (*op.operands, "result")
    by_operand = op.definition.gradient_reads or [names] * len(needed)
    return sorted(
        {
            names.index(name)
            for read, wanted in zip(by_operand, needed, strict=True)
            if wanted
            for name in read
        }
    )


def call_for_torch(op: Op, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
    """Call an op so that its results are torch's, whatever the first array is."""
    first = next(position for position, operand in enumerate(operands) if is_array(operand))
    if not isinstance(operands[first], torch.Tensor):
        operands = list(operands)
        operands[first] = to_torch(operands[first], copy=None, allow_readonly=True)
    return op.invoke(operands, parameters)


@functools.cache
def _any_element(dtype: DType, device: Device) -> Tensor:
    """For the values that a gradient rule is given but does not read."""
    return from_dlpack(
        torch.empty_strided((), (), dtype=getattr(torch, dtype.name), device=torch.device(str(device)))
    )


def _handle(value: Any) -> Any:
    if isinstance(value, Outline):
        return broadcast_to(_any_element(value.dtype, value.device), value.shape)
    return from_dlpack(value, copy=None) if isinstance(value, torch.Tensor) else value


def _fitted(gradient: Tensor, operand: Tensor) -> torch.Tensor:
    """Undo the op's broadcasting, promotion and placement."""
    if gradient.shape != operand.shape:
        added = gradient.ndim - operand.ndim
        repeated = [added + axis for axis, extent in enumerate(operand.shape) if extent == 1]
        gradient = xp.sum(gradient, axis=(*range(added), *repeated)).reshape(operand.shape)
    gradient = as_gradient_of(gradient, operand.dtype)
    if gradient.device is not operand.device:
        return to_torch(gradient, device=operand.device, copy=True)
    # A view would reach torch as a tensor that seems to own its memory, and torch adds into those in place.
    native: torch.Tensor = own_array(gradient)
    return own_array(xp.copy(gradient)) if native is None else native


def backpropagate(
    op: Op,
    operands: Sequence[Any],
    parameters: Mapping[str, Any],
    result: Any,
    grad: torch.Tensor,
    needed: Sequence[bool],
) -> list[torch.Tensor | None]:
    """One gradient per operand. An array that `reads` leaves out may be given as its Outline."""
    with options(placement="copy"):  # the forward call has already passed the user's rule
        handles = [_handle(operand) for operand in operands]
        rules = op.definition.gradient(_handle(grad), _handle(result), *handles, **parameters)
        return [
            _fitted(rule(), handle) if wanted and rule else None
            for rule, handle, wanted in zip(rules, handles, needed, strict=True)
        ]
