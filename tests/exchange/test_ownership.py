"""Who keeps memory alive, counted in references and deleter calls."""

import ctypes
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from dlpack_structs import Forwarder, HandBuilt, aligned_bytes, consume
from fresh_interpreter import run_script

import dlbridge as db

both_versions = pytest.mark.parametrize("max_version", [None, (1, 0)], ids=["legacy", "versioned"])
HOLDERS = {
    "Tensor": db.from_dlpack,
    "view": lambda x: db.from_dlpack(x)[1:].T.reshape(-1).view("int32"),
    "numpy": db.to_numpy,
    "numpy view": lambda x: db.to_numpy(x)[1:],
    "torch": db.to_torch,
    "torch storage": lambda x: db.to_torch(x).untyped_storage(),
    "jax": db.to_jax,
    "tensorflow": db.to_tensorflow,
    "buffer": lambda x: memoryview(db.from_dlpack(x)),
    "unconsumed legacy capsule": lambda x: db.from_dlpack(x).__dlpack__(),
    "unconsumed versioned capsule": lambda x: db.from_dlpack(x).__dlpack__(max_version=(1, 0)),
    "stock numpy": lambda x: np.from_dlpack(db.from_dlpack(x)),
    "stock torch": lambda x: torch.from_dlpack(db.from_dlpack(x)),
}


@pytest.fixture(params=HOLDERS)
def hold(request):
    if request.param in ("jax", "tensorflow"):
        pytest.importorskip(request.param)
    return HOLDERS[request.param]


@pytest.mark.parametrize("version", [None, (1, 3)], ids=["legacy", "versioned"])
def test_deleter_runs_once_when_the_holder_goes(hold, version):
    struct = HandBuilt((4,), version=version)
    holder = hold(struct.capsule())
    assert struct.deleted == 0
    del holder
    assert struct.deleted == 1


def test_references_on_the_source_are_returned(hold):
    source = HandBuilt((4,)).memory[:4]
    before = sys.getrefcount(source)
    holder = hold(source)
    assert sys.getrefcount(source) > before or holder is source or holder.base is source.base
    del holder
    assert sys.getrefcount(source) == before


def test_deleter_runs_while_an_exception_is_raised(hold):
    struct = HandBuilt((4,))
    with pytest.raises(ZeroDivisionError):
        _ = hold(struct), 1 / 0  # the holder is dropped from the stack with the exception set
    assert struct.deleted == 1


def test_copy_and_refusal_let_go_of_the_source():
    copied, refused = HandBuilt((4,)), HandBuilt((4,), (-1,), byte_offset=12)
    copy = db.to_torch(copied, copy=True)
    with pytest.raises(BufferError, match="non-negative"):
        db.to_torch(refused)
    assert (copy.tolist(), copied.deleted, refused.deleted) == ([0, 1, 2, 3], 1, 1)


def test_each_export_holds_the_memory():
    struct = HandBuilt((4,))
    tensor = db.from_dlpack(struct)
    holders = [tensor, db.to_torch(tensor), db.to_numpy(tensor), tensor.__dlpack__(), tensor[1:]]
    del tensor
    while holders:
        assert struct.deleted == 0
        del holders[0]
    assert struct.deleted == 1


def test_cycle_through_a_tensor_is_collected():
    producer = Forwarder(np.ones(3))
    alive = weakref.ref(producer.array)
    producer.handle = db.from_dlpack(producer)
    del producer
    gc.collect()
    assert alive() is None


@both_versions
def test_deleters_on_threads_that_python_has_never_seen(max_version):
    libc = ctypes.CDLL(None)
    source = np.ones(3)
    alive = weakref.ref(source)
    structs = [consume(db.from_dlpack(source).__dlpack__(max_version=max_version)) for _ in range(16)]
    del source
    assert alive() is not None
    threads = [ctypes.c_ulong() for _ in structs]
    for thread, struct in zip(threads, structs, strict=True):
        assert libc.pthread_create(ctypes.byref(thread), None, struct.deleter, ctypes.byref(struct)) == 0
    for thread in threads:
        libc.pthread_join(thread, None)
    assert alive() is None


def test_jax_lets_go_on_its_own_threads(jax):
    slow = jax.jit(
        lambda x: jax.lax.fori_loop(0, 20_000, lambda _, total: jax.numpy.roll(total, 1) + x, 0 * x)
    )
    sources = [aligned_bytes(1024).view(np.float32) for _ in range(8)]
    alive, results = [weakref.ref(source) for source in sources], []
    while sources:
        sources[-1][:] = 1
        results.append(slow(db.to_jax(sources.pop())))
    assert all((db.to_numpy(result) == 20_000).all() for result in results)
    assert alive[-1]() is None  # the first to run


def test_exchanges_from_many_threads():
    source, sums = np.arange(8.0), []
    before = sys.getrefcount(source)

    def exchange():
        sums.append(sum(db.to_numpy(db.to_torch(source)[1:])[-1] for _ in range(2000)))

    threads = [threading.Thread(target=exchange) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (sums, sys.getrefcount(source)) == (4 * [14000], before)


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda x: db.to_numpy(db.to_torch(x)),
        lambda x: db.to_numpy(db.to_torch(db.from_dlpack(x)).view(torch.bfloat16)),
        lambda x: db.to_numpy(db.from_dlpack(x)),
        lambda x: db.from_dlpack(db.from_dlpack(x).__dlpack__()),
        lambda x: db.from_dlpack(memoryview(db.from_dlpack(x))),
    ],
    ids=["torch", "torch as bfloat16", "numpy", "capsule", "buffer"],
)
def test_long_chain_of_round_trips_is_freed_without_deep_recursion(round_trip):
    struct = HandBuilt((4,))
    chain = [db.from_dlpack(struct)]
    for _ in range(30_000):
        chain[0] = round_trip(chain[0])
    assert struct.deleted == 0
    previous = threading.stack_size(1 << 21)  # which that many nested deallocations would overflow
    thread = threading.Thread(target=chain.clear)
    thread.start()
    threading.stack_size(previous)
    thread.join()
    assert struct.deleted == 1


def test_exit_with_exports_alive_and_deleters_under_way():
    run_script("""
        import ctypes, threading
        import numpy as np, torch
        import dlbridge as db
        from dlpack_structs import consume

        def export():
            return consume(db.from_dlpack(np.ones(3)).__dlpack__(max_version=(1, 0)))

        def churn():
            while True:
                struct = export()
                struct.deleter(ctypes.addressof(struct))
                started.set()

        kept = db.to_torch(np.ones(3)), db.to_numpy(torch.ones(3)), db.from_dlpack(np.ones(3)).__dlpack__()
        late = export()  # deleted by the C runtime, once the interpreter has gone
        getattr(ctypes.CDLL(None), "__cxa_atexit")(late.deleter, ctypes.byref(late), None)
        started = threading.Event()
        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        started.wait()
    """)
