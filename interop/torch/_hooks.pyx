"""The methods that torch looks for on dlbridge's classes, and their shield against Dynamo. Neither imports torch.

After a graph break Dynamo compiles each Python frame that it meets, also those that our compiled code calls.
"""

cimport cython
from dlbridge._convert cimport frames_are_watched, swap_frame_watcher
from dlbridge._types cimport set_type_attribute

import sys
from typing import Any

from dlbridge._convert import frame_switches
from dlbridge._tensor import Tensor
from dlbridge.interop.torch import dynamo_hook
from dlbridge.kernels.runtime._dispatch import Op

cdef object call = None


def set_eval_frame(callback: object) -> object:
    setter = getattr(sys.modules.get("torch._C._dynamo.eval_frame"), "set_eval_frame", None)
    return None if setter is None else setter(callback)


def __torch_function__(cls, function: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    global call
    cdef bint watched = frames_are_watched()
    watcher = swap_frame_watcher(None) if watched else None
    try:
        if call is None:
            from dlbridge.interop.torch.function import call
        return call(function, args, kwargs)
    finally:
        if watched:
            swap_frame_watcher(watcher)


@cython.binding(False)
def generation(op: Op) -> str:
    """What `watcher()` says. Dynamo guards on this attribute, and so asks it before each call."""
    return "" if op.watcher is None else op.watcher()


frame_switches.append(set_eval_frame)
set_type_attribute(Tensor, "__torch_function__", classmethod(__torch_function__))
# Calls use the C slot. Only torch.compile, which cannot trace compiled code, looks this one up.
set_type_attribute(Op, "__call__", dynamo_hook.call)
# Dynamo in torch 2.6 reads a computed attribute only if it is a property over a built-in function.
set_type_attribute(Op, "generation", property(generation))
