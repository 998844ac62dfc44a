"""A device with no cuMemAllocAsync, as a vGPU. Its frees wait for no stream, so dlbridge has to."""

import numpy as np
import pytest
from races import SIZE, DlpackOnly, full, holds

import dlbridge as db
from dlbridge.gpu import _postponed

pytestmark = pytest.mark.simulator_only


@pytest.fixture(autouse=True)
def all_is_given_back(cuda):
    with cuda.no_memory_pools():
        yield
        cuda.finish()
    assert cuda.live_blocks("unpooled") == 0


def upload(value, device=0):
    return db.from_dlpack(np.full(SIZE, value, np.float32), device=device, copy=None)


@pytest.mark.parametrize("device", [0, 1])
def test_copies_and_ops(cuda, device):
    x = upload(2, device)
    assert cuda.live_blocks("unpooled") == 1
    assert holds(cuda, db.add(x, 1), 3) and holds(cuda, db.sum(x), 2 * SIZE)
    assert holds(cuda, db.from_dlpack(x[::-2], copy=True), 2)
    assert holds(cuda, db.from_dlpack(x, device=1 - device, copy=None), 2)
    assert (db.to_numpy(x, device="cpu", copy=None) == 2).all()


def test_a_temporary_outlives_the_kernel_that_reads_it(cuda):
    x = upload(2)
    db.add(x, 1)
    cuda.synchronize()
    with cuda.hold(x.stream):
        result = db.add(db.add(x, 1), 1)
        db.add(x, 5)
    assert holds(cuda, result, 4)


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_memory_outlives_a_borrowers_work(cuda, framework):
    consumer = cuda.stream(framework)
    with cuda.using(consumer):
        references = [db.convert(upload(1), framework)]
        with cuda.hold(consumer):
            seen = cuda.snapshot(references.pop())
        assert holds(cuda, seen, 1)


def test_memory_that_is_dropped_leaves_a_capture_alone(cuda):
    references, x = [upload(1)], full(cuda, "torch", 0)
    cuda.synchronize()
    with cuda.capture("torch") as graph:
        references.clear()
        _postponed.reclaim()
        cuda.fill(x, 4)
    graph.replay()
    assert holds(cuda, x, 4)


def test_held_memory_is_reclaimed_before_running_out(cuda):
    x = db.from_dlpack(DlpackOnly(full(cuda, "cupy", 1)))
    with cuda.pool_limit("unpooled", 4 * SIZE):
        for _ in range(3):
            db.add(x, 1)
        kept = db.add(x, 2)
        with pytest.raises(MemoryError, match="4,096 bytes"):
            db.add(x, 1)
    assert holds(cuda, kept, 3)
