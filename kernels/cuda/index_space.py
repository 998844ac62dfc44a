"""The index space of one kernel: its arrays, their merged axes, and the structs of indexing.cuh."""

import enum
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dlbridge._dtype import DType
from dlbridge.kernels.graph.shapes import Shape
from dlbridge.kernels.runtime.plan import VECTOR_BYTES

_INT32_LIMIT = 1 << 31


class Access(enum.StrEnum):
    VECTOR = "kVector"
    REPEATED = "kRepeated"
    SCATTERED = "kScattered"


class Buffer(NamedTuple):
    """An array as a kernel sees it."""

    strides: Shape  # one per axis of the index space, 0 where it is broadcast
    dtype: DType
    alignment: int


class Axis(NamedTuple):
    extent: int
    strides: Shape  # one per array

    def closeness(self, array: int) -> float:
        """Sorts an array's axes from innermost to outermost, then those it is broadcast along."""
        return abs(self.strides[array]) or math.inf

    def relative_to(self, array: int) -> "Axis":
        """For a kernel that steps to this array's aligned packs, which suits the arrays that shift alike."""
        return self._replace(strides=tuple(stride - self.strides[array] for stride in self.strides))


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def ceil_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


class Space:
    """A shape, and the arrays that are read and written over it."""

    def __init__(self, shape: Shape, buffers: Sequence[Buffer]) -> None:
        self.shape, self.buffers = shape, buffers
        reaches = (
            sum(abs(stride) * (extent - 1) for extent, stride in zip(shape, buffer.strides, strict=True))
            for buffer in buffers
        )
        self.index_bits = 32 if max(math.prod(filter(None, shape)), *reaches) < _INT32_LIMIT else 64

    def merged(self, axes: Iterable[int], lead: int) -> list[Axis]:
        """The axes in the memory order of array `lead`, innermost first, joined wherever all arrays allow."""
        separate = [
            Axis(self.shape[axis], tuple(buffer.strides[axis] for buffer in self.buffers))
            for axis in sorted(axes, reverse=True)
            if self.shape[axis] != 1
        ]
        merged: list[Axis] = []
        for axis in sorted(separate, key=lambda axis: axis.closeness(lead)):
            if merged and axis.strides == tuple(stride * merged[-1].extent for stride in merged[-1].strides):
                merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
            else:
                merged.append(axis)
        return merged

    def unit_axis(self, stride: int = 0) -> Axis:
        """Stands in where there is no axis, as C++ has no empty arrays."""
        return Axis(1, (stride,) * len(self.buffers))

    def widest_pack(self, arrays: Iterable[int]) -> int:
        """How many elements of the widest of these arrays fill one vector access."""
        return VECTOR_BYTES // max((self.buffers[array].dtype.itemsize for array in arrays), default=1)

    def access(self, array: int, width: int, along: Sequence[Axis], others: Iterable[Axis]) -> Access:
        """How packs lie in an array, if they run through the axes `along` and start again on the `others`."""
        if width == 1:
            return Access.VECTOR
        if not any(axis.strides[array] for axis in along):
            return Access.REPEATED
        aligned = self.buffers[array].alignment % (width * self.buffers[array].dtype.itemsize) == 0
        dense = all(axis.strides[array] == size(along[:inner]) for inner, axis in enumerate(along))
        if aligned and dense and all(axis.strides[array] % width == 0 for axis in others):
            return Access.VECTOR
        return Access.SCATTERED

    def accesses(self, width: int, along: Sequence[Axis], others: Sequence[Axis]) -> list[Access]:
        return [self.access(array, width, along, others) for array in range(len(self.buffers))]

    def pack(self, *fields: int) -> bytes:
        """A struct of Index and Count fields."""
        code, mask = "I" if self.index_bits == 32 else "Q", (1 << self.index_bits) - 1
        return struct.pack(f"={len(fields)}{code}", *(field & mask for field in fields))

    def pack_divisor(self, value: int) -> bytes:
        """Granlund and Montgomery's round-up multiplier, less its top bit."""
        value = max(value, 1)
        shift = (value - 1).bit_length()
        return self.pack(value, (((1 << shift) - value) << self.index_bits) // value + 1, shift)

    def pack_axes(self, axes: Sequence[Axis]) -> bytes:
        extents = b"".join(self.pack_divisor(axis.extent) for axis in axes)
        return self.pack(size(axes)) + extents + b"".join(self.pack(*axis.strides) for axis in axes)
