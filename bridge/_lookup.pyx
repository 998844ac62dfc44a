"""Finding the adapter for an array or a name, and loading it on first need."""

cimport cython
from cpython.object cimport PyObject
from libc.string cimport memset
from dlbridge cimport _streams
from dlbridge._adapter cimport Adapter, ExchangeAdapter, find_exchange_api
from dlbridge._capsule cimport adopt_capsule
from dlbridge._device cimport on_cuda
from dlbridge._streams cimport Stream, order, same_stream
from dlbridge._tensor cimport Tensor, byte_count, summary, tensor_from_managed

import functools
import sys

from dlbridge import registry, tracing
from dlbridge._intake import HiddenCaptureError

cdef enum:
    CACHED_TYPES = 1024  # bounded, as classes made in a loop would otherwise never be freed

cdef dict by_type = {}
cdef dict by_name = {}


@cython.final
cdef class TensorAdapter(Adapter):
    cpdef Tensor read(self, object array, object consumer):
        cdef Tensor tensor = <Tensor?>array
        tensor.source.verify(tensor)
        return tensor

    cpdef object materialize(self, object array):
        return None


@cython.final
cdef class CapsuleAdapter(Adapter):
    cpdef Tensor read(self, object array, object consumer):
        cdef Tensor tensor = tensor_from_managed(self, adopt_capsule(array))
        if consumer is _streams.UNORDERED or not on_cuda(tensor.dl.device):
            return tensor
        return self.settle(tensor, join_ambient_streams(tensor.dl.device.device_id))


TENSOR_ADAPTER = TensorAdapter("Tensor")


cdef int forget_types() except -1:
    memset(recent, 0, sizeof(recent))
    memset(numbered, 0, sizeof(numbered))
    by_type.clear()
    return 0


def register(Adapter adapter not None):
    """Add a framework. It replaces any adapter of the same name, and is asked about types first."""
    if not adapter.name:
        raise ValueError("the adapter has no name; call Adapter.__init__(self, name, accepts)")
    replaced = by_name.pop(adapter.name, None)
    by_name[adapter.name] = adapter
    forget_types()
    del replaced  # only now is it out of the cache


@functools.cache
def plugins():
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="dlbridge.adapters")}


cpdef Adapter adapter_named(object name):
    cdef Adapter adapter = by_name.get(name)
    if adapter is not None:
        return adapter
    if name in registry.frameworks:
        try:
            adapter = registry.load(registry.frameworks[name].adapter)()
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            raise ModuleNotFoundError(
                f"{name} is not installed; `pip install {registry.frameworks[name].distribution}`", name=name
            ) from None
    elif name in plugins():
        adapter = plugins()[name].load()()
    else:
        known = sorted({*registry.frameworks, *plugins(), *by_name})
        raise ValueError(f"unknown framework {name!r}; the known ones are {', '.join(known)}")
    return by_name.setdefault(name, adapter)


cdef Adapter loaded_owner(object cls):
    for adapter in reversed(list(by_name.values())):
        if adapter.owns(cls):
            return adapter
    return None


cdef Adapter choose(object cls):
    cdef ExchangeAdapter exchange
    if cls is Tensor:
        return TENSOR_ADAPTER
    if (cls.__module__, cls.__name__) == ("builtins", "PyCapsule"):
        return CapsuleAdapter("capsule")
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__} - sys.stdlib_module_names
    for name, framework in registry.frameworks.items():
        if packages.intersection(framework.packages):
            adapter_named(name)
    if packages and loaded_owner(cls) is None:
        for name in packages.intersection(plugins()):
            adapter_named(name)
    cdef Adapter adapter = loaded_owner(cls)
    if adapter is not None:
        return adapter
    if find_exchange_api(cls) != NULL:
        exchange = ExchangeAdapter(cls.__name__, has_streams=True)
        exchange.api = find_exchange_api(cls)
        return exchange
    if hasattr(cls, "__dlpack__"):
        return Adapter(cls.__name__)
    return registry.services["protocols"](cls)


cdef Adapter look_up_type(object cls):
    adapter = by_type.get(cls)
    if adapter is None:
        adapter = choose(cls)
        if len(by_type) >= CACHED_TYPES:
            forget_types()
        adapter = by_type.setdefault(cls, adapter)
    recent_slot(<void*>cls)[0] = Recent(<PyObject*>cls, <PyObject*>adapter)
    return <Adapter>adapter


def adapter_of(array):
    return adapter_for(array)


cdef Tensor read_materialized(Adapter adapter, object array, object refusal):
    """Read a plain copy of an array that was refused, or raise the refusal if no copy helps."""
    plain = None if isinstance(refusal, HiddenCaptureError) else adapter.materialize(array)
    if plain is None:
        raise refusal
    cdef Tensor tensor = adapter_for(plain).read(plain, None)
    if tracing.listeners:
        tracing.emit("copy", summary(tensor), byte_count(tensor), str(refusal).partition(";")[0])
    return tensor


cdef list current_streams(int device_id):
    """The current streams of the frameworks that the program has imported."""
    for name, framework in registry.frameworks.items():
        if framework.has_streams and name not in by_name and sys.modules.get(name) is not None:
            adapter_named(name)
    return [
        (<Adapter>adapter).stream_on(device_id)
        for adapter in list(by_name.values())
        if (<Adapter>adapter).has_streams
    ]


cdef Stream ambient_stream(int device_id):
    """The stream that this thread is working on: the first framework's that is not the default one."""
    for stream in current_streams(device_id):
        if stream is not _streams.LEGACY:
            return stream
    return _streams.LEGACY


cpdef Stream kept_stream(Stream stream, int device_id):
    """The same stream with something that keeps it alive, or None if it is a handle of unknown origin."""
    if type(stream.keeper) is not int or stream.raw <= _streams.PER_THREAD_HANDLE:
        return stream
    for known in current_streams(device_id):
        if same_stream(known, stream):
            return known
    return None


cpdef Stream join_ambient_streams(int device_id):
    """A stream on which memory is ready when nobody says which stream wrote it."""
    cdef Stream joined = ambient_stream(device_id)
    for stream in dict.fromkeys([_streams.LEGACY, *current_streams(device_id)]):
        order(stream, device_id, joined, device_id, "the producer named no stream")
    return joined
