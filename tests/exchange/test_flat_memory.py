"""A million exchanges leave memory as they found it."""

import collections
import ctypes
import gc
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dlpack_structs import Forwarder, aligned_bytes

import dlbridge as db

MILLION = 1_000_000
LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc's heap statistics")


class HeapStatistics(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def bytes_in_use():
    """Of malloc, and at least of Python's own allocator."""
    gc.collect(1)
    LIBC.mallinfo2.restype = HeapStatistics
    heap = LIBC.mallinfo2()
    return heap.uordblks + heap.hblkhd + 16 * sys.getallocatedblocks()


def assert_flat(exchange, source, count=MILLION, slack=1):
    def repeat(times):
        collections.deque(map(exchange, itertools.repeat(source, times)), maxlen=0)

    repeat(1000)
    before, references = bytes_in_use(), sys.getrefcount(source)
    repeat(count)
    assert bytes_in_use() - before < slack * count  # the smallest leak is 16 bytes a pass
    assert abs(sys.getrefcount(source) - references) < 1000  # JAX lets go in batches


def refusing(exchange):
    def attempt(source):
        try:
            exchange(source)
        except BufferError:
            return
        pytest.fail("not refused")

    return attempt


def floats(*shape):
    return aligned_bytes(4 * int(np.prod(shape))).view(np.float32).reshape(shape)


ROUTES = {
    "numpy to torch": (db.to_torch, floats(4)),
    "torch to numpy": (db.to_numpy, torch.ones(4)),
    "torch to a view": (lambda x: db.from_dlpack(x)[1:], torch.ones(4)),
    "many dimensions": (db.require, floats(*[2] * 6)),
    "legacy capsule": (lambda x: db.from_dlpack(x.__dlpack__()), db.from_dlpack(floats(4))),
    "unconsumed capsule": (lambda x: x.__dlpack__(max_version=(1, 0)), db.from_dlpack(floats(4))),
    "buffer out": (memoryview, db.from_dlpack(floats(4))),
    "buffer in": (db.from_dlpack, bytearray(4)),
    "array interface": (
        db.from_dlpack,
        SimpleNamespace(__array_interface__={"shape": (1,), "typestr": "|u1", "data": b"a"}),
    ),
    "unknown producer": (db.from_dlpack, Forwarder(floats(4))),
    "copy": (lambda x: db.from_dlpack(x, copy=True), floats(4)),
    "refused by the consumer": (refusing(db.to_torch), Forwarder(floats(4)[::-1])),
    "refused on reading": (refusing(db.from_dlpack), torch.ones(1, dtype=torch.complex64).conj()),
    "refused export": (refusing(db.Tensor.__dlpack__), db.from_dlpack(b"a")),
}


@pytest.mark.parametrize("route", ROUTES)
def test_host_route(route):
    assert_flat(*ROUTES[route])


def test_from_arrow(pa):
    assert_flat(db.to_numpy, pa.array([1, 2]))


def test_to_and_from_jax(jax):
    assert_flat(lambda x: db.from_dlpack(db.to_jax(x)), floats(4), MILLION // 4)


def test_to_and_from_tensorflow(tf):
    assert_flat(lambda x: db.from_dlpack(db.to_tensorflow(x)), floats(4))


def test_between_torch_and_cupy(cuda):
    assert_flat(lambda x: db.to_torch(db.to_cupy(x)), cuda.torch(floats(4)))


def assert_flat_loop(round_trip, start, count=20_000):
    """Each pass converts the result of the one before."""
    current, address = [round_trip(start)], db.from_dlpack(start).data_ptr

    def step(_):
        current[0] = round_trip(current[0])

    assert_flat(step, start, count, slack=8)
    assert db.from_dlpack(current[0]).data_ptr == address


ROUND_TRIPS = {
    "numpy, torch": lambda x: db.to_numpy(db.to_torch(x)),
    "torch, numpy": lambda x: db.to_torch(db.to_numpy(x)),
    "views": lambda x: db.to_numpy(db.to_torch(x)[:].T)[:].T,
    "bfloat16": lambda x: db.to_numpy(db.to_torch(x).view(torch.bfloat16)),
    "torch, Tensor": lambda x: db.to_torch(db.from_dlpack(x)),
    "numpy, Tensor": lambda x: db.to_numpy(db.from_dlpack(x)),
    "all three": lambda x: db.from_dlpack(db.to_numpy(db.from_dlpack(db.to_torch(x)))),
    "asarray": lambda x: np.asarray(db.from_dlpack(x)),
    "capsule": lambda x: db.from_dlpack(db.from_dlpack(x).__dlpack__()),
    "wrap": db.wrap(lambda x: x, "torch"),
}


@pytest.mark.parametrize("route", ROUND_TRIPS)
def test_loop_of_round_trips(route):
    assert_flat_loop(ROUND_TRIPS[route], floats(2, 2))


@pytest.mark.parametrize("home", ["numpy", "torch"])
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_loop_through_an_immutable_framework(framework, home):
    pytest.importorskip(framework)
    assert_flat_loop(lambda x: db.convert(db.convert(x, framework), home, allow_readonly=True), floats(4))


@pytest.mark.parametrize(
    "round_trip",
    [lambda x: db.to_cupy(db.to_torch(x)), lambda x: db.to_cupy(db.from_dlpack(x))],
    ids=["torch", "Tensor"],
)
def test_loop_on_one_stream(cuda, round_trip):
    assert_flat_loop(round_trip, cuda.cupy(floats(4)))


@pytest.mark.needs_numpy_2_1
def test_the_measure_sees_a_chain():
    with pytest.raises(AssertionError):
        assert_flat_loop(lambda x: np.from_dlpack(x), floats(4), 2000)


def test_the_measure_sees_the_smallest_leak():
    with pytest.raises(AssertionError):
        assert_flat(LIBC.malloc, 1, 50_000)
