"""A block is safe wherever it was allocated, and what is held for that is bounded and comes back."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
from races import (
    DIRECTIONS,
    SIZE,
    DlpackOnly,
    allocated_aside,
    full,
    holds,
    is_lost,
    on_new_streams,
    survives_reuse_aside,
)
from simulator.driver import HOST_WAIT
from simulator.errors import Status
from test_devices import run_python

import dlbridge as db
from dlbridge.gpu import _postponed

both_ways = pytest.mark.parametrize(("source", "target"), DIRECTIONS)
NBYTES = 4 * SIZE
ROUTES = {
    "direct": db.convert,
    "through a Tensor": lambda x, target: db.convert(db.from_dlpack(x)[:], target),
    "through a Tensor fixed to its own stream": lambda x, target: db.convert(
        db.from_dlpack(x, stream=db.from_dlpack(x).stream), target
    ),
    "through a capsule": lambda x, target: db.convert(
        db.from_dlpack(x).__dlpack__(stream=db.from_dlpack(db.convert(x, target)).stream), target, stream=-1
    ),
}
COPY = db.kernel(
    "__global__ void copy(float* to, const float* from) { to[threadIdx.x] = from[threadIdx.x]; }", "copy"
)


def by_kernel(x, own):
    COPY[1, SIZE](own, x)
    return own


USES = {
    "op": lambda x, own: db.multiply(own, x),
    "op on a Tensor": lambda x, own: db.multiply(own, db.from_dlpack(x)),
    "user kernel": by_kernel,
    "copy": lambda x, own: db.convert(x, like=own, copy=True),
}


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_hand_over(cuda, source, target, route):
    assert on_new_streams(survives_reuse_aside, cuda, source, target, lambda x: ROUTES[route](x, target))


@both_ways
def test_the_race_is_real_without_ordering(cuda, source, target):
    assert is_lost(survives_reuse_aside, cuda, source, target, lambda x: db.convert(x, target, stream=-1))


@both_ways
def test_hand_over_of_memory_that_the_source_only_borrowed(cuda, source, target):
    """On equal streams there is no loan, and record_stream does nothing for an imported tensor."""
    (x,), reuse = allocated_aside(cuda, target, 1)
    consumer, references = cuda.stream(target), [db.convert(x, source)]
    del x
    with cuda.using(consumer), cuda.hold(consumer):
        seen = cuda.snapshot(db.convert(references.pop(), target))
        reuses = reuse()
    assert holds(cuda, seen, 1) and holds(cuda, reuses[0], -1)


@both_ways
@pytest.mark.parametrize("use", USES)
def test_operand_on_another_stream(cuda, source, target, use):
    references, reuse = allocated_aside(cuda, source, 3, 3)
    consumer = cuda.stream(target)
    with cuda.using(consumer):
        USES[use](references.pop(), full(cuda, target, 1))  # loads the kernel
        own = full(cuda, target, 1)
        with cuda.hold(consumer):
            result = USES[use](references.pop(), own)
            reuses = reuse()
    assert holds(cuda, result, 3) and holds(cuda, reuses[0], -1)


@pytest.mark.parametrize("given", [lambda x: x, db.from_dlpack], ids=["array", "Tensor"])
def test_wrapped_functions_own_argument_on_the_callers_stream(cuda, given):
    references, reuse = allocated_aside(cuda, "cupy", 3)
    caller, read = cuda.stream("torch"), db.wrap(lambda _, own: cuda.snapshot(own), "cupy")
    with cuda.using(caller):
        lead = full(cuda, "torch", 0)
        read(lead, full(cuda, "cupy", 0))  # stocks CuPy's pool for this stream
        with cuda.hold(caller):
            result = read(lead, given(references.pop()))
            reuses = reuse()
    assert holds(cuda, result, 3) and holds(cuda, reuses[0], -1)


@pytest.mark.two_devices
@both_ways
def test_copy_to_another_device(cuda, source, target):
    references, reuse = allocated_aside(cuda, source, 3)
    consumer = cuda.stream(target, 1)
    with cuda.using(consumer), cuda.hold(consumer, 1):
        moved = db.convert(references.pop(), target, device="cuda:1", copy=None)
        reuses = reuse()
    assert holds(cuda, moved, 3) and holds(cuda, reuses[0], -1)


@both_ways
def test_source_may_write_again_once_the_alias_has_gone(cuda, source, target):
    consumer, x = cuda.stream(target), full(cuda, source, 1)
    with cuda.using(consumer), cuda.hold(consumer):
        seen = cuda.snapshot(db.convert(x, target))
        cuda.fill(x, 2)
    assert holds(cuda, seen, 1) and holds(cuda, x, 2)


@both_ways
@pytest.mark.parametrize("equal_hops", [0, 1, 2])
@pytest.mark.parametrize("use", USES | {"hand-over": None})
def test_so_it_may_after_the_alias_was_lent_on(cuda, source, target, use, equal_hops):
    """Holding the alias for a third stream would put off its own release."""
    first, second, third = cuda.stream(source), cuda.stream("torch"), cuda.stream("torch")
    run = USES.get(use, lambda x, own: db.copy(db.from_dlpack(x, stream=third), out=own))
    with cuda.using(first):
        x = full(cuda, source, 3)
        alias = db.convert(x, target, stream=second)
    with cuda.using(second), db.shared_stream():
        for hop in range(equal_hops):
            alias = db.convert(alias, (source, target)[hop % 2])
        own, warm = (db.from_dlpack(full(cuda, "torch", 1), stream=third) for _ in range(2))
        run(warm, warm)
        with cuda.hold(third):
            result = run(alias, own)
            del alias
            with cuda.using(first):
                cuda.fill(x, 4)
    assert holds(cuda, result, 3)


@both_ways
def test_release_inside_a_capture_joins_the_borrowers_stream_again(cuda, source, target):
    x, out, fork = full(cuda, source, 1), full(cuda, target, 0), cuda.stream(target)
    with cuda.capture(source) as graph, cuda.using(fork):
        cuda.order(graph.stream, fork)
        shared = db.convert(x, target)
        db.add(shared, 1.0, out=out)
        del shared
    cuda.fill(x, 5)
    with cuda.using(cuda.current_stream(source)):
        graph.replay()
    assert holds(cuda, out, 6)


def read_temporaries(cuda, source, target, count):
    """A loop that never waits for the GPU. Returns what the consumer saw."""
    template, seen = full(cuda, source, 1), []
    with cuda.using(cuda.stream(target)):
        for _ in range(count):
            seen.append(cuda.snapshot(db.convert(cuda.snapshot(template), target)))
    return seen


@pytest.mark.simulator_only
class TestHeldMemory:
    def test_torchs_own_block_is_reused_at_once(self, cuda):
        with cuda.pool_limit("torch", 2 * NBYTES), cuda.driver_calls() as calls:
            seen = read_temporaries(cuda, "torch", "cupy", 20)
        assert HOST_WAIT not in calls and "cuEventQuery" not in calls
        assert all(holds(cuda, each, 1) for each in seen)

    def test_torch_is_not_told_of_a_stream_that_may_be_destroyed(self, cuda):
        external = cuda.stream("cupy")
        external.framework = cuda.current_stream("torch").framework
        (x,), _ = allocated_aside(cuda, "torch", 1)
        with cuda.using(external):
            db.to_cupy(x)
        assert not cuda.machine.pools["torch"].live[x.untyped_storage().block].other_streams

    def test_loop_runs_only_so_far_ahead(self, cuda, monkeypatch):
        monkeypatch.setattr(_postponed, "HELD_BYTES", 4 * NBYTES)
        before = cuda.live_blocks("cupy")
        seen = read_temporaries(cuda, "cupy", "torch", 50)
        assert 4 <= cuda.live_blocks("cupy") - before <= 8
        assert all(holds(cuda, each, 1) for each in seen)

    @pytest.mark.parametrize(
        "wrap", [lambda x: x, lambda x: x[:], DlpackOnly], ids=["array", "view", "unknown"]
    )
    def test_memory_that_the_program_holds_too_never_makes_the_host_wait(self, cuda, monkeypatch, wrap):
        monkeypatch.setattr(_postponed, "HELD_BYTES", 2 * NBYTES)
        weights = [full(cuda, "cupy", 1) for _ in range(1 if wrap is DlpackOnly else 10)]
        with cuda.using(cuda.stream("torch")), cuda.driver_calls() as calls:
            for x in weights * 10:
                cuda.snapshot(db.to_torch(wrap(x)))
        assert HOST_WAIT not in calls

    def test_cupys_pool_gets_its_memory_back_before_it_runs_out(self, cuda):
        with cuda.pool_limit("cupy", 2 * NBYTES):
            seen = read_temporaries(cuda, "cupy", "torch", 4)
        assert all(holds(cuda, each, 1) for each in seen)

    def test_so_does_a_shared_pool(self, cuda):
        out, template = full(cuda, "torch", 0), full(cuda, "cupy", 1)
        with db.share_memory_pool(), cuda.pool_limit("torch", NBYTES), cuda.using(cuda.stream("torch")):
            for _ in range(4):
                db.add(out, cuda.snapshot(template), out=out)
        assert holds(cuda, out, 4)

    def test_so_does_the_drivers(self, cuda):
        x = db.from_dlpack(DlpackOnly(full(cuda, "cupy", 1)))
        with cuda.pool_limit("driver", NBYTES):
            seen = [cuda.snapshot(db.to_torch(DlpackOnly(db.from_dlpack(x, copy=True)))) for _ in range(4)]
        assert all(holds(cuda, each, 1) for each in seen)

    def test_automatic_collection_never_waits(self, cuda):
        consumer, threshold, generations = cuda.stream("torch"), gc.get_threshold(), set()
        with cuda.using(consumer), cuda.hold(consumer):
            db.to_torch(full(cuda, "cupy", 1))
            gc.callbacks.append(lambda phase, info: generations.add(info["generation"]))
            gc.set_threshold(100, 1, 1)
            try:
                grown = []
                while 2 not in generations and len(grown) < 5_000_000:
                    grown.append([])
            finally:
                gc.set_threshold(*threshold)
                gc.callbacks.pop()
        assert 2 in generations

    def test_waiting_for_held_memory_leaves_a_capture_alone(self, cuda):
        x, consumer = full(cuda, "torch", 4), cuda.stream("torch")
        with cuda.capture("torch") as graph:
            with cuda.using(consumer), db.trace() as events:
                with cuda.using(cuda.current_stream("cupy")), db.share_memory_pool():
                    seen = cuda.snapshot(db.to_torch(cuda.snapshot(db.to_cupy(x, stream=-1))))
                gc.collect()
            result = cuda.snapshot(x)
        graph.replay()
        assert "memory is held for the GPU" in [event.reason for event in events]
        assert holds(cuda, seen, 4) and holds(cuda, result, 4)

    def test_failed_wait_keeps_the_memory(self, cuda):
        seen = read_temporaries(cuda, "cupy", "torch", 1)
        cuda.fail_next("cuEventSynchronize", Status.LAUNCH_FAILED)
        with pytest.raises(db.CudaError, match="cuEventSynchronize"):
            _postponed.reclaim()
        assert holds(cuda, seen[0], 1)


def comes_true(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("chained", [False, True])
def test_last_release_of_a_program_needs_no_further_call(cuda, no_collections, chained):
    consumer, x = cuda.stream("torch"), full(cuda, "cupy", 1)
    alive = weakref.ref(x)
    with cuda.reaping():
        with cuda.using(consumer), cuda.hold(consumer):
            shared = db.to_torch(DlpackOnly(db.from_dlpack(x, stream=consumer) if chained else x))
            del x, shared
            time.sleep(0.1)
            assert alive() is not None
        cuda.synchronize()
        assert comes_true(lambda: alive() is None)


def test_last_release_comes_back_while_the_main_thread_is_asleep(cuda, no_collections):
    consumer, x, freed = cuda.stream("torch"), full(cuda, "cupy", 1), threading.Event()
    weakref.finalize(x, freed.set)
    with cuda.reaping():
        with cuda.using(consumer), cuda.hold(consumer):
            db.to_torch(DlpackOnly(x, stream=-1))
            del x
        cuda.synchronize()
        assert freed.wait(5)


def test_release_put_off_by_a_capture_needs_no_further_call(cuda, no_collections):
    x, y, stream = full(cuda, "cupy", 1), full(cuda, "torch", 2), cuda.stream("torch")
    alive = weakref.ref(x)
    with cuda.using(stream):
        shared = db.to_torch(DlpackOnly(x))
    with cuda.reaping():
        with cuda.capture("torch", stream=stream) as graph:
            del x, shared
            time.sleep(0.1)
            result = cuda.snapshot(y)
        assert comes_true(lambda: alive() is None)
    graph.replay()
    assert holds(cuda, result, 2)


def test_program_exits_with_a_release_still_waiting():
    output = run_python("""
        import conftest, races, dlbridge as db
        from dlbridge.gpu import _postponed
        cuda = conftest.make_harness()
        _postponed.allow_reaper()
        with cuda.using(cuda.stream("torch")):
            cuda.snapshot(db.to_torch(races.full(cuda, "cupy", 1)))
        print("done")
    """)
    assert output == "done\n"


@pytest.mark.parametrize("framework", ["torch", "cupy"])
@pytest.mark.parametrize("size", [SIZE, 1 << 20])
def test_host_array_may_change_right_after_its_upload(cuda, framework, size):
    host = np.ones(size, np.float32)
    with cuda.using(cuda.stream(framework)):
        uploaded = db.convert(host, framework, device="cuda", copy=None)
        host[:] = 2
    assert holds(cuda, uploaded, 1)


@pytest.mark.simulator_only  # a real driver may wait of its own accord
def test_small_upload_does_not_wait_for_its_stream(cuda):
    stream = cuda.stream("torch")
    with cuda.using(stream), cuda.hold(stream):
        uploads = [db.to_torch(np.full(SIZE, k, np.float32), device="cuda", copy=None) for k in range(4)]
    assert all(holds(cuda, each, k) for k, each in enumerate(uploads))
