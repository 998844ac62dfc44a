"""TensorFlow. Its tensors are immutable, and it takes no stream, so the host waits at hand-over and release."""

cimport cython
from libc.stdint cimport uintptr_t
from dlbridge._adapter cimport Adapter
from dlbridge._capsule cimport adopt_capsule
from dlbridge._tensor cimport Tensor, alias, stream_of, tensor_from_managed
from dlbridge.dlpack cimport kDLCUDA
from dlbridge.gpu cimport _streams
from dlbridge.gpu._release cimport lend_unseen
from dlbridge.gpu._streams cimport block_host

import operator
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from dlbridge import _device
from dlbridge._accepts import STANDARD_DTYPES, Accepts
from dlbridge.interop.tensorflow.gpu import Gpus

ACCEPTS = Accepts(
    dtypes=(*STANDARD_DTYPES, "bfloat16"),
    devices={"cpu": "cpu", "cuda_host": "cpu", "cuda": "cuda", "cuda_managed": "cuda"},
    strides="row-major",
    alignment=64,
    read_only=True,
)
cdef frozenset _EXPORTABLE = frozenset([tf.as_dtype(name).as_datatype_enum for name in ACCEPTS.dtypes])
cdef object _EagerTensor = tf.__internal__.EagerTensor


def _entry_points() -> tuple:
    """How to get a dtype's number, to export and to import: the compiled functions if they work."""
    try:
        from tensorflow.python.eager import context
        from tensorflow.python.pywrap_tfe import TFE_FromDlpackCapsule, TFE_ToDlpackCapsule

        def import_(capsule: Any) -> Any:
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


def _tape_queries() -> Any:
    """Whether no tape or forward accumulator is recording, and whether one follows any of some tensors."""
    try:
        from tensorflow.python.pywrap_tfe import TFE_Py_TapeSetIsEmpty, TFE_Py_TapeSetPossibleGradientTypes

        def probe() -> Any:
            with tf.device("CPU"), tf.GradientTape() as tape:
                watched, other = tf.constant([1.0]), tf.constant([2.0])
                tape.watch(watched)
                return TFE_Py_TapeSetIsEmpty(), *map(TFE_Py_TapeSetPossibleGradientTypes, ([watched], [other]))

        with ThreadPoolExecutor(1) as fresh_thread:  # the caller may be tracing, or have paused its tapes
            answers = fresh_thread.submit(probe).result()
        if not answers[0] and answers[1] and not answers[2]:
            return TFE_Py_TapeSetIsEmpty, TFE_Py_TapeSetPossibleGradientTypes
    except (ImportError, AttributeError, TypeError):
        pass
    warnings.warn(
        f"dlbridge cannot see the tapes of TensorFlow {tf.__version__}, and a gradient through it is lost; "
        "keep its calls outside tf.GradientTape",
        RuntimeWarning,
    )
    return lambda: True, None


@cython.final
cdef class TensorFlowAdapter(Adapter):
    cdef object _dtype_number, _export, _import, _no_tape, _is_followed, _gpus

    def __init__(self) -> None:
        Adapter.__init__(self, "tensorflow", ACCEPTS, immutable=True)
        self._dtype_number, self._export, self._import = _entry_points()
        self._no_tape, self._is_followed = _tape_queries()
        self._gpus = Gpus(self._export)
        _device.translators[self.name] = self._gpus.device_named

    def owns(self, cls: type) -> bool:
        return issubclass(cls, tf.Tensor | tf.Variable | tf.SparseTensor | tf.RaggedTensor) or (
            issubclass(cls, tf.__internal__.types.Tensor) and hasattr(cls, "__tf_tensor__")  # a Keras variable
        )

    cpdef Tensor read(self, object array, object consumer):
        if type(array) is not _EagerTensor:
            if isinstance(array, tf.Variable):
                array = array.read_value()  # later assignments leave this buffer alone
            elif hasattr(array, "__tf_tensor__") and not isinstance(array, tf.Tensor):
                array = tf.convert_to_tensor(array)
            if not isinstance(array, _EagerTensor):
                raise BufferError(
                    f"a {type(array).__name__} is not one block of memory; "
                    "pass a dense tensor, outside tf.function"
                )
        # Exporting strings, variants or resources would abort the process.
        if self._dtype_number(array) not in _EXPORTABLE:
            way_out = "cast to a plain dtype"
            if array.dtype == tf.string:
                way_out = "parse them with tf.strings.to_number(x), or take their bytes with tf.io.decode_raw"
            raise BufferError(f"TensorFlow cannot share {array.dtype.name} tensors; {way_out}")
        if not self._no_tape() and self._is_followed([array]):
            raise BufferError(
                "a tf.GradientTape or ForwardAccumulator is following this tensor and cannot see into dlbridge, "
                "so the gradient would be lost; pass tf.stop_gradient(x), and if you need the gradient, "
                "make that call inside a tf.custom_gradient function that supplies it"
            )
        try:
            capsule = self._export(array)  # on a GPU, this waits for TensorFlow's work
        except tf.errors.OpError as error:
            raise BufferError(f"TensorFlow cannot share this tensor: {error.message}") from None
        cdef Tensor tensor = tensor_from_managed(self, adopt_capsule(capsule))
        if tensor.dl.device.device_type == kDLCUDA:
            tensor.dl.device.device_id = self._gpus.ordinal(tensor.dl.device.device_id, <uintptr_t>tensor.dl.data)
        return self.settle(tensor, _streams.LEGACY)

    cdef Tensor borrow(self, Tensor tensor):
        """TensorFlow lets go of a buffer once its last use is queued, on a stream that it does not show."""
        cdef int device_id = tensor.dl.device.device_id
        block_host(stream_of(tensor), device_id, "tensorflow takes no stream")
        cdef Tensor lent = alias(tensor)
        lent.owner = lend_unseen(tensor.owner, self._gpus.find(device_id)[1], device_id)
        return lent

    cpdef object build(self, Tensor tensor):
        if tensor.dl.device.device_type == kDLCUDA:
            tensor = alias(tensor)
            tensor.dl.device.device_id = self._gpus.find(tensor.dl.device.device_id)[0]
        return self._import(self.capsule(tensor))
