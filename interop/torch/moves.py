"""Moving a torch storage as torch would, but without freeing its old block."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_BY_DESCRIPTOR, _BY_NAME = "_share_fd_cpu_", "_share_filename_cpu_"
_sending = threading.local()
_DISABLERS = [
    getattr(torch._C, name)
    for name in ("DisableTorchFunction", "_DisableFuncTorch", "_DisableTorchDispatch")
    if hasattr(torch._C, name)
]


class outside_transforms:
    """torch's operators give plain tensors here, whatever mode or transform the caller is under."""

    def __enter__(self) -> None:
        self.guards = [disabler() for disabler in _DISABLERS]
        for guard in self.guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self.guards):
            guard.__exit__(None, None, None)


@contextmanager
def with_dispatch_modes() -> Iterator[None]:
    """Dispatch modes are heard here, also inside `outside_transforms` or the caller's own `no_dispatch`."""
    private: Any = torch._C
    exclude, keys = private._SetExcludeDispatchKeyGuard, private.DispatchKey
    with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):  # torch 2.6 turns off both
        yield


def sharing_method() -> str:
    """The storage's method that `share_memory_()` would call."""
    strategy = torch.multiprocessing.get_sharing_strategy()  # type: ignore[no-untyped-call]
    return _BY_NAME if strategy == "file_system" else _BY_DESCRIPTOR


def would_move(storage: Any, method: str) -> bool:
    """Memory that is shared in one way still moves to be shared in the other."""
    if not storage.is_shared():
        return True
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return method == _BY_DESCRIPTOR
    return method == _BY_NAME


def shared_copy(storage: Any, method: str) -> Any:
    allocate = storage._new_using_fd_cpu if method == _BY_DESCRIPTOR else storage._new_using_filename_cpu
    with outside_transforms():
        return allocate(storage.nbytes()).copy_(storage)


def in_a_queues_thread() -> bool:
    """There an error is only printed, and the receiver waits for ever."""
    return threading.current_thread().name == "QueueFeederThread"


def send_copy(storage: Any, method: str) -> Any:
    """What `method` returns, for a copy. This is for a torch that can move a storage only by freeing it."""
    warnings.warn(
        "arrays that dlbridge made point at this tensor, so the other process gets a copy of its whole "
        "storage, and does not share its writes; call share_memory_() before you convert it",
        RuntimeWarning,
        stacklevel=1,
    )
    _sending.copy = shared_copy(storage, method)  # the caller needs it open a moment longer
    _sending.copy._shared_incref()  # the caller counts the receiver on the original
    return getattr(_sending.copy, method)()


def resize_fixed(storage: Any, size: int) -> None:
    """Resize a storage that dlbridge marked as fixed. The mark leaves with the old block."""
    if storage.resizable() or not CAN_SWAP:
        torch.UntypedStorage.resize_(storage, size)
        return
    with outside_transforms():
        old, new = (type(storage)(nbytes, device=storage.device) for nbytes in (0, size))
        if kept := min(size, storage.nbytes()):
            new[:kept].copy_(storage[:kept])
    storage._swap_data_ptr_(old)  # in two steps, as sizes may differ only if one is zero
    storage._swap_data_ptr_(new)
