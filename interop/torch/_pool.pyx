"""Whose CUDA memory a torch storage holds, for its release: torch's own, or memory that we lent it.

Told that its own block is in use on another stream, torch's allocator holds the block back by itself. It can then
wait for it when memory runs short, which it could not if we held it.
"""

from dlbridge._lease cimport Lease
from dlbridge._tensor cimport Tensor
from dlbridge.gpu cimport _release
from dlbridge.gpu._release cimport Loan, loan_stream
from dlbridge.gpu._streams cimport Stream, as_stream, same_stream

from typing import Any

import torch

cdef object TorchTensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef str LOAN = "_dlbridge_loan_stream"
cdef dict lasting_streams = {}  # torch's objects, by device and handle


def stream_of_loan(storage: Any) -> Any:
    return vars(storage).get(LOAN)


def owner_inside(Lease lease) -> Any:
    return lease.owner


_release.unwrappers[Lease] = owner_inside
_release.unwrappers[torch.UntypedStorage] = stream_of_loan
_release.unwrappers[TorchTensor] = TorchTensor.untyped_storage


cdef int note_loan(object array, Tensor tensor) except -1:
    """`array` was just made over the tensor, and torch would not tell that its memory is on loan."""
    if not (_release.live_loans and (type(tensor.owner) is Loan or type(tensor.owner) is Lease)):
        return 0
    cdef Stream stream = loan_stream(tensor.owner)
    if stream is not None:
        vars(array.untyped_storage())[LOAN] = stream
    return 0


cdef bint is_torchs_own(object storage) except -1:
    """Only a storage that torch allocated starts out resizable. If we fixed its size, we stand in for resize_."""
    return "resize_" in vars(storage) or storage.resizable()


cdef object lasting_stream(Stream stream, int device_id):
    """torch's object for its current stream, if that is `stream` and will outlive any block; else None."""
    key = (device_id, stream.raw)
    found = lasting_streams.get(key)
    # The other allocators warn about a block's own stream, or know nothing of streams.
    if found is None and torch.cuda.get_allocator_backend() == "native":
        current = torch.cuda.current_stream(device_id)
        is_external = current.cuda_stream != 0 and current.stream_id == current.cuda_stream
        if not is_external and same_stream(as_stream(current), stream):
            found = lasting_streams[key] = current
    return found


cdef bint record_stream(Tensor tensor, Stream stream) except -1:
    """False where torch would ignore the request."""
    array = tensor.origin
    if type(array) is not TorchTensor and type(array) is not Parameter:
        return False
    storage = array.untyped_storage()
    # The array may have been given another storage since it was read.
    if tensor.storage is not None and tensor.storage is not storage and tensor.storage not in vars(storage).values():
        return False
    if not is_torchs_own(storage):
        return False
    own = lasting_stream(stream, tensor.dl.device.device_id)
    if own is None:
        return False
    array.record_stream(own)  # nothing happens if that stream allocated the block
    return True
