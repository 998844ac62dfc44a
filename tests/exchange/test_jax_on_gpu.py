"""JAX with torch and CuPy on a real GPU."""

import contextlib

import cupy
import numpy as np
import pytest
import torch
from cuda_harness import View
from matrix_cases import DTYPES_OF, LAYOUTS, REFUSED_BY, sample

import dlbridge as db

pytestmark = pytest.mark.device_only
both_frameworks = pytest.mark.parametrize("framework", ["torch", "cupy"])
STEPS = 2000


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    return jax


def keep_busy(stream):
    """Delay a stream by some 50 ms. JAX may wait on the host, so it cannot be held until a later line."""
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.__cuda_stream__()[1])):
        torch.cuda._sleep(100_000_000)


@both_frameworks
def test_every_dtype_both_ways(cuda, jax, framework):
    for dtype in sorted(DTYPES_OF["jax"] & DTYPES_OF[framework]):
        values, _ = sample(dtype, "row-major")
        with jax.enable_x64(True):
            x = cuda.array(framework, values)
            array = db.to_jax(x)
            assert array.unsafe_buffer_pointer() == View.of(x).pointer, dtype
            assert (array.dtype, np.asarray(array).tobytes()) == (values.dtype, values.tobytes())

            array = jax.device_put(values)
            x = db.convert(array, framework, allow_readonly=True)
            assert View.of(x).pointer == array.unsafe_buffer_pointer(), dtype
            assert (View.of(x).dtype, cuda.read(x).tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_into_jax(cuda, jax, layout):
    values, traits = sample("int32", layout)
    x = cuda.cupy(values)
    if traits & REFUSED_BY["jax"]:
        with pytest.raises(BufferError, match="copy=None"):
            db.to_jax(x)
    array = db.to_jax(x, copy=None if traits & REFUSED_BY["jax"] else False)
    np.testing.assert_array_equal(np.asarray(array ^ 1), values ^ 1, strict=True)


@both_frameworks
def test_jax_memory_is_read_only(cuda, jax, framework):
    array = jax.numpy.ones(1024)
    with pytest.raises(BufferError, match="allow_readonly=True"):
        db.convert(array, framework)
    cuda.fill(db.convert(array, framework, copy=None), 0)
    cuda.synchronize()
    assert array.sum() == 1024


@both_frameworks
def test_jax_waits_for_the_producers_stream(cuda, jax, framework):
    x, stream = cuda.array(framework, np.zeros(1024, np.float32)), cuda.stream(framework)
    increment = jax.jit(lambda array: array + 1)
    increment(db.to_jax(x)).block_until_ready()  # compiling would outlast the delay
    with cuda.using(stream):
        keep_busy(stream)
        cuda.fill(x, 7)
        result = increment(db.to_jax(x))
    assert (np.asarray(result) == 8).all()


@both_frameworks
def test_consumers_stream_waits_for_jax(cuda, jax, framework):
    def step(_, total):
        return jax.numpy.roll(total, 1) + 1

    slow = jax.jit(lambda start: jax.lax.fori_loop(0, STEPS, step, start))
    slow(jax.numpy.zeros(1 << 20)).block_until_ready()
    with cuda.using(cuda.stream(framework)):
        shared = db.convert(slow(jax.numpy.ones(1 << 20)), framework, allow_readonly=True)
        assert (cuda.read(shared) == STEPS + 1).all()


@both_frameworks
def test_jax_memory_outlives_the_consumers_work(cuda, jax, framework):
    fill = jax.jit(lambda value: jax.numpy.full(1024, value))
    array, stream = fill(7.0), cuda.stream(framework)
    with cuda.using(stream):
        shared = db.convert(array, framework, allow_readonly=True)
        keep_busy(stream)
        seen = cuda.snapshot(shared)
        array.delete()
        del array, shared
        _reused = jax.block_until_ready([fill(-1.0) for _ in range(8)])
        assert (cuda.read(seen) == 7).all()


def slow_reader(jax):
    """Adds up its argument many times over, so that it still reads long after it has returned."""

    @jax.jit
    def read(array):
        return jax.lax.fori_loop(0, STEPS, lambda _, total: jax.numpy.roll(total, 1) + array, array * 0)

    read(db.to_jax(torch.ones(1 << 20, device="cuda"))).block_until_ready()
    return read


@both_frameworks
@pytest.mark.parametrize("aside", [False, True])
def test_temporary_outlives_jaxs_work(cuda, jax, framework, aside):
    read, ones = slow_reader(jax), np.ones(1 << 20, np.float32)
    pool = cuda.stream(framework) if aside else cuda.current_stream(framework)
    with cuda.using(pool):
        other, references = cuda.array(framework, -ones), [cuda.array(framework, ones)]
    total = read(db.to_jax(references.pop()))
    with cuda.using(pool):
        _reuses = [cuda.snapshot(other) for _ in range(8)]
    assert (np.asarray(total) == STEPS).all()


@both_frameworks
def test_source_may_write_again_once_jax_has_let_go(cuda, jax, framework):
    read, x = slow_reader(jax), cuda.array(framework, np.ones(1 << 20, np.float32))
    total = read(db.to_jax(x))
    cuda.fill(x, 0)
    assert (np.asarray(total) == STEPS).all()


@both_frameworks
def test_lent_memory_is_not_donated(cuda, jax, framework):
    x, increment = (
        cuda.array(framework, np.ones(1024, np.float32)),
        jax.jit(lambda a: a + 1, donate_argnums=0),
    )
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # or XLA copies
        increment(db.to_jax(x)).block_until_ready()
    assert (np.asarray(increment(jax.numpy.copy(db.to_jax(x)))) == 2).all()
    assert (cuda.read(x) == 1).all()


def test_ops_on_jax_operands(cuda, jax):
    values = np.arange(1024, dtype=np.float32)
    array, x = jax.device_put(values), cuda.torch(values)
    in_jax, in_torch, total = db.add(array, x), db.multiply(x, array), db.sum(array)
    assert (type(in_jax), type(total), type(in_torch)) == (type(array), type(array), torch.Tensor)
    assert in_jax.devices() == array.devices()
    np.testing.assert_array_equal(np.asarray(in_jax + 1), 2 * values + 1)
    np.testing.assert_array_equal(cuda.read(in_torch), values * values)
    assert total.item() == values.sum()
    with pytest.raises(ValueError, match="read-only"):
        db.add(x, 1, out=array)


def test_moving_between_devices(cuda, jax):
    values = np.arange(6, dtype=np.int32).reshape(2, 3).T
    uploaded = db.to_jax(values, device=jax.devices()[0], copy=None)
    downloaded = db.to_jax(uploaded, device="cpu", copy=None)
    assert (uploaded.device.platform, downloaded.device.platform) == ("gpu", "cpu")
    assert uploaded.tolist() == downloaded.tolist() == values.tolist()
    assert db.to_cupy(downloaded, device="cuda", copy=None).tolist() == values.tolist()


def test_jax_pinned_memory(cuda, jax):
    pinned = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    array = jax.device_put(jax.numpy.arange(4.0), pinned)
    assert cupy.asnumpy(db.to_cupy(array, device="cuda", copy=None)).tolist() == [0, 1, 2, 3]
