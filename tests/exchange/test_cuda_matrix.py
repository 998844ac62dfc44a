"""The matrix on CUDA. Copies that reorder compile a kernel each, so they run for fewer dtypes."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda_harness import View
from dlpack_structs import Forwarder
from matrix_cases import DTYPES_OF, LAYOUTS, REFUSED_BY, STANDARD, sample

import dlbridge as db

# The harness describes arrays by NumPy dtype.
DTYPES = DTYPES_OF["cupy"]
CONVERT = {"torch": db.to_torch, "cupy": db.to_cupy, "Tensor": db.from_dlpack, "numpy": db.to_numpy}


def described(x):
    view = View.of(x)
    interface = {
        "version": 3,
        "shape": view.shape,
        "strides": view.strides,
        "typestr": view.dtype.str,
        "data": (view.pointer, False),
    }
    return SimpleNamespace(owner=x, dtype=view.dtype, __cuda_array_interface__=interface)


# The framework that holds the memory, and what is passed.
PRODUCERS = {
    "torch": ("torch", lambda x: x),
    "cupy": ("cupy", lambda x: x),
    "Tensor": ("cupy", db.from_dlpack),
    "CUDA array interface": ("cupy", described),
    "unknown DLPack producer": ("cupy", lambda x: Forwarder(db.from_dlpack(x))),
}


def cases(cuda, framework, dtypes):
    for dtype, layout in itertools.product(sorted(dtypes & DTYPES_OF[framework]), LAYOUTS):
        values, traits = sample(dtype, layout)
        if framework == "cupy" or not traits & {"negative", "misaligned"}:
            yield dtype, layout, values, traits, cuda.array(framework, values)


def assert_holds(cuda, result, values, case):
    found = result if isinstance(result, np.ndarray) else cuda.read(result)
    assert (found.dtype, found.shape, found.tobytes()) == (values.dtype, values.shape, values.tobytes()), case


@pytest.mark.parametrize("consumer", ["torch", "cupy", "Tensor"])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_shares_or_refuses(cuda, producer, consumer):
    framework, present = PRODUCERS[producer]
    for *case, values, traits, x in cases(cuda, framework, DTYPES):
        if case[0] not in DTYPES_OF[consumer]:
            with pytest.raises(BufferError, match=f"has no {case[0]} dtype"):
                CONVERT[consumer](present(x))
        elif producer != consumer and traits & REFUSED_BY[consumer]:
            with pytest.raises(BufferError, match="pass copy=None"):
                CONVERT[consumer](present(x))
        else:
            result = CONVERT[consumer](present(x))
            assert View.of(result).pointer == View.of(x).pointer or not values.size, case
            assert_holds(cuda, result, values, case)


@pytest.mark.parametrize("consumer", ["torch", "cupy", "Tensor"])
@pytest.mark.parametrize("producer", ["torch", "cupy", "CUDA array interface"])
@pytest.mark.parametrize("copy", [None, True])
def test_copies_when_due(cuda, producer, consumer, copy):
    framework, present = PRODUCERS[producer]
    for *case, values, traits, x in cases(cuda, framework, {"float16"}):
        result = CONVERT[consumer](present(x), copy=copy)
        assert_holds(cuda, result, values, case)
        if values.size:
            copied = View.of(result).pointer != View.of(x).pointer
            assert copied == bool(copy or (producer != consumer and traits & REFUSED_BY[consumer])), case
            assert not copied or View.of(result).pointer % 256 == 0, case


@pytest.mark.parametrize("consumer", ["numpy", "torch", "Tensor"])
@pytest.mark.parametrize("producer", ["torch", "cupy"])
def test_download(cuda, producer, consumer):
    for *case, values, _, x in cases(cuda, producer, {"float16"}):
        with pytest.raises(BufferError, match="asked for on cpu; pass copy=None"):
            CONVERT[consumer](x, device="cpu")
        result = CONVERT[consumer](x, device="cpu", copy=None)
        assert str(result.device) == "cpu"
        assert_holds(cuda, result.numpy() if torch.is_tensor(result) else np.asarray(result), values, case)


@pytest.mark.parametrize("consumer", ["torch", "cupy", "Tensor"])
def test_upload(cuda, consumer):
    for case in itertools.product(sorted(STANDARD | {"bfloat16"}), LAYOUTS):
        values, _ = sample(*case)
        values.flags.writeable = False
        result = CONVERT[consumer](values, device="cuda", copy=None)
        assert db.from_dlpack(result).device == "cuda:0"
        assert_holds(cuda, result, values, case)


def test_moving_is_never_implied(cuda):
    values = np.ones(3, np.float32)
    with pytest.raises(BufferError, match="device='cuda' and copy=None"):
        db.to_cupy(values, copy=None)
    with pytest.raises(BufferError, match="device='cpu' and copy=None"):
        db.to_numpy(cuda.torch(values), copy=None)
    with pytest.raises(ValueError, match="numpy has no arrays on cuda"):
        db.to_numpy(values, device="cuda", copy=None)
