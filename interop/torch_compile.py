"""Ops inside `torch.compile`: one custom op stands for all of them, and another for their gradients.

Dynamo traces `call`. It splits the arguments into tensors, numbers, and a text that says where each goes.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.types import Number

from dlbridge._dtype import as_dtype
from dlbridge.interop.torch_autograd import Stepwise
from dlbridge.interop.torch_gradients import backpropagate
from dlbridge.kernels._dispatch import Op, by_token
from dlbridge.kernels.definition import Definition
from dlbridge.kernels.namespace import xp
from dlbridge.layouts import dense_strides


def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names, is_fused = _positional_names(op.token), _is_fused(op.token)
    if len(args) > len(names):
        raise TypeError(f"{op.__name__} got {len(args)} positional arguments")
    arguments = {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}
    out = arguments.pop("out", None)
    if any(isinstance(value, Stepwise) for value in arguments.values()):
        if is_fused:
            return op.definition.function(*args, **kwargs)
        unwrapped = {
            name: value.tensor if isinstance(value, Stepwise) else value for name, value in arguments.items()
        }
        return Stepwise(_call_by_name(op, unwrapped))
    if torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad for value in (*arguments.values(), out)
    ):
        if out is not None:
            raise ValueError(f"{op.__name__} cannot record a gradient with out=; drop out=")
        if is_fused:
            returned = op.definition.function(
                *map(_stepwise, args), **{k: _stepwise(v) for k, v in kwargs.items()}
            )
            return (
                tuple(each.tensor for each in returned)
                if isinstance(returned, tuple | list)
                else returned.tensor
            )
    result = _call_by_name(op, arguments)
    if out is None:
        return result
    destination = torch.as_tensor(out)
    if (destination.shape, destination.dtype) != (result.shape, torch.as_tensor(result).dtype):
        raise ValueError(f"out must have the shape and dtype of {op.__name__}'s result")
    destination.copy_(torch.as_tensor(result))
    return out


def _stepwise(value: Any) -> Any:
    return Stepwise(torch.as_tensor(value)) if isinstance(value, torch.Tensor | np.ndarray) else value


def _call_by_name(op: Op, arguments: dict[str, Any]) -> Any:
    operands = _operand_names(op.token)
    tensors: list[torch.Tensor] = []
    numbers, places, lead = [], [], None
    for name in (*operands, *(name for name in arguments if name not in operands)):
        if name not in arguments:
            continue
        value = arguments[name]
        if isinstance(value, torch.Tensor | np.ndarray):
            lead = value if lead is None else lead
            tensors.append(torch.as_tensor(value))
            places.append((name, "tensor", None))
        elif name in operands and isinstance(value, int | float):
            numbers.append(value)
            places.append((name, "number", None))
        else:
            places.append((name, "constant", _literal(value)))
    text = repr((op.token, tuple(places)))
    *results, marker = _run(text, tensors, numbers)
    if isinstance(lead, np.ndarray) and not any(result.requires_grad for result in results):
        results = [result.numpy() for result in results]
    return tuple(results) if marker.ndim == 2 else results[0]


def _literal(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_literal(each) for each in value)
    if isinstance(value, int) and not isinstance(value, bool):
        return range(value, value + 1)[0]  # makes Dynamo fix the value of a symbolic integer
    if isinstance(value, type):
        return value.__name__
    return value if value is None or isinstance(value, bool | float | complex | str) else str(value)


@torch.compiler.assume_constant_result
def _positional_names(token: str) -> tuple[str, ...]:
    parameters = by_token[token].__signature__.parameters.values()
    return tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)


@torch.compiler.assume_constant_result
def _operand_names(token: str) -> tuple[str, ...]:
    return by_token[token].operands


@torch.compiler.assume_constant_result
def _is_fused(token: str) -> bool:
    return not isinstance(by_token[token].definition, Definition)


_parse = functools.lru_cache(1024)(ast.literal_eval)


def _bind(text: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Op, list[Any], dict[str, Any]]:
    token, places = _parse(text)
    op, sources = by_token[token], {"tensor": iter(tensors), "number": iter(numbers)}
    given = {name: next(sources[kind]) if kind in sources else constant for name, kind, constant in places}
    parameters = op.__signature__.parameters
    arguments = {
        name: each.default for name, each in parameters.items() if each.default is not each.empty
    } | given
    if arguments.keys() != parameters.keys():
        raise TypeError(f"{op.__name__}{op.__signature__} cannot be called with {', '.join(given)}")
    del arguments["out"]
    return op, [arguments.pop(name) for name in op.operands], arguments


def _with_marker(returned: Any) -> list[torch.Tensor]:
    """A custom op always returns a list. The rank of one more, empty, tensor says if it was a tuple."""
    if isinstance(returned, tuple):
        return [*returned, torch.empty((0, 0), dtype=torch.bool, device="cpu")]
    return [returned, torch.empty(0, dtype=torch.bool, device="cpu")]


def _apart_from(inputs: Sequence[torch.Tensor], result: torch.Tensor) -> Any:
    """A custom op may not return its input."""
    return xp.copy(result) if any(result is each for each in inputs) else result


@torch.library.custom_op("dlbridge::run", mutates_args=())
def _run(text: str, tensors: list[torch.Tensor], numbers: list[Number]) -> list[torch.Tensor]:
    op, operands, parameters = _bind(text, tensors, numbers)
    with torch.no_grad():
        return [_apart_from(tensors, each) for each in _with_marker(op.invoke(operands, parameters))]


def _example(number: Any) -> Any:
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def _outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@_run.register_fake
def _(text: str, tensors: list[torch.Tensor], numbers: list[Number]) -> list[torch.Tensor]:
    """Ops only pick their result's extents among their operands', so a run on tiny stand-ins tells which."""
    extents: dict[int, list[Any]] = {0: [0], 1: [1]}
    for tensor in tensors:
        for extent in tensor.shape:
            extents.setdefault(_example(extent), []).append(extent)
    tiny = {example: position for position, example in enumerate(extents)}
    classes = list(extents.values())

    def stand_in(tensor: torch.Tensor) -> Any:
        shape, strides = [tiny[_example(each)] for each in tensor.shape], list(map(_example, tensor.stride()))
        dense = dense_strides(shape, _outermost_first(strides))
        block = np.zeros(shape, as_dtype(tensor.dtype).numpy)
        steps = [step * block.itemsize * bool(real) for step, real in zip(dense, strides, strict=True)]
        return np.lib.stride_tricks.as_strided(block, shape, steps)

    def real_extent(extent: int) -> Any:
        first, *others = classes[extent]
        for other in others:
            torch._check(other == first)  # the stand-ins could not tell these apart
        return first

    def fake(array: Any) -> torch.Tensor:
        shape, dtype = [real_extent(extent) for extent in array.shape], getattr(torch, array.dtype.name)
        return torch.empty_permuted(
            shape, _outermost_first(array.strides), dtype=dtype, device=tensors[0].device
        )

    op, operands, parameters = _bind(text, list(map(stand_in, tensors)), list(map(_example, numbers)))
    try:
        returned = op.invoke(operands, parameters)
    except ValueError as error:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise ValueError(
            f"{op.__name__} refuses shapes {shapes}; on small arrays like them, {error}"
        ) from None
    return _with_marker(tuple(map(fake, returned)) if isinstance(returned, tuple) else fake(returned))


@torch.library.custom_op("dlbridge::gradients", mutates_args=())
def _gradients(
    text: str, tensors: list[torch.Tensor], numbers: list[Number], result: torch.Tensor, grad: torch.Tensor,
    needed: list[bool],
) -> list[torch.Tensor]:  # fmt: skip
    op, operands, parameters = _bind(text, tensors, numbers)
    remaining = iter(needed)
    by_operand = [isinstance(operand, torch.Tensor) and next(remaining) for operand in operands]
    with torch.no_grad():
        found = backpropagate(op, operands, parameters, result, grad, by_operand)
        compact = [
            torch.zeros_like(operand, memory_format=torch.contiguous_format)
            if gradient is None
            else gradient.contiguous()
            for operand, gradient, wanted in zip(operands, found, by_operand, strict=True)
            if wanted
        ]
        return [_apart_from([grad], gradient) for gradient in compact]


@_gradients.register_fake
def _(
    text: str, tensors: list[torch.Tensor], numbers: Any, result: Any, grad: Any, needed: list[bool]
) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor, wanted in zip(tensors, needed, strict=True) if wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.text, tensors, ctx.numbers = inputs
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    if _bind(*inputs)[0].definition.gradient is None:
        ctx.mark_non_differentiable(*output)
    else:
        ctx.save_for_backward(*tensors, output[0])


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    *tensors, result = ctx.saved_tensors
    found = iter(_gradients(ctx.text, tensors, ctx.numbers, result, grads[0], ctx.needed))
    return None, [next(found) if wanted else None for wanted in ctx.needed], None if ctx.numbers else []


_run.register_autograd(_backward, setup_context=_save)
