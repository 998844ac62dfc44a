"""What a container has beside its items reaches a traced function as it is at each call."""

import collections
import dataclasses
import types

import pytest
import torch

import dlbridge as db

jax = pytest.importorskip("jax")


@dataclasses.dataclass
class Record:
    x: object

    def __getitem__(self, _):
        return self.x


@pytest.fixture(params=[Record, dict, collections.OrderedDict, collections.UserDict, list, tuple])
def make(request):
    kind = Record if request.param is Record else type("Items", (request.param,), {})

    def make(x, **attributes):
        batch = kind(x if kind is Record else {0: x} if hasattr(kind, "keys") else [x])
        vars(batch).update(attributes)
        return batch

    return make


def leaf(value=1.0):
    return torch.full((1,), value, requires_grad=True)


@pytest.mark.parametrize("name", ["scale", "_scale"])
def test_a_number_that_differs(make, name):
    def scaled(batch):
        return batch[0] * getattr(batch, name)

    layer, inside_jax = db.wrap(scaled, "jax"), db.wrap(scaled, "torch")
    for scale in (2.0, 3.0, 2.0):
        assert layer(make(leaf(), **{name: scale})).item() == scale
        jitted = jax.jit(lambda x, scale=scale: inside_jax(make(x, **{name: scale})))
        assert jitted(jax.numpy.ones(1)).item() == scale


def test_an_object_that_is_changed_between_calls(make):
    layer = db.wrap(lambda batch: batch[0] * batch._settings.scale, "jax")
    settings = type("Settings", (), {})()
    for settings.scale in (2.0, 3.0):
        assert layer(make(leaf(), _settings=settings)).item() == settings.scale


def test_a_list_that_is_changed_after_its_call():
    inside_jax = db.wrap(lambda batch: batch.x * batch.scales[0], "torch")

    def call(scales):
        def run(x):
            batch = Record(x)
            batch.scales = scales
            return inside_jax(batch)

        return jax.jit(run)(jax.numpy.ones(1)).item()

    scales = [2.0]
    assert call(scales) == 2
    scales[0] = 3.0
    assert (call(scales), call([2.0])) == (3, 2)


def test_an_attribute_that_holds_an_item_has_each_calls_array_and_gradient(make):
    layer = db.wrap(lambda batch: batch.alias**2, "jax")
    for value in (2.0, 3.0):
        x = leaf(value)
        layer(make(x, alias=x)).backward()
        assert x.grad.item() == 2 * value


def test_equal_attributes_need_no_new_trace(make, monkeypatch):
    counter = types.SimpleNamespace(jits=0)
    jit = jax.jit

    def counting(function):
        counter.jits += 1
        return jit(function)

    monkeypatch.setattr(jax, "jit", counting)
    layer = db.wrap(lambda batch: batch[0] * 2, "jax")
    counts = []
    for _ in range(3):
        layer(make(leaf(), _metadata={"": {"version": 1}}))
        counts.append(counter.jits)
    assert counts[0] == counts[2] > 0


def test_a_result_tuples_methods_still_work():
    ttest = pytest.importorskip("scipy.stats").ttest_ind
    first, second = torch.arange(9.0), torch.arange(9.0) ** 2
    expected = ttest(first.numpy(), second.numpy()).confidence_interval()
    assert db.wrap(ttest, "numpy")(first, second).confidence_interval() == pytest.approx(expected)


def test_a_change_that_the_caller_would_not_see_is_refused():
    def logging(batch):
        batch.log.append("seen")
        return batch.x * 2

    batch = Record(leaf())
    batch.log = []
    with pytest.raises(RuntimeError, match="changed a list"):
        db.wrap(logging, "jax")(batch)


def test_lists_that_are_each_others_attributes():
    class Node(list):
        pass

    x, first, second = leaf(), Node(), Node()
    first.next, second.next = second, first
    assert db.wrap(lambda x, _: x * 2, "jax")(x, first).item() == 2
    first[:] = second[:] = [x.detach()]
    with pytest.raises(RecursionError, match="maximum recursion"):
        db.to_numpy(first)
