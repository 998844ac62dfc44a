"""A hand-over orders the consumer's stream after the producer's, however the streams are spelled."""

import types

import cupy
import numpy as np
import pytest
import torch
from cuda_harness import View
from races import DIRECTIONS, SIZE, full, holds, is_lost, on_new_streams, sees_late_write
from simulator.driver import HOST_WAIT

import dlbridge as db

both_ways = pytest.mark.parametrize(("source", "target"), DIRECTIONS)

ROUTES = {
    "direct": db.convert,
    "through a Tensor": lambda x, target: db.convert(db.from_dlpack(x), target),
    "through a view": lambda x, target: db.convert(db.from_dlpack(x)[:], target),
    "as a copy": lambda x, target: db.convert(x, target, copy=True),
    "as a bare capsule": lambda x, target: db.convert(db.from_dlpack(x).__dlpack__(stream=-1), target),
}
SPELLINGS = {
    "object": lambda stream, handle: stream,
    "handle": lambda stream, handle: handle,
    "NumPy integer": lambda stream, handle: np.uint64(handle),
    "protocol": lambda stream, handle: types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    "protocol as a property": lambda stream, handle: types.SimpleNamespace(__cuda_stream__=(0, handle)),
    "old torch": lambda stream, handle: types.SimpleNamespace(cuda_stream=handle),
    "old CuPy": lambda stream, handle: types.SimpleNamespace(ptr=handle),
}


def described(x, **entries):
    """`x` as an object with nothing but __cuda_array_interface__."""
    interface = {"version": 3, "shape": (SIZE,), "typestr": "<f4", "data": (View.of(x).pointer, False)}
    return types.SimpleNamespace(owner=x, __cuda_array_interface__=interface | entries)


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_consumer_sees_a_write_that_is_still_queued(cuda, source, target, route):
    assert on_new_streams(sees_late_write, cuda, source, target, lambda x: ROUTES[route](x, target))


@both_ways
def test_the_race_is_real_without_ordering(cuda, source, target):
    assert is_lost(sees_late_write, cuda, source, target, lambda x: db.convert(x, target, stream=-1))


@pytest.mark.device_only
@pytest.mark.parametrize(
    "stock_route",
    [cupy.asarray, lambda x: cupy.from_dlpack(torch.utils.dlpack.to_dlpack(x))],
    ids=["array interface", "capsule"],
)
def test_the_stock_routes_lose_the_race(cuda, stock_route):
    assert is_lost(sees_late_write, cuda, "torch", "cupy", stock_route)


@both_ways
@pytest.mark.parametrize("on_default", ["producer", "consumer"])
def test_default_stream_on_one_side(cuda, source, target, on_default):
    producer = cuda.current_stream(source) if on_default == "producer" else cuda.stream(source)
    consumer = cuda.current_stream(target) if on_default == "consumer" else cuda.stream(target)
    assert sees_late_write(cuda, source, producer, consumer, lambda x: db.convert(x, target))


def test_per_thread_stream_on_either_side(cuda):
    assert sees_late_write(cuda, "torch", cuda.stream("torch"), cuda.per_thread_stream(), db.to_cupy)
    assert sees_late_write(cuda, "cupy", cuda.per_thread_stream(), cuda.stream("torch"), db.to_torch)


def reaches(cuda, stream, spelled):
    """Whether `stream=spelled` makes a queued torch write visible on a CuPy stream that is not current."""
    producer, bystander = cuda.stream("torch"), cuda.stream("cupy")
    with cuda.using(producer):
        x = full(cuda, "torch", 0)
        with cuda.hold(producer):
            cuda.fill(x, 1)
            with cuda.using(bystander):
                shared = db.to_cupy(x, stream=spelled)
            with cuda.using(stream):
                seen = cuda.snapshot(shared)
    return holds(cuda, seen, 1)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_stream(cuda, spelling):
    stream = cuda.stream("cupy")
    assert reaches(cuda, stream, SPELLINGS[spelling](stream, cuda.handle(stream)))


@pytest.mark.parametrize("handle", [0, 1, 2])
def test_the_numbered_streams(cuda, handle):
    assert reaches(cuda, cuda.per_thread_stream() if handle == 2 else cuda.current_stream("cupy"), handle)


@pytest.mark.parametrize(
    ("stream", "error"),
    [("default", TypeError), (1.0, TypeError), (True, TypeError), (-2, ValueError), (7, ValueError)],
)
def test_what_is_no_stream_is_refused(cuda, stream, error):
    with pytest.raises(error, match="stream"):
        db.to_cupy(full(cuda, "torch", 0), stream=stream)


@pytest.mark.parametrize("source", ["torch", "cupy"])
def test_tensor_follows_its_framework_unless_given_a_stream(cuda, source):
    x, current, given = full(cuda, source, 0), cuda.stream(source), cuda.stream("torch")
    following, fixed = db.from_dlpack(x), db.from_dlpack(x, stream=given)
    assert (following.stream, fixed.stream) == (1, cuda.handle(given))
    with cuda.using(current):
        assert (following.stream, fixed[1:].stream) == (cuda.handle(current), cuda.handle(given))


def test_dlpack_export_orders_the_stream_it_is_given(cuda):
    consumer = cuda.stream("cupy")

    def route(x):
        return db.to_cupy(db.from_dlpack(x).__dlpack__(stream=cuda.handle(consumer)), stream=-1)

    assert sees_late_write(cuda, "torch", cuda.stream("torch"), consumer, route)


@pytest.mark.device_only
@pytest.mark.parametrize(
    ("source", "target", "take"), [("torch", "cupy", cupy.from_dlpack), ("cupy", "torch", torch.from_dlpack)]
)
def test_frameworks_import_a_tensor_in_order(cuda, source, target, take):
    assert on_new_streams(sees_late_write, cuda, source, target, lambda x: take(db.from_dlpack(x)))


def test_array_interface_names_the_producers_stream(cuda):
    producer, bystander, consumer = cuda.stream("torch"), cuda.stream("torch"), cuda.stream("cupy")

    def route(x):
        with cuda.using(bystander):  # so that only the interface can tell
            return db.to_cupy(described(x, stream=cuda.handle(producer)))

    assert sees_late_write(cuda, "torch", producer, consumer, route)


@both_ways
def test_array_interface_with_no_stream_waits_for_the_current_ones(cuda, source, target):
    assert on_new_streams(sees_late_write, cuda, source, target, lambda x: db.convert(described(x), target))


def test_exported_array_interface_names_the_current_stream(cuda):
    tensor, stream = db.from_dlpack(full(cuda, "torch", 0)), cuda.stream("torch")
    assert tensor.__cuda_array_interface__["stream"] == 1
    with cuda.using(stream):
        assert tensor.__cuda_array_interface__["stream"] == cuda.handle(stream)


@pytest.mark.parametrize("source", ["torch", "cupy"])
def test_copy_to_the_host_waits_for_the_current_stream(cuda, source):
    with cuda.using(cuda.stream(source)):
        x = full(cuda, source, 0)
        cuda.fill(x, 1)
        assert db.to_numpy(x, device="cpu", copy=None).all()


def test_host_waits_for_a_consumer_with_no_streams(cuda):
    class Streamless(db.Adapter):
        def build(self, tensor):
            return cuda.read(tensor, stream=elsewhere)

    elsewhere = cuda.stream("cupy")
    db.register(Streamless("streamless", db.Accepts(dtypes=["float32"], devices={"cuda": "cuda"})))
    with cuda.using(cuda.stream("torch")):
        x = full(cuda, "torch", 0)
        cuda.fill(x, 1)
        assert db.convert(x, "streamless").all()


def test_trace_shows_both_waits(cuda):
    producer, consumer = cuda.stream("torch"), cuda.stream("cupy")
    first, second = (f"stream {cuda.handle(stream):#x}" for stream in (producer, consumer))
    with cuda.using(producer), cuda.using(consumer):
        x = full(cuda, "torch", 0)
        with db.trace() as events:
            db.to_cupy(x)
    assert [(event.what, event.reason) for event in events if event.kind == "wait"] == [
        (f"{second} waits for {first} on cuda:0", "hand-over"),
        (f"{first} waits for {second} on cuda:0", "release"),
    ]


@pytest.mark.simulator_only
@both_ways
class TestCost:
    def test_default_streams_cost_no_driver_call(self, cuda, source, target):
        x = full(cuda, source, 0)
        with cuda.driver_calls() as calls:
            db.convert(x, target)
            db.convert(db.from_dlpack(x), target, stream=0)
        assert calls == []

    def test_one_side_stream_costs_no_driver_call(self, cuda, source, target):
        with cuda.using(cuda.stream("torch")), db.shared_stream():
            x = full(cuda, source, 0)
            with cuda.driver_calls() as calls:
                db.convert(x, target)
        assert calls == []

    def test_different_streams_reuse_one_event_and_never_block(self, cuda, source, target):
        x = full(cuda, source, 0)
        with cuda.using(cuda.stream(target)), cuda.driver_calls() as calls:
            for _ in range(50):
                db.convert(x, target)
        assert calls.count("cuStreamWaitEvent") == 100
        assert calls.count("cuEventCreate") <= 1
        assert HOST_WAIT not in calls
