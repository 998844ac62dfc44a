"""What surrounds an op: operators, settings, options, tracing and pickling."""

import asyncio
import copy
import operator
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import dlbridge as db

NAMES = ("add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
LEFT, RIGHT = np.array([7, 12, 5]), np.array([2, 3, 1])


@pytest.mark.parametrize("name", [*NAMES, "lt", "le", "eq", "ne", "gt", "ge", "matmul"])
def test_operators(name):
    function = getattr(operator, f"__{name}__")
    pairs = [(db.from_dlpack(LEFT), torch.tensor(RIGHT), LEFT, RIGHT)]
    if name != "matmul":
        pairs += [(scalar, db.from_dlpack(RIGHT), 9, RIGHT) for scalar in (9, np.int64(9))]
    for left, right, *plain in pairs:
        result = function(left, right)
        assert isinstance(result, db.Tensor)
        np.testing.assert_array_equal(db.to_numpy(result), function(*plain), strict=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("holder", [np.asarray, torch.from_numpy, db.from_dlpack])
def test_in_place_operators_write_to_the_left_operand(name, holder):
    memory, frozen = LEFT.copy(), db.from_dlpack(RIGHT.tobytes()).view(RIGHT.dtype)
    left = holder(memory)
    assert getattr(operator, f"__i{name}__")(left, frozen) is left
    np.testing.assert_array_equal(memory, getattr(operator, f"__{name}__")(LEFT, RIGHT))


def test_torch_functions_take_tensors_but_never_write_to_a_copy():
    memory = np.zeros(2)
    torch.add(torch.ones(2), db.from_dlpack(np.arange(2.0)), out=db.from_dlpack(memory))
    assert memory.tolist() == [1, 2]
    with pytest.raises(BufferError, match="strides"):
        torch.neg(torch.ones(2), out=db.from_dlpack(memory[::-1]))


def test_a_setting_is_never_stale():
    x, axis = np.ones((2, 3)), torch.tensor(0)
    assert db.sum(x, axis=axis).shape == (3,)
    axis += 1
    assert db.sum(x, axis=axis).shape == (2,)
    shifted = db.fuse(lambda x, offsets: x + offsets[0], static="offsets")
    assert [shifted(np.ones(1, "i"), offsets).dtype for offsets in [(1,), (1.0,)]] == ["int32", "float32"]


def test_placement_is_local_to_the_thread_and_the_task(cuda):
    operands = cuda.cupy(np.ones(2)), np.ones(2)

    def is_allowed():
        try:
            return cuda.read(db.add(*operands)).tolist() == [2, 2]
        except ValueError:
            return False

    async def attempt(placement):
        with db.options(placement=placement):
            await asyncio.sleep(0)
            return is_allowed()

    async def both():
        return await asyncio.gather(attempt("copy"), attempt("strict"))

    assert asyncio.run(both()) == [True, False]
    with db.options(placement="warn"), ThreadPoolExecutor() as pool:
        assert not pool.submit(is_allowed).result()
        with pytest.warns(RuntimeWarning, match="from cpu to cuda:0"):
            assert is_allowed()


@pytest.mark.parametrize("set_up", ["", "import logging; logging.basicConfig(format='%(message)s');"])
def test_the_environment_sends_the_trace_to_logging(set_up):
    command = [sys.executable, "-c", f"import dlbridge as db; {set_up} db.to_numpy(b'abc')"]
    finished = subprocess.run(
        command, env={**os.environ, "DLBRIDGE_TRACE": "1"}, capture_output=True, text=True
    )
    assert finished.stderr == "share  uint8[3] on cpu from bytes to numpy, 3 bytes\n"


def doubled(x):
    return x * 2


@db.fuse
def fused_in_place(x):
    return x * 2


def wrapped_in_place(x):
    return x * 2


wrapped_in_place = db.wrap(wrapped_in_place, "numpy")


@pytest.mark.parametrize("function", [db.square, fused_in_place, db.fuse(doubled), wrapped_in_place])
def test_functions_pickle(function):
    assert pickle.loads(pickle.dumps(function))(torch.tensor([2])).item() == 4


def test_a_fused_method_follows_its_copied_object():
    class Layer:
        def __init__(self):
            self.scale = 2
            self.fused = db.fuse(self.scaled)

        def scaled(self, x):
            return x * self.scale

    twin = copy.deepcopy(Layer())
    twin.scale = 5
    assert twin.fused(np.ones(1)) == 5
    with pytest.raises(TypeError, match="once it is bound"):
        db.fuse(Layer.scaled)


def test_functions_pickled_by_the_first_release_open():
    square, fused, wrapped, kernel = pickle.loads(
        Path(__file__).with_name("functions_v1.pickle").read_bytes()
    )
    assert [each(torch.tensor(3)).item() for each in (square, fused, wrapped)] == [9, -3, -3]
    assert kernel.compile() == ("int32*",)


def test_a_tensors_methods_are_the_ops_and_numpys_functions_stay_numpys():
    x = np.arange(6).reshape(2, 3)
    tensor = db.from_dlpack(x)
    for name in ("sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "all"):
        assert db.to_numpy(getattr(tensor, name)(1)).tolist() == getattr(x, name)(1).tolist()
    assert tensor.astype("float32").var(0, ddof=1).mean().item() == 4.5
    assert tensor[None].mT.shape == (1, 3, 2)
    for function in (np.sum, np.mean, np.var, np.amax, np.argmin, np.any, np.cumsum, np.concatenate):
        np.testing.assert_array_equal(function(tensor), function(x), strict=True)
