"""The methods that torch looks for on dlbridge's classes, and their shield against Dynamo. Neither imports torch.

After a graph break Dynamo compiles each Python frame that it meets, also those that our compiled code calls.
"""

from cpython.object cimport PyObject
from dlbridge._convert cimport frames_are_watched, swap_frame_watcher
from dlbridge._types cimport set_type_attribute

import sys
from typing import Any

from dlbridge._convert import frame_switches
from dlbridge._tensor import Tensor
from dlbridge.interop.torch import dynamo_hook
from dlbridge.kernels.runtime._dispatch import Op, by_token

cdef extern from *:
    """
    #define call_slot(op) ((void **)((char *)(op) + Py_TYPE(op)->tp_vectorcall_offset))

    static void *replace_new(PyObject *cls, void *function) {
      PyTypeObject *type = (PyTypeObject *)cls;
      void *previous = (void *)type->tp_new;
      type->tp_new = (newfunc)function;
      type->tp_vectorcall = NULL; /* a shortcut around tp_new */
      return previous;
    }
    """
    void** call_slot(object op)
    void* replace_new(object cls, void* function)

ctypedef object (*Call)(object, PyObject**, size_t, PyObject*)
ctypedef object (*New)(object, PyObject*, PyObject*)

cdef object call = None
cdef Call plain_call
cdef New plain_new


def set_eval_frame(callback: object) -> object:
    setter = getattr(sys.modules.get("torch._C._dynamo.eval_frame"), "set_eval_frame", None)
    return None if setter is None else setter(callback)


cdef object shielded_call(object op, PyObject** args, size_t count, PyObject* keywords):
    if not frames_are_watched():
        return plain_call(op, args, count, keywords)
    watcher = swap_frame_watcher(None)
    try:
        return plain_call(op, args, count, keywords)
    finally:
        swap_frame_watcher(watcher)


cdef object shield(object op):
    global plain_call
    plain_call = <Call>call_slot(op)[0]  # the same for every op
    call_slot(op)[0] = <void*>shielded_call
    return op


cdef object new_shielded(object cls, PyObject* args, PyObject* kwargs):
    return shield(plain_new(cls, args, kwargs))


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


frame_switches.append(set_eval_frame)
for existing in list(by_token.values()):
    shield(existing)
plain_new = <New>replace_new(Op, <void*>new_shielded)
set_type_attribute(Tensor, "__torch_function__", classmethod(__torch_function__))
# Calls use the C slot. Only torch.compile, which cannot trace compiled code, looks this one up.
set_type_attribute(Op, "__call__", dynamo_hook.call)
