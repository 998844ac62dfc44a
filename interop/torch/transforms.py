"""A recipe under autograd and torch.func. Its gradients and its batched form are recipes in turn."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from dlbridge.interop.torch.autograd import Tensors, dense, is_differentiable
from dlbridge.interop.torch.checks import is_dual, is_recorded, unwrap_if_dead
from dlbridge.interop.torch.levels import (
    Batching,
    Differentiating,
    Functionalizing,
    Node,
    apply_node,
    in_forward_mode,
    innermost_level,
    primal_of,
)
from dlbridge.interop.torch.naming import entry_of
from dlbridge.interop.torch.recipes import Recipe
from dlbridge.interop.torch.running import has_ticket, run
from dlbridge.interop.wrapping import unwatched
from dlbridge.kernels.frontend.traced import GraphCall


def apply(recipe: Recipe, tensors: Tensors) -> Tensors:
    """The call's results, whatever follows the tensors. torch.func's levels are taken off one by one."""
    tensors = list(map(unwrap_if_dead, tensors))
    level = innermost_level()
    if isinstance(level, Batching):
        return _batch(level, recipe, tensors)
    if isinstance(level, Functionalizing):
        return level.beneath(functools.partial(apply, recipe), tensors)
    needed = tuple([each.requires_grad for each in tensors]) if torch.is_grad_enabled() else ()
    if not (level or any(needed) or (in_forward_mode() and any(map(is_dual, tensors)))):
        return _compute(recipe, tensors)
    # A gradient's own gradient is seldom asked for, so nothing is prepared for it.
    if not any(needed) or recipe.differentiates:
        return apply_node(DlbridgeCall, recipe, level, tensors)
    forward = recipe.forward(needed)
    assert forward.derivative
    return apply_node(DlbridgeCall, forward, level, tensors)[: forward.derivative.result_count]


def _batch(level: Batching, recipe: Recipe, tensors: Tensors) -> Tensors:
    def batched(has_axis: tuple[bool, ...], inner: Tensors) -> Tensors:
        return apply(recipe.batched(has_axis, level.size) if any(has_axis) else recipe, inner)

    return level.beneath(batched, tensors)


def operator_for(function: Any, name: str) -> Any:
    overload = "default" if entry_of(function).may_be_replayed else "uncaptured"
    return getattr(getattr(torch.ops.dlbridge, name), overload)


def _compute(recipe: Recipe, tensors: Tensors) -> Tensors:
    origin = recipe.origin
    if recipe.differentiates:
        tensors = list(map(dense, tensors))
    if origin is None or not is_recorded(tensors):
        return run(recipe.call, tensors)
    text, integers, reals = recipe.written()
    gives_ticket = origin.ticket is None and has_ticket(origin, recipe.steps)
    outputs: list[torch.Tensor] = operator_for(origin.function, "step")(
        text, list(tensors), integers, reals, origin.ticket
    )
    if gives_ticket:
        origin.ticket = outputs.pop()
    return outputs


class DlbridgeCall(Node):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, level: Differentiating | None, *tensors: torch.Tensor) -> Any:
        outputs = (
            level.beneath(functools.partial(apply, recipe), tensors) if level else _compute(recipe, tensors)
        )
        ctx.recipe, derivative, values = recipe, recipe.derivative, (*tensors, *outputs)
        # An outer level of nested gradients may want more than an inner one has prepared.
        needs = ctx.needs_input_grad[2:]
        ctx.is_prepared = derivative and all(map(operator.le, needs, recipe.steps[-1][1]))
        ctx.save_for_backward(
            *([values[each] for each in derivative.saved] if derivative and ctx.is_prepared else tensors)
        )
        ctx.set_materialize_grads(False)
        if in_forward_mode():
            ctx.save_for_forward(*values)
        elif derivative and ctx.is_prepared:
            constant = [each for each, has in zip(outputs, derivative.differentiable, strict=True) if not has]
            ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def _backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if ctx.is_prepared:
            return None, None, *_pull(ctx.recipe, ctx.saved_tensors, grads)
        return None, None, *_pull(*_prepare(ctx.recipe, ctx.saved_tensors, ctx.needs_input_grad[2:]), grads)

    # backward() may be called inside a compiled function. A partial has no frame for Dynamo to take up.
    backward = staticmethod(functools.partial(unwatched, _backward))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """The backward pass is linear in its seeds, and its own backward pass is the transpose."""
        values = [primal_of(each) for each in ctx.saved_tensors]
        tensors, outputs = values[: len(tangents)], values[len(tangents) :]
        needed = tuple(each is not None for each in tangents)
        forward, saved = _prepare(ctx.recipe, tensors, needed)
        assert forward.derivative
        seeded = [slot for slot in range(len(outputs)) if forward.derivative.differentiable[slot]]

        def pull(seeds: dict[int, torch.Tensor]) -> list[torch.Tensor]:
            found = _pull(forward, saved, [seeds.get(slot) for slot in range(len(outputs))])
            pairs = zip(found, tangents, strict=True)
            return [
                torch.zeros_like(like) if each is None else each for each, like in pairs if like is not None
            ]

        pushed = {}
        if seeded:
            transpose = torch.func.vjp(pull, {slot: torch.zeros_like(outputs[slot]) for slot in seeded})[1]
            (pushed,) = transpose([each for each in tangents if each is not None])
        return tuple(
            pushed.get(slot, torch.zeros_like(each) if is_differentiable(each) else None)
            for slot, each in enumerate(outputs)
        )


def _prepare(recipe: Recipe, tensors: Tensors, needed: Sequence[bool]) -> tuple[Recipe, Tensors]:
    """The forward pass for a gradient that was not foreseen, and what it saves."""
    forward = recipe.forward(tuple(needed))
    assert forward.derivative
    positions = forward.derivative.saved if isinstance(recipe.call, GraphCall) else None
    reads_outputs = positions is None or any(each >= len(tensors) for each in positions)
    values = (*tensors, *(apply(forward, tensors) if reads_outputs else ()))
    return forward, [values[each] for each in forward.derivative.saved]


def _pull(forward: Recipe, saved: Tensors, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    assert forward.derivative
    pairs = itertools.zip_longest(grads, forward.derivative.differentiable)
    given = [grad if has else None for grad, has in pairs]
    found = [each for each in given if each is not None]
    if not found:
        return [None] * len(forward.call.arguments)
    backward = forward.backward(tuple(each is not None for each in given))
    if backward.call is not None:
        found += apply(backward, [*found, *saved])
    return [None if position is None else found[position] for position in backward.gradients]
