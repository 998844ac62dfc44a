"""shared_stream() and share_memory_pool()."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from races import SIZE, full, holds

import dlbridge as db


def cupy_stream(cuda):
    return cuda.handle(cuda.current_stream("cupy"))


def torch_pool_use(cuda):
    gc.collect()
    return cuda.live_blocks("torch") if cuda.simulated else torch.cuda.memory_allocated() // (4 * SIZE)


def test_cupy_is_on_torchs_stream_as_of_entry_and_on_this_thread_only(cuda):
    shared, own = cuda.stream("torch"), cuda.stream("cupy")
    with cuda.using(shared), cuda.using(own):
        with db.shared_stream(), cuda.using(cuda.stream("torch")), ThreadPoolExecutor(1) as pool:
            assert cupy_stream(cuda) == cuda.handle(shared)
            assert pool.submit(cupy_stream, cuda).result() == 0
        assert cupy_stream(cuda) == cuda.handle(own)


def test_shared_stream_is_undone_by_an_exception(cuda):
    with cuda.using(cuda.stream("torch")), pytest.raises(KeyError), db.shared_stream():
        raise KeyError
    assert cupy_stream(cuda) == 0


@pytest.mark.parametrize("default_stream", [False, True])
def test_long_lived_alias_needs_no_further_hand_over(cuda, default_stream):
    shared = cuda.current_stream("torch") if default_stream else cuda.stream("torch")
    with cuda.using(shared), cuda.using(cuda.stream("cupy")), db.shared_stream():
        x = full(cuda, "torch", 0)
        alias = db.to_cupy(x)
        with cuda.hold(shared):
            cuda.fill(x, 1)
            seen = cuda.snapshot(alias)
    assert holds(cuda, seen, 1)


def test_entry_waits_for_cupys_earlier_work(cuda):
    own, x = cuda.stream("cupy"), full(cuda, "cupy", 0)
    with cuda.using(cuda.stream("torch")), cuda.using(own), cuda.hold(own):
        cuda.fill(x, 1)
        with db.shared_stream():
            seen = cuda.snapshot(x)
    assert holds(cuda, seen, 1)


def test_cupys_later_work_waits_for_the_block(cuda):
    shared, x = cuda.stream("torch"), full(cuda, "cupy", 0)
    with cuda.using(shared), cuda.using(cuda.stream("cupy")), cuda.hold(shared):
        with db.shared_stream():
            cuda.fill(x, 1)
        seen = cuda.snapshot(x)
    assert holds(cuda, seen, 1)


def test_cupy_allocates_from_torch_until_undone(cuda):
    before = torch_pool_use(cuda)
    with db.share_memory_pool():
        inside = full(cuda, "cupy", 1)
    outside = full(cuda, "cupy", 2)
    assert torch_pool_use(cuda) == before + 1
    assert holds(cuda, inside, 1) and holds(cuda, outside, 2)
    del inside
    assert torch_pool_use(cuda) == before


def test_shared_pool_reuses_a_block_only_on_cupys_stream(cuda):
    side = cuda.stream("cupy")
    with db.share_memory_pool(), cuda.using(side):
        x, twos = full(cuda, "cupy", 1), full(cuda, "torch", 2)
        with cuda.hold(side):
            seen = cuda.snapshot(x)
            del x
            reuses = [cuda.snapshot(twos) for _ in range(8)]
    assert holds(cuda, seen, 1) and holds(cuda, reuses[0], 2)


def test_stream_outlives_the_blocks_that_torch_caches_for_it(cuda):
    side = cuda.stream("cupy")
    alive = weakref.ref(side)
    with db.share_memory_pool(), cuda.using(side):
        full(cuda, "cupy", 1)
    del side
    assert alive() is not None


def test_per_thread_stream_keeps_to_cupys_own_pool(cuda):
    before = torch_pool_use(cuda)
    with db.share_memory_pool(), cuda.using(cuda.per_thread_stream()):
        x = full(cuda, "cupy", 1)
    assert torch_pool_use(cuda) == before
    assert holds(cuda, x, 1)
