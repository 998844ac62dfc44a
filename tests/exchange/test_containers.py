"""Conversions of batches, state dicts and other nested containers."""

import collections
import dataclasses
import types
import weakref

import numpy as np
import pytest
import torch

import dlbridge as db
from dlbridge.containers import arrays_in, holds_foreign_arrays
from dlbridge.interop.structures import taken_apart

Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    images: object
    name: str = "train"
    count: int = dataclasses.field(init=False, default=3)


class Store(collections.abc.MutableMapping):
    """A shallow copy of it would share `items_`."""

    def __init__(self, items):
        self.items_ = dict(items)

    def __getitem__(self, key):
        return self.items_[key]

    def __setitem__(self, key, value):
        self.items_[key] = value

    def __delitem__(self, key):
        del self.items_[key]

    def __iter__(self):
        return iter(self.items_)

    def __len__(self):
        return len(self.items_)


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


HOLDERS = {
    "dict": (lambda x: {"a": x}, "['a']"),
    "list": (lambda x: [1, x], "[1]"),
    "tuple": (lambda x: (x, None), "[0]"),
    "named tuple": (lambda x: Pair(x, 7), ".image"),
    "dataclass": (Batch, ".images"),
    "ordered dict": (lambda x: collections.OrderedDict(a=x), "['a']"),
    "default dict": (lambda x: collections.defaultdict(list, {3: x}), "[3]"),
    "frozen dict": (lambda x: Frozen(a=x), "['a']"),
    "user dict": (lambda x: collections.UserDict(a=x), "['a']"),
    "proxy": (lambda x: types.MappingProxyType({"a": x}), "['a']"),
    "mapping": (lambda x: Store({"a": x}), "['a']"),
}


def nested(seed, leaf):
    """A leaf inside a few containers, and the path to it."""
    value, path = leaf, ""
    for name in np.random.default_rng(seed).choice(list(HOLDERS), 1 + seed % 4):
        value, path = HOLDERS[name][0](value), HOLDERS[name][1] + path
    return value, path


@pytest.mark.parametrize("seed", range(60))
def test_the_structure_is_kept_and_the_memory_shared(seed):
    array = np.arange(3.0)
    x, path = nested(seed, array)
    result = db.to_torch(x)
    assert eval(f"x{path}") is array
    assert eval(f"result{path}").data_ptr() == array.ctypes.data
    assert type(result) is type(x)
    assert eval(f"back{path}", {"back": db.convert(result, like=array)}).ctypes.data == array.ctypes.data


@pytest.mark.parametrize("seed", range(30))
def test_an_error_gives_the_path(seed):
    x, path = nested(seed, np.arange(3.0)[::-1])
    with pytest.raises(BufferError) as caught:
        db.to_torch(x)
    assert str(caught.value).startswith(f"at x{path}: torch cannot share")


def test_other_values_pass_through():
    others = [
        "text",
        b"bytes",
        None,
        1.5,
        np.float32(1),
        np.array(["a.png"]),
        len,
        Batch,
        {1},
        [1, 2],
        Batch(1),
    ]
    result = db.from_dlpack([np.ones(2), *others])
    assert type(result[0]) is db.Tensor
    assert all(after is before for after, before in zip(result[1:], others, strict=True))


def test_a_container_with_nothing_to_convert_is_returned_as_it_is():
    batch = {"a": [torch.ones(2)]}
    assert db.to_torch(batch) is batch


@pytest.mark.parametrize("x", [[], [1.0, 2.0], {"a": {"b": "c"}}, Batch(None)])
def test_a_container_with_no_array_is_refused(x):
    with pytest.raises(TypeError, match="holds no array"):
        db.to_torch(x)


def test_a_file_becomes_a_dict(tmp_path):
    np.savez(tmp_path / "saved.npz", **{name: np.full(3, ord(name)) for name in "abcdef"})
    with np.load(tmp_path / "saved.npz") as saved:
        result = db.to_torch(saved, copy=True)
    assert {name: each.tolist() for name, each in result.items()} == {
        name: [ord(name)] * 3 for name in "abcdef"
    }


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def test_a_state_dict_loads_again_with_its_metadata():
    model, other = tied_model(), tied_model()
    state = model.state_dict()
    back = db.to_torch(db.to_numpy(state))
    assert back._metadata == state._metadata
    other.load_state_dict(back)
    assert torch.equal(other[0].weight, model[0].weight)


def test_a_state_dict_reaches_a_32_bit_jax_with_only_its_integers_copied():
    jax = pytest.importorskip("jax")
    state = tied_model().state_dict()
    with jax.enable_x64(False):
        with pytest.raises(BufferError, match=r"at x\['1.num_batches_tracked'\]: JAX would narrow"):
            db.to_jax(state)
        with db.trace() as events:
            result = db.to_jax(state, dtype={"int64": "int32"}, copy=None)
    assert [event.nbytes for event in events if event.kind == "copy"] == [4]
    assert result["1.num_batches_tracked"].dtype == "int32"
    assert result["0.weight"].unsafe_buffer_pointer() == state["0.weight"].data_ptr()


@pytest.mark.parametrize("keywords", [{}, {"copy": True}, {"dtype": {"float32": "float16"}, "copy": None}])
def test_tied_weights_stay_tied(keywords):
    result = db.to_numpy(tied_model().state_dict(), **keywords)
    assert np.shares_memory(result["0.weight"], result["2.weight"])
    assert not np.shares_memory(result["0.bias"], result["2.bias"])


def test_an_array_or_capsule_that_appears_twice_is_converted_once():
    capsule = np.ones(2).__dlpack__()
    first, (second,) = db.to_torch([capsule, [capsule]])
    assert first is second


def test_cycles_and_absurd_depth_are_refused():
    cycle = {"a": np.ones(1)}
    cycle["b"] = [Batch(cycle)]
    with pytest.raises(ValueError, match=r"at x\['b'\]\[0\].images: this dict contains itself"):
        db.to_torch(cycle)
    deep = np.ones(1)
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="nested more than 200 deep") as caught:
        db.to_torch(deep)
    assert len(str(caught.value)) < 300


def test_a_container_that_appears_twice_is_walked_once():
    doubled = np.ones(1)
    for _ in range(100):
        doubled = [doubled, doubled]
    result = db.to_torch(doubled)
    assert result[0] is result[1]


def test_a_refusal_leaves_no_array_held():
    array = np.ones(2)
    alive = weakref.ref(array)
    with pytest.raises(BufferError):
        db.to_torch([array, np.ones(2)[::-1]])
    del array
    assert alive() is None


def test_only_an_object_with_another_frameworks_arrays_is_opened_for_a_function():
    def opens(value):
        return holds_foreign_arrays("jax", value)

    tensor = torch.ones(1)
    cyclic = Store({"a": tensor})
    cyclic["b"] = cyclic
    assert arrays_in([Batch(tensor)]) == []
    assert arrays_in([Batch(np.ones(1)), cyclic], opens) == []
    assert arrays_in([Batch(tensor)], opens)[0] is tensor


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Mirroring(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class Easy(dict):
    def __init__(self, **items):
        for key, item in items.items():
            self[key] = item

    def __setitem__(self, key, item):
        super().__setitem__(key, item)
        super().__setattr__(key, item)

    __setattr__ = __setitem__


class Dotted(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass
class Output(collections.OrderedDict):
    x: object = None
    n: object = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


class FrozenMirror(Frozen, Mirroring):
    pass


class Fields(collections.abc.Mapping):
    __slots__ = ("n", "x")

    def __init__(self, x, n):
        self.x, self.n = x, n

    def __getitem__(self, key):
        return getattr(self, key)

    def __iter__(self):
        return iter("xn")

    def __len__(self):
        return 2


def refilled(x):
    structure, leaves = taken_apart(x, lambda _: True)
    return structure.filled(db.to_torch(leaves))


@pytest.mark.parametrize("convert", [db.to_torch, refilled])
@pytest.mark.parametrize("kind", [AttrDict, Mirroring, Easy, Dotted, Output, FrozenMirror, Fields])
def test_items_that_are_also_attributes(kind, convert):
    array = np.ones(2)
    x = kind(x=array, n=3)
    result = convert(x)
    assert (type(result), type(result["x"]), list(result), result.n) == (kind, torch.Tensor, ["x", "n"], 3)
    assert result.x is result["x"]
    assert x.x is x["x"] is array
    assert kind is not AttrDict or vars(result) is result


@pytest.mark.parametrize("base", [Store, Frozen, collections.UserDict])
def test_a_mapping_keeps_its_other_state(base):
    class Split(base):
        def __init__(self, items, split="train"):
            super().__init__(items)
            self.split, self.first, self.units = split, items["a"], {"a": "m"}

    array = np.ones(2)
    x = Split({"a": array}, split="test")
    result = db.to_torch(x)
    assert (type(result), result.split, result.units) == (Split, "test", {"a": "m"})
    assert type(result["a"]) is torch.Tensor
    assert result.first is result["a"]
    assert x["a"] is x.first is array


def logging_subclass(base):
    class Logging(base):
        def __setitem__(self, key, item):
            vars(self).setdefault("log", []).append(key)
            super().__setitem__(key, item)

    return Logging


@pytest.mark.parametrize("convert", [db.to_torch, refilled])
@pytest.mark.parametrize(
    "base", [dict, collections.OrderedDict, collections.defaultdict, collections.UserDict, list]
)
def test_a_class_that_notes_its_items_leaves_the_source_as_it_was(base, convert):
    x = logging_subclass(base)(*{list: [[None]], collections.defaultdict: [int]}.get(base, []))
    x[0] = array = np.ones(2)
    result = convert(x)
    assert (type(result), type(result[0]), result.log) == (type(x), torch.Tensor, [0])
    result[0] = None
    assert x.log == [0]
    assert x[0] is array
    assert base is not collections.defaultdict or result["absent"] == 0


@pytest.mark.parametrize("edit", ["b=", "c=", "del a", "del a, a=", "del b, c="])
def test_a_wrapped_function_edits_a_mapping_through_its_own_methods(edit):
    class Ordered(dict):
        def __setitem__(self, key, item):
            if key not in self:
                vars(self).setdefault("order", []).append(key)
            super().__setitem__(key, item)

        def __delitem__(self, key):
            self.order.remove(key)
            super().__delitem__(key)

    def change(mapping, ones):
        for step in edit.split(", "):
            if step.startswith("del"):
                del mapping[step[-1]]
            else:
                mapping[step[0]] = 2 * ones

    x, expected = Ordered(), {"a": np.ones(2), "b": np.ones(2)}
    x["a"], x["b"] = expected.values()
    db.wrap(change, "torch")(x, np.ones(2))
    change(expected, np.ones(2))
    assert x.order == list(x) == list(expected)
    assert all(np.array_equal(x[key], expected[key]) for key in x)


@pytest.mark.parametrize("convert", [db.to_torch, refilled])
def test_an_attribute_that_holds_a_field_follows_it(convert):
    @dataclasses.dataclass
    class Aliased:
        x: object

        def __post_init__(self):
            self.alias = self.x

    x = Aliased(np.ones(2))
    result = convert(x)
    assert type(result.x) is torch.Tensor
    assert result.alias is result.x
    assert type(x.alias) is np.ndarray


def test_one_view_in_two_frameworks_is_copied_once():
    weight = torch.ones(4)
    first, second = db.to_torch([weight, weight.numpy()], copy=True)
    assert first.data_ptr() == second.data_ptr() != weight.data_ptr()


def test_a_mapping_with_a_hidden_store_becomes_a_dict():
    class Lowered(Store):
        def __getitem__(self, key):
            return self.items_[key.lower()]

        def __iter__(self):
            return map(str.upper, self.items_)

    result = db.to_torch(Lowered({"a": np.ones(1)}))
    assert (type(result), type(result["A"])) == (dict, torch.Tensor)


def test_a_mapping_of_dtypes_applies_to_swapped_bytes():
    cast = db.to_numpy(np.array([1, 2], ">i8"), dtype={"int64": "int32"}, copy=None)
    assert (cast.dtype, cast.tolist()) == (np.int32, [1, 2])


def test_each_share_is_traced():
    with db.trace() as events:
        db.from_dlpack([np.ones(1), np.ones(2)])
    assert [event.kind for event in events] == ["share"] * 2
