"""NumPy, through its C API."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from dlbridge._accepts cimport Accepts, has_dtype
from dlbridge._adapter cimport Adapter
from dlbridge._buffer cimport new_ndarray, numpy_view
from dlbridge._device cimport on_host
from dlbridge._dtype cimport dtype_from_numpy
from dlbridge._layout cimport Layout
from dlbridge._lease cimport Lease
from dlbridge._tensor cimport Source, Tensor, new_tensor, seal_byte_strides, tensor_from_layout
from dlbridge.dlpack cimport DLDevice, kDLCPU
from dlbridge.gpu._streams cimport Stream

import sys

import numpy

from dlbridge._accepts import STANDARD_DTYPES
from dlbridge._dtype import FLOAT8_NAMES

cnp.import_array()

# ml_dtypes gives each of these a whole byte.
SUB_BYTE = ("int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")
ACCEPTS = Accepts(
    dtypes=(*STANDARD_DTYPES, "bfloat16", *FLOAT8_NAMES, *[f"{name}_padded" for name in SUB_BYTE]),
    devices=dict.fromkeys(("cpu", "cuda_host", "rocm_host", "cuda_managed"), "cpu"),
    strides="any",
    alignment=1,
    read_only=True,
    versioned=True,
)


cdef int check_subclass(object array) except -1:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(array, masked.MaskedArray):
        raise BufferError("a masked array's memory includes the masked values; pass x.filled(value) or x.data")
    if type(array).__array_ufunc__ is not numpy.ndarray.__array_ufunc__:
        raise BufferError(
            f"{type(array).__name__} gives its memory a meaning of its own, such as units; "
            "pass numpy.asarray(x) for the bare values"
        )
    return 0


@cython.final
cdef class NumPyAdapter(Adapter):
    def __init__(self) -> None:
        Adapter.__init__(self, "numpy", ACCEPTS)
        self.has_storage = True

    def owns(self, cls: type) -> bool:
        return issubclass(cls, numpy.ndarray)

    cpdef Tensor read(self, object array, object consumer):
        if type(array) is not cnp.ndarray:
            check_subclass(<cnp.ndarray?>array)
        cdef cnp.ndarray source = <cnp.ndarray>array
        cdef Tensor tensor = new_tensor(self, array, cnp.PyArray_NDIM(source))
        cdef int axis
        tensor.dtype = dtype_from_numpy(<object>cnp.PyArray_DESCR(source))
        tensor.dl.data = cnp.PyArray_DATA(source)
        tensor.dl.device = DLDevice(kDLCPU, 0)
        tensor.readonly = not cnp.PyArray_ISWRITEABLE(source)
        tensor.origin = array
        tensor.mirrors_origin = type(array) is cnp.ndarray
        for axis in range(tensor.dl.ndim):
            tensor.dl.shape[axis] = cnp.PyArray_DIM(source, axis)
            tensor.dl.strides[axis] = cnp.PyArray_STRIDE(source, axis)
        seal_byte_strides(tensor)
        return tensor

    cpdef object build(self, Tensor tensor):
        return numpy_view(&tensor.dl, tensor.dtype, tensor.readonly, tensor.owner)

    cpdef object materialize(self, object array):
        if type(array) is not cnp.ndarray:
            check_subclass(array)
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        dtype_from_numpy(native)  # so that an array of objects is not copied only to be refused
        return numpy.array(array, native)

    cdef int keep_storage(self, Tensor tensor) except -1:
        """An array over memory that dlbridge handed out stands aside, so that round trips form no chain."""
        cdef PyObject* base = <PyObject*>tensor.owner
        while base != NULL and cnp.PyArray_Check(<object>base):
            if cnp.PyArray_CHKFLAGS(<cnp.ndarray>base, cnp.NPY_ARRAY_OWNDATA):
                return 0
            base = cnp.PyArray_BASE(<cnp.ndarray>base)
        if base != NULL and type(<object>base) is Lease:
            tensor.owner = <object>base
        elif base != NULL and type(<object>base) is memoryview:  # what numpy.asarray makes of a Tensor
            exporter = (<object>base).obj
            if type(exporter) is Tensor:
                tensor.owner, tensor.origin = (<Tensor>exporter).owner, None
        return 0

    cdef Tensor empty(self, Layout layout, DLDevice device, Stream stream):
        if not on_host(device) or not has_dtype(self.accepts, layout.dtype):
            return Source.empty(self, layout, device, stream)
        cdef Tensor tensor = tensor_from_layout(self, None, NULL, layout, DLDevice(kDLCPU, 0))
        tensor.owner = tensor.origin = new_ndarray(&tensor.dl, layout.dtype, NULL, 0)
        tensor.mirrors_origin = True
        if tensor.extent.size:
            tensor.dl.data = cnp.PyArray_DATA(tensor.origin)
        return tensor
