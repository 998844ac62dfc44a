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

from dlbridge.interop.torch_fakes import fake_results
from dlbridge.interop.torch_gradients import backpropagate
from dlbridge.interop.torch_stepwise import PlainDType, Stepwise
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.runtime._dispatch import Op, by_token


def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names, operands, is_fused = _positional_names(op.token), _operand_names(op.token), _is_fused(op.token)
    if len(args) > len(names):
        raise TypeError(f"{op.__name__} got {len(args)} positional arguments")
    arguments = {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}
    out = arguments.pop("out", None)
    for name in operands:
        _check_operand(op, arguments.get(name))
    records = torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad for value in (*arguments.values(), out)
    )
    if records and out is not None:
        raise ValueError(f"{op.__name__} cannot record a gradient with out=; drop out=")
    if any(isinstance(value, Stepwise) for value in arguments.values()):
        if is_fused:
            return op.definition.function(*args, **kwargs)
        return Stepwise(_call_by_name(op, {name: _unwrapped(value) for name, value in arguments.items()}))
    if is_fused and (
        records or not all(_is_literal(arguments[name]) for name in arguments if name not in operands)
    ):
        stepwise = {
            name: Stepwise(torch.as_tensor(value)) if _is_array(value) else value
            for name, value in arguments.items()
        }
        by_position = [stepwise.pop(name) for name in names[: len(args)] if name != "out"]
        result = _unwrapped(op.definition.function(*by_position, **stepwise))
    else:
        result = _call_by_name(op, arguments)
    if out is None:
        return result
    destination = torch.as_tensor(out)
    if (destination.shape, destination.dtype) != (result.shape, torch.as_tensor(result).dtype):
        raise ValueError(f"out must have the shape and dtype of {op.__name__}'s result")
    destination.copy_(torch.as_tensor(result))
    return out


def _is_array(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray))


def _check_operand(op: Op, value: Any) -> None:
    """Without fullgraph=True, Dynamo answers these errors by making the call eagerly."""
    if isinstance(value, np.ndarray) and value.ndim == 0:  # Dynamo shows a NumPy scalar so too
        raise TypeError(f"in a compiled graph, pass {op.__name__} a Python number, not a NumPy one")
    if not (value is None or _is_array(value) or isinstance(value, (Stepwise, int, float, complex))):
        raise TypeError(f"in a compiled graph, {op.__name__} takes torch tensors, NumPy arrays and numbers")


def _unwrapped(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_unwrapped(each) for each in value)
    return value.tensor if isinstance(value, Stepwise) else value


def _call_by_name(op: Op, arguments: dict[str, Any]) -> Any:
    operands = _operand_names(op.token)
    tensors: list[torch.Tensor] = []
    places: list[tuple[str, str, Any]] = []
    numbers, lead = [], None
    for name in (*operands, *(name for name in arguments if name not in operands)):
        if name not in arguments:
            continue
        value = arguments[name]
        if _is_array(value):
            lead = value if lead is None else lead
            tensors.append(torch.as_tensor(value))
            places.append((name, "tensor", None))
        elif name in operands and isinstance(value, (int, float)):
            numbers.append(value)
            places.append((name, "number", None))
        elif isinstance(value, complex):
            places.append((name, "complex", repr(value)))
        else:
            places.append((name, "constant", _literal(value)))
    text = repr((op.token, tuple(places)))
    *results, marker = _run(text, tensors, numbers)
    if isinstance(lead, np.ndarray) and not any(result.requires_grad for result in results):
        results = [result.numpy() for result in results]
    return tuple(results) if marker.ndim == 2 else results[0]


def _is_literal(value: Any) -> bool:
    """Whether the text can carry it as it is."""
    if isinstance(value, (tuple, list)):
        return all(_is_literal(each) for each in value)
    return value is None or type(value) in (bool, int, str)


def _literal(value: Any) -> Any:
    """What else the table's ops take is a dtype or a device, and its name will do."""
    if isinstance(value, (tuple, list)):
        return tuple(_literal(each) for each in value)
    if type(value) is int:
        return range(value, value + 1)[0]  # makes Dynamo fix the value of a symbolic integer
    if _is_literal(value):
        return value
    return (
        value.__name__
        if isinstance(value, type)
        else value.name
        if isinstance(value, PlainDType)
        else str(value)
    )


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
    given = {
        name: next(sources[kind]) if kind in sources else complex(constant) if kind == "complex" else constant
        for name, kind, constant in places
    }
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


@_run.register_fake
def _(text: str, tensors: list[torch.Tensor], numbers: list[Number]) -> list[torch.Tensor]:
    return _with_marker(fake_results(*_bind(text, tensors, numbers)))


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
