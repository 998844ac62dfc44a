"""The two torch operators that stand for every op, fused function and wrapped function in a graph.

Tracers record `dlbridge::call`, which has gradients and works under torch.func. Where a tracer looks through
those, it records the passes that they are made of as `dlbridge::step`. This must not import Dynamo.
"""

import functools
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from dlbridge.interop.torch import fakes
from dlbridge.interop.torch.autograd import Tensors
from dlbridge.interop.torch.checks import is_dual
from dlbridge.interop.torch.levels import in_forward_mode
from dlbridge.interop.torch.naming import entry_of
from dlbridge.interop.torch.promises import Promises
from dlbridge.interop.torch.recipes import Origin, Reals, Recipe, example, follow, parsed
from dlbridge.interop.torch.running import (
    CAN_LEAVE_CUDA_GRAPHS,
    has_ticket,
    kinds_of,
    new_ticket,
    run_text,
)
from dlbridge.interop.torch.transforms import apply, operator_for
from dlbridge.interop.wrapping import unwatched
from dlbridge.kernels.runtime._dispatch import Op


class _Trial(threading.local):
    """Dynamo learns from its example of a call whether a graph can hold it, and how to pack its results."""

    is_open = False
    outcome: Recipe | Exception

    def attempt(self, *arguments: Any) -> list[torch.Tensor]:
        self.is_open = False
        try:
            self.outcome = recipe = recipe_of(*arguments)
            assert recipe.origin
            outputs: list[torch.Tensor] = operator_for(recipe.origin.function, "call")(*arguments)
        except Exception as error:
            self.outcome, outputs = error, []
        return outputs


trial = _Trial()


def recipe_of(text: str, tensors: Tensors, integers: list[Any], reals: Reals) -> Recipe:
    origin = Origin(parsed(text), tensors, integers, reals)
    return follow(origin, origin.concrete().call())[-1]


def _transformed(text: str, tensors: Tensors, integers: list[Any], reals: Reals) -> list[torch.Tensor]:
    if trial.is_open:
        return trial.attempt(text, tensors, integers, reals)
    return list(apply(recipe_of(text, tensors, integers, reals), tensors))


def _differentiable(
    operator: Any, keys: Any, text: str, tensors: Tensors, integers: list[Any], reals: Reals
) -> Any:
    if trial.is_open or _is_differentiated(tensors):
        return _transformed(text, tensors, integers, reals)
    bits = keys.raw_repr()
    if bits in _device_is_next:
        return run_text(text, tensors, integers, reals)
    keys &= torch._C._after_autograd_keyset
    if keys.highestPriorityTypeId() in _DEVICE_KEYS:
        _device_is_next.add(bits)
        return run_text(text, tensors, integers, reals)
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys, text, tensors, integers, reals)


def _is_differentiated(tensors: Tensors) -> bool:
    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        return True
    return in_forward_mode() and any(map(is_dual, tensors))


def _real(*arguments: Any) -> list[torch.Tensor]:
    if not torch.is_grad_enabled():
        return run_text(*arguments)
    with torch.no_grad():
        return run_text(*arguments)


def _fake(
    text: str, tensors: Tensors, integers: list[Any], reals: Reals, ticket: torch.Tensor | None = None
) -> list[torch.Tensor]:
    if trial.is_open:
        return trial.attempt(text, tensors, integers, reals)
    origin = Origin(parsed(text), tensors, integers, reals)
    entry = entry_of(origin.function)
    extents = [*(extent for shape, _ in origin.specs for extent in shape), *origin.batch_sizes]
    if isinstance(origin.function, Op):
        fakes.fix_numbers(origin.operands(origin.specs)[1])
        sizes, concrete, strides = fakes.SymbolicSizes(extents), origin.concrete(), None
        if origin.has_own_layouts:
            strides = tuple(tuple(map(example, each.stride())) for each in tensors)
        outline, captures = fakes.outline_of(concrete, strides, sizes)
        if captures:
            entry.watcher = entry.watcher or Promises()
            assert isinstance(entry.watcher, Promises)
            entry.watcher.add(concrete, strides, outline, captures)
    else:
        outline, sizes = fakes.wrapped_outline(origin, extents)
    outputs = fakes.fake_outputs(outline, sizes, origin.device)
    if ticket is None and has_ticket(origin, origin.text.steps):
        outputs.append(new_ticket())
    if not entry.is_in_table:
        key = text, kinds_of(origin.function, tensors)
        entry.expected.setdefault(key, set()).add(kinds_of(origin.function, outputs))
    return outputs


def _register(name: str, kernel: Callable[..., Any], key: str, **options: Any) -> None:
    """A partial has no frame for Dynamo to take up."""
    _library.impl(name, functools.partial(unwatched, kernel), key, **options)


_requires_grad = attrgetter("requires_grad")
_device_is_next: set[int] = set()  # sets of dispatch keys, which are slow to take apart
_DEVICE_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
# Integers and reals go apart, as a saved program's lists hold one type. It cannot hold an empty Scalar[].
_ARGUMENTS = "str text, Tensor[] tensors, SymInt[] integers, Scalar[]? reals"
_library: Any = torch.library.Library("dlbridge", "DEF")  # type: ignore[no-untyped-call]
_UNCAPTURED = (torch.Tag.cudagraph_unsafe,) if CAN_LEAVE_CUDA_GRAPHS else ()
for _overload, _tags in (("", ()), (".uncaptured", _UNCAPTURED)):
    for _name, _more in ((f"call{_overload}", ""), (f"step{_overload}", ", Tensor? ticket")):
        _library.define(
            f"{_name}({_ARGUMENTS}{_more}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag, *_tags)
        )
        _register(_name, _real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"dlbridge::{_name}", _fake, lib=_library)
    _operator = getattr(torch.ops.dlbridge.call, _overload[1:] or "default")
    _register(f"call{_overload}", functools.partial(_differentiable, _operator), "Autograd", with_keyset=True)
    _register(f"call{_overload}", _transformed, "FuncTorchDynamicLayerFrontMode")
