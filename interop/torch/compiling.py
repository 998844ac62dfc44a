"""Ops inside `torch.compile`: one custom op stands for all of them, and another for their gradients.

Dynamo traces `call`. It splits the arguments into tensors, numbers, and a text that says where each goes.
"""

import ast
import enum
import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.types import Number

from dlbridge.interop.torch.fakes import Outline, SymbolicSizes, outline_of
from dlbridge.interop.torch.promises import Promises, deferred_change
from dlbridge.kernels.frontend.autodiff import Derivative
from dlbridge.kernels.frontend.captures import Captures
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.runtime._dispatch import Op, by_token
from dlbridge.registry import release

# A backward pass finds its forward call's Derivative by a ticket, so captured numbers count as of that call.
_KEPT_DERIVATIVES = 4096
_derivatives: OrderedDict[int, Derivative] = OrderedDict()
_tickets = itertools.count(1)
# What Dynamo can pass to `_keep`. An older one fails on other objects, and guards only a function's code.
_KEEPABLE: tuple[type, ...] = (
    (object,)
    if release(torch.__version__) >= [2, 13]
    else (NoneType, int, float, complex, str, enum.Enum, type, np.dtype, torch.dtype, torch.device)
)


def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names, operand_names, is_variadic = _parameters_of(op.token)
    if len(args) > len(names):
        raise TypeError(f"{op.__name__} got {len(args)} positional arguments")
    arguments = {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}
    out = arguments.pop("out", None)
    outs = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
    if out is not None and not outs:
        raise TypeError(f"{op.__name__} got an empty out; pass one array for each result")
    arrays: list[Any] = []
    numbers: list[Any] = []
    places = []
    for name in operand_names:
        if name in arguments:
            values = arguments[name] if is_variadic else [arguments[name]]
            places.append((name, tuple(_operand_place(op, value, arrays, numbers) for value in values)))
    settings = tuple((name, _setting(op, arguments[name])) for name in arguments if name not in operand_names)
    if changed := _changed_in_this_graph(op.token, _as_text((tuple(places), settings))):
        raise TypeError(
            f"{op.__name__} reads {changed}, which this graph changes first; pass it as an argument"
        )
    if outs and any(_needs_gradient(array) for array in (*arrays, *outs)):
        raise ValueError(f"{op.__name__} cannot record a gradient with out=; drop out=")

    text = _as_text((op.token, op.generation, tuple(places), settings))
    *outputs, ticket = _run(text, [torch.as_tensor(array) for array in arrays], numbers)
    results = outputs[: ticket.shape[0]] or [torch.as_tensor(arrays[0])]
    if outs:
        _write(op, results, outs)
        return out
    if not outputs:
        return arrays[0]
    if isinstance(arrays[0], np.ndarray) and not any(_needs_gradient(array) for array in arrays):
        results = [result.numpy() for result in results]
    return tuple(results) if ticket.ndim == 2 else results[0]


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def _operand_place(op: Op, value: Any, arrays: list[Any], numbers: list[Any]) -> Any:
    """Without fullgraph=True, Dynamo answers these errors by making the call eagerly."""
    if isinstance(value, np.ndarray) and value.ndim == 0:  # Dynamo shows a NumPy scalar so too
        raise TypeError(f"in a compiled graph, pass {op.__name__} a Python number, not a NumPy one")
    if isinstance(value, (torch.Tensor, np.ndarray)):
        arrays.append(value)
        return "variable" if _needs_gradient(value) else "tensor"
    if isinstance(value, (int, float)):
        numbers.append(value)
        return "number"
    if value is None or isinstance(value, complex):
        return _setting(op, value)
    raise TypeError(f"in a compiled graph, {op.__name__} takes torch tensors, NumPy arrays and numbers")


def _setting(op: Op, value: Any) -> Any:
    """A value's form in the text: the number of an object that the op keeps, or a tuple or list of such."""
    if type(value) is tuple:
        return tuple(_setting(op, each) for each in value)
    if type(value) is list:
        return [_setting(op, each) for each in value]
    if isinstance(value, (torch.Tensor, np.ndarray)):
        raise TypeError(f"in a compiled graph, pass {op.__name__} an array only as an operand")
    if not isinstance(value, _KEEPABLE):
        raise TypeError(f"in a compiled graph, {op.__name__} takes a function or object only from torch 2.13")
    if type(value) in (bool, int, float):
        (value,) = {value: None}  # Dynamo fixes a key's value; in torch 2.6 it cannot trace guard_scalar
    elif callable(value):
        id(value)  # makes Dynamo guard on this very function, not only on its code
    return _keep(op.token, value)


def _write(op: Op, results: Sequence[torch.Tensor], outs: Sequence[Any]) -> None:
    destinations = [torch.as_tensor(out) for out in outs]
    if [(each.shape, each.dtype) for each in destinations] != [(each.shape, each.dtype) for each in results]:
        raise ValueError(f"out must have the shape and dtype of each of {op.__name__}'s results")
    for destination, result in zip(destinations, results, strict=True):
        destination.copy_(result)


@torch.compiler.assume_constant_result
def _parameters_of(token: str) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """Those that may be passed by position, the operands, and whether the one operand is a sequence."""
    op = by_token[token]
    positional = (
        each.name for each in op.__signature__.parameters.values() if each.kind is not each.KEYWORD_ONLY
    )
    return tuple(positional), op.operands, getattr(op.definition, "variadic", False)


@torch.compiler.assume_constant_result
def _as_text(constants: tuple[Any, ...]) -> str:
    """Dynamo in torch 2.6 cannot trace repr."""
    return repr(constants)


@torch.compiler.assume_constant_result
def _keep(token: str, value: Any) -> int:
    kept = _state_of(by_token[token]).kept
    number = next((number for number, each in enumerate(kept) if each is value), len(kept))
    kept[number : number + 1] = [value]
    return number


@torch.compiler.assume_constant_result
def _changed_in_this_graph(token: str, text: str) -> str:
    op = by_token[token]
    if isinstance(op.definition, Definition):
        return ""
    kept = _state_of(op).kept
    statics = [_kept_value(kept, place) for _, place in _parse(text)[1]]
    return deferred_change(Captures(op.definition.function, *statics), statics)


def _kept_value(kept: Sequence[object], place: Any) -> Any:
    return kept[place] if isinstance(place, int) else type(place)(_kept_value(kept, each) for each in place)


class _State(NamedTuple):
    """What compiled graphs need of one op, for as long as it lives."""

    kept: list[object]
    # For a text and its tensors' dtypes and ranks: the outputs' dtypes and ranks that graphs were built on.
    expected: dict[object, set[object]]


def _state_of(op: Op) -> _State:
    if "compiled" not in vars(op):
        vars(op)["compiled"] = _State([], {})
    state: _State = vars(op)["compiled"]
    return state


_parse = functools.lru_cache(1024)(ast.literal_eval)


class _Call(NamedTuple):
    op: Op
    operands: list[Any]
    parameters: dict[str, Any]
    needed: list[bool]


def _bind(text: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> _Call:
    token, _, places, settings = _parse(text)
    op, arrays = by_token[token], iter(tensors)
    kept, sources = _state_of(op).kept, {"tensor": arrays, "variable": arrays, "number": iter(numbers)}

    def value_at(place: Any) -> Any:
        return next(sources[place]) if isinstance(place, str) else _kept_value(kept, place)

    parameters = op.__signature__.parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    given = dict(places)
    if {*defaults, *given, *dict(settings)} != parameters.keys():
        raise TypeError(
            f"{op.__name__}{op.__signature__} cannot be called with {', '.join([*given, *dict(settings)])}"
        )
    operands: list[Any] = []
    needed: list[bool] = []
    for name in op.operands:
        operands += map(value_at, given[name]) if name in given else [defaults[name]]
        needed += [place == "variable" for place in given.get(name, [None])]
    others = {name: value for name, value in defaults.items() if name not in (*op.operands, "out")}
    return _Call(op, operands, others | {name: value_at(place) for name, place in settings}, needed)


def _kinds(tensors: Sequence[torch.Tensor]) -> tuple[object, ...]:
    return tuple((tensor.dtype, tensor.ndim) for tensor in tensors)


def _ticket(count: int, returns_tuple: bool, number: int = 0) -> torch.Tensor:
    """A custom op always returns a list. This last tensor's shape says how to read it."""
    return torch.full((count, 1) if returns_tuple else (count,), number, dtype=torch.int64, device="cpu")


# torch 2.6 cannot infer a schema from list[...], so both ops state theirs.
@torch.library.custom_op(
    "dlbridge::run", mutates_args=(), schema="(str text, Tensor[] tensors, Scalar[] numbers) -> Tensor[]"
)
def _run(text: str, tensors: list[torch.Tensor], numbers: list[Number]) -> list[torch.Tensor]:
    op, operands, parameters, needed = _bind(text, tensors, numbers)
    with torch.enable_grad():
        derivative = op.derivative(operands, parameters, needed) if any(needed) else None
    with torch.no_grad():
        returned = derivative.forward(operands) if derivative else op.invoke(operands, parameters)
    outputs = list(returned) if isinstance(returned, tuple) else [] if returned is tensors[0] else [returned]
    if derivative:
        ticket = _ticket(derivative.result_count, derivative.returns_tuple, _number_of(derivative))
    else:
        ticket = _ticket(len(outputs), isinstance(returned, tuple))
    if op.watcher and _kinds(outputs) not in _state_of(op).expected.get((text, _kinds(tensors)), ()):
        raise RuntimeError(
            f"{op.__name__} now gives other dtypes or ranks than when it was compiled, through a value that "
            "dlbridge cannot watch; pass that value as an argument"
        )
    return [*outputs, ticket]


def _number_of(derivative: Derivative) -> int:
    number: int = vars(derivative).setdefault("ticket", next(_tickets))
    _derivatives[number] = derivative
    _derivatives.move_to_end(number)
    if len(_derivatives) > _KEPT_DERIVATIVES:
        _derivatives.popitem(last=False)
    return number


def _outline(
    text: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
) -> tuple[Outline, SymbolicSizes]:
    op, operands, parameters, needed = _bind(text, tensors, numbers)
    sizes = SymbolicSizes(tensors)
    request = sizes.request(operands, parameters, needed)
    outline, graph = outline_of(op, request, sizes)
    if graph.captures:
        op.watcher = op.watcher or Promises(op)
        assert isinstance(op.watcher, Promises)
        op.watcher.add(text, request, outline, graph.captures)
    return outline, sizes


@_run.register_fake
def _(text: str, tensors: list[torch.Tensor], numbers: list[Number]) -> list[torch.Tensor]:
    outline, sizes = _outline(text, tensors, numbers)
    outputs = [sizes.fake(array, tensors[0].device) for array in outline.outputs]
    expected = _state_of(by_token[_parse(text)[0]]).expected
    expected.setdefault((text, _kinds(tensors)), set()).add(_kinds(outputs))
    return [*outputs, _ticket(outline.result_count, outline.returns_tuple)]


@torch.library.custom_op(
    "dlbridge::gradients",
    mutates_args=(),
    schema="(str text, Tensor ticket, bool[] seeded, Tensor[] values, Scalar[] numbers, SymInt[] sizes)"
    " -> Tensor[]",
)
def _gradients(
    text: str, ticket: torch.Tensor, seeded: list[bool], values: list[torch.Tensor], numbers: list[Number],
    sizes: list[int],
) -> list[torch.Tensor]:  # fmt: skip
    """`values` are the seeds and the saved arrays. `text` and `sizes` describe the (compact) gradients."""
    derivative = _derivatives.get(int(ticket.flatten()[0]))
    if derivative is None:
        raise RuntimeError(
            f"more than {_KEPT_DERIVATIVES} other calls were recorded since this one; call backward sooner"
        )
    op, positions = derivative.pullback(tuple(seeded))
    call_text, _ = _parse(text)
    _, operands, _, needed = _bind(call_text, [None] * len(positions), numbers)
    scalars = [operands[position] for position in derivative.saved_numbers]
    with torch.no_grad():
        found = [*values[: sum(seeded)], *(op((*values, *scalars)) if op else ())]
    wanted = [position for position, need in zip(positions, needed, strict=True) if need]
    gradients = []
    for number, (position, like) in enumerate(zip(wanted, _gradient_outlines(text, sizes), strict=True)):
        if position is None:
            gradients.append(torch.zeros(like[0], dtype=like[1], device=values[0].device))
        elif position < sum(seeded) or position in wanted[:number]:  # a custom op may not return an alias
            gradients.append(found[position].clone(memory_format=torch.contiguous_format))
        else:
            gradients.append(found[position].contiguous())
    return gradients


def _gradient_outlines(text: str, sizes: Sequence[int]) -> list[tuple[list[int], torch.dtype]]:
    remaining = iter(sizes)
    return [(list(itertools.islice(remaining, rank)), getattr(torch, name)) for rank, name in _parse(text)[1]]


@_gradients.register_fake
def _(text: str, ticket: Any, seeded: Any, values: list[torch.Tensor], numbers: Any, sizes: list[int]) -> Any:
    return [values[0].new_empty(shape, dtype=dtype) for shape, dtype in _gradient_outlines(text, sizes)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    text, _, ctx.numbers = inputs
    *outputs, ticket = output
    _, operands, _, needed = _bind(*inputs)
    if not outputs or not any(needed):
        ctx.mark_non_differentiable(*output)
        return
    is_real = type(ticket) is torch.Tensor
    known = _derivatives[int(ticket.flatten()[0])] if is_real else _outline(*inputs)[0]
    ctx.save_for_backward(ticket, *([*operands, *outputs][position] for position in known.saved_arrays))
    ctx.mark_non_differentiable(
        *(each for each, has in zip(outputs, known.differentiable, strict=True) if not has)
    )
    ctx.set_materialize_grads(False)
    variables = [operand for operand, need in zip(operands, needed, strict=True) if need]
    ctx.text = repr((text, [(each.ndim, str(each.dtype).removeprefix("torch.")) for each in variables]))
    ctx.sizes = [extent for each in variables for extent in each.shape]
    ctx.needed = {slot: needed[slot] for slot, operand in enumerate(operands) if torch.is_tensor(operand)}
    ctx.differentiable, ctx.reach = known.differentiable, known.reach


def _backward(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
    ticket, *saved = ctx.saved_tensors
    seeded = [has and grad is not None for grad, has in zip(grads, ctx.differentiable, strict=False)]
    seeds = [grad for grad, has in zip(grads, seeded, strict=False) if has]
    found = iter(
        _gradients(ctx.text, ticket, seeded, [*seeds, *saved], ctx.numbers, ctx.sizes) if seeds else ()
    )
    gradients = {slot: next(found, None) for slot, is_needed in ctx.needed.items() if is_needed}
    reached = functools.reduce(operator.or_, itertools.compress(ctx.reach, seeded), 0)
    by_tensor = [gradients[slot] if reached >> slot & 1 else None for slot in ctx.needed]
    return None, by_tensor, None if ctx.numbers else []


_run.register_autograd(_backward, setup_context=_save)
