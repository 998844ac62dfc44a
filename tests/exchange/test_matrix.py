"""Every producer, consumer, dtype, layout and copy mode on the host: the right bits or the due refusal."""

import collections
import itertools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from dlpack_structs import Forwarder, contents
from matrix_cases import DTYPES_OF, LAYOUTS, REFUSED_BY, STANDARD, numpy_dtype, sample

import dlbridge as db

CONSUMERS = ("numpy", "torch", "jax", "tensorflow", "Tensor")


class Seen(NamedTuple):
    dtype: str
    shape: tuple
    bits: bytes
    pointer: int


def look_at(x):
    """What an array's own framework says it holds."""
    if isinstance(x, db.Tensor):
        element = numpy_dtype(x.dtype.name)
        interface = {
            "shape": x.shape,
            "strides": tuple(stride * element.itemsize for stride in x.strides),
            "typestr": f"V{element.itemsize}",
            "data": (x.data_ptr or 1, True),
        }
        values = np.asarray(SimpleNamespace(__array_interface__=interface))
        return Seen(x.dtype.name, x.shape, values.tobytes(), x.data_ptr)
    if isinstance(x, torch.Tensor):
        values = x.view(getattr(torch, f"int{8 * x.itemsize}", x.dtype)).numpy()
        return Seen(str(x.dtype).removeprefix("torch."), x.shape, values.tobytes(), x.data_ptr())
    if isinstance(x, np.ndarray):
        pointer = x.ctypes.data
    elif hasattr(x, "unsafe_buffer_pointer"):
        pointer = x.unsafe_buffer_pointer()
    else:
        pointer, x = contents(x.__dlpack__()).data, np.asarray(x.numpy())
    name = x.dtype.name.replace("int4", "int4_padded")
    return Seen(name, tuple(x.shape), np.asarray(x).tobytes(), pointer)


def make_torch(view, dtype):
    block = torch.from_numpy(view.base)[view.ctypes.data - view.base.ctypes.data :]
    typed = torch.frombuffer(block.numpy(), dtype=getattr(torch, dtype), count=len(block) // view.itemsize)
    return typed.as_strided(view.shape, [stride // view.itemsize for stride in view.strides])


def make_jax(view, dtype):
    import jax

    if view.flags.c_contiguous:
        return jax.device_put(view.copy(), may_alias=False)
    return jax.dlpack.from_dlpack(view) if dtype in STANDARD else None  # the only way to another axis order


def make_tensorflow(view, dtype):
    import tensorflow as tf

    return tf.constant(view.copy())


def make_arrow(view, dtype):
    import pyarrow as pa

    if view.ndim != 1:
        return pa.Tensor.from_numpy(view) if view.ndim and view.size else None
    return pa.Array.from_buffers(pa.from_numpy_dtype(view.dtype), len(view), [None, pa.py_buffer(view)])


def make_read_only(view, dtype):
    view.flags.writeable = False
    return view


def make_interface(view, dtype):
    return SimpleNamespace(owner=view, __array_interface__=view.__array_interface__)


def make_tensor(view, dtype):
    return db.from_dlpack(view).view(dtype)


class Producer(NamedTuple):
    make: object  # (view, dtype) to the producer's array, or to None if it has no such array
    dtypes: set
    cannot_hold: set = frozenset()
    read_only: bool = False
    framework: str | None = None
    own_memory: bool = False  # it may copy the view into memory of its own


PRODUCERS = {
    "numpy": Producer(lambda view, _: view, DTYPES_OF["numpy"], framework="numpy"),
    "read-only numpy": Producer(make_read_only, DTYPES_OF["numpy"], read_only=True, framework="numpy"),
    "torch": Producer(make_torch, DTYPES_OF["torch"], {"negative"}, framework="torch"),
    "jax": Producer(make_jax, DTYPES_OF["jax"], REFUSED_BY["jax"], True, "jax", own_memory=True),
    "tensorflow": Producer(
        make_tensorflow,
        DTYPES_OF["tensorflow"],
        REFUSED_BY["tensorflow"],
        True,
        "tensorflow",
        own_memory=True,
    ),
    "pyarrow": Producer(make_arrow, STANDARD - {"bool", "complex64", "complex128"}, {"negative"}, True),
    "buffer": Producer(lambda view, _: memoryview(view), STANDARD),
    "array interface": Producer(make_interface, STANDARD),
    "unknown DLPack producer": Producer(lambda view, _: Forwarder(view), STANDARD),
    "legacy capsule": Producer(lambda view, _: view.__dlpack__(), STANDARD),
    "Tensor": Producer(make_tensor, DTYPES_OF["Tensor"], framework="Tensor"),
}


@pytest.fixture
def frameworks(request, producer, consumer):
    if "pyarrow" in producer:
        request.getfixturevalue("pa")
    if "tensorflow" in (producer, consumer):
        request.getfixturevalue("tf")
    if "jax" in (producer, consumer):
        with request.getfixturevalue("jax").enable_x64(True):
            yield
    else:
        yield


def due_outcome(producer, consumer, dtype, traits, copy):
    if dtype not in DTYPES_OF[consumer]:
        return "no such dtype"
    needs_copy = producer.framework != consumer and traits & REFUSED_BY[consumer]
    if needs_copy and copy is False:
        return "needs a copy"
    return "copied" if needs_copy or copy else "shared"


def outcome(array, consumer, copy, due):
    try:
        with db.trace() as events:
            result = (
                db.from_dlpack(array, copy=copy)
                if consumer == "Tensor"
                else db.convert(array, consumer, copy=copy)
            )
    except BufferError as error:
        if f"has no {due.dtype} dtype" in str(error):
            return "no such dtype"
        return "needs a copy" if "pass copy=None" in str(error) else repr(error)
    seen = look_at(result)
    if seen[:3] != due[:3]:
        return f"wrong values: {seen}"
    copied = any(event.kind == "copy" for event in events)
    if due.bits and (seen.pointer == due.pointer) == copied:
        return f"the trace says {events}, and the pointer disagrees"
    if due.bits and copied and seen.pointer % 256:
        return "the copy is not aligned"
    return "copied" if copied else "shared"


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_pair(producer, consumer, frameworks, record_property):
    source = PRODUCERS[producer]
    found, due = {}, {}
    for case in itertools.product(sorted(source.dtypes), LAYOUTS, (False, None, True)):
        dtype, layout, copy = case
        view, traits = sample(dtype, layout)
        array = None if traits & source.cannot_hold else source.make(view, dtype)
        if array is None:
            continue
        pointer = look_at(array).pointer if source.own_memory else view.ctypes.data
        if source.read_only and view.size:
            traits = traits | {"read-only"}
        due[case] = due_outcome(source, consumer, dtype, traits, copy)
        found[case] = outcome(array, consumer, copy, Seen(dtype, view.shape, view.tobytes(), pointer))
    assert {case: (found[case], due[case]) for case in due if found[case] != due[case]} == {}
    assert "copied" in found.values()
    record_property("outcomes", dict(collections.Counter(found.values())))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_consumers_compute_on_what_they_were_given(layout, jax):
    view, _ = sample("int32", layout)
    for array in (db.to_jax(view, copy=None), db.to_torch(view, copy=None)):
        np.testing.assert_array_equal(np.asarray(array ^ 1), view ^ 1, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensorflow_computes_on_what_it_was_given(layout, tf):
    view, _ = sample("int32", layout)
    np.testing.assert_array_equal(tf.bitwise.invert(db.to_tensorflow(view, copy=None)), ~view, strict=True)
