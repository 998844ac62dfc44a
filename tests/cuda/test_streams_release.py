"""Memory goes back to its pool only behind the work of whoever borrowed it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
import torch
from races import DIRECTIONS, DlpackOnly, full, holds, is_lost, on_new_streams, over, survives_pool_reuse

import dlbridge as db

both_ways = pytest.mark.parametrize(("source", "target"), DIRECTIONS)

ROUTES = {
    "direct": db.convert,
    "through a Tensor": lambda x, target: db.convert(db.from_dlpack(x), target),
    "through a view": lambda x, target: db.convert(db.from_dlpack(x)[:], target),
    "from an unknown producer": lambda x, target: db.convert(DlpackOnly(x), target),
}


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def drop_on_a_new_thread(references):
    on_a_new_thread(references.clear)


def drop_in_a_cycle(references):
    cycle = [references.pop()]
    cycle.append(cycle)
    del cycle
    gc.collect(1)


def drop_while_raising(references):
    with pytest.raises(ZeroDivisionError):
        print(references.pop(), 1 / 0)


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_queued_read_survives_pool_reuse(cuda, source, target, route):
    assert on_new_streams(survives_pool_reuse, cuda, source, target, lambda x: ROUTES[route](x, target))


@both_ways
def test_the_race_is_real_without_ordering(cuda, source, target):
    assert is_lost(survives_pool_reuse, cuda, source, target, lambda x: db.convert(x, target, stream=-1))


@pytest.mark.device_only
@pytest.mark.parametrize(
    ("source", "target", "take"), [("torch", "cupy", cupy.from_dlpack), ("cupy", "torch", torch.from_dlpack)]
)
def test_the_stock_route_loses_the_race_unless_it_imports_a_tensor(cuda, source, target, take):
    assert is_lost(survives_pool_reuse, cuda, source, target, take)
    assert on_new_streams(survives_pool_reuse, cuda, source, target, lambda x: take(db.from_dlpack(x)))


@both_ways
@pytest.mark.parametrize("drop", [drop_on_a_new_thread, drop_in_a_cycle, drop_while_raising])
def test_however_the_last_reference_goes(cuda, source, target, drop):
    assert on_new_streams(
        survives_pool_reuse, cuda, source, target, lambda x: db.convert(x, target), drop=drop
    )


@both_ways
def test_tensor_on_a_given_stream_is_released_behind_it(cuda, source, target):
    consumer = cuda.stream(target)

    def route(x):
        return db.convert(db.from_dlpack(x, stream=consumer), target, stream=-1)

    assert survives_pool_reuse(cuda, source, cuda.stream(source), consumer, route)


@pytest.mark.parametrize("drop", [list.clear, drop_on_a_new_thread])
def test_per_thread_stream_on_either_side(cuda, drop):
    assert survives_pool_reuse(
        cuda, "torch", cuda.stream("torch"), cuda.per_thread_stream(), db.to_cupy, drop
    )
    assert survives_pool_reuse(
        cuda, "cupy", cuda.per_thread_stream(), cuda.stream("torch"), db.to_torch, drop
    )


def test_release_uses_the_streams_of_the_hand_over_not_the_current_ones(cuda):
    others = cuda.stream("torch"), cuda.stream("cupy")

    def drop(references):
        with cuda.using(others[0]), cuda.using(others[1]):
            references.clear()

    assert on_new_streams(survives_pool_reuse, cuda, "torch", "cupy", db.to_cupy, drop=drop)


def test_release_holds_none_of_torchs_memory_back(cuda):
    consumer, x = cuda.stream("cupy"), full(cuda, "torch", 1)
    alive = weakref.ref(x.untyped_storage())
    with cuda.using(consumer), cuda.hold(consumer):
        shared = db.to_cupy(x)
        del x
        assert alive() is not None
        del shared
        assert alive() is None


@pytest.mark.parametrize("wrap", [over, lambda x: DlpackOnly(x, stream=-1)], ids=["cupy", "unknown"])
def test_other_memory_is_held_until_the_consumers_work_has_run(cuda, wrap):
    consumer, x = cuda.stream("torch"), full(cuda, "cupy", 1)
    alive = weakref.ref(x)
    with cuda.using(consumer), cuda.hold(consumer):
        db.to_torch(wrap(x))
        del x
        gc.collect(1)
        assert alive() is not None
    cuda.synchronize()
    gc.collect(1)
    assert alive() is None


@pytest.mark.parametrize("side", ["producer", "consumer", "argument"])
def test_stream_objects_live_exactly_as_long_as_the_loan(cuda, side):
    stream = cuda.stream("cupy")
    alive = weakref.ref(stream)
    if side == "argument":
        shared = db.to_cupy(full(cuda, "torch", 1), stream=stream)
    else:
        with cuda.using(stream):
            shared = (
                db.to_torch(full(cuda, "cupy", 1))
                if side == "producer"
                else db.to_cupy(full(cuda, "torch", 1))
            )
    del stream
    assert alive() is not None
    del shared
    cuda.finish()
    assert alive() is None


def test_long_chain_of_round_trips_unwinds_in_order(cuda):
    def route(x):
        for _ in range(200):
            x = db.to_torch(db.to_cupy(x))
        return db.to_cupy(x)

    assert on_new_streams(survives_pool_reuse, cuda, "torch", "cupy", route)


def test_memory_from_the_driver_is_freed_behind_its_borrower(cuda):
    def route(x):
        return db.to_cupy(db.from_dlpack(DlpackOnly(x), copy=True))

    assert on_new_streams(survives_pool_reuse, cuda, "torch", "cupy", route)


@pytest.mark.simulator_only
def test_memory_from_the_driver_is_given_back(cuda):
    before = cuda.live_blocks("driver")
    copy = db.from_dlpack(DlpackOnly(full(cuda, "torch", 3)), copy=True)
    assert holds(cuda, copy, 3)
    assert cuda.live_blocks("driver") == before + 1
    del copy
    assert cuda.live_blocks("driver") == before
