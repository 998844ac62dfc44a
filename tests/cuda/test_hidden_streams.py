"""JAX and TensorFlow as consumers of GPU memory, on stand-ins. test_jax_on_gpu.py has the real JAX."""

import ctypes
import threading
import weakref

import numpy as np
import pytest
from cuda_harness import View
from races import DlpackOnly, allocated_aside, full, holds
from simulator import stand_ins
from simulator.driver import HOST_WAIT

import dlbridge as db

pytestmark = pytest.mark.simulator_only
both_sources = pytest.mark.parametrize("source", ["torch", "cupy"])


def stand_in(name, cuda, monkeypatch, visible=None):
    pytest.importorskip(name)
    if name == "jax":
        return stand_ins.Jax(cuda, monkeypatch)
    return stand_ins.TensorFlow(cuda, monkeypatch, visible or {0: 1, 1: 1})


@pytest.fixture(params=["jax", "tensorflow"])
def consumer(request, cuda, monkeypatch):
    with stand_in(request.param, cuda, monkeypatch) as framework:
        yield framework


@pytest.fixture
def jax(cuda, monkeypatch):
    with stand_in("jax", cuda, monkeypatch) as framework:
        yield framework


@both_sources
class TestLending:
    def test_consumer_sees_a_queued_write(self, cuda, consumer, source):
        with cuda.using(cuda.stream(source)):
            x = full(cuda, source, 0)
            cuda.fill(x, 1)
            seen = consumer.copy(db.convert(x, consumer.name))
        assert (cuda.read(seen, consumer.compute_stream()) == 1).all()

    @pytest.mark.parametrize("route", [lambda x: x, DlpackOnly], ids=["array", "unknown"])
    def test_temporary_outlives_the_consumers_work(self, cuda, consumer, source, route):
        seen = consumer.copy(db.convert(route(full(cuda, source, 1)), consumer.name))
        full(cuda, source, 2)
        assert holds(cuda, seen, 1)

    def test_so_does_one_from_another_streams_pool(self, cuda, consumer, source):
        references, reuse = allocated_aside(cuda, source, 1)
        seen = consumer.copy(db.convert(references.pop(), consumer.name))
        reuse()
        assert holds(cuda, seen, 1)

    def test_so_does_a_copy_in_the_drivers_memory(self, cuda, consumer, source):
        seen = consumer.copy(db.convert(DlpackOnly(full(cuda, source, 1)), consumer.name, copy=True))
        full(cuda, source, 2)
        assert holds(cuda, seen, 1)

    def test_source_may_write_again_once_the_alias_has_gone(self, cuda, consumer, source):
        x = full(cuda, source, 1)
        seen = consumer.copy(db.convert(x, consumer.name))
        cuda.fill(x, 2)
        assert (cuda.read(x) == 2).all() and holds(cuda, seen, 1)

    def test_memory_comes_back(self, cuda, consumer, source):
        consumer.copy(db.convert(full(cuda, source, 1), consumer.name))
        cuda.finish()
        before = cuda.live_blocks(source)
        consumer.copy(db.convert(full(cuda, source, 1), consumer.name))
        cuda.finish()
        assert cuda.live_blocks(source) == before

    def test_release_leaves_a_capture_alone(self, cuda, consumer, source):
        x, lent = full(cuda, "torch", 3), db.convert(full(cuda, source, 1), consumer.name)
        with cuda.capture("torch") as graph:
            del lent
            result = cuda.snapshot(x)
        graph.replay()
        assert holds(cuda, result, 3)

    def test_jaxs_own_import_of_a_tensor(self, cuda, jax, source):
        references = [db.from_dlpack(full(cuda, source, 1))]
        seen = jax.copy(jax.from_dlpack(references.pop()))
        full(cuda, source, 2)
        assert holds(cuda, seen, 1)

    def test_jax_never_blocks_the_host(self, cuda, jax, source):
        x = full(cuda, source, 1)
        with cuda.hold(jax.compute_stream()), cuda.driver_calls() as calls:
            jax.copy(db.to_jax(x))
        assert HOST_WAIT not in calls

    def test_jax_is_refused_the_donation_of_lent_memory(self, cuda, jax, source):
        x = full(cuda, source, 1)
        with pytest.raises(RuntimeError, match="Donation requested"):
            jax.copy(db.to_jax(x), donate=True)
        assert holds(cuda, x, 1)


def test_tensorflows_own_thread_is_not_made_to_wait(cuda, monkeypatch):
    with stand_in("tensorflow", cuda, monkeypatch) as tf, cuda.reaping():
        x, freed = full(cuda, "cupy", 1), threading.Event()
        weakref.finalize(x, freed.set)
        lent = db.to_tensorflow(x)
        seen = tf.copy(lent)
        # A thread with no Python frame, which drops the last reference.
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        capsule = lent.gpu.tensor.__dlpack__(stream=-1)
        struct = stand_ins.consume(capsule)
        del x, lent, capsule
        with monkeypatch.context() as patch:
            waiters = []
            wait = cuda.wait
            patch.setattr(cuda, "wait", lambda *args: waiters.append(threading.get_ident()) or wait(*args))
            libc.pthread_create(
                ctypes.byref(thread), None, ctypes.c_void_p(struct.deleter), ctypes.byref(struct)
            )
            libc.pthread_join(thread, None)
            assert freed.wait(5)
        assert waiters and thread.value not in waiters
        assert holds(cuda, seen, 1)


@pytest.mark.parametrize(
    ("visible", "logical", "ordinal"),
    [({1: 1}, 0, 1), ({1: 1, 0: 1}, 1, 0), ({0: 2, 1: 1}, 2, 1), ({0: 1, 1: 1}, 1, 1)],
    ids=["hidden", "reordered", "split", "plain"],
)
class TestTensorFlowsDeviceNumbers:
    @pytest.fixture
    def tf(self, cuda, monkeypatch, visible):
        with stand_in("tensorflow", cuda, monkeypatch, visible) as framework:
            yield framework

    @pytest.mark.parametrize("values", [[1, 2, 3], []])
    def test_out_of_tensorflow(self, cuda, tf, logical, ordinal, values):
        shared = db.to_cupy(tf.constant(values, logical), allow_readonly=True)
        assert View.of(shared).device == ordinal
        assert cuda.read(db.add(shared, 1)).tolist() == [value + 1 for value in values]

    def test_into_tensorflow(self, cuda, tf, logical, ordinal):
        array = db.to_tensorflow(full(cuda, "torch", 4, ordinal))
        assert array.gpu.logical == logical
        assert holds(cuda, tf.copy(array), 4)

    def test_op(self, cuda, tf, logical, ordinal):
        result = db.add(tf.constant([1, 1], logical), 1)
        assert result.gpu.logical == logical
        assert holds(cuda, tf.copy(result), 2)

    def test_tensorflows_name_as_a_device(self, cuda, tf, logical, ordinal):
        name = f"/job:localhost/replica:0/task:0/device:GPU:{logical}"
        assert db.to_tensorflow(np.ones(3, np.float32), device=name, copy=None).gpu.logical == logical


def test_gpu_that_tensorflow_does_not_see(cuda, monkeypatch):
    with stand_in("tensorflow", cuda, monkeypatch, {1: 1}):
        x = full(cuda, "torch", 4)
        with pytest.raises(BufferError, match="no device cuda:0; pass device='cpu' and copy=None"):
            db.to_tensorflow(x)
        assert (db.to_tensorflow(x, device="cpu", copy=None).numpy() == 4).all()
