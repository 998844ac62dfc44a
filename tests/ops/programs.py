"""Small random programs, as source that runs with dlbridge's ops or with torch's own in their place."""

import itertools
import math
import random
import types
from typing import NamedTuple

import numpy as np
import torch

import dlbridge as db

F = torch.nn.functional


def _reduction(function):
    def reduce(x, axis=None, keepdims=False, **keywords):
        axes = tuple(range(x.ndim)) if axis is None else axis
        return function(x, dim=axes, keepdim=keepdims, **keywords)

    return reduce


IN_TORCH = types.SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in "add subtract multiply divide maximum minimum atan2 hypot logaddexp tanh sin cos exp "  # noqa: SIM905
        "sigmoid relu abs square negative sqrt rsqrt erf log1p where clip matmul broadcast_to stack".split()
    },
    **{name: _reduction(getattr(torch, name)) for name in ("sum", "mean", "var", "std", "logsumexp")},
    max=_reduction(torch.amax),
    min=_reduction(torch.amin),
    gelu=F.gelu,
    copy=torch.clone,
    concat=torch.cat,
    softmax=lambda x, axis: torch.softmax(x, axis),
    log_softmax=lambda x, axis: torch.log_softmax(x, axis),
    astype=lambda x, dtype, copy=True: x.to(dtype, copy=copy),
    permute_dims=torch.permute,
    split=lambda x, sections, axis: torch.chunk(x, sections, axis),
    cross_entropy=F.cross_entropy,
)

_UNARY = [
    *(f"xp.{name}({{0}})" for name in "tanh sin cos sigmoid relu gelu abs negative erf copy".split()),  # noqa: SIM905
    "xp.exp(xp.tanh({0}))",
    "xp.sqrt(1 + xp.square({0}))",
    "xp.rsqrt({0} * {0} + 0.5)",
    "xp.log1p(abs({0}))",
    "xp.clip({0}, -0.4, 0.7)",
    "-{0}",
    "xp.tanh({0}) ** 2",
    "{0} * s",
    "(1 - s * s) / 2 + {0}",
    "{0} / (n + 0.5) - n // 2",
    "3 - {0}",
    "xp.astype({0} > 0.1, torch.float64) * {0}",
]
_BINARY = [
    *(f"xp.{name}({{0}}, {{1}})" for name in ("add", "subtract", "multiply", "logaddexp")),
    "xp.maximum({0}, {1} + 0.01)",
    "xp.atan2({0}, 2 + xp.sin({1}))",
    "{0} + {1}",
    "{0} - {1} * s",
    "{0} * {1}",
    "{0} / (1 + {1} * {1})",
    "xp.where({0} > {1} + 0.01, {0}, s * {1})",
]
_IN_PLACE = [
    "{0} += {1}",
    "{0} -= {1}",
    "{0} *= xp.cos({1})",
    "{0} /= 2 + xp.sin({1})",
    "{0} *= s",
    "{0} += n",
]
_SHAPES = [(4, 6), (6, 6), (2, 4, 6), (3, 1, 8), (5, 36)]


def reshape(x, shape):
    return x.reshape(shape)


def reshape_a_copy(x, shape):
    """A Tensor refuses where the others copy."""
    return db.copy(x, layout="C").reshape(shape)


def _as_torch(x):
    return x if isinstance(x, torch.Tensor) else db.to_torch(x, allow_readonly=True)


# A view of what needs no gradient is a Tensor, on which torch's own operators are not the same.
FOR_TORCH = types.SimpleNamespace(
    **{name: getattr(db, name) for name in db.ops()},
    permute_dims=lambda *arguments: _as_torch(db.permute_dims(*arguments)),
    broadcast_to=lambda *arguments: _as_torch(db.broadcast_to(*arguments)),
    split=lambda *arguments: [_as_torch(part) for part in db.split(*arguments)],
)


class Program(NamedTuple):
    source: str
    arrays: list  # float64, and then the labels
    numbers: tuple = (0.7, 3)

    def function(self, xp=db, reshape=reshape):
        scope = {"xp": xp, "torch": torch, "reshape": reshape}
        exec(self.source, scope)
        return scope["program"]

    def __repr__(self):
        return self.source


class _Writer:
    """Runs each line in torch as it is written, to know the shapes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        shape, values = self.random.choice(_SHAPES), np.random.default_rng(seed)
        self.arrays = [values.normal(size=each) for each in (shape, shape, shape[-1:], (shape[-1], 4))]
        if seed % 3 == 0:
            self.arrays[1] = np.asfortranarray(self.arrays[1])
        self.arrays.append(values.integers(0, 3, shape[0]))
        self.scope = dict(zip(["a", "b", "c", "w", "labels"], map(torch.tensor, self.arrays), strict=True))
        self.scope |= {"xp": IN_TORCH, "torch": torch, "reshape": reshape, "s": 0.7, "n": 3}
        self.names, self.lines, self.numbers = ["a", "b", "c"], [], itertools.count()
        self.changeable = {}  # the names of values that may be changed in place, each with its other names

    def shape(self, name):
        return tuple(self.scope[name].shape)

    def pick(self, fits=lambda shape: True, among=None):
        """Recent values are likelier, which makes chains. IndexError if none fits."""
        names = [name for name in (self.names if among is None else among) if fits(self.shape(name))]
        return self.random.choice(names[-2:] if self.random.random() < 0.6 else names)

    def run(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def assign(self, expression, view_of=None):
        name = f"v{next(self.numbers)}"
        self.run(f"{name} = {expression}")
        self.names.append(name)
        if view_of is None:
            self.changeable[name] = {name}
        for each in self.changeable.get(view_of, ()):
            del self.changeable[each]
        return name

    def unary(self):
        self.assign(self.random.choice(_UNARY).format(self.pick()))

    def binary(self):
        first = self.pick()
        second = self.pick(lambda shape: _broadcast(shape, self.shape(first)) is not None)
        self.assign(self.random.choice(_BINARY).format(*self.random.sample([first, second], 2)))

    def in_place(self):
        target = self.pick(among=self.changeable)
        other = self.pick(lambda shape: _broadcast(shape, self.shape(target)) == self.shape(target))
        self.run(self.random.choice(_IN_PLACE).format(target, f"({other} * 1)"))

    def second_name(self):
        first = self.pick(among=self.changeable)
        name = self.assign(self.random.choice(["{0}", "xp.astype({0}, {0}.dtype, copy=False)"]).format(first))
        self.changeable[name] = self.changeable[first]
        self.changeable[name].add(name)

    def axis_of(self, name):
        rank = len(self.shape(name))
        return self.random.choice([-1, -1, self.random.randrange(rank)])

    def reduction(self):
        x = self.pick(len)
        axis = self.random.choice([self.axis_of(x)] * 4 + [None, tuple(range(len(self.shape(x))))[-2:]])
        name, more = self.random.choice(
            [*((each, "") for each in ("sum", "mean", "max", "min", "logsumexp")), ("var", ", correction=0")]
        )
        keepdims = self.random.random() < 0.7
        total = self.assign(f"xp.{name}({x}, axis={axis}, keepdims={keepdims}{more})")
        if keepdims:
            self.assign(self.random.choice(_BINARY).format(x, total))

    def softmax(self):
        x = self.pick(len)
        self.assign(f"xp.{self.random.choice(['softmax', 'log_softmax'])}({x}, axis={self.axis_of(x)})")

    def matmul(self):
        x = self.pick(lambda shape: shape[-1:] == self.shape("w")[:1])
        self.assign(self.random.choice(["xp.matmul({0}, w)", "({0} @ w) @ w.T"]).format(x))

    def loss(self):
        x = self.pick(lambda shape: len(shape) == 2 and shape[0] == self.shape("labels")[0] and shape[1] > 2)
        options = self.random.choice(["", "reduction='none'", "reduction='sum', ignore_index=1"])
        self.assign(f"xp.cross_entropy({x}, labels, {options})")

    def view(self):
        x = self.pick(len)
        shape = self.shape(x)
        order = self.random.sample(range(len(shape)), len(shape))
        choices = ["{0}[..., None]", "{0}[None]", "{0}[-1]", "{0}[..., ::2]", "{0}[..., 0]"]
        choices += [f"xp.permute_dims({{0}}, {order})", f"xp.broadcast_to({{0}}, {(2, *shape)})"]
        choices += [f"reshape({{0}}, {each})" for each in ((-1,), shape[::-1])]
        choices += ["{0}[1:]"] * (shape[0] > 1) + ["{0}.T"] * (len(shape) == 2)
        choices += ["xp.split({0}, 2, -1)[1]"] * (shape[-1] % 2 == 0)
        self.assign(self.random.choice(choices).format(x), x)

    def join(self):
        first = self.pick(lambda shape: shape and math.prod(shape) < 500)
        second = self.pick(lambda shape: shape == self.shape(first))
        name = self.random.choice(["concat", "stack"])
        self.assign(f"xp.{name}([{first}, {second}, {first}], axis={self.axis_of(first)})")


def _broadcast(first, second):
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        return None


_WEIGHTS = {
    _Writer.unary: 4,
    _Writer.binary: 5,
    _Writer.in_place: 4,
    _Writer.second_name: 2,
    _Writer.reduction: 4,
    _Writer.softmax: 1,
    _Writer.matmul: 1,
    _Writer.loss: 1,
    _Writer.view: 3,
    _Writer.join: 1,
}


def generate(seed, in_place=True, steps=10):
    writer, weights = _Writer(seed), _WEIGHTS if in_place else _WEIGHTS | {_Writer.in_place: 0}
    while len(writer.lines) < steps:
        try:
            writer.random.choices(list(weights), list(weights.values()))[0](writer)
        except IndexError:  # no value suits that step
            continue
    results = [writer.names[-1], *writer.random.choices(writer.names, k=writer.random.randrange(3))]
    body = "".join(f"    {line}\n" for line in [*writer.lines, f"return ({', '.join(results)},)"])
    return Program(f"def program(a, b, c, w, labels, s, n):\n{body}", writer.arrays)
