"""Making torch and CuPy act as one: the same stream, and the same memory pool."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dlbridge._lookup import adapter_named
from dlbridge.gpu._ordering import on_stream
from dlbridge.gpu._postponed import reclaim
from dlbridge.gpu._streams import LEGACY_HANDLE, PER_THREAD_HANDLE, as_stream

# torch's pool remembers a stream by its handle for as long as it caches a block, so these must not die.
_streams_in_pool: dict[int, object] = {}


def _frameworks() -> tuple[Any, Any]:
    adapter_named("torch"), adapter_named("cupy")  # each says what to install if it is missing
    import cupy
    import torch

    return torch, cupy


@contextmanager
def shared_stream() -> Iterator[Any]:
    """Put CuPy on torch's current stream, as of entry, for this thread and the current device.

    The stream first waits for CuPy's earlier work, and on exit CuPy's own stream waits for it.
    """
    torch, _ = _frameworks()
    stream = torch.cuda.current_stream()
    with on_stream(adapter_named("cupy"), as_stream(stream), stream.device_index) as borrowed:
        yield borrowed


def share_memory_pool() -> ExitStack:
    """Make CuPy allocate from torch's caching allocator, from this call on and on every thread.

    Undo it with `.close()` on the result, or use it in a `with` statement. Arrays made meanwhile stay valid.
    """
    torch, cupy = _frameworks()
    previous = cupy.cuda.get_allocator()

    def allocate(nbytes: int, device_id: int) -> Any:
        stream = cupy.cuda.get_current_stream(device_id)
        handle = 0 if stream.ptr == LEGACY_HANDLE else stream.ptr
        _streams_in_pool.setdefault(handle, stream)
        try:
            return torch.cuda.caching_allocator_alloc(nbytes, device_id, handle)
        except torch.cuda.OutOfMemoryError:
            if not reclaim():
                raise
        return torch.cuda.caching_allocator_alloc(nbytes, device_id, handle)

    release = torch.cuda.caching_allocator_delete
    from_torch = cupy.cuda.PythonFunctionAllocator(allocate, lambda pointer, _: release(pointer))

    def choose(nbytes: int) -> Any:
        # Every thread's own stream has the same handle, so torch would mix their blocks up.
        per_thread = cupy.cuda.get_current_stream().ptr == PER_THREAD_HANDLE
        return previous(nbytes) if per_thread else from_torch.malloc(nbytes)

    cupy.cuda.set_allocator(choose)
    undo = ExitStack()
    undo.callback(cupy.cuda.set_allocator, previous)
    return undo
