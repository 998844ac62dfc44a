"""What a planner is told about a call, and what it answers.

An `Op` calls its planner once per signature and replays the answer from compiled code, so a plan may depend
on nothing but the `Request`. Slots number a call's values: the operands, the results, the workspace.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dlbridge._dtype import DType
from dlbridge._layout import Layout
from dlbridge.layouts import overlaps_itself


class Array(NamedTuple):
    """An array operand. The stride of an axis of length 1 is arbitrary."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; zero and negative are possible
    dtype: DType
    alignment: int  # of the first element, in bytes: a power of two, capped at 16


# A Python scalar is known by its type alone (bool, int, float or complex), and an omitted operand is None.
Operand = Array | type | None


class Request(NamedTuple):
    operands: tuple[Operand, ...]
    parameters: Mapping[str, Any]  # the op's other arguments, such as `axis`, defaults filled in
    out: Array | None
    device_id: int | None  # the CUDA device, or None for the CPU


class Slot(NamedTuple):
    """A kernel argument filled in at each call: an array's pointer, or a scalar's value."""

    number: int


@dataclass(frozen=True)
class Launch:
    name: str  # shown by trace()
    function: int  # from compiler.load_kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    arguments: Sequence[Slot | bytes]  # one per kernel parameter; bytes are passed by value
    shared_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    # Fresh results and the workspace are 256-byte aligned on CUDA. Several results return as a tuple.
    results: Sequence[Layout] = ()
    returns_tuple: bool = False  # return even a single result as a tuple
    # The C type of each scalar operand, by slot: bool, an integer, float32, float64, complex64 or complex128.
    # An integer outside its type's range is refused on both devices.
    scalar_dtypes: Mapping[int, DType] = field(default_factory=dict)
    # True if `out` may be the very same view as an operand. On any other overlap the operand is copied first.
    in_place: bool = False
    # CUDA: the kernels to run, in order. None at all for an empty result.
    launches: Sequence[Launch] = ()
    workspace_bytes: int = 0
    # CPU: called with NumPy's warnings off as host(*operands, *results), on NumPy views and Python scalars.
    # A bare ufunc fits, and then the call has no Python frame.
    host: Callable[..., object] | None = None
    # Instead of all the above: composite(*operands, out=out) gets the caller's own objects and returns
    # the result, for an op that is made of other calls.
    composite: Callable[..., object] | None = None


Planner = Callable[[Request], Plan]


def result_layout(out: Array | None, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Layout:
    """The layout to write: that of `out`, checked, or a fresh one with these (dense) strides."""
    if out is None:
        return Layout(shape, strides, dtype)
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype} but the result has dtype {dtype}; pass a {dtype} out")
    if out.shape != tuple(shape):
        raise ValueError(f"out has shape {out.shape} but the result has shape {tuple(shape)}")
    if overlaps_itself(out.shape, out.strides):
        raise ValueError(
            f"out overlaps itself (shape {out.shape}, strides {out.strides}); pass an array whose "
            "elements are all distinct, not a broadcast view"
        )
    return Layout(out.shape, out.strides, dtype)
