"""What Dynamo traces in the place of an op, a fused function or a wrapped one."""

import contextlib
import enum
import hashlib
import inspect
import operator
from collections.abc import Sequence
from types import NoneType
from typing import Any

import numpy as np
import torch
import torch._dynamo

from dlbridge.interop.reachable import Reachable
from dlbridge.interop.structures import taken_apart
from dlbridge.interop.torch import custom_op
from dlbridge.interop.torch.forms import (
    SEES_OBJECTS,
    Form,
    Leaves,
    constant_form,
    flatten,
    kept_in,
    unflatten,
)
from dlbridge.interop.torch.joining import keep_alive, returns_first_array
from dlbridge.interop.torch.naming import entry_of, function_named
from dlbridge.interop.torch.promises import deferred_change
from dlbridge.interop.torch.recipes import Origin, text_of
from dlbridge.interop.wrapping import wrap
from dlbridge.kernels.frontend.captures import Captures
from dlbridge.kernels.runtime._dispatch import Op

_TELLS_WHY = "msg" in inspect.signature(torch._dynamo.graph_break).parameters
# What Dynamo can pass to `_constant_form`. An older one fails on other objects,
# and guards only a function's code.
_KEEPABLE: tuple[type, ...] = (
    (object,)
    if SEES_OBJECTS
    else (NoneType, int, float, complex, str, enum.Enum, type, np.dtype, torch.dtype, torch.device)
)
_eagerly = torch.compiler.disable(lambda function, args, kwargs: operator.call(function, *args, **kwargs))


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = function._graph_name.rpartition("/")[0]
    if _is_plain_torch(name) and _has_only_tensors(args, kwargs):
        return function.__wrapped__(*args, **kwargs)
    refusal, result = _in_graph(function, name, args, kwargs)
    if not refusal:
        return result
    if _TELLS_WHY:
        torch._dynamo.graph_break(msg=refusal)
    else:
        _break_graph(refusal)
    return _eagerly(function, args, kwargs)


def _has_only_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    others: list[Any] = []
    leaves = Leaves(lambda value: others.append(value), True)
    flatten((args, kwargs), leaves)
    is_plain = all(isinstance(each, (str, torch.dtype, torch.device, torch.nn.Module)) for each in others)
    return is_plain and all(isinstance(each, torch.Tensor) for each in leaves.arrays)


def _in_graph(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Any]:
    """Why a graph cannot hold the call, or else its result."""
    is_op, keywords, is_out_positional = _binding(name, len(args), tuple(kwargs))
    out = None
    if is_op:  # its arrays go in the order of its operands. Dynamo fails on the keys of `_binding` itself
        kwargs = {key: kwargs[key] for each in keywords for key in kwargs if key == each}
        args, out = (args[:-1], args[-1]) if is_out_positional else (args, kwargs.pop("out", None))
    elif kwargs.get("out") is not None:
        return "a wrapped function cannot write to out= inside a graph; return its result", None

    refusals: list[str] = []

    def constant(value: Any) -> Form:
        if not isinstance(value, _KEEPABLE):
            refusals.append("a graph passes a function or object to dlbridge only from torch 2.13")
            return None
        if type(value) in (bool, int, float):
            (value,) = {value: None}  # Dynamo fixes a key's value; in torch 2.6 it cannot trace guard_scalar
        elif callable(value) and not isinstance(value, type):
            id(value)  # makes Dynamo guard on this very function, not only on its code
        refusal, form = _constant_form(name, value)
        if refusal:
            refusals.append(refusal)
        return form

    leaves = Leaves(constant, not is_op)
    form = flatten((args, kwargs), leaves)
    arrays = leaves.arrays
    outs = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
    if refusals:
        return refusals[0], None
    if not arrays or not all(isinstance(each, (torch.Tensor, np.ndarray)) for each in outs):
        return "in a graph, dlbridge takes torch tensors and NumPy arrays", None
    # Dynamo shows a NumPy scalar as an array too.
    if any(isinstance(each, np.ndarray) and each.ndim == 0 for each in arrays):
        return "in a graph, pass dlbridge a Python number, not a NumPy one", None
    needs_gradient = any(_needs_gradient(each) for each in (*arrays, *outs))
    if out is not None and needs_gradient:
        return "an op cannot record a gradient with out=; drop out=", None

    tensors = [torch.as_tensor(each) for each in arrays]
    may_be_replayed = _may_be_replayed(name)
    refusal, text = _open_trial(name, form)
    if refusal:
        return refusal, None
    results = (torch.ops.dlbridge.call.default if may_be_replayed else torch.ops.dlbridge.call.uncaptured)(
        text, tensors, leaves.integers, leaves.reals or None
    )
    refusal, attribute = _close_trial(name)
    if refusal:
        return refusal, None
    if out is not None:
        return _write(results, outs), out
    if not attribute:
        return "", arrays[0]
    if isinstance(arrays[0], np.ndarray) and not needs_gradient:
        results = [each.numpy() for each in results]
    packing, integers, reals, kept = getattr(function, attribute)
    sources = {"array": iter(results), "int": iter(integers), "float": iter(reals)}
    return "", unflatten(packing, sources, lambda key: kept[key])


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def _write(results: Sequence[torch.Tensor], outs: Sequence[Any]) -> str:
    destinations = [torch.as_tensor(out) for out in outs]
    if [(each.shape, each.dtype) for each in destinations] != [(each.shape, each.dtype) for each in results]:
        return "out must have the shape and dtype of each result"
    for destination, result in zip(destinations, results, strict=True):
        destination.copy_(result)
    return ""


@torch.compiler.assume_constant_result
def _break_graph(reason: str) -> None:
    raise torch._dynamo.exc.Unsupported(reason)


@torch.compiler.assume_constant_result
def _binding(name: str, count: int, keys: tuple[str, ...]) -> tuple[bool, tuple[str, ...], bool]:
    """Whether it is an op; the keywords, its operands first; and whether the last of `count` is `out`."""
    function = function_named(name)
    if isinstance(function, Op):
        with contextlib.suppress(TypeError):  # which the trial reports
            # Dynamo cannot trace bind. Each argument is a tuple here, as that of concat must be.
            operands, _, out = function.bind([(None,)] * count, {key: (key,) for key in keys})
            first = [key for each in operands for key in keys if each in (key, (key,))]
            return True, tuple(dict.fromkeys((*first, *keys))), out == (None,)
    return isinstance(function, Op), keys, False


@torch.compiler.assume_constant_result
def _may_be_replayed(name: str) -> bool:
    return entry_of(function_named(name)).may_be_replayed


@torch.compiler.assume_constant_result
def _is_plain_torch(name: str) -> bool:
    """Whether it is a wrapped function that is simply called when it is given torch's tensors."""
    function = function_named(name)
    if isinstance(function, Op) or function.framework != "torch":
        return False
    return function.body is function.function and not (function.copy or function.backward or function.device)


@torch.compiler.assume_constant_result
def _constant_form(name: str, value: Any) -> tuple[str, Form]:
    try:
        return "", constant_form(function_named(name), value)
    except (TypeError, ValueError) as refusal:
        return str(refusal), None


@torch.compiler.assume_constant_result
def _open_trial(name: str, form: Form) -> tuple[str, str]:
    """A refusal, or else the call's text."""
    function = function_named(name)
    entry = entry_of(function)
    if not entry.is_in_table:
        statics = list(kept_in(function, form).values())
        if isinstance(function, Op):
            reads = Captures(function.definition.function, *statics).reads
        elif function.framework == "torch":
            return "a graph would not see the parameters of this wrapped torch function; drop fullgraph", ""
        else:
            reads = Reachable(function.function, *statics, library=function.framework).followed
        if changed := deferred_change(reads, statics):
            return (
                f"{entry.title} reads {changed}, which this graph changes first; pass it as an argument",
                "",
            )
        if getattr(torch.compiler, "is_exporting", bool)():
            keep_alive(function)
    custom_op.trial.is_open = True
    return "", text_of(function, form)


@torch.compiler.assume_constant_result
def _close_trial(name: str) -> tuple[str, str]:
    """A refusal, or else the function's attribute that says how to pack the results, unless they are the
    first array itself. Dynamo could not guard on a class or a key that was returned from here."""
    function, outcome = function_named(name), vars(custom_op.trial).pop("outcome")
    if isinstance(outcome, Exception):
        return str(outcome) or repr(outcome), ""
    call = outcome.call
    if returns_first_array(call):
        return "", ""
    if not isinstance(function, Op) and function.result is None and _changes_containers(outcome.origin):
        return f"{call.name} changes a list or dict that it is given; return the new values", ""
    leaves = Leaves(lambda value: constant_form(function, value), True)
    try:
        form = flatten(call.packed(call.results), leaves)
    except TypeError:
        form = None
    if form is None or len(leaves.arrays) != len(call.results):
        return f"in a graph, {call.name} must return its arrays alone, or in tuples, lists and dicts", ""
    packing = form, tuple(leaves.integers), tuple(leaves.reals)
    attribute = f"_packing_{hashlib.sha256(repr(packing).encode()).hexdigest()[:16]}"
    vars(function).setdefault(attribute, (*packing, kept_in(function, form)))
    return "", attribute


def _changes_containers(origin: Origin) -> bool:
    """Of a wrapped function that its framework can trace."""
    changes = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        before, leaves = taken_apart((args, kwargs), origin.function.opens)
        result = origin.function.function(*args, **kwargs)
        after, now = taken_apart((args, kwargs), origin.function.opens)
        changes.append(after.key != before.key or any(map(operator.is_not, leaves, now)))
        return result

    origin.concrete().bind(wrap(watched, origin.function.framework))
    return any(changes)
