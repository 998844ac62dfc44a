"""Letting go of CUDA memory behind the work of whoever borrowed it."""

cimport cython
from dlbridge.gpu._driver_table cimport (
    CUDA_ERROR_NOT_READY, CUDA_ERROR_OUT_OF_MEMORY, Handle, Outside, check_status, cuda, step_back,
    step_outside_captures,
)
from dlbridge.gpu._postponed cimport Release, finish_or_postpone, on_reaper_thread, reclaim, watch_collections
from dlbridge.gpu._streams cimport Stream, capture_of, follow_event, handle_of, order, record_event, recycle_event

cdef extern from "Python.h":
    void* PyEval_GetFrame()

from dlbridge.errors import CudaOutOfMemoryError

live_loans = 0
unwrappers = {}


@cython.final
@cython.no_gc
cdef class OrderedRelease(Release):
    """The lender's stream waits for the borrower's. Enough where the memory's pool follows the lender's stream."""

    cdef Stream lender

    cdef bint attempt(self) except -1:
        return order(self.stream, self.device_id, self.lender, self.device_id, "release")


@cython.final
@cython.no_gc
cdef class HeldRelease(Release):
    """The pool's stream is unknown, so the owner is held until the borrower's work has finished."""

    cdef Stream lender  # if there is one, it waits too, so that its later writes are safe

    cdef bint mark_work(self) except -1:
        if capture_of(self.stream, self.device_id) or (
            self.lender is not None and capture_of(self.lender, self.device_id)
        ):
            # Inside one capture, this wait is what joins the borrower's stream again.
            if self.lender is not None and order(self.stream, self.device_id, self.lender, self.device_id, "release"):
                self.lender = None
            return False
        self.event = record_event(self.stream, self.device_id)
        if self.lender is not None:
            follow_event(self.event, self.stream, self.device_id, self.lender, self.device_id, "release")
        return True

    cdef bint attempt(self) except -1:
        if self.event == 0 and not self.mark_work():
            return False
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
cdef class BlockingRelease(Release):
    """The borrower shows no stream, so the host waits for its work."""

    cdef object wait_for_borrower

    cdef bint attempt(self) except -1:
        # A thread with no Python frame is the borrower's own, and its work may need that thread to go on.
        if PyEval_GetFrame() == NULL and not on_reaper_thread():
            return False
        cdef Outside outside = step_outside_captures(self.device_id)
        try:
            self.wait_for_borrower()
        finally:
            step_back(outside)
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
cdef class UnpooledDeallocation(Release):
    """A block of a device with no memory pools. No stream orders this, so a HeldRelease comes first."""

    cdef object free  # held here, as it may run while modules are torn down

    cdef bint attempt(self) except -1:
        self.free(self.address, self.device_id)
        return True


@cython.final
@cython.no_gc
cdef class Loan:
    """An owner that runs its release when the last user lets go."""

    def __cinit__(self) -> None:
        global live_loans
        live_loans += 1

    def __dealloc__(self) -> None:
        global live_loans
        live_loans -= 1
        if self.release is not None:
            finish_or_postpone(self.release)


cdef Stream loan_stream(object owner):
    """If the memory is on loan already, the stream whose work its release waits for; else None."""
    while live_loans and type(owner) in unwrappers:
        owner = unwrappers[type(owner)](owner)
    if type(owner) is Loan:
        return (<Loan>owner).release.stream
    return <Stream>owner if type(owner) is Stream else None


cdef Release prepare(Release release, object keeper, Stream stream, int device_id):
    watch_collections()
    release.owner = keeper
    release.stream = stream
    release.device_id = device_id
    return release


cdef Loan new_loan(Release release):
    cdef Loan loan = Loan.__new__(Loan)
    loan.release = release
    return loan


cdef Release held_release(object keeper, Block block, Stream lender, Stream borrower, int device_id):
    cdef HeldRelease release = HeldRelease.__new__(HeldRelease)
    release.lender, release.address, release.nbytes = lender, block.address, block.nbytes
    return prepare(release, keeper, borrower, device_id)


cdef object lend(object owner, Stream lender, Stream borrower, int device_id):
    """Wrap an owner whose memory is not reused before the work on `lender` has finished."""
    cdef OrderedRelease release = OrderedRelease.__new__(OrderedRelease)
    release.lender = lender
    return new_loan(prepare(release, owner, borrower, device_id))


cdef object lend_and_hold(object owner, object keeper, Block block, Stream lender, Stream borrower, int device_id):
    """Wrap any owner. `keeper` is the least that keeps its memory. `lender` is None where it is unknown."""
    cdef Loan loan = new_loan(held_release(keeper, block, lender, borrower, device_id))
    loan.owner = owner
    return loan


cdef object lend_unseen(object owner, object wait_for_borrower, int device_id):
    """Wrap any owner, for a borrower that has no stream to show but can be waited for."""
    cdef BlockingRelease release = BlockingRelease.__new__(BlockingRelease)
    release.wait_for_borrower = wait_for_borrower
    return new_loan(prepare(release, owner, None, device_id))


cdef int hold(object keeper, Block block, Stream stream, int device_id) except -1:
    """Keep `keeper` until what is queued on `stream` has finished."""
    return finish_or_postpone(held_release(keeper, block, None, stream, device_id))


cdef int allocate_block(void** block, size_t nbytes, Handle stream, int device_id) except -1:
    cdef int status
    cdef Outside outside = step_outside_captures(device_id)
    with nogil:
        status = cuda.cuMemAllocAsync(block, nbytes, stream)
    step_back(outside)
    return status


cdef object allocate_unpooled(object driver, size_t nbytes, Stream stream, int device_id, void** data):
    cdef UnpooledDeallocation release = UnpooledDeallocation.__new__(UnpooledDeallocation)
    try:
        release.address = driver.allocate(nbytes, device_id)
    except CudaOutOfMemoryError:
        if not reclaim():
            raise
        release.address = driver.allocate(nbytes, device_id)
    release.free = driver.free
    data[0] = <void*>release.address
    keeper = new_loan(prepare(release, None, None, device_id))
    return new_loan(held_release(keeper, Block(release.address, nbytes), None, stream, device_id))


cdef object allocate_on_stream(size_t nbytes, Stream stream, int device_id, void** data):
    """Allocate from the driver, and return the block's owner."""
    if capture_of(stream, device_id):
        raise BufferError(
            "during graph capture, new memory must come from a framework's allocator; "
            "pass out=, or make a torch or CuPy array the first operand; for a copy, use to_torch(x, copy=True)"
        )
    cdef Deallocation release = Deallocation.__new__(Deallocation)
    cdef int status = allocate_block(&release.block, nbytes, handle_of(stream), device_id)
    if status:  # asking only now costs the other devices nothing
        from dlbridge.gpu import driver

        if not driver.has_memory_pools(device_id):
            return allocate_unpooled(driver, nbytes, stream, device_id, data)
    if status == CUDA_ERROR_OUT_OF_MEMORY and reclaim():
        status = allocate_block(&release.block, nbytes, handle_of(stream), device_id)
    check_status(status, f"allocating {nbytes:,} bytes: cuMemAllocAsync" if status else "")
    data[0] = release.block
    return new_loan(prepare(release, None, stream, device_id))
