"""Letting go of CUDA memory in stream order, without ever blocking the host."""

cimport cython
from dlbridge cimport _driver
from dlbridge._driver cimport (
    CUDA_ERROR_NOT_READY, Handle, Outside, check_status, cuda, load, step_back, step_outside_captures,
)
from dlbridge._streams cimport Stream, capture_of, handle_of, order, record_event, recycle_event

import gc

from dlbridge.errors import CudaError

postponed = []


# Hidden from the cycle collector, which would otherwise clear the owner before its release is ordered.
@cython.no_gc
cdef class Release:
    """What has to happen on the streams before `owner` may be dropped."""

    cdef bint attempt(self) except -1:
        """True once the owner may go; False to be asked again later."""
        raise NotImplementedError


@cython.final
@cython.no_gc
cdef class OrderedRelease(Release):
    """The lender's stream waits for the borrower's, so the owner's pool may reuse the memory at once."""

    cdef Stream lender

    cdef bint attempt(self) except -1:
        return order(self.stream, self.device_id, self.lender, self.device_id, "release")


@cython.final
@cython.no_gc
cdef class HeldRelease(Release):
    """The lender's stream is unknown, so the owner is held until the borrower's work has finished."""

    cdef Handle event

    cdef bint attempt(self) except -1:
        if self.event == 0:
            if capture_of(self.stream, self.device_id):
                return False
            self.event = record_event(self.stream, self.device_id)
        cdef Outside outside = step_outside_captures(self.device_id)
        cdef int status = cuda.cuEventQuery(self.event)
        step_back(outside)
        if status == CUDA_ERROR_NOT_READY:
            return False
        check_status(status, "cuEventQuery")
        recycle_event(self.event, self.device_id)
        return True


@cython.final
@cython.no_gc
cdef class Deallocation(Release):
    """A block of the driver's stream-ordered allocator."""

    cdef void* block

    cdef bint attempt(self) except -1:
        if capture_of(self.stream, self.device_id):
            return False
        cdef Handle handle = handle_of(self.stream)
        cdef int status
        cdef Outside outside = step_outside_captures(self.device_id)
        with nogil:
            status = cuda.cuMemFreeAsync(self.block, handle)
        step_back(outside)
        check_status(status, "cuMemFreeAsync")
        return True


@cython.final
@cython.no_gc
cdef class Loan:
    """An owner that runs its release when the last user lets go."""

    cdef Release release

    def __dealloc__(self):
        if self.release is None or not driver_works():
            return
        try:
            if self.release.attempt():
                return
        except CudaError:
            pass  # reported if the retry fails too
        if retry_on_collection not in gc.callbacks:
            gc.callbacks.append(retry_on_collection)
        postponed.append(self.release)


cdef bint driver_works() except -1:
    """With no driver, or after a fork, this process has no GPU work to wait for."""
    if not _driver.usable:
        try:
            load()
        except CudaError:
            return False
    return True


cdef bint still_waiting(Release release) noexcept:
    # No caller asked for this, so a failure goes to sys.unraisablehook.
    return driver_works() and not release.attempt()


cpdef int retry_postponed(bint every) except -1:
    """Finish the releases that can be. Unless `every`, stop at the first that cannot."""
    cdef Py_ssize_t _, position = 0
    for _ in range(len(postponed)):
        # Taken out while it runs: an attempt gives up the GIL, and dropping an owner runs arbitrary code.
        if position >= len(postponed):
            break
        release = postponed.pop(position)
        if still_waiting(release):
            postponed.insert(position, release)
            position += 1
            if not every:
                break
    return 0


def retry_on_collection(phase, info):
    if postponed and phase == "stop":
        retry_postponed(info["generation"] > 0)


cdef Loan new_loan(Release release, object owner, Stream stream, int device_id):
    cdef Loan loan = Loan.__new__(Loan)
    release.owner = owner
    release.stream = stream
    release.device_id = device_id
    loan.release = release
    return loan


cdef object lend(object owner, Stream lender, Stream borrower, int device_id):
    """Wrap `owner` so that it outlives the borrower's work. `lender` is None where it is unknown."""
    if lender is None:
        return new_loan(HeldRelease.__new__(HeldRelease), owner, borrower, device_id)
    cdef OrderedRelease release = OrderedRelease.__new__(OrderedRelease)
    release.lender = lender
    return new_loan(release, owner, borrower, device_id)


cdef object allocate_on_stream(size_t nbytes, Stream stream, int device_id, void** data):
    """Allocate from the driver, and return the block's owner."""
    if capture_of(stream, device_id):
        raise BufferError(
            "during graph capture, new memory must come from a framework's allocator; "
            "pass out=, or make a torch or CuPy array the first operand"
        )
    cdef Deallocation release = Deallocation.__new__(Deallocation)
    cdef Handle handle = handle_of(stream)
    cdef int status
    cdef Outside outside = step_outside_captures(device_id)
    with nogil:
        status = cuda.cuMemAllocAsync(&release.block, nbytes, handle)
    step_back(outside)
    check_status(status, f"allocating {nbytes:,} bytes: cuMemAllocAsync" if status else "")
    data[0] = release.block
    return new_loan(release, None, stream, device_id)
