"""A `Call` with the way that it was made, which a graph holds as a text and follows again when it runs."""

import ast
import functools
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dlbridge._dtype import as_dtype
from dlbridge._lookup import adapter_named
from dlbridge.calls import Call, Differentiated, Spec
from dlbridge.interop._forward import spec_of
from dlbridge.interop.function_calls import bound
from dlbridge.interop.torch import moves
from dlbridge.interop.torch.forms import Form, unflatten
from dlbridge.interop.torch.naming import entry_of, function_named
from dlbridge.kernels.runtime._dispatch import Op

SYMBOLIC = (torch.SymInt, torch.SymFloat)
_OPERANDS = (Spec, numbers.Number, np.generic, type(None))
Reals = Sequence[Any] | None
# "batched", "forward" or "backward", with the marks that the Call's method takes.
Step = tuple[str, tuple[bool, ...]]
with moves.outside_transforms():
    _ANY_TENSOR = torch.empty(0, device="cpu")


class Text(NamedTuple):
    """The graph's integers are the extents for `kinds`, the sizes of the batches, and then the form's."""

    name: str
    edition: str
    form: Form  # of (args, kwargs)
    steps: tuple[Step, ...] = ()
    # The dtype and rank of each array in the form, unless those arrays are the tensors.
    kinds: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        return repr(tuple(self) if self.steps else self[:3])


def text_of(function: Any, form: Form) -> str:
    entry = entry_of(function)
    return str(Text(entry.name, entry.edition(), form))


@functools.lru_cache(4096)
def parsed(text: str) -> Text:
    found = Text(*ast.literal_eval(text))
    entry = entry_of(function_named(found.name))
    # What a gradient saves is no part of an op's public meaning.
    if entry.is_in_table and found.edition != entry.edition() and _differentiates(found.steps):
        raise RuntimeError(
            f"this graph holds the gradient of {found.name} from dlbridge {found.edition}; trace it again"
        )
    return found


def _differentiates(steps: Sequence[Step]) -> bool:
    return any(kind == "forward" for kind, _ in steps)


def example(value: Any) -> Any:
    """A symbol's present value."""
    if type(value) not in SYMBOLIC:
        return value
    return value.node.pytype(value) if value.node.hint is None else value.node.hint


def arguments_of(
    function: Any, form: Form, arrays: Iterable[Any], integers: Iterable[Any], reals: Iterable[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def kept(key: str) -> Any:
        if key not in entry_of(function).kept:
            raise RuntimeError(f"this graph gives {entry_of(function).title} an object of another process")
        return entry_of(function).kept[key]

    sources = {"array": iter(arrays), "int": iter(integers), "float": iter(reals)}
    _, args, (_, keys, *values) = form
    found = [
        next(sources[each]) if type(each) is str else unflatten(each, sources, kept)
        for each in (*args[1:], *values, *keys)
    ]
    count = len(args) - 1
    if not keys:
        return tuple(found), {}
    return tuple(found[:count]), dict(zip(found[-len(keys) :], found[count:], strict=False))


def op_call(op: Op, operands: Sequence[Any], parameters: Mapping[str, Any], device: torch.device) -> Call:
    gpu = device.index if device.type == "cuda" else -1
    if not torch.is_grad_enabled():  # which a fused function is to see only if it turns it off itself
        with torch.enable_grad():
            return op_call(op, operands, parameters, device)
    if not all(isinstance(each, _OPERANDS) for each in operands):
        raise TypeError(f"while torch traces it, the operands of {op.__name__} are arrays and numbers")
    return op.traced(operands, parameters, gpu=gpu, recorder=adapter_named("torch"))


class Origin:
    """The call of an op or wrapped function that a text starts from. Its numbers and extents may be symbols.

    ticket: if a graph has differentiated a function that can change, which version the forward pass ran.
    """

    def __init__(
        self, text: Text, tensors: Sequence[torch.Tensor], integers: Sequence[Any], reals: Reals
    ) -> None:
        self.text, self.function, self.device = text, function_named(text.name), tensors[0].device
        left = iter(integers)
        stated = [Spec(tuple(itertools.islice(left, rank)), as_dtype(name)) for name, rank in text.kinds]
        self.specs = stated or list(map(spec_of, tensors))
        self.batch_sizes = tuple(next(left) for kind, _ in text.steps if kind == "batched")
        self.integers, self.reals = list(left), list(reals or ())
        self.ticket: torch.Tensor | None = None

    @property
    def has_own_layouts(self) -> bool:
        """Whether the results are an op's, laid out as they are outside a graph."""
        return isinstance(self.function, Op) and [kind for kind, _ in self.text.steps] in ([], ["forward"])

    def arguments(self, arrays: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return arguments_of(self.function, self.text.form, arrays, self.integers, self.reals)

    def concrete(self) -> "Origin":
        """The same with every symbol's present value."""
        concrete = object.__new__(Origin)
        vars(concrete).update(vars(self), ticket=None)
        concrete.specs = [Spec(tuple(map(example, shape)), dtype) for shape, dtype in self.specs]
        concrete.batch_sizes = tuple(map(example, self.batch_sizes))
        concrete.integers, concrete.reals = list(map(example, self.integers)), list(map(example, self.reals))
        return concrete

    def operands(self, arrays: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        operands, parameters, _ = self.function.bind(*self.arguments(arrays))
        return operands, parameters

    def bind(self, wrapped: Any) -> Call:
        args, kwargs = self.arguments(itertools.repeat(_ANY_TENSOR))  # wrap opens a dataclass that holds one
        call = bound(wrapped, args, kwargs, self.specs, adapter_named("torch"))
        if call.structure.count != len(self.specs):
            raise TypeError(f"in a graph, pass {call.name} its tensors alone, or in tuples, lists and dicts")
        return call

    def call(self) -> Call:
        """An op's takes no symbols."""
        if not isinstance(self.function, Op):
            return self.bind(self.function)
        operands, parameters = self.operands(self.specs)
        if sum(type(each) is Spec for each in operands) != len(self.specs):
            raise TypeError(f"in a graph, pass {self.function.__name__} an array only as an operand")
        return op_call(self.function, operands, parameters, self.device)


class Recipe(NamedTuple):
    """With no origin it serves eager transforms only."""

    call: Call
    origin: Origin | None = None
    steps: tuple[Step, ...] = ()
    batch_sizes: tuple[Any, ...] = ()
    derivative: Differentiated | None = None  # if the call is its forward pass
    gradients: tuple[int | None, ...] = ()  # as in `Backward`, if the call is a backward pass

    @property
    def differentiates(self) -> bool:
        return _differentiates(self.steps)

    def batched(self, has_axis: tuple[bool, ...], size: Any) -> "Recipe":
        call = self.call.batched(has_axis, example(size))
        return Recipe(call, self.origin, (*self.steps, ("batched", has_axis)), (*self.batch_sizes, size))

    def forward(self, needed: tuple[bool, ...]) -> "Recipe":
        derivative = self.call.differentiated(needed)
        steps = (*self.steps, ("forward", needed))
        return Recipe(derivative.forward, self.origin, steps, self.batch_sizes, derivative)

    def backward(self, seeded: tuple[bool, ...]) -> "Recipe":
        """Its call is None if nothing is computed."""
        assert self.derivative
        call: Any
        call, gradients = self.derivative.backward(seeded)
        steps = (*self.steps, ("backward", seeded))
        return Recipe(call, self.origin, steps, self.batch_sizes, None, gradients)

    def written(self) -> tuple[str, list[Any], Reals]:
        """Its text, integers and reals."""
        origin = self.origin
        assert origin
        stated = origin.specs if any(kind != "forward" for kind, _ in self.steps) else []
        kinds = tuple((dtype.name, len(shape)) for shape, dtype in stated)
        integers = [*(extent for shape, _ in stated for extent in shape), *self.batch_sizes, *origin.integers]
        return str(origin.text._replace(steps=self.steps, kinds=kinds)), integers, origin.reals or None


def follow(origin: Origin, call: Call) -> list[Recipe]:
    """The recipe of the origin's own call, and the one after each of its text's steps."""
    chain, sizes = [Recipe(call, origin)], iter(origin.batch_sizes)
    for kind, marks in origin.text.steps:
        last = chain[-1]
        chain.append(last.batched(marks, next(sizes)) if kind == "batched" else getattr(last, kind)(marks))
    return chain
