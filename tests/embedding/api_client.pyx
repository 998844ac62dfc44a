# A library author's Cython module, for test_c_api.py.
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from dlbridge.capi cimport DLBridgeAPI, DLBridgeView, dlbridge_import
from dlbridge.dlpack cimport DLDataType, DLDevice, DLManagedTensorVersioned, DLTensor, kDLCPU, kDLInt

cdef const DLBridgeAPI* api = dlbridge_import()
cdef int64_t[1] SHAPE = [3]
cdef int[3] NUMBERS = [4, 5, 6]
deletions = []


cdef class View:
    cdef DLBridgeView view

    def __dealloc__(self):
        api.release(&self.view)

    def release(self):
        api.release(&self.view)

    @property
    def fields(self):
        shape = tuple([self.view.tensor.shape[axis] for axis in range(self.view.tensor.ndim)])
        return <uintptr_t>self.view.tensor.data, shape, <uintptr_t>self.view.stream, self.view.readonly

    def as_array(self, like):
        return api.as_array(&self.view, like)

    def allocate(self, int64_t length):
        cdef View made = View()
        api.allocate(&self.view, DLDataType(kDLInt, 32, 1), 1, &length, &made.view)
        return made


def acquire(array, flags=0, View beside=None):
    cdef View made = View()
    api.acquire(array, flags, NULL if beside is None else &beside.view, &made.view)
    return made


cdef void delete(DLManagedTensorVersioned* managed) noexcept with gil:
    deletions.append(None)
    free(managed)


def adopt(int bits):
    cdef DLManagedTensorVersioned* managed = <DLManagedTensorVersioned*>calloc(1, sizeof(DLManagedTensorVersioned))
    cdef View made = View()
    managed.version.major = 1
    managed.deleter = delete
    managed.dl_tensor = DLTensor(&NUMBERS[0], DLDevice(kDLCPU, 0), 1, DLDataType(kDLInt, bits, 1), &SHAPE[0], NULL, 0)
    api.adopt(managed, NULL, &made.view)
    return made
