"""A Tensor over torch's memory shares its version counter, leaves it movable, and follows a move."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import dlbridge as db
from dlbridge.interop.torch.moves import CAN_SWAP


def in_inference_mode(x):
    with torch.inference_mode():
        return db.to_torch(db.from_dlpack(x))


ALIASES = {
    "to_torch": lambda x: db.to_torch(db.from_dlpack(x)),
    "view": lambda x: db.to_torch(db.from_dlpack(x)[1:]),
    "other dtype": lambda x: db.to_torch(db.from_dlpack(x).view("uint8")),
    "inference mode": in_inference_mode,
    "torch function": lambda x: torch.flatten(db.from_dlpack(x)),
    "require": lambda x: db.convert(db.require(x), like=x),
    "wrap, the argument": db.wrap(lambda a: a, "numpy"),
    "wrap, a view": db.wrap(lambda a: a[1:], "numpy"),
    "wrap, nested": lambda x: db.wrap(lambda a, b: [b["x"][1:]], "numpy")(torch.ones(1), b={"x": x})[0],
    "wrap, a Tensor": lambda x: db.wrap(lambda a: a[::-1], "numpy")(db.from_dlpack(x)),
}


@pytest.mark.parametrize("alias_of", ALIASES.values(), ids=ALIASES)
def test_a_write_through_an_alias_stops_backward(alias_of):
    weight, x = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    loss, alias = (weight * x).sum(), alias_of(x)
    assert torch.autograd.grad(loss, weight, retain_graph=True)[0].tolist() == [2, 2, 2]
    alias[...] = 0
    assert x[2] == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "copy_of", [lambda x: db.to_torch(db.from_dlpack(x), copy=True), db.wrap(lambda a: (a + 1)[1:], "numpy")]
)
def test_other_memory_has_its_own_counter(copy_of):
    x = torch.ones(3)
    copy_of(x).zero_()
    assert x._version == 0


def test_an_alias_is_a_plain_tensor():
    weight = torch.nn.Parameter(torch.ones(3))
    with torch.no_grad():
        tensor = db.from_dlpack(weight)
    alias = db.to_torch(tensor).zero_()
    assert (type(alias), alias.requires_grad, weight._version) == (torch.Tensor, False, 1)


def test_an_inference_tensor_has_no_counter_to_share():
    with torch.inference_mode():
        x = torch.ones(3)
    db.to_torch(db.from_dlpack(x)).zero_()
    assert x.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "look",
    [
        db.Tensor.item,
        bool,
        float,
        copy.deepcopy,
        lambda tensor: pickle.loads(pickle.dumps(tensor, 4)),
        lambda tensor: pickle.loads(pickle.dumps(tensor, 5)),
    ],
)
def test_a_brief_look_leaves_the_storage_resizable(look):
    x = torch.ones(1)
    seen = look(db.from_dlpack(x))
    assert x.resize_(1 << 16)[0] == 1 and np.asarray(seen) == 1


def test_a_buffer_out_of_band_outlives_a_resize():
    x, buffers = torch.ones(1 << 18), []
    stream = pickle.dumps(db.from_dlpack(x), 5, buffer_callback=buffers.append)
    x.resize_(1 << 20).zero_()
    assert np.asarray(pickle.loads(stream, buffers=buffers)).all()


@pytest.mark.parametrize("was_exported", [False, True])
@pytest.mark.parametrize("index", [slice(None), slice(5, 1, -2)])
def test_a_tensor_is_sent_with_its_source_and_follows_it(index, was_exported):
    x = torch.arange(float(1 << 18))
    if was_exported:
        db.to_numpy(x)
    tensor, expected = db.from_dlpack(x[1:])[index], np.arange(1, 1 << 18)[index]
    received, received_tensor = ForkingPickler.loads(ForkingPickler.dumps((x, tensor)))
    assert np.array_equal(received_tensor, expected)
    received += 1
    assert np.array_equal(tensor, expected + 1)


@pytest.mark.skipif(not CAN_SWAP, reason="this torch has no UntypedStorage._swap_data_ptr_")
def test_an_exported_tensor_stays_with_its_export():
    x = torch.ones(1 << 18)
    tensor = db.from_dlpack(x)
    view = memoryview(tensor)
    with pytest.warns(RuntimeWarning, match="keep the old values"):
        ForkingPickler.loads(ForkingPickler.dumps(x))
    with pytest.raises(BufferError, match="moved or freed"):
        db.to_numpy(tensor)
    assert np.asarray(view).all()
