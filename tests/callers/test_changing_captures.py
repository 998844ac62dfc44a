"""A JAX layer is jitted, and yet gives what JAX gives when something that it reads has changed."""

import collections
import contextvars
import dataclasses
import functools
import operator
import os
import queue
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from jax_transforms import jax, jnp

import dlbridge as db

WAYS = {}
FACTOR = 1.0


class Settings:
    factor = 1.0


class Base:
    def __call__(self, x):
        return x * self.factor


class Child(Base):
    def __call__(self, x):
        return super().__call__(x)


class Items(dict):
    __getattr__ = dict.__getitem__


def way(make):
    """`make(settings)` gives a function that reads `settings.factor`."""
    WAYS[make.__name__] = make


@way
def custom_vjp(settings):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-settings.factor * g,))
    return lambda x: reverse(x)


@way
def custom_jvp(settings):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda primals, tangents: (primals[0], tangents[0] * settings.factor))
    return function


@way
def constructor(settings):
    class Block:
        def __init__(self):
            self.scale = settings.factor

    return lambda x: x * Block().scale


@way
def default_factory(settings):
    @dataclasses.dataclass
    class Block:
        scale: float = dataclasses.field(default_factory=lambda: settings.factor)

    return lambda x: x * Block().scale


@way
def special_method(settings):
    number = type("Number", (), {"__float__": lambda _: settings.factor, "__module__": __name__})()
    return lambda x: x * float(number)


@way
def keywords(settings):
    return lambda x: (lambda x, factor: x * factor)(x, **vars(settings))


@way
def computed_name(settings):
    return lambda x: x * getattr(settings, "FACTOR".lower())


@way
def getter(settings):
    get = operator.attrgetter("factor")
    return lambda x: x * get(settings)


@way
def cached(settings):
    held = [settings]
    get = functools.lru_cache(lambda: held.pop())
    get()
    return lambda x: x * get().factor


@way
def weak(settings):
    reference = weakref.ref(settings)
    return lambda x: x * reference().factor


@way
def jaxs_partial(settings):
    return jax.tree_util.Partial(lambda x: x * settings.factor)


@way
def in_an_ordered_dict(settings):
    layers = collections.OrderedDict(first=settings)
    return lambda x: x * layers["first"].factor


def check(function, change):
    layer = db.wrap(function, "jax")
    for factor in (2.0, 3.0, 3.0, 2.0):
        change(factor)
        x = torch.ones((), requires_grad=True)
        y = layer(x)
        expected = jax.value_and_grad(function)(jnp.ones(()))
        assert (y.item(), torch.autograd.grad(y, x)[0].item()) == expected
    assert any(call.flat.is_compiled for call in layer.calls.values())


@pytest.mark.parametrize("name", WAYS)
def test_ways_to_an_attribute(name):
    settings = Settings()
    check(WAYS[name](settings), functools.partial(setattr, settings, "factor"))


def test_a_base_classs_method():
    child = Child()
    check(child, functools.partial(setattr, child, "factor"))
    check(child.__call__, functools.partial(setattr, child, "factor"))


@pytest.mark.parametrize(
    "kind", [collections.OrderedDict, collections.Counter, collections.UserDict, collections.ChainMap, Items]
)
def test_items_of_a_mapping(kind):
    items = kind()
    change, get, values = functools.partial(items.__setitem__, "factor"), items.get, items.values()
    view = types.MappingProxyType(items)
    check(lambda x: x * items["factor"], change)
    check(lambda x: x * view["factor"], change)
    check(lambda x: x * get("factor"), change)
    check(lambda x: x * sum(values), change)


@pytest.mark.parametrize("kind", [collections.deque, collections.UserList, np.array, torch.tensor])
def test_items_of_a_sequence(kind):
    items = kind([0.0])
    check(lambda x: x * float(items[0]), functools.partial(items.__setitem__, 0))


def test_state_of_the_thread_and_the_process(monkeypatch):
    variable, local = contextvars.ContextVar("factor"), threading.local()
    check(lambda x: x * contextvars.ContextVar.get(variable), variable.set)
    check(lambda x: x * vars(local)["factor"], functools.partial(setattr, local, "factor"))
    check(lambda x: x * float(os.environ["FACTOR"]), lambda value: monkeypatch.setenv("FACTOR", str(value)))


def test_variables_of_a_module(monkeypatch):
    def importing(x):
        from test_changing_captures import FACTOR

        return x * FACTOR

    change = functools.partial(monkeypatch.setattr, sys.modules[__name__], "FACTOR")
    check(importing, change)
    check(lambda x: x * globals()["FACTOR"], change)


def test_what_only_a_constructor_names_costs_no_trace():
    class Trainer(Base):
        def __init__(self):
            self.factor, self.step = 2.0, 0

    trainer, x = Trainer(), torch.ones((), requires_grad=True)
    layer = db.wrap(trainer, "jax")
    layer(x)
    trainer.step += 1
    assert [call.is_current() for call in layer.calls.values()] == [True]


def steps(function, count):
    layer, x = db.wrap(function, "jax"), torch.ones((), requires_grad=True)
    results = [layer(x) for _ in range(count)]
    torch.autograd.backward(results)
    return [each.item() for each in results]


def test_state_inside_a_packages_object():
    norm = torch.nn.Sequential(torch.nn.LayerNorm(1))

    def scale(x, layers):
        return x * layers[0].eps

    check(lambda x: scale(x, norm), functools.partial(setattr, norm[0], "eps"))


def test_a_method_that_calls_itself():
    class Power:
        def of(self, x, exponent=3):
            return self.of(x, exponent - 1) * x * self.factor if exponent else 1.0

    power = Power()
    check(power.of, functools.partial(setattr, power, "factor"))


def test_objects_without_end():
    class Chain:
        following = property(lambda self: Chain())

        def scale(self, x, count):
            return self.following.scale(x * 2, count - 1) if count else x

    chain = Chain()
    assert steps(lambda x: chain.scale(x, 3), 2) == [8, 8]


def test_a_transpose_or_a_tree_is_no_change():
    weights, table, tree = jnp.ones((2, 3)), np.ones((2, 3), "float32"), jax.tree.structure([0])
    check(lambda x: tree.unflatten([x])[0] * (weights.T + table.T).sum(), table.fill)


def test_draws_that_start_alike_are_not_frozen():
    waiting, loader = queue.Queue(), torch.utils.data.DataLoader(torch.arange(2.0), shuffle=True)
    for each in (1, 1, 1, 2):
        waiting.put(each)
    assert steps(lambda x: x * waiting.get_nowait(), 4) == [1, 1, 1, 2]
    for seed in range(4):
        torch.manual_seed(seed)
        assert set(steps(lambda x: x * next(iter(loader)).item(), 20)) == {0, 1}
        assert set(steps(lambda x: x * torch.randint(2, ()).item(), 20)) == {0, 1}


def test_a_history_gets_one_value_for_each_step():
    appended, called_back = [], []
    steps(lambda x: appended.append(jax.lax.stop_gradient(x)) or x * x, 3)
    steps(lambda x: jax.debug.callback(called_back.append, x) or x * x, 3)
    jax.effects_barrier()
    assert list(map(float, appended)) == list(map(float, called_back)) == [1, 1, 1]


def test_a_value_that_keeps_changing_is_seldom_compiled():
    state, x = {"step": 0}, torch.ones((), requires_grad=True)
    layer, compiled = db.wrap(lambda x: x * state["step"], "jax"), []
    for step in range(40):
        state["step"] = step
        assert torch.autograd.grad(layer(x), x)[0] == step
        compiled += layer.calls.values()
    assert len(set(compiled)) == 9
    for _ in range(100):
        assert layer(x) == 39
    (call,) = layer.calls.values()
    assert call.is_current() and call.flat.is_compiled


@pytest.mark.parametrize("look_up", [dict.get, dict.__getitem__])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_dict_whose_attributes_are_its_items(look_up, requires_grad):
    kind = type("Dotted", (dict,), {"__getattr__": look_up, "__module__": __name__})
    settings, x = kind(factor=2.0), torch.ones(2, requires_grad=requires_grad)
    results = [
        db.wrap(lambda x: x * settings.factor, "jax")(x),
        db.wrap(lambda x, given: x * given.factor, "jax")(x, settings),
        db.wrap(lambda batch: batch.x * 2, "jax")(kind(x=x)),
        db.wrap(lambda x: kind(y=x * 2), "jax")(x).y,
        db.wrap(lambda batch: batch.x * 2, "numpy")(kind(x=x.detach())),
        db.fuse(lambda x: x * settings.factor)(x),
    ]
    for result in results:
        torch.testing.assert_close(result, x * 2)
