"""What happens to operands that are on different devices."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

Placement = Literal["strict", "warn", "copy"]
_placement: ContextVar[Placement] = ContextVar("placement", default="strict")


@contextmanager
def options(*, placement: Placement | None = None) -> Iterator[None]:
    """Set options for this thread or task, inside the block.

    placement: "strict" refuses operands on different devices. "copy" copies them to the device of `out`, or
    else of the first array. "warn" does so with a warning.
    """
    if placement is not None and placement not in get_args(Placement):
        raise ValueError(f"placement must be one of {get_args(Placement)}, not {placement!r}")
    token = _placement.set(placement or _placement.get())
    try:
        yield
    finally:
        _placement.reset(token)


def permit_move(op: str, source: object, destination: object) -> None:
    mode = _placement.get()
    if mode == "strict":
        raise ValueError(
            f"{op} got arrays on {destination} and {source}; move one with "
            f"from_dlpack(x, device='{destination}', copy=None), or use dlbridge.options(placement='copy')"
        )
    if mode == "warn":
        warnings.warn(f"{op} copies an operand from {source} to {destination}", RuntimeWarning, stacklevel=2)
