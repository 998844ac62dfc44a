"""No way in which torch moves a storage leaves an alias over freed memory."""

import copy
import ctypes
import gc
import io
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from fresh_interpreter import run_script
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import dlbridge as db
from dlbridge.interop.torch.moves import CAN_SWAP

needs_swap = pytest.mark.skipif(not CAN_SWAP, reason="this torch has no UntypedStorage._swap_data_ptr_")
SIZE = 1 << 18  # large enough for the allocator to unmap a freed block
ALIASES = {
    "numpy": db.to_numpy,
    "numpy view": lambda x: db.to_numpy(x[1:])[1:],
    "buffer": lambda x: np.asarray(db.from_dlpack(x)),
    "capsule": lambda x: np.from_dlpack(db.from_dlpack(x)),
    "torch": lambda x: db.to_torch(db.from_dlpack(x)),
    "round trip": lambda x: db.to_numpy(db.to_torch(db.to_numpy(x))),
    "jax": db.to_jax,
    "tensorflow": db.to_tensorflow,
}


@pytest.fixture(params=ALIASES)
def alias_of(request):
    if request.param in ("jax", "tensorflow"):
        pytest.importorskip(request.param)
    return ALIASES[request.param]


@pytest.fixture
def sevens():
    return torch.full((SIZE,), 7.0)


def is_intact(alias):
    _reused = [torch.zeros(SIZE) for _ in range(4)]
    return bool((np.asarray(alias) == 7).all())


def send(x):
    """What a queue does."""
    return ForkingPickler.loads(ForkingPickler.dumps(x))


def as_module(x):
    module = torch.nn.Module()
    module.register_buffer("x", x)
    return module


@pytest.mark.parametrize(
    "move",
    [
        torch.Tensor.share_memory_,
        lambda x: x[:2].share_memory_(),
        lambda x: x.untyped_storage().share_memory_(),
        lambda x: as_module(x).share_memory(),
    ],
)
def test_share_memory_is_refused_until_the_aliases_go(sevens, alias_of, move):
    alias = alias_of(sevens)
    with pytest.raises(BufferError, match=r"delete them first, or call share_memory_\(\) before"):
        move(sevens)
    assert is_intact(alias) and not sevens.is_shared()
    del alias
    move(sevens)
    assert sevens.is_shared() and is_intact(sevens)


def test_memory_that_is_shared_first_stays_one(sevens):
    alias = db.to_numpy(sevens.share_memory_())
    sevens.share_memory_()
    send(sevens)[0] = 1
    assert (alias[0], alias.ctypes.data) == (1, sevens.data_ptr())


def test_sending_is_refused_where_torch_cannot_swap(sevens, alias_of, monkeypatch):
    monkeypatch.setattr("dlbridge.interop.torch.moves.CAN_SWAP", False)
    alias = alias_of(sevens)
    with pytest.raises(BufferError, match="delete them first"):
        send(sevens)
    assert is_intact(alias)
    del alias
    assert is_intact(send(sevens))


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_queue_sends_a_copy_where_torch_cannot_swap(strategy):
    run_script(f"""
        import torch
        import dlbridge as db
        from dlbridge.interop.torch import moves

        moves.CAN_SWAP = False
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        rows = torch.arange(32.0).reshape(8, 4)
        alias = db.to_numpy(rows)
        forked = {{"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}}
        received = list(torch.utils.data.DataLoader(rows, batch_size=None, **forked))
        assert torch.stack(received).tolist() == alias.tolist()
    """)


@needs_swap
def test_sending_leaves_aliases_the_old_block(sevens, alias_of):
    alias, handle = alias_of(sevens), db.from_dlpack(sevens)
    with pytest.warns(RuntimeWarning, match="keep the old values"):
        received = send(sevens)
    assert is_intact(alias) and is_intact(received)
    received[0] = 1
    assert db.to_numpy(sevens)[0] == 1
    assert db.to_numpy(handle)[0] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keep_alias", [False, pytest.param(True, marks=needs_swap)])
def test_the_old_block_goes_with_its_last_alias(keep_alias):
    memory = np.ones(4)
    alive, x = weakref.ref(memory), torch.from_numpy(memory)
    del memory
    alias = db.to_numpy(x)
    if keep_alias:
        with pytest.warns(RuntimeWarning):
            send(x)
        assert alive() is not None
        del alias
    else:
        del alias
        send(x)
    assert alive() is None and x.tolist() == [1] * 4


def test_a_storage_that_was_shared_is_freed_copied_and_saved_as_usual():
    x, file = torch.ones(4), io.BytesIO()
    alias, alive = db.to_numpy(x), weakref.ref(x.untyped_storage())
    torch.save(x, file)
    file.seek(0)
    for duplicate in (copy.deepcopy(x), torch.load(file)):
        assert duplicate.share_memory_().tolist() == [1] * 4
    gc.collect()  # torch 2.6's save leaves a cycle
    del x, alias
    assert alive() is None


@needs_swap
def test_data_loader_and_both_sharing_strategies():
    run_script("""
        import warnings
        from multiprocessing.reduction import ForkingPickler
        import torch
        import dlbridge as db

        warnings.simplefilter("ignore")

        class Cached(torch.utils.data.Dataset):
            def __init__(self):
                self.x = torch.full((1 << 18,), 7.0)
                self.alias = db.to_numpy(self.x)

            def __len__(self):
                return 6

            def __getitem__(self, _):
                return self.x, float(self.alias.mean())

        loader = torch.utils.data.DataLoader(
            Cached(), None, num_workers=1, prefetch_factor=1, timeout=60, multiprocessing_context="fork"
        )
        assert [(float(x.mean()), mean) for x, mean in loader] == [(7, 7)] * 6

        x, aliases = torch.full((1 << 18,), 7.0), []
        for strategy in ("file_system", "file_system", "file_descriptor", "file_system"):
            torch.multiprocessing.set_sharing_strategy(strategy)
            aliases.append(db.to_numpy(x))
            ForkingPickler.loads(ForkingPickler.dumps(x))
        assert len({alias.ctypes.data for alias in aliases}) == 3
        assert all((alias == 7).all() for alias in aliases)
    """)


@pytest.fixture
def on_gpu(cuda, monkeypatch):
    """Makes CUDA tensors from torch's own allocator. With no GPU they are CPU tensors, exported as CUDA ones,
    as the simulator's are imports, which torch never resizes."""
    if not cuda.simulated:
        yield lambda x: x.cuda()
        return
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        to_dlpack = torch.utils.dlpack.to_dlpack

        def relabelled_capsule(array):
            capsule = to_dlpack(array)
            ctypes.c_int.from_address(get_pointer(capsule, b"dltensor") + 8).value = 2  # kDLCUDA
            return capsule

        monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", relabelled_capsule)
        yield lambda x: x
        return
    table = get_pointer(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    entry = ctypes.c_void_p.from_address(table + 40)  # dltensor_from_py_object_no_sync
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    original = entry.value

    @signature
    def relabelled(array, struct):
        status = signature(original)(array, struct)
        ctypes.c_int.from_address(struct + 8).value = 2  # kDLCUDA
        return status

    entry.value = ctypes.cast(relabelled, ctypes.c_void_p).value
    yield lambda x: x
    entry.value = original


class Logging(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


RESIZES = {
    "storage to zero": lambda x: x.untyped_storage().resize_(0),
    "storage up": lambda x: x.untyped_storage().resize_(1 << 20),
    "tensor": lambda x: x.detach().resize_(1 << 20),
    "out": lambda x: torch.zeros(1 << 20, dtype=x.dtype, device=x.device, out=x[:0]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, no_dispatch, Logging])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("resize", RESIZES)
def test_cuda_storage_is_not_resized_under_an_alias(on_gpu, resize, dtype, mode):
    x = on_gpu(torch.ones(4, dtype=dtype))
    with mode():
        alias = db.to_cupy(x)
    with pytest.raises((BufferError, RuntimeError), match=r"not resizable|delete them first"):
        RESIZES[resize](x)
    assert x.untyped_storage().data_ptr() == alias.data.ptr


def test_cuda_storage_is_fixed_under_a_transform(on_gpu):
    x = on_gpu(torch.ones(4))
    torch.func.grad(lambda y: y * len(db.to_cupy(x)))(torch.ones(()))
    assert not x.untyped_storage().resizable()


@needs_swap
def test_cuda_weights_are_freed_and_refilled_between_uses(on_gpu):
    weight = on_gpu(torch.arange(4.0))
    storage = weight.untyped_storage()
    for _ in range(2):
        assert db.to_cupy(weight).data.ptr == weight.data_ptr()
        assert storage.resize_(64).nbytes() == 64 and weight.tolist() == [0, 1, 2, 3]
        db.to_cupy(weight)
        storage.resize_(0)
        with pytest.raises(BufferError, match="freed"):
            db.to_cupy(weight)
        storage.resize_(16)
        weight.copy_(torch.arange(4.0))


@pytest.mark.device_only
def test_a_cuda_copy_leaves_the_storage_resizable(cuda):
    x = torch.ones(4, device="cuda")
    alias = db.to_cupy(x, copy=True)
    x.resize_(1 << 20)
    assert alias.tolist() == [1] * 4


def test_the_mark_takes_a_tensor_that_torch_knows_to_be_on_cuda(cuda):
    from dlbridge.interop.torch._storage import fix_size_on_device

    x = cuda.torch(np.arange(4.0))
    fix_size_on_device(x)  # a plain x.numpy() would raise
    assert x.is_cuda and not torch.UntypedStorage.resizable(x.untyped_storage())
    assert cuda.read(x).tolist() == [0, 1, 2, 3]
