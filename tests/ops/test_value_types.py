"""DType and Device equal the frameworks' own."""

import cupy
import numpy as np
import pytest
import torch

import dlbridge as db


def spellings(name):
    jnp, tf = pytest.importorskip("jax.numpy"), pytest.importorskip("tensorflow")
    return [name, np.dtype(name), *(getattr(module, name) for module in (np, torch, jnp, tf))]


@pytest.mark.parametrize("name", ["uint8", "int32", "float16", "float32", "complex64"])
def test_a_dtype_equals_each_frameworks_own_and_no_other(name):
    dtype = db.from_dlpack(np.ones(1, name)).dtype
    for same, other in zip(spellings(name), spellings("int16"), strict=True):
        assert [dtype == same, same == dtype, dtype != same] == [True, True, False], same
        assert [dtype == other, other == dtype, dtype != other] == [False, False, True], other
    assert np.zeros(1, dtype).dtype.name == name


def test_a_dtype_equals_nothing_else():
    dtype = db.from_dlpack(np.ones(1)).dtype
    assert not any(dtype == other for other in (None, 8, object, dict, np.dtype(">f8"), np.dtype("U1")))
    assert db.from_dlpack(torch.ones(1, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_a_device_equals_each_frameworks_own(cuda):
    jax = pytest.importorskip("jax")
    host, gpu = db.from_dlpack(np.ones(1)).device, db.from_dlpack(cuda.cupy(np.ones(1))).device
    for same in ("cpu", torch.device("cpu"), jax.devices("cpu")[0]):
        assert [host == same, same == host, gpu == same] == [True, True, False], same
    for same in ("cuda:0", torch.device("cuda", 0)):
        assert [gpu == same, same == gpu, host == same] == [True, True, False], same
    assert gpu == cupy.cuda.Device(0)  # on the left, CuPy's answers for itself
    assert not any(gpu == other for other in (0, None, torch.device("meta"), torch.device("cuda", 1)))
