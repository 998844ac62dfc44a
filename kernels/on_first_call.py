"""Public functions whose work lies in modules that are slow to import, and so are imported on first call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from dlbridge.kernels.runtime._dispatch import Op


def ops() -> list[str]:
    """The names of all ops, sorted."""
    from dlbridge.kernels.ops.table import OPS

    return sorted(OPS)


@overload
def fuse(function: Callable[..., Any], /, *, static: Sequence[str] = ()) -> Op: ...
@overload
def fuse(*, static: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Op]: ...
def fuse(function: Callable[..., Any] | None = None, /, *, static: Sequence[str] = ()) -> Any:
    """Turn a function of elementwise ops and operators, optionally ending in reductions, into one kernel.

    Its arguments are arrays, Python scalars or None; a new scalar value is not a new trace. The parameters
    named in `static` are instead passed as they are (an axis, a flag, a dtype), with one trace per value.
    """
    if function is None:
        return functools.partial(fuse, static=static)
    from dlbridge.kernels.frontend.fuse import fused_op

    return fused_op(function, static)
