"""TensorFlow. Its tensors are immutable, and it takes no stream, so the host waits before a hand-over."""

cimport cython
from dlbridge._adapter cimport Adapter
from dlbridge._tensor cimport Tensor
from dlbridge.dlpack cimport DLDevice, kDLCUDA

import operator

import tensorflow as tf

from dlbridge._accepts import STANDARD_DTYPES, Accepts

ACCEPTS = Accepts(
    dtypes=(*STANDARD_DTYPES, "bfloat16"),
    devices={"cpu": "cpu", "cuda_host": "cpu", "cuda": "cuda", "cuda_managed": "cuda"},
    strides="row-major",
    alignment=64,
    read_only=True,
)
cdef frozenset _EXPORTABLE = frozenset([tf.as_dtype(name).as_datatype_enum for name in ACCEPTS.dtypes])
cdef object _EagerTensor = tf.__internal__.EagerTensor


def _entry_points():
    """How to get a dtype's number, to export and to import: the compiled functions if they work."""
    try:
        from tensorflow.python.eager import context
        from tensorflow.python.pywrap_tfe import TFE_FromDlpackCapsule, TFE_ToDlpackCapsule

        def import_(capsule):
            handle = context.context()._context_handle
            if handle is None:
                return tf.experimental.dlpack.from_dlpack(capsule)
            return TFE_FromDlpackCapsule(capsule, handle)

        with tf.init_scope(), tf.device("CPU"):
            probe = import_(TFE_ToDlpackCapsule(tf.constant([7], tf.int8)))
            if _EagerTensor._datatype_enum(probe) == tf.int8.as_datatype_enum and probe.numpy()[0] == 7:
                return _EagerTensor._datatype_enum, TFE_ToDlpackCapsule, import_
    except (ImportError, AttributeError, TypeError):
        pass
    public = tf.experimental.dlpack
    return operator.attrgetter("dtype.as_datatype_enum"), public.to_dlpack, public.from_dlpack


@cython.final
cdef class TensorFlowAdapter(Adapter):
    cdef object _dtype_number, _export, _import

    def __init__(self):
        Adapter.__init__(self, "tensorflow", ACCEPTS, immutable=True)
        self._dtype_number, self._export, self._import = _entry_points()

    def owns(self, cls):
        return issubclass(cls, tf.Tensor | tf.Variable | tf.SparseTensor | tf.RaggedTensor)

    cpdef Tensor read(self, object array, object consumer):
        if type(array) is not _EagerTensor:
            if isinstance(array, tf.Variable):
                array = array.read_value()  # later assignments leave this buffer alone
            if not isinstance(array, _EagerTensor):
                raise BufferError(
                    f"a {type(array).__name__} is not one block of memory; "
                    "pass a dense tensor, outside tf.function"
                )
        # Exporting strings, variants or resources would abort the process.
        if self._dtype_number(array) not in _EXPORTABLE:
            raise BufferError(f"TensorFlow cannot share {array.dtype.name} tensors; cast to a plain dtype")
        try:
            return self.adopt(self._export(array))
        except tf.errors.OpError as error:
            raise BufferError(f"TensorFlow cannot share this tensor: {error.message}") from None

    cpdef object build(self, Tensor tensor):
        cdef DLDevice device = tensor.dl.device
        # Given a device that it lacks, TensorFlow raises and then frees the struct twice.
        if device.device_type == kDLCUDA and not 0 <= device.device_id < len(tf.config.list_logical_devices("GPU")):
            raise BufferError(f"TensorFlow has no device {tensor.device}; pass device='cpu' and copy=None")
        return self._import(self.capsule(tensor))
