"""TensorFlow. Its tensors are immutable, and it takes no stream, so the host waits before a hand-over."""

import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dlbridge._accepts import STANDARD_DTYPES, Accepts
from dlbridge._adapter import Adapter
from dlbridge._tensor import Tensor

ACCEPTS = Accepts(
    dtypes=(*STANDARD_DTYPES, "bfloat16"),
    devices={"cpu": "cpu", "cuda_host": "cpu", "cuda": "cuda", "cuda_managed": "cuda"},
    strides="row-major",
    alignment=64,
    read_only=True,
)
_to_capsule, _from_capsule = tf.experimental.dlpack.to_dlpack, tf.experimental.dlpack.from_dlpack
_EXPORTABLE = frozenset(tf.as_dtype(name).as_datatype_enum for name in ACCEPTS.dtypes)
_EagerTensor = tf.__internal__.EagerTensor


def _dtype_number_reader() -> Callable[[Any], int]:
    """The compiled method behind `dtype` if it works, as it takes a tenth of the time."""
    private: Any = getattr(_EagerTensor, "_datatype_enum", None)
    with tf.init_scope():
        works = private is not None and private(tf.constant(0, tf.int8)) == tf.int8.as_datatype_enum
    return private if works else operator.attrgetter("dtype.as_datatype_enum")


class TensorFlowAdapter(Adapter):
    def __init__(self) -> None:
        super().__init__("tensorflow", ACCEPTS, immutable=True)
        self._dtype_number = _dtype_number_reader()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, tf.Tensor | tf.Variable | tf.SparseTensor | tf.RaggedTensor)

    def read(self, array: Any, consumer: object) -> Tensor:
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
            return self.adopt(_to_capsule(array))
        except tf.errors.OpError as error:
            raise BufferError(f"TensorFlow cannot share this tensor: {error.message}") from None

    def build(self, tensor: Tensor) -> object:
        device = tensor.device
        # Given a device that it lacks, TensorFlow raises and then frees the struct twice.
        if device.type == "cuda" and not 0 <= device.index < len(tf.config.list_logical_devices("GPU")):
            raise BufferError(f"TensorFlow has no device {device}; pass device='cpu' and copy=None")
        return _from_capsule(self.capsule(tensor))
