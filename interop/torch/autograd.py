"""What the autograd nodes of ops and of wrapped functions share."""

from typing import Any

import torch

from dlbridge.interop._shortcuts import to_torch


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
