"""What a container has beside its items reaches a traced function as it is at each call."""

import collections
import dataclasses
import types

import pytest
import torch

import dlbridge as db
from dlbridge.registry import release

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
    with pytest.raises(RecursionError, match=r"maximum recursion|Stack overflow"):
        db.to_numpy(first)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(lambda *args: function(*args), backend="aot_eager", **options)


needs_objects_in_graphs = pytest.mark.skipif(
    release(torch.__version__) < [2, 13], reason="an older Dynamo cannot look into objects"
)


@needs_objects_in_graphs
@pytest.mark.parametrize("framework", ["numpy", "jax"])
def test_settings_that_change_between_compiled_calls(make, framework):
    promise = {"result": lambda x, _: x} if framework == "numpy" else {}
    scaled = compiled(db.wrap(lambda x, settings: x * settings.scale, framework, **promise), fullgraph=True)
    settings = make(0)
    for settings.scale in (2.0, 3.0, 4.0):
        x = torch.ones(1, requires_grad=framework == "jax")
        y = scaled(x, settings)
        assert y.item() == settings.scale
        if x.requires_grad:
            assert torch.autograd.grad(y, x)[0].item() == settings.scale


@needs_objects_in_graphs
def test_a_compiled_backward_pass_has_the_settings_of_its_call(make):
    scaled = compiled(db.wrap(lambda x, settings: x * settings.scale, "jax"), fullgraph=True)
    settings, x, total = make(0), leaf(), 0
    for settings.scale in (2.0, 3.0):
        total = total + scaled(x, settings)
    settings.scale = 100.0
    if isinstance(settings, collections.UserDict):  # with no array, it is passed as it is
        with pytest.raises(RuntimeError, match="gives other results now"):
            total.backward()
    else:
        total.backward()
        assert x.grad.item() == 5


@needs_objects_in_graphs
def test_attributes_reach_a_compiled_call(make):
    scaled = compiled(db.wrap(lambda batch: batch[0] * getattr(batch, "scale", 1.0), "jax"))
    batch = make(torch.ones(1))
    assert scaled(batch).item() == 1
    for batch.scale in (2.0, 3.0):
        assert scaled(batch).item() == batch.scale


def test_a_compiled_call_returns_a_dict_whose_attributes_are_its_keys():
    class Attributes(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    assert compiled(db.wrap(lambda x: Attributes(y=x * 2), "jax"))(torch.ones(1)).y.item() == 2


def counting(batch):
    batch.calls += 1
    batch.last = batch[0] * batch.calls
    return batch.last


def test_changed_attributes_reach_the_caller(make):
    batch = make(torch.ones(1), calls=0)
    assert [db.wrap(counting, "numpy")(batch).item() for _ in range(3)] == [1, 2, 3]
    assert (batch.calls, type(batch.last), batch.last.item()) == (3, torch.Tensor, 3)
    db.wrap(lambda batch: delattr(batch, "calls"), "numpy")(batch)
    assert not hasattr(batch, "calls")


def test_changed_attributes_are_refused_with_a_gradient(make):
    with pytest.raises(RuntimeError, match="changed a list"):
        db.wrap(counting, "jax")(make(leaf(), calls=0))


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, collections.UserDict, list])
def test_a_classs_own_setter_runs_once(base):
    class Doubling(base):
        def __setitem__(self, key, value):
            super().__setitem__(key, value * 2)
            self.keys_set.append(key)

    def step(batch):
        batch[0] = batch[0] + 1

    def after(step):
        batch = Doubling.__new__(Doubling)
        batch.keys_set = []
        batch.__init__([torch.ones(1)] if base is list else {0: torch.ones(1)})
        step(batch)
        return type(batch[0]), batch[0].item(), len(batch), batch.keys_set

    assert after(db.wrap(step, "numpy")) == after(step)


def test_a_results_attribute_cannot_keep_a_traced_array(make):
    with pytest.raises(RuntimeError, match="attribute '_norm'"):
        db.wrap(lambda x: make(x * 2, _norm=x.sum()), "jax")(leaf())


def test_results_do_not_share_their_attributes(make):
    layer = db.wrap(lambda x: make(x * 2, notes=[]), "jax")
    layer(leaf()).notes.append("seen")
    assert layer(leaf()).notes == []


def test_a_defaultdicts_subclass_keeps_its_attributes():
    batch = type("Batch", (collections.defaultdict,), {})(list, x=torch.ones(1))
    batch.scale = 2
    converted = db.to_numpy(batch)
    assert (type(converted), converted.scale, converted["new"]) == (type(batch), 2, [])
