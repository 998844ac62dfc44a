"""Advice about devices, streams, graph capture and kernels."""

import cupy
import numpy as np
import pytest
from advice_rows import Row, each, floats, values

import dlbridge as db

SOURCE = """
__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
__global__ void careless(float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
"""
TWICE, CARELESS = db.kernel(SOURCE, "twice"), db.kernel(SOURCE, "careless")
ADD = db.fuse(lambda x, y: x + y)
HOST = floats(1, 2)


def pair(cuda):
    return cuda.cupy(HOST)


def launched(cuda, x, kernel=TWICE):
    y = cuda.cupy(np.zeros(x.shape, np.float32))
    kernel[1, y.size](x, y)
    return y


def flipped(cuda):
    return db.from_dlpack(cuda.cupy(floats(2, 1)[::-1]))


def misaligned(cuda):
    x = np.zeros(9, np.uint8)[1:].view(np.float32)
    x[:] = HOST
    return cuda.cupy(x)


def frozen(cuda):
    x = pair(cuda)
    interface = {"shape": (2,), "typestr": "<f4", "data": (x.data.ptr, True), "version": 3}
    return db.from_dlpack(type("Frozen", (), {"owner": x, "__cuda_array_interface__": interface})())


def with_moves(function, *arguments, **keywords):
    with db.options(placement="copy"):
        return function(*arguments, **keywords)


def uploaded(x):
    return db.from_dlpack(x, device="cuda", copy=None)


def backwards(cuda):
    return db.from_dlpack(misaligned(cuda))[::-1]


def written(cuda, y):
    TWICE[1, 2](cuda.cupy(HOST), y)
    return y


DEVICES = {
    "misaligned flipped operand": Row(
        lambda cuda: db.negative(backwards(cuda)), BufferError, "with from_dlpack(x, copy=True)",
        lambda cuda: db.negative(db.from_dlpack(backwards(cuda), copy=True)), gives=[-2, -1],
    ),
    "misaligned out": Row(
        lambda cuda: db.negative(cuda.cupy(HOST), out=misaligned(cuda)), BufferError, "pass an aligned out",
        lambda cuda: db.negative(cuda.cupy(HOST), out=cuda.cupy(HOST)), gives=[-1, -2],
    ),
    "op on two devices": Row(
        lambda cuda: db.add(cuda.cupy(HOST), HOST), ValueError, "from_dlpack(x, device='cuda:0', copy=None)",
        lambda cuda: db.add(cuda.cupy(HOST), uploaded(HOST)), gives=[2, 4],
    ),
    "GPU memory for NumPy": Row(
        lambda cuda: db.to_numpy(pair(cuda)), BufferError, "pass device='cpu' and copy=None",
        lambda cuda: db.to_numpy(pair(cuda), device="cpu", copy=None), gives=[1, 2],
    ),
    "host memory for CuPy": Row(
        lambda cuda: db.to_cupy(HOST), BufferError, "pass device='cuda' and copy=None",
        lambda cuda: db.to_cupy(HOST, device="cuda", copy=None), gives=[1, 2],
    ),
    "another device": Row(
        lambda cuda: db.from_dlpack(HOST, device="cuda"), BufferError, "pass copy=None",
        lambda cuda: uploaded(HOST), gives=[1, 2],
    ),
    "require another device": Row(
        lambda cuda: db.require(HOST, device="cuda"), ValueError, "pass copy=None",
        lambda cuda: db.require(HOST, device="cuda", copy=None), gives=[1, 2],
    ),
    "operands on two devices": Row(
        lambda cuda: db.add(pair(cuda), HOST), ValueError, "or use dlbridge.options(placement='copy')",
        lambda cuda: with_moves(db.add, pair(cuda), HOST), lambda cuda: db.add(pair(cuda), uploaded(HOST)),
        gives=[2, 4],
    ),
    "fused operands on two devices": Row(
        lambda cuda: ADD(HOST, pair(cuda)), ValueError, "or use dlbridge.options(placement='copy')",
        lambda cuda: with_moves(ADD, HOST, pair(cuda)), lambda cuda: ADD(uploaded(HOST), pair(cuda)),
        gives=[2, 4],
    ),
    "out on another device": Row(
        lambda cuda: db.negative(HOST, out=pair(cuda)), ValueError, "dlbridge.options(placement='copy')",
        lambda cuda: with_moves(db.negative, HOST, out=pair(cuda)), gives=[-1, -2],
    ),
    "outs on two devices": Row(
        lambda cuda: db.fuse(lambda x: (-x, x * 2))(pair(cuda), out=(pair(cuda), floats(0, 0))), ValueError,
        "use one device",
        lambda cuda: db.fuse(lambda x: (-x, x * 2))(pair(cuda), out=(pair(cuda), pair(cuda))),
        gives=[[-1, -2], [2, 4]],
    ),
    "device= of an op": Row(
        lambda cuda: db.astype(HOST, "int32", device="cuda"), ValueError,
        "move the array first, with from_dlpack(x, device=..., copy=None)",
        lambda cuda: db.astype(uploaded(HOST), "int32", device="cuda"), gives=[1, 2],
    ),
    "misaligned operand": Row(
        lambda cuda: db.negative(misaligned(cuda)), BufferError, "with from_dlpack(x, copy=True)",
        lambda cuda: db.negative(db.from_dlpack(misaligned(cuda), copy=True)), gives=[-1, -2],
    ),
    "interface of a flipped view": Row(
        lambda cuda: flipped(cuda).__cuda_array_interface__, BufferError,
        "use dlbridge.to_cupy(x), or dlbridge.convert with copy=None",
        lambda cuda: db.to_cupy(flipped(cuda)), lambda cuda: db.convert(flipped(cuda), "torch", copy=None),
        gives=[1, 2],
    ),
    "interface of bfloat16": Row(
        lambda cuda: db.astype(flipped(cuda), "bfloat16").__cuda_array_interface__, AttributeError,
        "use __dlpack__",
        lambda cuda: db.astype(db.from_dlpack(db.astype(flipped(cuda), "bfloat16").__dlpack__()), "float32"),
        gives=[1, 2],
    ),
    "stream handle": Row(
        lambda cuda: db.to_torch(pair(cuda), stream=-2), ValueError,
        "pass 1 (default), 2 (per-thread), -1 or",
        *[lambda cuda, handle=handle: db.to_torch(pair(cuda), stream=handle) for handle in (1, 2, -1)],
        lambda cuda: db.to_torch(pair(cuda), stream=cuda.current_stream("torch")), gives=[1, 2],
    ),
}  # fmt: skip
KERNELS = {
    "output, strides": Row(
        lambda cuda: written(cuda, flipped(cuda)), ValueError,
        "the kernel may write to it, so pass a compact array",
        lambda cuda: written(cuda, cuda.cupy(HOST)), gives=[2, 4],
    ),
    "output, dtype": Row(
        lambda cuda: written(cuda, cuda.cupy([0, 0])), TypeError,
        "the kernel may write to it, so pass a float32 array",
        lambda cuda: written(cuda, cuda.cupy(HOST)), gives=[2, 4],
    ),
    "output, read-only": Row(
        lambda cuda: written(cuda, frozen(cuda)), ValueError,
        "pass a writable array, or declare the pointer const",
        lambda cuda: written(cuda, cuda.cupy(HOST)), gives=[2, 4],
    ),
    "host array": Row(
        lambda cuda: launched(cuda, HOST), ValueError, "from_dlpack(x, device='cuda', copy=None)",
        lambda cuda: launched(cuda, uploaded(HOST)), gives=[2, 4],
    ),
    "misaligned": Row(
        lambda cuda: launched(cuda, misaligned(cuda)), ValueError, "from_dlpack(x, copy=True)",
        lambda cuda: launched(cuda, db.from_dlpack(misaligned(cuda), copy=True)), gives=[2, 4],
    ),
    "dtype": Row(
        lambda cuda: launched(cuda, cuda.cupy([1, 2])), TypeError, "convert it with dlbridge.astype",
        lambda cuda: launched(cuda, db.astype(cuda.cupy([1, 2]), "float32")), gives=[2, 4],
    ),
    "strides": Row(
        lambda cuda: launched(cuda, flipped(cuda)), ValueError, "compact with dlbridge.copy(x, layout='C')",
        lambda cuda: launched(cuda, db.copy(flipped(cuda), layout="C")), gives=[2, 4],
    ),
    "read-only": Row(
        lambda cuda: launched(cuda, frozen(cuda), CARELESS), ValueError, "declare the pointer const",
        lambda cuda: launched(cuda, frozen(cuda), TWICE), gives=[2, 4],
    ),
    "gradient": Row(
        lambda cuda: launched(cuda, cuda.torch(HOST).requires_grad_()), BufferError, "pass x.detach()",
        lambda cuda: launched(cuda, cuda.torch(HOST).requires_grad_().detach()), gives=[2, 4],
    ),
    "no launch size": Row(
        lambda cuda: TWICE(pair(cuda), pair(cuda)), TypeError, "twice[grid, block](...)",
        lambda cuda: launched(cuda, pair(cuda)), gives=[2, 4],
    ),
    "half a launch size": Row(
        lambda cuda: TWICE[2], TypeError, "launch as k[grid, block] or k[grid, block, shared_bytes]",
        lambda cuda: launched(cuda, pair(cuda)), gives=[2, 4],
    ),
    "signature for a name": Row(
        lambda cuda: db.kernel(SOURCE, "twice(x, y);"), ValueError, "pass one like 'scale'",
        lambda cuda: launched(cuda, pair(cuda), db.kernel(SOURCE, "twice")), gives=[2, 4],
    ),
}  # fmt: skip


@each("row", DEVICES)
def test_following_advice_on_devices(cuda, row):
    row.check(cuda, cuda=cuda)


@each("row", KERNELS)
def test_following_advice_on_kernels(cuda, row):
    row.check(cuda, cuda=cuda)


@pytest.mark.parametrize("way_out", ["out", "first operand"])
def test_allocating_in_a_capture(cuda, way_out):
    zeros, out = cuda.torch(floats(0, 0)), cuda.torch(floats(0, 0))
    memory = frozen(cuda)
    db.add(zeros, zeros)
    with cuda.capture("torch") as graph:
        x = db.from_dlpack(memory, stream=graph.stream)
        with pytest.raises(BufferError, match="pass out=, or make a torch or CuPy array the first operand"):
            db.add(x, zeros)
        result = db.add(x, zeros, out=out) if way_out == "out" else db.add(zeros, x)
    cuda.fill(zeros, 5)
    graph.replay()
    assert values(result, cuda) == [6, 7]


def test_uploading_before_a_capture(cuda):
    x = cuda.torch(floats(0, 0))
    before = db.to_torch(HOST, device="cuda", copy=None)
    db.add(x, before)
    with cuda.capture("torch") as graph:
        with pytest.raises(BufferError, match="do it before"):
            db.to_torch(HOST, device="cuda", copy=None)
        result = db.add(x, before)
    cuda.fill(x, 5)
    graph.replay()
    assert values(result, cuda) == [6, 7]


@pytest.mark.simulator_only
def test_freeing_arrays_when_the_gpu_is_full(cuda):
    ones = np.ones(1024, np.float32)
    with cuda.pool_limit("driver", ones.nbytes):
        held = uploaded(ones)
        with pytest.raises(MemoryError, match="free arrays or empty the pools"):
            uploaded(ones)
        del held
        cuda.synchronize()
        assert values(uploaded(ones), cuda) == [1] * 1024


@pytest.mark.simulator_only
def test_waiting_outside_a_capture(cuda):
    x = cuda.cupy(floats(0, 0))
    pointer, owner = cuda.special_memory("managed", 8)
    memory = cupy.cuda.UnownedMemory(pointer, 8, owner, 0)
    managed = cupy.ndarray((2,), "float32", cupy.cuda.MemoryPointer(memory, 0))
    db.add(x, 1.0, out=managed)
    with cuda.capture("cupy") as graph:
        db.add(x, 1.0, out=managed)
        with pytest.raises(BufferError, match=r"the host cannot wait.*do it outside"):
            db.to_numpy(managed)
    cuda.fill(x, 5)
    graph.replay()
    assert values(db.to_numpy(managed)) == [6, 6]


def test_sharing_torchs_capturing_stream(cuda):
    x, out = cuda.torch(floats(0, 0)), cuda.cupy(floats(0, 0))
    db.add(x, 1.0, out=out)
    with cuda.capture("torch") as graph:
        with pytest.raises(BufferError, match=r"enter dlbridge\.shared_stream\(\)"):
            db.to_cupy(x)
        with db.shared_stream():
            db.add(db.to_cupy(x), 1.0, out=out)
    cuda.fill(x, 5)
    graph.replay()
    cuda.synchronize()
    assert values(out, cuda) == [6, 6]


def test_cupy_allocates_in_torchs_capture(cuda):
    x = cuda.torch(floats(0, 0))
    db.add(x, 1.0)
    with cuda.capture("torch") as graph:
        with pytest.raises(BufferError, match=r"shared_stream\(\).*share_memory_pool\(\)"):
            db.to_cupy(x)
        with db.shared_stream(), db.share_memory_pool():
            result = db.add(db.to_cupy(x), 1.0)
    cuda.fill(x, 5)
    graph.replay()
    cuda.synchronize()
    assert values(result, cuda) == [6, 6]


def test_download_in_a_capture(cuda):
    x = cuda.torch(floats(0, 0))
    db.add(x, 1.0)
    with cuda.capture("torch") as graph:
        result = db.add(x, 1.0)
        with pytest.raises(BufferError, match="after a replay"):
            db.to_numpy(result, device="cpu", copy=None)
    graph.replay()
    assert values(db.to_numpy(result, device="cpu", copy=None)) == [1, 1]


def test_cupy_captures(cuda):
    x, out = cuda.cupy(floats(0, 0)), cuda.cupy(floats(0, 0))
    db.add(x, 1.0, out=out)
    with cuda.capture("cupy") as graph:
        with pytest.raises(BufferError, match=r"stream="):
            db.to_torch(x)
        db.add(db.from_dlpack(db.to_torch(x, stream=graph.stream), stream=graph.stream), 1.0, out=out)
    cuda.fill(x, 5)
    graph.replay()
    assert values(out, cuda) == [6, 6]


def test_copy_in_a_capture(cuda):
    memory = frozen(cuda)
    with cuda.capture("torch") as graph:
        x = db.from_dlpack(memory, stream=graph.stream)
        with pytest.raises(BufferError, match=r"to_torch\(x, copy=True\)"):
            db.from_dlpack(x, copy=True)
        copy = db.to_torch(x, copy=True)
    graph.replay()
    assert values(copy, cuda) == [1, 2]


def test_cupy_is_not_taken_out_of_its_own_capture(cuda):
    x = cuda.torch(floats(0, 0))
    with cuda.capture("cupy"):
        with pytest.raises(BufferError, match="boundary of a graph capture"), db.shared_stream():
            pass
        with pytest.raises(BufferError, match="boundary of a graph capture"):
            db.wrap(lambda array: array, "cupy")(x)
