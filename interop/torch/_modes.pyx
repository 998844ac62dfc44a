"""Calling a torch function apart from its thread's modes, and seeing whether it kept its promise to only read."""

from collections.abc import Sequence
from typing import Any

import torch

set_grad_enabled = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)
cdef object is_grad_enabled = torch.is_grad_enabled
cdef object may_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)


def run_plainly(flat: "FlatFunction", *arrays: Any, **keywords: Any) -> Sequence[Any]:
    return run_in_place_of(flat, flat.function, arrays, keywords)


cpdef object run_in_place_of(object flat, object function, tuple arrays, dict keywords):
    """With grad mode and autocast off."""
    if may_autocast() and (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return run_in_place_of(flat, function, arrays, keywords)
    was_enabled = is_grad_enabled()
    cdef long long before = writes_to(arrays) if flat.only_reads else -1
    set_grad_enabled(False)
    try:
        results = function(*arrays, **keywords) if keywords else function(*arrays)
    finally:
        set_grad_enabled(was_enabled)
    if before >= 0 and writes_to(arrays) != before:
        flat.only_reads = False
        raise RuntimeError(
            "the wrapped function wrote to an argument, which it did not do when it was traced, and so "
            "changed the caller's array; pass copy=True to wrap"
        )
    return [each.detach() if getattr(each, "requires_grad", False) else each for each in results]


cdef long long writes_to(tuple arrays) except -2:
    """-1 in inference mode, which counts none."""
    cdef long long count = 0
    try:
        for each in arrays:
            count += <long long>each._version
    except RuntimeError:
        return -1
    return count
