"""Wrapped functions as nodes of torch's autograd graph."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dlbridge._convert import may_overlap
from dlbridge._lookup import adapter_named, adapter_of
from dlbridge.interop._shortcuts import to_torch
from dlbridge.interop.argument_gradients import match_gradients
from dlbridge.interop.flat_calls import NO_SECOND_DERIVATIVE, FlatCall
from dlbridge.interop.flat_functions import can_differentiate
from dlbridge.interop.function_calls import bound
from dlbridge.interop.promised import Body
from dlbridge.interop.structures import taken_apart
from dlbridge.interop.torch.autograd import CAPTURED_VARIABLE, dense, for_backward, is_differentiable
from dlbridge.interop.wrapping import Wrapped, opens_results, unwatched
from dlbridge.kernels.frontend.namespace import xp

_TORCH = adapter_named("torch")


def _versions(wrapped: "Wrapped[...]", call: Any) -> list[tuple[int, int | None]]:
    return [
        (id(each), each._version if isinstance(each, torch.Tensor) and not each.is_inference() else None)
        for each in wrapped.arrays_in(*call)
    ]


def _run(wrapped: "Wrapped[...]", function: Callable[..., Any], call: Any, lead: Any, *grad: Any) -> Any:
    args, kwargs = call
    before = _versions(wrapped, call)
    result = wrapped.run(function, (*grad, *args), kwargs, lead, _TORCH, True)
    if _versions(wrapped, call) != before:
        raise RuntimeError(
            f"{'backward' if grad else 'a function with a gradient'} wrote to one of its array arguments, "
            "which would make gradients wrong; work on a copy, or pass copy=True to wrap. (A kernel counts "
            "as writing through every pointer that is not const.)"
        )
    return result


def _check_results(results: Sequence[Any], result: Any) -> None:
    if not results:
        raise TypeError(
            f"a function with a gradient must return arrays, alone or in tuples, lists or dicts, "
            f"not a {type(result).__name__}"
        )
    for each in results:
        if not isinstance(each, torch.Tensor):
            raise TypeError(
                f"a function with a gradient returned a {type(each).__name__} of {each.dtype}, which cannot "
                "join torch's graph; return plain arrays of numbers"
            )
        if each.requires_grad:
            raise RuntimeError(CAPTURED_VARIABLE)


class _WrappedNode(torch.autograd.Function):
    """For a hand-written backward."""

    @staticmethod
    def forward(ctx: Any, wrapped: "Wrapped[...]", call: Any, returned: list[Any], *arrays: Any) -> Any:
        ctx.wrapped, ctx.call, ctx.keywords = wrapped, taken_apart(call, wrapped.opens)[0], {}
        kept = list(map(for_backward, arrays))
        if isinstance(wrapped.body, Body) and wrapped.body.saves:
            ctx.keywords = {"saved": {}}
            if any(map(operator.is_not, kept, arrays)):  # what is saved may be a view of an argument
                call = ctx.call.filled(kept)
        # The arguments are detached, so this only shows up a tensor that the function reaches another way.
        with torch.enable_grad():
            result = _run(wrapped, functools.partial(wrapped.body, **ctx.keywords), call, arrays[0])
        ctx.result, results = taken_apart(result, opens_results)
        returned.append(ctx.result)
        _check_results(results, result)
        results = _apart(arrays, results)
        # What is saved may also be a result, so torch is to see a write to one.
        ctx.save_for_backward(*kept, *(results if ctx.keywords else ()))
        ctx.mark_non_differentiable(*(each for each in results if not is_differentiable(each)))
        return tuple(results)

    @staticmethod
    def _backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{NO_SECOND_DERIVATIVE}; drop create_graph=True")
        wrapped, arrays = ctx.wrapped, ctx.saved_tensors[: ctx.call.count]
        call, backward = ctx.call.filled(arrays), functools.partial(wrapped.backward, **ctx.keywords)
        # Copies, so that the function may write to them: torch shares one gradient among several nodes.
        compact = [xp.copy(dense(grad), layout="C") for grad in grads]
        returned = _run(wrapped, backward, call, compact[0], ctx.result.filled(compact))
        needed = ctx.needs_input_grad[3:]
        gradients = match_gradients(returned, wrapped.backward, call[0], call[1], needed, wrapped.opens)
        # Copies again: torch adds into a gradient that it believes to be the only user of its memory.
        return (
            None,
            None,
            None,
            *(
                None if each is None else xp.copy(to_torch(each)).to(array.device)
                for each, array in zip(gradients, arrays, strict=True)
            ),
        )

    # backward() may be called inside a compiled function. A partial has no frame for Dynamo to take up.
    backward = staticmethod(functools.partial(unwatched, _backward))


class _DerivedNode(torch.autograd.Function):
    """For a function that its own framework differentiates."""

    @staticmethod
    def forward(ctx: Any, call: FlatCall, *arrays: Any) -> Any:
        ctx.call, needed = call, ctx.needs_input_grad[1:]
        ctx.constants = {}
        for position, each in enumerate(arrays):
            if not isinstance(each, torch.Tensor):
                ctx.constants[position] = each if adapter_of(each).immutable else xp.copy(each)
        ctx.save_for_backward(*(each for each in arrays if isinstance(each, torch.Tensor)))
        if ctx.constants:
            arrays = tuple(ctx.constants.get(position, each) for position, each in enumerate(arrays))

        def linearize(*own: Any) -> Sequence[Any]:
            results, ctx.transpose = call.flat.linearized(own, needed)
            return results

        results = _derived(
            call, linearize, arrays, arrays[needed.index(True)], arrays, call.flat.has_new_results
        )
        _check_results(results, results)
        # A second pass runs the function again, and compares.
        ctx.results = () if call.flat.is_compiled else [each.clone() for each in results]
        if len(results) > 1 or not is_differentiable(results[0]):
            ctx.mark_non_differentiable(*(each for each in results if not is_differentiable(each)))
            ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def _backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        call, needed, arrays = ctx.call, ctx.needs_input_grad[1:], list(ctx.saved_tensors)
        for position, each in ctx.constants.items():
            arrays.insert(position, each)
        seeded = tuple(each is not None for each in grads)
        seeds = [dense(each) for each in grads if each is not None]
        transpose, ctx.transpose = ctx.transpose, None  # it holds memory, and a second pass can do without
        wanted = list(map(operator.and_, needed, call.reached(seeded)))
        if not (seeds and any(wanted)):
            return (None,) * (len(arrays) + 1)
        found, given_for = None, needed
        if transpose and not torch.is_grad_enabled():
            given = iter(seeds)
            found = _derived(
                call,
                transpose,
                [next(given) if has else None for has in seeded],
                seeds[0],
                seeds,
                call.flat.is_compiled,
            )
        if found is None:
            given_for = wanted
            if torch.is_grad_enabled():  # or a second derivative would give them zeros
                arrays = [
                    x.detach() if a and not b else x for x, a, b in zip(arrays, needed, wanted, strict=True)
                ]
            parts, known = call.differentiated(needed), [*arrays, *ctx.results]
            backward, operands = parts.backward(seeded).call, [*seeds, *(known[each] for each in parts.saved)]
            if torch.is_grad_enabled():
                found = _DerivedNode.apply(backward, *operands)  # type: ignore[no-untyped-call]
            else:
                found = _derived(
                    backward, backward.flat.run, operands, seeds[0], seeds, call.flat.is_compiled
                )
        gradients: list[torch.Tensor | None] = [None] * len(arrays)
        for position, each in zip(itertools.compress(itertools.count(), given_for), found, strict=True):
            if wanted[position] and each is not None:
                device = arrays[position].device
                gradients[position] = each if each.device == device else each.to(device)
        return None, *gradients

    backward = staticmethod(functools.partial(unwatched, _backward))


def _derived(
    call: FlatCall, function: Any, arrays: Sequence[Any], lead: Any, others: Sequence[Any], are_new: bool
) -> Any:
    """`are_new`: a result's memory is one of `others`' or nobody's, so torch may have it to write."""
    wrapped = call.wrapped
    if not are_new or wrapped.device is not None:
        results = wrapped.run(function, tuple(arrays), {}, lead, _TORCH, False, True)
        return results if wrapped.target.immutable or results is None else _apart(others, results)
    own = wrapped.run(function, tuple(arrays), {}, lead, wrapped.target, False, True)
    if own is None:
        return None
    taken, results = {each.data_ptr() for each in others if isinstance(each, torch.Tensor)}, []
    for each in own:
        tensor = to_torch(each, allow_readonly=True)
        results.append(tensor.clone() if tensor.data_ptr() in taken else tensor)
        taken.add(tensor.data_ptr())
    return results


def _apart(arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """torch cannot see that a result is a view of an input or of another result, so it would miss a write."""
    apart: list[Any] = []
    for result in results:
        others = (each for each in (*arrays, *apart) if each is not None)
        is_view = result is not None and any(may_overlap(result, each) for each in others)
        apart.append(xp.copy(result) if is_view else result)
    return apart


def record_wrapped(
    wrapped: "Wrapped[...]", args: tuple[Any, ...], kwargs: dict[str, Any], arrays: list[Any]
) -> Any:
    """NotImplemented if there is no gradient to give, or torch sees the function's own ops."""
    if wrapped.backward is not None:
        returned: list[Any] = []
        results = _WrappedNode.apply(wrapped, (args, kwargs), returned, *arrays)  # type: ignore[no-untyped-call]
        return returned[0].filled(results)
    if not can_differentiate(wrapped.framework) or (
        wrapped.target is _TORCH and not (wrapped.device or wrapped.copy)
    ):
        return NotImplemented
    call = bound(wrapped, args, kwargs, None, None)
    return call.packed(_DerivedNode.apply(call, *arrays))  # type: ignore[no-untyped-call]
