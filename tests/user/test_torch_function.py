"""A torch function that is given a Tensor writes to its memory, or raises."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn import functional

import dlbridge as db

BATCH = torch.arange(6.0).reshape(2, 3)
WRITERS = {
    "first argument": lambda x: torch.clamp_min_(x, 7),
    "keyword": lambda x: torch.nn.init.constant_(tensor=x, val=7),
    "first argument by keyword": lambda x: torch.clamp_min_(input=x, min=7),
    "out": lambda x: torch.neg(torch.ones(3), out=x),
    "one of several outs": lambda x: torch.aminmax(BATCH, dim=0, out=(torch.zeros(3), x)),
    "running mean": lambda x: functional.batch_norm(BATCH, x, torch.ones(3), training=True),
    "instance statistics": lambda x: functional.instance_norm(
        BATCH.T[None], running_mean=torch.zeros(3), running_var=x
    ),
    "renormalised weight": lambda x: functional.embedding(torch.tensor([2]), x[:, None], max_norm=0.5),
    "list": lambda x: torch._foreach_add_(self=[torch.ones(3), x], scalar=1),
    "through a returned view": lambda x: torch.broadcast_tensors(torch.ones(3), x)[1].fill_(7),
}


def read_only(values):
    values.flags.writeable = False
    return db.from_dlpack(values)


UNSHAREABLE = {"flipped": lambda values: db.from_dlpack(values[::-1].copy())[::-1], "read-only": read_only}


def start():
    return np.array([1, 2, 3], "float32")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("kind", UNSHAREABLE)
def test_a_write_is_made_or_refused(writer, mode, kind):
    write, expected = WRITERS[writer], torch.from_numpy(start())
    write(expected)
    assert expected.tolist() != start().tolist()
    shared, unshareable = db.from_dlpack(start()), UNSHAREABLE[kind](start())
    with mode():
        write(shared)
        with pytest.raises(BufferError, match=r"dlbridge.to_torch\(x, copy=True\)") as refusal:
            write(unshareable)
        assert str(refusal.value).count("=") == 1
        copy = db.to_torch(unshareable, copy=True)
        write(copy)
    assert np.asarray(shared).tolist() == copy.tolist() == expected.tolist()


@pytest.mark.parametrize("kind", UNSHAREABLE)
def test_a_tensor_that_is_only_read_may_be_copied(kind):
    x = UNSHAREABLE[kind](start())
    assert torch.add(torch.ones(3), x).tolist() == torch.add(torch.ones(3), other=x).tolist() == [2, 3, 4]


def test_torch_hears_of_a_write_to_what_it_saved():
    x = torch.ones(3)
    y = torch.ones(3, requires_grad=True) * x
    torch.sin(db.from_dlpack(x))
    y.sum().backward(retain_graph=True)
    torch.sin_(db.from_dlpack(x))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"pass one of shape \(2, 3\)"):
        torch.neg(BATCH, out=db.from_dlpack(np.zeros((3, 2), "float32")))
