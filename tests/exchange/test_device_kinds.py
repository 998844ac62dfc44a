"""Devices other than the CPU and plain CUDA memory, and the ways to name a device."""

import ctypes
import types

import cupy
import numpy as np
import pytest
import torch
from dlpack_structs import CPU, CUDA, CUDA_HOST, CUDA_MANAGED, OPENCL, ROCM, ROCM_HOST, HandBuilt, contents

import dlbridge as db

HANDLE = 0x1234  # not an address


@pytest.mark.parametrize(("code", "name"), [(OPENCL, "opencl:3"), (ROCM, "rocm:3"), (99, "device_type_99:3")])
def test_foreign_device_passes_through_untouched(code, name):
    tensor = db.from_dlpack(HandBuilt((2, 3), (1, 2), device=(code, 3), data=HANDLE, byte_offset=8))
    assert (str(tensor.device), tensor.__dlpack_device__(), tensor.stream) == (name, (code, 3), None)
    assert contents(tensor.__dlpack__())[:5] == (HANDLE, 8, (code, 3), (2, 32, 1), (2, 3))


def test_view_on_a_foreign_device_moves_the_offset():
    view = db.from_dlpack(HandBuilt((2, 3), device=(ROCM, 0), data=HANDLE, byte_offset=8))[1]
    assert contents(view.__dlpack__())[:2] == (HANDLE, 20)
    assert view.data_ptr == HANDLE + 20


def test_foreign_producer_orders_the_consumers_stream():
    class Producer(HandBuilt):
        def __dlpack__(self, *, stream=None, **_):
            self.stream = stream
            return self.capsule()

    producer = Producer((2,), device=(ROCM, 0), data=HANDLE)
    db.from_dlpack(producer).__dlpack__(stream=0x5000)
    assert producer.stream == 0x5000


@pytest.mark.parametrize(
    "use",
    [
        db.to_numpy,
        db.to_torch,
        memoryview,
        db.negative,
        db.Tensor.item,
        lambda tensor: db.from_dlpack(tensor, copy=True),
        lambda tensor: db.to_numpy(tensor, copy=None, device="cpu"),
    ],
)
def test_foreign_memory_is_never_read(use):
    with pytest.raises((BufferError, ValueError), match="opencl:0"):
        use(db.from_dlpack(HandBuilt((1,), device=(OPENCL, 0), data=HANDLE)))


@pytest.mark.parametrize("consumer", ["numpy", "torch", "jax", "tensorflow"])
@pytest.mark.parametrize(
    ("device", "wanted"), [((CUDA_HOST, 0), None), ((CPU, 3), None), ((ROCM_HOST, 0), "cpu")]
)
def test_host_memory_of_any_kind_is_shared_on_request(consumer, device, wanted):
    pytest.importorskip(consumer)
    struct = HandBuilt((3,), device=device)
    tensor = db.from_dlpack(db.convert(struct, consumer, device=wanted))
    assert (tensor.__dlpack_device__(), tensor.data_ptr) == ((CPU, 0), struct.data)


@pytest.mark.parametrize("consumer", ["jax", "tensorflow"])
@pytest.mark.parametrize("index", [-1, 40])
def test_gpu_that_the_consumer_lacks(consumer, index):
    pytest.importorskip(consumer)
    struct = HandBuilt((3,), device=(CUDA, index))
    with pytest.raises(BufferError, match="device"):
        db.convert(struct, consumer, stream=-1)
    assert struct.deleted == 1


def test_pinned_memory_keeps_its_label_until_asked():
    tensor = db.require(HandBuilt((3,), device=(CUDA_HOST, 0)), device="cpu")
    assert (tensor.device, contents(tensor.__dlpack__()).device) == ("cuda_host", (CUDA_HOST, 0))
    assert contents(tensor.__dlpack__(dl_device=(CPU, 0), copy=False))[:3] == (tensor.data_ptr, 0, (CPU, 0))


@pytest.fixture
def managed(cuda):
    """A CuPy array of four float32 zeros in managed memory."""
    if cuda.simulated:
        pointer, owner = cuda.special_memory("managed", 16)
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, 16, owner, 0), 0)
    else:
        memory = cupy.cuda.malloc_managed(16)
    ctypes.memset(memory.ptr, 0, 16)
    return cupy.ndarray(4, np.float32, memory)


@pytest.mark.parametrize("consumer", ["torch", "cupy"])
def test_managed_memory_is_device_memory_to_gpu_frameworks(managed, consumer):
    struct = HandBuilt((4,), device=(CUDA_MANAGED, 0), data=managed.data.ptr)
    tensor = db.from_dlpack(db.convert(struct, consumer))
    assert (tensor.device, tensor.data_ptr) == ("cuda:0", managed.data.ptr)


@pytest.mark.parametrize(
    "to_host",
    [
        lambda x, _: db.to_numpy(x),
        lambda x, _: db.to_torch(x, device="cpu").numpy(),
        lambda x, _: db.to_numpy(x, device="cpu"),
        lambda _, struct: db.to_numpy(struct),
        lambda _, struct: np.from_dlpack(db.from_dlpack(struct)),
        lambda _, struct: db.to_torch(struct, device="cpu").numpy(),
        pytest.param(
            lambda _, struct: np.from_dlpack(db.from_dlpack(struct), device="cpu", copy=False),
            marks=pytest.mark.needs_numpy_2_1,
        ),
    ],
)
def test_managed_memory_is_host_memory_once_the_gpu_is_done(cuda, managed, to_host):
    cuda.fill(managed, 7)
    view = to_host(managed, HandBuilt((4,), device=(CUDA_MANAGED, 0), data=managed.data.ptr))
    assert (view.ctypes.data, view.tolist()) == (managed.data.ptr, [7] * 4)


@pytest.mark.simulator_only
@pytest.mark.parametrize("consumer", ["numpy", "torch"])
@pytest.mark.needs_numpy_2_1
def test_managed_memory_that_the_host_may_not_share_is_copied(cuda, managed, consumer):
    cuda.fill(managed, 7)
    with cuda.no_concurrent_managed_access():
        for device in ("cpu", None) if consumer == "numpy" else ("cpu",):
            with pytest.raises(BufferError, match=r"while any kernel runs; pass copy=None"):
                db.convert(managed, consumer, device=device)
            copy = np.asarray(db.convert(managed, consumer, device=device, copy=None))
            assert copy.tolist() == [7] * 4 and copy.ctypes.data != managed.data.ptr
        tensor = db.from_dlpack(HandBuilt((4,), device=(CUDA_MANAGED, 0), data=managed.data.ptr))
        for keywords in ({}, {"device": "cpu"}):
            with pytest.raises(BufferError, match="device='cpu', copy=None"):
                np.from_dlpack(tensor, **keywords)
        assert db.convert(tensor, consumer, device="cpu", copy=None).tolist() == [7] * 4
        assert db.to_torch(managed).data_ptr() == managed.data.ptr


@pytest.mark.two_devices
@pytest.mark.parametrize("protocol", ["dlpack", "array interface"])
def test_managed_memory_of_the_second_gpu(cuda, protocol):
    if cuda.simulated:
        pointer, _owner = cuda.special_memory("managed", 16, device=1)
    else:
        with cupy.cuda.Device(1):
            pointer = (_owner := cupy.cuda.malloc_managed(16)).ptr
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, 16, None, 1), 0)
    x = cupy.ndarray(4, np.float32, memory)

    def described():
        if protocol == "dlpack":
            return HandBuilt((4,), device=(CUDA_MANAGED, 0), data=pointer)
        interface = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (pointer, False), "stream": 1}
        return types.SimpleNamespace(__cuda_array_interface__=interface)

    cuda.fill(x, 7)
    assert db.to_numpy(described()).tolist() == [7] * 4
    assert db.to_torch(described()).device == torch.device("cuda", 1)
    assert db.require(described(), device="cuda_managed").device == "cuda_managed"
    assert cuda.read(db.add(x, described())).tolist() == [14] * 4


class Rocm(HandBuilt):
    def cpu(self):
        return np.arange(3, dtype=np.float32)


@pytest.mark.parametrize("consumer", ["numpy", "torch", "cupy"])
@pytest.mark.parametrize("keywords", [{}, {"copy": None}, {"device": "any"}, {"device": "any", "copy": None}])
def test_advice_for_rocm_memory_works(cuda, consumer, keywords):
    device = "cuda" if consumer == "cupy" else "cpu"
    x, keywords = (
        Rocm((3,), device=(ROCM, 0), data=HANDLE),
        keywords | ({"device": device} if "device" in keywords else {}),
    )
    with pytest.raises(BufferError, match=r"rocm:0.*its own framework") as refusal:
        db.convert(x, consumer, **keywords)
    assert "copy=None" not in str(refusal.value)
    moved = db.convert(x.cpu(), consumer, device=device, copy=None)
    assert db.to_numpy(moved, device="cpu", copy=None).tolist() == [0, 1, 2]


@pytest.mark.device_only
def test_pinned_torch_tensor(cuda):
    pinned = torch.arange(4.0).pin_memory()
    assert db.to_numpy(pinned).ctypes.data == pinned.data_ptr()
    uploaded = db.to_cupy(pinned, device="cuda", copy=None)
    pinned.zero_()
    assert cuda.read(uploaded).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "name", ["cpu", "CPU:0", "/job:localhost/device:CPU:0", (CPU, 0), torch.device("cpu")]
)
def test_names_of_the_cpu(name):
    assert db.require(b"a", device=name).device == "cpu"


def test_jax_device_as_a_name(jax):
    assert db.require(b"a", device=jax.devices("cpu")[0]).device == "cpu"


def test_names_of_a_gpu(cuda):
    x = cuda.torch(np.ones(1))
    for name in ("cuda", "cuda:0", "/GPU:0", 0, np.int64(0), x.device, cupy.cuda.Device(0)):
        assert db.require(x, device=name).data_ptr == x.data_ptr()


@pytest.mark.parametrize("name", ["", "tpu0", "cuda:", "cuda:-1", "cuda:99999999999", -1, True, 1.5])
def test_not_a_device(name):
    with pytest.raises(ValueError, match="is not a device"):
        db.from_dlpack(b"a", device=name)


def test_all_cpus_are_one_device():
    assert db.from_dlpack(HandBuilt((1,), device=(CPU, 1))).device == db.from_dlpack(b"a").device
