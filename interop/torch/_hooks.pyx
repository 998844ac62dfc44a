"""The methods that torch looks for on dlbridge's classes. Installing them does not import torch."""

from dlbridge._types cimport set_type_attribute

from typing import Any

from dlbridge._tensor import Tensor
from dlbridge.interop.torch import dynamo_hook
from dlbridge.kernels.runtime._dispatch import Op

cdef object call = None


def __torch_function__(cls, function: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    global call
    if call is None:
        from dlbridge.interop.torch.function import call
    return call(function, args, kwargs)


set_type_attribute(Tensor, "__torch_function__", classmethod(__torch_function__))
# Calls use the C slot. Only torch.compile, which cannot trace compiled code, looks this one up.
set_type_attribute(Op, "__call__", dynamo_hook.call)
