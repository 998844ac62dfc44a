"""The test double is only worth its faults. What is legal runs on a real GPU too, which checks the model."""

import ctypes
import threading

import ml_dtypes
import numpy as np
import pytest
from cuda_harness import View
from simulator.errors import Status
from simulator.streams import CaptureMode

from dlbridge.gpu import driver
from dlbridge.kernels.cuda import compiler

FRAMEWORKS = ("torch", "cupy")
ZEROS = np.zeros(64, np.float32)

SCALE = """
extern "C" __global__ void scale(float* x, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= 2;
}
"""
REVERSE = """
template <class T> __global__ void __launch_bounds__(64) reverse(T* __restrict__ x) {
    DECLARATION;
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[63 - threadIdx.x];
}
"""
SHARED_DECLARATIONS = (
    "__shared__ T tile[64]",
    "static __shared__ T tile[64]",
    "__shared__ alignas(16) T tile[64]",
    "extern __shared__ T tile[]",
    "extern __shared__ __align__(sizeof(T)) T tile[]",
)


def launch(source, name, grid, block, *arguments, shared_bytes=0, device=0):
    """Through the bare driver, on the legacy stream. Arguments are arrays or ctypes values."""
    function = compiler.load_kernel(source, name, device)
    values = [
        ctypes.c_void_p(View.of(each).pointer) if hasattr(each, "shape") else each for each in arguments
    ]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    shape = grid, 1, 1, block, 1, 1, shared_bytes
    with driver.on_device(device):
        driver.call("cuLaunchKernel", ctypes.c_void_p(function), *shape, None, pointers, None)


def record(cuda, stream):
    event = ctypes.c_void_p()
    with driver.on_device(0):
        driver.call("cuEventCreate", ctypes.byref(event), 2)
        driver.call("cuEventRecord", event, ctypes.c_void_p(cuda.handle(stream)))
    return event


def order(cuda, first, second):
    with driver.on_device(0):
        driver.call("cuStreamWaitEvent", ctypes.c_void_p(cuda.handle(second)), record(cuda, first), 0)


def status_of(call, *arguments):
    with driver.on_device(0):
        return getattr(driver.library(), call)(*arguments)


class TestArrays:
    @pytest.mark.parametrize("framework", FRAMEWORKS)
    @pytest.mark.parametrize("dtype", [bool, np.int16, np.complex64, ml_dtypes.bfloat16])
    @pytest.mark.parametrize(
        "view",
        [
            lambda x: x,
            lambda x: x.T,
            lambda x: x[1:, 1::2],
            lambda x: x[0, 3, ...],
            lambda x: np.broadcast_to(x[1], (2, 5)),
        ],
    )
    def test_upload_keeps_values_strides_and_alignment(self, cuda, framework, dtype, view):
        values = view(np.arange(15).reshape(3, 5).astype(dtype))
        x = cuda.array(framework, values)
        assert (View.of(x).strides, View.of(x).pointer % 16) == (values.strides, values.ctypes.data % 16)
        assert cuda.read(x).tobytes() == cuda.read(cuda.snapshot(x)).tobytes() == values.tobytes()

    def test_cupy_keeps_negative_strides(self, cuda):
        x = cuda.cupy(np.arange(6.0)[::-2])
        assert (x.strides, cuda.read(x).tolist()) == ((-16,), [5, 3, 1])

    @pytest.mark.parametrize("framework", FRAMEWORKS)
    def test_empty_array(self, cuda, framework):
        assert cuda.read(cuda.array(framework, np.empty((0, 3)))).shape == (0, 3)


class TestKernels:
    def test_parameters_are_copied_at_launch(self, cuda):
        x, count = cuda.cupy(ZEROS + 1), ctypes.c_int(50)
        launch(SCALE, "scale", 2, 32, x, count)
        count.value = 0
        assert cuda.read(x).tolist() == [2] * 50 + [1] * 14

    def test_struct_parameter(self, cuda):
        source = """struct Pair { int first, second; };
            __global__ void store(char, const __grid_constant__ Pair pair, int* x) { *x = pair.second; }"""
        x = cuda.torch(np.zeros(1, np.int32))
        launch(source, "store", 1, 1, ctypes.c_char(), (ctypes.c_int * 2)(3, 4), x)
        assert cuda.read(x) == 4

    @pytest.mark.parametrize("declaration", SHARED_DECLARATIONS)
    def test_shared_memory(self, cuda, declaration):
        x = cuda.cupy(np.arange(64.0))
        launch(REVERSE.replace("DECLARATION", declaration), "reverse<double>", 1, 64, x, shared_bytes=512)
        assert cuda.read(x).tolist() == list(range(63, -1, -1))

    def test_warp_operations(self, cuda):
        source = """__global__ void warp(int (*rows)[64]) {
            const int i = threadIdx.x;
            rows[0][i] = __shfl_sync(~0u, i, 3, 8);
            rows[1][i] = __shfl_up_sync(~0u, i, 2);
            rows[2][i] = __shfl_down_sync(~0u, double(i), 5, 16);
            rows[3][i] = __shfl_xor_sync(~0u, i, 9);
            rows[4][i] = __ballot_sync(~0u, i % 32 < 3);
            rows[5][i] = __any_sync(~0u, i == 40) + 2 * __all_sync(~0u, i != 40);
            rows[6][i] = __syncthreads_count(i < 7);
            rows[7][i] = i % 32 < 4 ? __shfl_sync(0xF, i, 2) : -1;
        }"""
        rows, i = cuda.cupy(np.zeros((8, 64), np.int32)), np.arange(64)
        launch(source, "warp", 1, 64, rows)
        shuffles = i // 8 * 8 + 3, np.where(i % 32 < 2, i, i - 2), np.where(i % 16 < 11, i + 5, i), i ^ 9
        votes = i * 0 + 7, np.where(i < 32, 2, 1), i * 0 + 7
        expected = *shuffles, *votes, np.where(i % 32 < 4, i // 32 * 32 + 2, -1)
        np.testing.assert_array_equal(cuda.read(rows), expected)

    @pytest.mark.parametrize(
        ("cuda_type", "dtype"),
        [
            ("__half", np.float16),
            ("__nv_bfloat16", ml_dtypes.bfloat16),
            ("__nv_fp8_e4m3", ml_dtypes.float8_e4m3fn),
            ("__nv_fp8_e5m2", ml_dtypes.float8_e5m2),
        ],
    )
    def test_small_floats_round_and_widen(self, cuda, cuda_type, dtype):
        source = """#include <cuda_fp8.h>
            template <class T> __global__ void narrow(float* wide, T* small) {
                small[blockIdx.x] = T(wide[blockIdx.x]);
                wide[blockIdx.x] = float(small[blockIdx.x]);
            }"""
        itemsize = np.dtype(dtype).itemsize
        every = np.arange(256**itemsize, dtype=f"u{itemsize}").view(dtype).astype(np.float32)
        exact = np.sort(every[np.isfinite(every)])
        values = np.concatenate([exact, exact[1:] / 2 + exact[:-1] / 2, exact * np.float32(0.9), [np.nan]])
        values = values.astype(np.float32)
        wide, small = cuda.torch(values), cuda.torch(np.zeros(values.size, dtype))
        launch(source, f"narrow<{cuda_type}>", values.size, 1, wide, small)
        expected = values.astype(dtype)
        assert cuda.read(small)[:-1].tobytes() == expected[:-1].tobytes()
        np.testing.assert_array_equal(cuda.read(wide), expected.astype(np.float32))


@pytest.mark.simulator_only
class TestBrokenKernels:
    def test_missing_bounds_check(self, cuda):
        x = cuda.cupy(ZEROS[:63])
        launch(SCALE.replace("if (i < n)", ""), "scale", 2, 32, x, ctypes.c_int(63))
        with cuda.expect_fault(r"out-of-bounds read .* thread \(31, 0, 0\) of block \(1, 0, 0\)"):
            cuda.read(x)

    def test_missing_barrier(self, cuda):
        source = REVERSE.replace("DECLARATION", SHARED_DECLARATIONS[0]).replace("__syncthreads();", "")
        x = cuda.cupy(np.arange(64.0))
        launch(source, "reverse<double>", 1, 64, x)
        assert np.isnan(cuda.read(x)).any()

    @pytest.mark.parametrize(
        ("body", "fault"),
        [
            ("x[-1] = 0", "out-of-bounds write"),
            ("float4 v = *(float4*)(x + 1); *x = v.x", "misaligned"),
            ("*(float2*)(x + 1) = float2{}", "misaligned"),
            ("float v[2]; memcpy(v, x + 63, 8); *x = v[0]", "out-of-bounds read"),
            ("*x = *(float*)(size_t)(*x + 64)", "out-of-bounds read"),
            ("extern __shared__ float tile[]; tile[2] = *x", "out-of-bounds write"),
            ("*x = int(threadIdx.x) / int(*x)", "integer division"),
            ("if (threadIdx.x) __syncthreads(); else __syncwarp()", "deadlock"),
        ],
    )
    def test_fault_is_reported(self, cuda, body, fault):
        x = cuda.cupy(ZEROS)
        launch(f"__global__ void broken(float* x) {{ {body}; }}", "broken", 1, 32, x, shared_bytes=8)
        with cuda.expect_fault(fault):
            cuda.synchronize()

    def test_pointer_of_another_device(self, cuda):
        x = cuda.cupy(ZEROS, device=1)
        launch(SCALE, "scale", 1, 1, x, ctypes.c_int(1))
        with cuda.expect_fault("another device's memory"):
            cuda.synchronize()


@pytest.mark.parametrize("framework", FRAMEWORKS)
class TestOrdering:
    def copy_of_a_late_write(self, cuda, framework, writer, reader, ordered=False):
        x = cuda.array(framework, ZEROS)
        with cuda.hold(writer):
            with cuda.using(writer):
                cuda.fill(x, 1)
            if ordered:
                order(cuda, writer, reader)
            with cuda.using(reader):
                seen = cuda.snapshot(x)
        cuda.synchronize()
        return cuda.read(seen)

    def test_a_wait_orders_two_streams(self, cuda, framework):
        streams = cuda.stream(framework), cuda.stream(framework)
        assert self.copy_of_a_late_write(cuda, framework, *streams, ordered=True).all()

    @pytest.mark.simulator_only
    def test_a_missing_wait_gives_the_old_value(self, cuda, framework):
        streams = cuda.stream(framework), cuda.stream(framework)
        assert not self.copy_of_a_late_write(cuda, framework, *streams).any()

    def test_legacy_stream_is_ordered_with_blocking_streams(self, cuda, framework):
        legacy, blocking = cuda.current_stream(framework), cuda.stream(framework, blocking=True)
        assert self.copy_of_a_late_write(cuda, framework, legacy, blocking).all()
        assert self.copy_of_a_late_write(cuda, framework, blocking, legacy).all()

    @pytest.mark.simulator_only
    def test_legacy_stream_is_not_ordered_with_other_streams(self, cuda, framework):
        streams = cuda.current_stream(framework), cuda.stream(framework)
        assert not self.copy_of_a_late_write(cuda, framework, *streams).any()

    @pytest.mark.simulator_only
    def test_pool_overwrites_a_block_that_another_stream_still_reads(self, cuda, framework):
        x = cuda.array(framework, ZEROS)
        pointer = View.of(x).pointer
        with cuda.using(cuda.stream(framework)):
            seen = cuda.snapshot(x)
            del x
            assert np.isnan(cuda.read(seen)).all()
        assert View.of(cuda.array(framework, ZEROS)).pointer == pointer

    def test_replay_runs_both_sides_of_a_fork(self, cuda, framework):
        x, side = cuda.array(framework, ZEROS), cuda.stream(framework)
        with cuda.capture(framework) as graph:
            order(cuda, graph.stream, side)
            with cuda.using(side):
                cuda.fill(x, 1)
            order(cuda, side, graph.stream)
            seen = cuda.snapshot(x)
        assert not cuda.read(x).any()
        graph.replay()
        assert cuda.read(seen).all()


@pytest.mark.simulator_only
class TestDriverRules:
    def test_event_is_not_ready_until_its_work_has_run(self, cuda):
        x = cuda.cupy(ZEROS)
        cuda.fill(x, 1)
        event = record(cuda, 0)
        assert status_of("cuEventQuery", event) == Status.NOT_READY
        cuda.wait(0)
        assert status_of("cuEventQuery", event) == 0

    def test_each_thread_has_its_own_stream_2(self, cuda):
        x, seen = cuda.cupy(ZEROS), []
        with cuda.using(cuda.per_thread_stream()):
            cuda.fill(x, 1)
        thread = threading.Thread(target=lambda: seen.append(cuda.read(x, stream=2)))
        thread.start()
        thread.join()
        assert not seen[0].any()
        assert cuda.read(x, stream=2).all()

    def test_destroyed_stream(self, cuda):
        handle = cuda.handle(cuda.stream("cupy"))
        with cuda.expect_fault("destroyed stream"):
            status_of("cuStreamSynchronize", handle)

    def test_no_context(self, cuda):
        driver.device_count()
        with cuda.expect_fault("no current context"):
            driver.library().cuStreamSynchronize(0)

    def test_event_of_another_device(self, cuda):
        stream = cuda.stream("torch", device=1)
        with cuda.expect_fault("another device's stream"):
            status_of("cuEventRecord", record(cuda, 0), cuda.handle(stream))

    def test_waiting_for_a_held_stream(self, cuda):
        with cuda.expect_fault("held stream"), cuda.hold(0):
            cuda.wait(0)

    def test_an_ignored_fault_still_fails_the_test(self, cuda):
        assert status_of("cuDeviceGetAttribute", ctypes.byref(ctypes.c_int()), -1, 0) == Status.UNKNOWN
        with pytest.raises(AssertionError, match="KeyError"):
            cuda.finish()

    def test_capture_cannot_wait_for_outside_work(self, cuda):
        event = record(cuda, 0)
        with cuda.expect_fault("ISOLATION"), cuda.capture("cupy") as graph:
            status_of("cuStreamWaitEvent", cuda.handle(graph.stream), event, 0)

    def test_fork_must_rejoin(self, cuda):
        x, side = cuda.cupy(ZEROS), cuda.stream("cupy")
        with cuda.expect_fault("UNJOINED"), cuda.capture("cupy") as graph, cuda.using(side):
            order(cuda, graph.stream, side)
            cuda.fill(x, 1)

    def test_legacy_stream_is_off_limits_while_a_blocking_stream_captures(self, cuda):
        event, answer = record(cuda, 0), ctypes.byref(ctypes.c_int())
        with cuda.capture("cupy", blocking=True):
            assert status_of("cuStreamGetCaptureInfo_v2", 0, answer, *[None] * 4) == 906
        with cuda.expect_fault("IMPLICIT"), cuda.capture("cupy", blocking=True):
            status_of("cuEventRecord", event, 0)

    def test_query_ends_a_global_capture_unless_the_thread_is_relaxed(self, cuda):
        def query(mode):
            with driver.on_device(0):  # which puts the mode back
                driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(mode)))
                return driver.library().cuEventQuery(event)

        event = record(cuda, 0)
        with cuda.capture("torch"):
            assert query(CaptureMode.RELAXED) == 0
        with cuda.expect_fault("UNSUPPORTED"), cuda.capture("torch"):
            query(CaptureMode.GLOBAL)
