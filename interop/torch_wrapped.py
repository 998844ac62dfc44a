"""Wrapped functions as nodes of torch's autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch

from dlbridge._lookup import adapter_named
from dlbridge.interop._convert import may_overlap
from dlbridge.interop.torch_autograd import dense, for_backward, is_differentiable, refuse_second_derivative
from dlbridge.interop.wrapping import Wrapped, arrays_in, map_arrays
from dlbridge.kernels.namespace import xp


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
        ctx.save_for_backward(*map(for_backward, arrays))
        result = wrapped.run(wrapped.function, args, kwargs, arrays[0], adapter_named("torch"))
        ctx.wrapped, ctx.call, ctx.result = wrapped, call, _hollowed(result)
        returned.append(ctx.result)
        results = [_apart_from(arrays, each) for each in arrays_in(result)]
        if not results:
            raise TypeError(
                f"a function with a gradient must return arrays, alone or in tuples, lists or dicts, "
                f"not a {type(result).__name__}"
            )
        ctx.mark_non_differentiable(*(each for each in results if not is_differentiable(each)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        inputs, wrapped = ctx.saved_tensors, ctx.wrapped
        # Copies, so that the function may write to them: torch shares one gradient among several nodes.
        compact = [xp.copy(dense(grad), layout="C") for grad in grads]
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
    call = args, kwargs
    results = _WrappedNode.apply(wrapped, _hollowed(call), returned, *arrays_in(call))  # type: ignore[no-untyped-call]
    return _refilled(returned[0], results)
