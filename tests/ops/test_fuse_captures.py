"""A number that a fused function reads from outside its arguments is never stale."""

import builtins
import dataclasses
import enum
import functools
import gc
import itertools
import math
import os
import sys
import threading
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import dlbridge as db
from dlbridge.kernels.cuda import compiler

ONE = np.ones(1, np.float32)
SCALE = 1.0
this_module = sys.modules[__name__]


def helper(x):
    return x * SCALE


fused_helper = db.fuse(helper)


def imports_inside(x):
    import test_fuse_captures

    return x * test_fuse_captures.SCALE


class Settings:
    @property
    def scale(self):
        return SCALE + 0.0

    def apply(self, x):
        return x * self.scale

    def __call__(self, x):
        return self.apply(x)


settings = Settings()
HELPERS = {"scale": [helper]}
# Whether the function is known to be unchanged, and so is not traced again at each call.
READERS = {
    "global": (helper, True),
    "helper": (lambda x: helper(x), True),
    "fused helper": (lambda x: fused_helper(x), True),
    "nested code": (lambda x: next(x * SCALE for _ in range(1)), True),
    "module attribute": (lambda x: x * this_module.SCALE, True),
    "property": (lambda x: x * settings.scale, True),
    "method": (lambda x: settings.apply(x), True),
    "bound method": (settings.apply, True),
    "helper in a container": (lambda x: HELPERS["scale"][0](x), True),
    "partial": (functools.partial(helper), True),
    "callable object": (lambda x: settings(x), False),
    "getattr": (lambda x: x * getattr(this_module, "scale".upper()), False),
    "globals": (lambda x: x * globals()["SCALE"], False),
    "import": (imports_inside, False),
}


@pytest.mark.parametrize("name", READERS)
def test_a_changed_global_is_seen(name, monkeypatch):
    function, is_watched = READERS[name]
    op = db.fuse(function)
    for scale in (2.0, 3.0, 3.0, 0.0, -0.0):
        monkeypatch.setattr(this_module, "SCALE", scale)
        assert op(ONE).tobytes() == function(ONE).tobytes() if name != "fused helper" else op(ONE) == scale
    with db.trace() as events:
        op(ONE)
    assert [event.kind for event in events] == ["trace"] * (not is_watched) + ["launch"]


def test_closures_containers_attributes_and_array_elements():
    number, values, table, holder, array = 0, [0], {"a": {"b": 0}}, types.SimpleNamespace(n=0), np.zeros(1)
    ops = [
        db.fuse(lambda x: x * number),
        db.fuse(lambda x: x * values[0]),
        db.fuse(lambda x: x * table.get("a")["b"]),
        db.fuse(lambda x: x * holder.n),
        db.fuse(lambda x: x * array[0]),
        db.fuse(lambda x: x * array.item()),
    ]
    for number in (1, 2, 3):
        values[0] = table["a"]["b"] = holder.n = array[0] = number
        assert [op(ONE).item() for op in ops] == [number] * len(ops)


def test_state_that_the_function_changes_or_gets_from_outside(monkeypatch):
    counter, step = itertools.count(1), 0

    def stepping(x):
        nonlocal step
        step += 1
        return x * step

    ops = list(map(db.fuse, (stepping, lambda x: x * next(counter), lambda x: x * int(os.environ["FACTOR"]))))
    for number in (1, 2, 3):
        monkeypatch.setenv("FACTOR", str(number))
        assert [op(ONE).item() for op in ops] == [number] * len(ops)


def test_a_mutable_static_argument():
    op, holder = db.fuse(lambda x, holder: x * holder.n, static="holder"), Settings()
    for holder.n in (1, 2):
        assert op(ONE, holder) == holder.n


def test_a_changed_number_is_not_a_new_kernel(cuda, monkeypatch):
    sources, load = set(), compiler.load_kernel
    monkeypatch.setattr(
        compiler, "load_kernel", lambda source, *rest: sources.add(source) or load(source, *rest)
    )
    op, x = db.fuse(helper), cuda.cupy(ONE)
    for scale in (2.0, 3.0):
        monkeypatch.setattr(this_module, "SCALE", scale)
        assert cuda.read(op(x)) == scale
    assert len(sources) == 1


def test_the_trace_says_why_a_function_is_traced_again():
    generator = np.random.default_rng(0)
    with db.trace() as events:
        db.fuse(lambda x: x * generator.random())(ONE)
    assert "traced at every call" in events[0].reason
    assert "method" in events[0].reason


def test_an_interrupted_trace_leaves_nothing_stale():
    scale, interrupts = 1.0, types.SimpleNamespace(pending=False)

    def scaled(x):
        if interrupts.pending:
            raise KeyboardInterrupt
        return x * scale

    op, pair = db.fuse(scaled), np.ones(2, np.float32)
    assert op(ONE) == op(pair)[0] == 1
    scale, interrupts.pending = 2.0, True
    with pytest.raises(KeyboardInterrupt):
        op(ONE)
    interrupts.pending = False
    assert op(pair)[0] == op(ONE) == 2


def test_a_call_during_another_threads_trace_is_not_stale():
    scale, seen = 1.0, []

    def other_thread(_):
        thread = threading.Thread(target=lambda: seen.append(op(np.ones(2, np.float32))[0]))
        thread.start()
        thread.join()

    # A trace hook runs in the middle of the trace, without being among the function's captures.
    def scaled(x):
        return x * scale

    op = db.fuse(scaled)
    op(ONE), op(np.ones(2, np.float32))
    scale = 2.0
    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: other_thread(frame) if frame.f_code is scaled.__code__ else None)
    try:
        assert op(ONE) == 2
    finally:
        sys.settrace(previous)
    assert seen == [2]


def test_a_value_that_changes_during_the_trace_and_back_is_not_kept():
    scale = 1.0

    def scaled(x):
        return x * scale

    def change(frame, *_):
        nonlocal scale
        scale = 5.0 if frame.f_code is scaled.__code__ else scale

    op, previous = db.fuse(scaled), sys.gettrace()
    sys.settrace(change)
    try:
        assert op(ONE) == 5
    finally:
        sys.settrace(previous)
    scale = 1.0
    assert op(ONE) == 1


def test_replaced_code_defaults_builtins_and_module_attributes(monkeypatch):
    def factor(by=2, *, plus=0):
        return by + plus

    op = db.fuse(lambda x: x * factor() * round(math.tau))
    assert op(ONE) == 12
    factor.__defaults__ = (3,)
    assert op(ONE) == 18
    factor.__kwdefaults__["plus"] = 1
    assert op(ONE) == 24
    factor.__code__ = (lambda by=0, *, plus=0: by * plus * 10).__code__
    assert op(ONE) == 180
    monkeypatch.setattr(math, "tau", 1.0)
    assert op(ONE) == 30
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "round", lambda _: 2)
        assert op(ONE) == 60
    monkeypatch.setattr(this_module, "round", lambda _: 3, raising=False)
    assert op(ONE) == 90


class Pair(NamedTuple):
    first: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object


@dataclasses.dataclass
class Mutable:
    first: object


HOLDERS = {
    "bare": (lambda value: value, lambda held: held),
    "tuple": (lambda value: ((value,),), lambda held: held[0][0]),
    "list": (lambda value: [value], lambda held: held[0]),
    "dict": (lambda value: {"k": value}, lambda held: held["k"]),
    "frozenset": (lambda value: frozenset([value]), lambda held: max(held)),
    "slice": (slice, lambda held: held.stop),
    **{kind.__name__: (kind, lambda held: held.first) for kind in (Pair, Frozen, Mutable)},
}


@pytest.mark.parametrize("name", HOLDERS)
def test_static_values_that_are_equal_but_not_alike_get_a_plan_each(name):
    hold, take = HOLDERS[name]
    traces = []

    def function(x, held):
        traces.append(held)
        return x * take(held)

    op, x = db.fuse(function, static="held"), np.ones(1, np.int8)
    values = [0.0, -0.0, 0, False, 2, 2.0, np.float32(0.0), np.float32(-0.0), math.nan]
    for value in values * 2:
        result, wanted = op(x, hold(value)), db.multiply(x, value)
        assert (result.dtype, result.tobytes()) == (wanted.dtype, wanted.tobytes()), value
    assert [type(each) for each in traces] == [type(hold(value)) for value in values]


def test_a_static_container_is_followed_through_its_changes():
    op = db.fuse(lambda x, scales: x * scales[0], static="scales")
    first, second = [1], [1]
    assert op(ONE, first) == op(ONE, second) == 1
    second[0] = 2
    assert op(ONE, second) == 2
    first[0] = 3
    assert [op(ONE, each).item() for each in (first, [1], second)] == [3, 1, 2]


def test_static_functions_are_dropped_with_their_plans():
    op = db.fuse(lambda x, then: then(x), static="then")
    functions = weakref.WeakSet()
    for _ in range(1500):
        functions.add(function := lambda x: x + 1)
        op(ONE, function)
    gc.collect()
    assert len(functions) <= 1024


@dataclasses.dataclass
class WithExtra:
    first: object


class Described:
    dtype = np.dtype("float32")


class Mode(enum.Enum):
    FAST = 1


class Row(tuple):
    pass


@pytest.mark.parametrize("holder", [WithExtra(1), Described, Mode.FAST, Row()], ids=repr)
def test_attributes_beyond_a_static_values_fields(holder, monkeypatch):
    op = db.fuse(lambda x, holder: x * holder.extra, static="holder")
    for number in (2, 3):
        monkeypatch.setattr(holder, "extra", number, raising=False)
        assert op(ONE, holder) == number


def test_equal_records_with_other_extra_attributes():
    op, first, second = (
        db.fuse(lambda x, holder: x * holder.extra, static="holder"),
        WithExtra(1),
        WithExtra(1),
    )
    first.extra, second.extra = 2, 3
    assert [op(ONE, each).item() for each in (first, second, first)] == [2, 3, 2]


@pytest.mark.parametrize("value", [Mode.FAST, Frozen(1), Pair(1), np.float32, range(3)], ids=repr)
def test_ordinary_static_values_are_traced_once(value):
    traces = []
    op = db.fuse(lambda x, value: traces.append(value) or x, static="value")
    op(ONE, value), op(ONE, value)
    assert traces == [value]
