"""A number that a fused function reads from outside its arguments is never stale."""

import functools
import itertools
import os
import sys
import types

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
    assert op.definition.captures.unchanged() == is_watched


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
