"""Several devices and threads, and what happens when the driver fails."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cuda_harness import View
from races import DIRECTIONS, DlpackOnly, full, holds, on_new_streams, survives_pool_reuse
from simulator.errors import Status

import dlbridge as db
from dlbridge.gpu import driver

both_ways = pytest.mark.parametrize(("source", "target"), DIRECTIONS)
either_framework = pytest.mark.parametrize("framework", ["torch", "cupy"])


def run_python(program):
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.two_devices
class TestTwoDevices:
    @both_ways
    def test_work_goes_to_the_arrays_device_and_the_current_one_stays(self, cuda, source, target):
        producer, consumer = cuda.stream(source, 1), cuda.stream(target, 1)
        with cuda.using(producer), cuda.using(consumer), driver.on_device(0):
            x, context = full(cuda, source, 0, device=1), cuda.current_context()
            cuda.fill(x, 1)
            result = db.add(db.convert(x, target), x)
            assert cuda.current_context() == context
            assert View.of(result).device == 1
            assert (cuda.read(result) == 2).all()

    @pytest.mark.parametrize("source", ["torch", "cupy"])
    @pytest.mark.parametrize("target", ["torch", "cupy"])
    def test_copy_is_ordered_on_both_sides(self, cuda, source, target):
        producer, consumer = cuda.stream(source, 0), cuda.stream(target, 1)
        with cuda.using(producer), cuda.using(consumer):
            x = full(cuda, source, 0)
            with cuda.hold(consumer, 1):
                cuda.fill(x, 1)
                moved = db.convert(x, target, device="cuda:1", copy=None)
                cuda.fill(x, 2)
            assert View.of(moved).device == 1
            assert (cuda.read(moved) == 1).all()

    @either_framework
    def test_copy_of_a_stepped_view(self, cuda, framework):
        values = np.arange(24, dtype=np.float32).reshape(4, 6)[:, ::2]
        moved = db.convert(cuda.array(framework, values, 1), framework, device="cuda:0", copy=None)
        np.testing.assert_array_equal(cuda.read(moved), values)

    def test_copy_into_memory_from_the_driver(self, cuda):
        moved = db.from_dlpack(DlpackOnly(full(cuda, "torch", 4)), device="cuda:1", copy=None)
        assert str(moved.device) == "cuda:1"
        assert holds(cuda, moved, 4)

    @pytest.mark.parametrize("wrap", [lambda x: x, DlpackOnly], ids=["array", "unknown"])
    def test_stream_argument_belongs_to_the_destination(self, cuda, wrap):
        x, stream = full(cuda, "torch", 0), cuda.stream("cupy", 1)
        cuda.fill(x, 1)
        moved = db.to_cupy(wrap(x), device="cuda:1", copy=None, stream=stream)
        assert (cuda.read(moved, stream) == 1).all()

    def test_moving_needs_permission_to_copy(self, cuda):
        with pytest.raises(BufferError, match=r"cuda:1.*copy=None"):
            db.to_cupy(full(cuda, "torch", 0), device="cuda:1")

    def test_operands_on_two_devices(self, cuda):
        a, b = full(cuda, "torch", 1, device=1), full(cuda, "cupy", 0)
        with pytest.raises(ValueError, match="cuda:1 and cuda:0"):
            db.add(a, b)
        cuda.fill(b, 2)
        with db.options(placement="copy"):
            assert (cuda.read(db.add(a, b)) == 3).all()


class TestThreads:
    @both_ways
    def test_new_thread_with_no_context(self, cuda, source, target):
        x, stream = full(cuda, source, 1), cuda.stream(target)

        def work():
            tensor = db.from_dlpack(x, stream=stream)
            return db.add(tensor, x), db.convert(x, target, copy=True)

        with ThreadPoolExecutor(1) as pool:
            total, copy = pool.submit(work).result()
        assert holds(cuda, total, 2) and holds(cuda, copy, 1)

    @pytest.mark.simulator_only  # a real framework may bind a context of its own accord
    def test_new_thread_is_left_with_no_context(self, cuda):
        x, stream = full(cuda, "torch", 1), cuda.stream("cupy")

        def work():
            db.add(db.to_cupy(x, stream=stream), x)
            return cuda.current_context()

        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(work).result()

    def test_threads_on_their_own_streams_do_not_disturb_each_other(self, cuda):
        def count(start):
            with cuda.using(cuda.stream("torch")), cuda.using(cuda.stream("cupy")):
                x, ones = full(cuda, "torch", start), full(cuda, "cupy", 1)
                for _ in range(25):
                    x = db.to_torch(db.add(db.to_cupy(x), ones))
                return set(cuda.read(x).tolist())

        starts = range(0, 400, 100)
        with ThreadPoolExecutor(len(starts)) as pool:
            assert list(pool.map(count, starts)) == [{start + 25} for start in starts]

    @pytest.mark.device_only
    def test_waiting_for_the_device_gives_up_the_gil(self, cuda):
        x, stream = full(cuda, "cupy", 1), cuda.stream("cupy")
        tensor = db.from_dlpack(x, stream=stream)
        db.to_numpy(tensor, device="cpu", copy=None)
        with ThreadPoolExecutor(1) as pool, cuda.hold(stream):
            copy = pool.submit(db.to_numpy, tensor, device="cpu", copy=None)
            with pytest.raises(TimeoutError):
                copy.result(timeout=0.1)
        assert copy.result().all()


class TestFailures:
    @either_framework
    def test_device_that_does_not_exist(self, cuda, framework):
        with pytest.raises(ValueError, match="no device cuda:40"):
            db.convert(np.ones(3), framework, device="cuda:40", copy=None)

    def test_out_of_memory(self, cuda):
        huge = db.broadcast_to(db.from_dlpack(DlpackOnly(full(cuda, "torch", 1)))[:1], (1 << 40,))
        with pytest.raises(MemoryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            db.from_dlpack(huge, copy=True)
        assert holds(cuda, db.from_dlpack(huge[:4], copy=True), 1)

    @pytest.mark.simulator_only
    @pytest.mark.parametrize(
        "call", ["cuStreamGetCaptureInfo_v2", "cuEventRecord", "cuStreamWaitEvent", "cuLaunchKernel"]
    )
    def test_driver_error_has_its_name_and_loses_nothing(self, cuda, call):
        with cuda.using(cuda.stream("cupy")):
            a, b = full(cuda, "torch", 1), full(cuda, "cupy", 2)
            blocks = cuda.live_blocks("torch")
            cuda.fail_next(call, Status.LAUNCH_FAILED)
            with pytest.raises(db.CudaError, match=f"{call.removesuffix('_v2')}.*CUDA_ERROR_LAUNCH_FAILED"):
                db.add(a, b)
            assert not cuda.current_context()
            assert cuda.live_blocks("torch") == blocks
            assert holds(cuda, db.add(a, b), 3)

    @pytest.mark.simulator_only
    def test_release_that_fails_keeps_the_memory(self, cuda):
        def drop(references):
            cuda.fail_next("cuEventRecord", Status.OUT_OF_MEMORY)
            references.clear()

        assert on_new_streams(survives_pool_reuse, cuda, "torch", "cupy", db.to_cupy, drop=drop)

    @pytest.mark.simulator_only
    def test_no_driver(self):
        output = run_python("""
            import numpy as np, dlbridge as db
            for _ in range(2):
                try:
                    db.from_dlpack(np.ones(3), device="cuda:0", copy=None)
                except db.CudaError as error:
                    print(error)
            print(db.to_numpy(db.from_dlpack(np.ones(3), copy=True)))
        """)
        assert output.count("needs an NVIDIA driver") == 2
        assert output.endswith("[1. 1. 1.]\n")

    def test_forked_child_gets_a_clear_error_and_the_parent_goes_on(self, cuda):
        output = run_python("""
            import os, conftest, races, dlbridge as db
            cuda = conftest.make_harness()
            x, stream = races.full(cuda, "cupy", 1), cuda.stream("cupy")
            lent = db.from_dlpack(x, stream=stream)
            if os.fork() == 0:
                try:
                    db.from_dlpack(lent, stream=1)
                except db.CudaError as error:
                    print(error, flush=True)
                del lent
                os._exit(0)
            print(os.wait()[1], races.holds(cuda, db.from_dlpack(lent, stream=1), 1))
        """)
        assert "'spawn'" in output
        assert output.endswith("0 True\n")
