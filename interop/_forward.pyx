"""What runs at each call of a traced wrapped function: filling in its arguments, and checking and storing results."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy
from dlbridge._casting cimport narrow_integers
from dlbridge._device cimport on_host
from dlbridge._dtype cimport as_dtype
from dlbridge._lookup cimport read_operand
from dlbridge._tensor cimport Tensor, byte_count, recycle
from dlbridge._threads cimport parallel_for, workers_for
from dlbridge.interop.structures cimport Structure

from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dlbridge import registry, tracing
from dlbridge._convert import from_dlpack
from dlbridge.calls import Spec
from dlbridge.containers import is_record
from dlbridge.interop.flat_functions import TraceLeftState
from dlbridge.interop.structures import StructureError, outline, taken_apart
from dlbridge.interop.wrapping import opens_results

cdef enum:
    SMALL = 1 << 16  # bytes for which an op's dispatch costs much beside the work
    PIECE = 1 << 18

cdef object ops = registry.ops
cdef list listeners = tracing.listeners


def spec_of(array: Any) -> Spec:
    """For anything with a shape and a dtype. A compiler's symbolic extents pass as they are."""
    shape = array.shape
    return Spec((shape,) if isinstance(shape, int) else tuple(shape), as_dtype(array.dtype))


@cython.final
cdef class Promise:
    """The structure, shapes and dtypes that a function's result has. `source` says how they are known."""

    cdef readonly Structure structure
    cdef readonly tuple specs
    cdef str source
    cdef list spellings  # each dtype as the framework last gave it

    def __init__(self, result: Any, str source, opens: Callable[[Any], bool] = is_record) -> None:
        self.structure, leaves = taken_apart(result, opens, by_shape=True)
        self.specs, self.source = tuple(map(spec_of, leaves)), source
        self.spellings = [spec[1] for spec in self.specs]
        if not leaves:
            raise TypeError(
                f"{source} {outline(result)}, which has no arrays; a function that is traced or differentiated "
                "returns arrays, and result= gives a dlbridge.Spec(shape, dtype) for each"
            )

    cpdef list leaves_in(self, object result):
        cdef list leaves
        cdef Py_ssize_t number
        try:
            leaves = self.structure.leaves_in(result)
        except StructureError as error:
            raise ValueError(f"the wrapped function returned {error} as {self.source}") from None
        for number in range(len(leaves)):
            leaf, spec = leaves[number], <tuple>self.specs[number]
            dtype = leaf.dtype
            if dtype is not self.spellings[number] and as_dtype(dtype) is (<tuple>spec)[1]:
                self.spellings[number] = dtype
            if leaf.shape != (<tuple>spec)[0] or dtype is not self.spellings[number]:
                which = f" for array {number} of its result" if len(leaves) > 1 else ""
                raise ValueError(
                    f"the wrapped function returned {as_dtype(leaf.dtype)} of shape {tuple(leaf.shape)}{which}, "
                    f"not {spec[1]} of shape {spec[0]} as {self.source}"
                )
        return leaves


@cython.final
cdef class Forward:
    """A wrapped function, from its array arguments to its array results. A first run may make the promise."""

    cdef object __weakref__
    cdef Structure structure
    cdef object function, body
    cdef bint takes_arrays_alone
    cdef public Promise promise
    cdef readonly bint has_broken_promise

    def __init__(self, Structure structure, function: Callable[..., Any], body: "Body | None") -> None:
        self.structure, self.function, self.body = structure, function, body
        marks = [object() for _ in range(structure.count)]
        args, kwargs = structure.filled(marks)
        self.takes_arrays_alone = not kwargs and list(map(id, args)) == list(map(id, marks))

    def __call__(self, *arrays: Any, outs: Sequence[Any] | None = None, saved: dict | None = None) -> list:
        if self.takes_arrays_alone and self.body is None:
            result = self.function(*arrays)
        else:
            args, kwargs = filled = self.structure.filled(arrays)
            if self.body is None:
                result = self.function(*args, **kwargs)
            else:
                result = self.body.call(args, kwargs, saved, self.promise, arrays, outs)
            if not self.structure.is_intact(filled, arrays):
                self.has_broken_promise = True
                raise TraceLeftState(
                    "the wrapped function changed a list, dict or dataclass among its arguments, which the caller "
                    "would not see while the call is differentiated or traced; return the new state, or change a copy"
                )
        if self.promise is None:
            self.promise = self.promised_by(result)
        try:
            return self.promise.leaves_in(result)
        except ValueError:
            self.has_broken_promise = True
            raise

    cdef Promise promised_by(self, object result):
        promise = Promise(result, "it first returned", opens_results)
        given = {id(array) for _, array in self.structure.strays}
        for name, array in promise.structure.strays:
            if id(array) not in given and not isinstance(array, (numpy.ndarray, numpy.generic)):
                raise TraceLeftState(
                    f"the wrapped function's result has an array in its attribute {name!r}, which a differentiated "
                    "or traced call cannot return; make it an item or a field"
                )
        return promise


@cython.final
cdef class Writing:
    """A function that stores the results of another in `outs`, which with `moves` may be on another device."""

    cdef object function, outs, copy
    cdef bint moves

    def __cinit__(self, function: Callable[..., Any], outs: Sequence[Any], copy: Callable, bint moves) -> None:
        self.function, self.outs, self.copy, self.moves = function, outs, copy, moves

    def __call__(self, *arrays: Any) -> None:
        cdef Py_ssize_t number
        results = self.function(*arrays)
        for number in range(len(self.outs)):
            result, out = results[number], self.outs[number]
            if self.moves:
                result = from_dlpack(result, device=from_dlpack(out).device, copy=None)
            if type(out) is Tensor and stored_as_bytes(result, out):
                continue
            try:
                self.copy(result, out=out)
            except TypeError:  # its dtype is as promised, so the caller has no 64-bit integers
                ops.copy(narrow_integers(result), out=out)


cdef inline bint are_alike_on_host(Tensor first, Tensor second) noexcept:
    return (
        on_host(first.dl.device) and on_host(second.dl.device) and first.dtype is second.dtype
        and first.extent.row_major and second.extent.row_major and first.dl.ndim == second.dl.ndim
        and memcmp(first.dl.shape, second.dl.shape, 8 * first.dl.ndim) == 0 and first.extent.size
    )


cdef bint stored_as_bytes(object result, Tensor out) except -1:
    if byte_count(out) > SMALL or not on_host(out.dl.device) or listeners:
        return False
    cdef Tensor tensor = read_operand(result, True)
    cdef bint is_alike = are_alike_on_host(tensor, out)
    if is_alike:
        memcpy(out.dl.data, tensor.dl.data, byte_count(out))
    recycle(tensor)
    return is_alike


cdef struct Comparison:
    const char* first
    const char* second
    int64_t nbytes
    bint differs


cdef void compare_piece(void* job, int64_t piece, int worker) noexcept nogil:
    cdef Comparison* both = <Comparison*>job
    cdef int64_t start = piece * PIECE
    if memcmp(both.first + start, both.second + start, min(both.nbytes - start, <int64_t>PIECE)):
        both.differs = True


def are_same_on_host(first: object, second: object) -> bool:
    """A quick yes for compact arrays with the same bits; a no says nothing."""
    cdef Tensor one = read_operand(first, True), other = read_operand(second, True)
    if not are_alike_on_host(one, other):
        return False
    cdef Comparison both = Comparison(<char*>one.dl.data, <char*>other.dl.data, byte_count(one), False)
    cdef int64_t pieces = (both.nbytes + PIECE - 1) // PIECE
    parallel_for(compare_piece, &both, pieces, workers_for(pieces // 2))
    return not both.differs
