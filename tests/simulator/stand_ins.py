"""The GPU sides of JAX and TensorFlow, behind their real adapters.

Each works on a stream that it does not show, and lets go of a buffer as soon as its last use is queued.
"""

import ctypes
import types
from ctypes import c_char_p, c_int, c_void_p, py_object

import numpy as np

import dlbridge as db
from dlbridge._lookup import adapter_named

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_rename_capsule = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_CUDA, _USED_NAME = 2, b"used_dltensor"


class _Head(ctypes.Structure):
    """A DLManagedTensor, of which only these fields matter here."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("rest", c_void_p * 5),
        ("deleter", c_void_p),
    )


def _head(capsule):
    return _Head.from_address(_capsule_pointer(capsule, b"dltensor"))


def consume(capsule):
    """Take a capsule's struct. The caller has to run its deleter."""
    struct = _head(capsule)
    _rename_capsule(capsule, _USED_NAME)
    return struct


class _StandIn:
    """A context in which the framework's adapter is a new one, made after `patch`."""

    name: str

    def __init__(self, cuda, monkeypatch):
        self._cuda, self._monkeypatch = cuda, monkeypatch
        self._compute = [cuda.stream("cupy", device) for device in range(cuda.device_count)]

    def __enter__(self):
        self._original = adapter_named(self.name)
        self.patch(self._monkeypatch.setattr)
        db.register(type(self._original)())
        return self

    def __exit__(self, *exception):
        db.register(self._original)

    def compute_stream(self, device=0):
        return self._compute[device]

    def _queue_copy(self, tensor):
        with self._cuda.using(self._compute[tensor.device.index]):
            return self._cuda.snapshot(db.to_cupy(tensor, stream=-1, allow_readonly=True))


class _JaxDevice:
    platform = "gpu"

    def __init__(self, index, ready):
        self.local_hardware_id, self.ready = index, ready

    def get_stream_for_external_ready_events(self):
        return self.ready.ptr


class _JaxBuffer:
    def __init__(self, tensor, device):
        self.tensor, self.device, self.exports = tensor, device, 0


class _JaxArray:
    def __init__(self, buffer):
        self.buffer = buffer

    def addressable_data(self, index):
        return _JaxArray(self.buffer)

    def delete(self):
        self.buffer = None


class _JaxExport:
    def __init__(self, array):
        self._array, self._buffer = array, array.buffer
        self._buffer.exports += 1

    def __del__(self):
        self._buffer.exports -= 1


class Jax(_StandIn):
    name = "jax"

    def patch(self, replace):
        import jax
        from jaxlib import _jax

        from dlbridge.interop.jax import _adapter as adapter

        devices = [_JaxDevice(index, self._cuda.stream("cupy", index)) for index in range(len(self._compute))]
        local_devices, self._devices = jax.local_devices, devices
        export, import_ = _jax.buffer_to_dlpack_managed_tensor, _jax.dlpack_managed_tensor_to_buffer

        def to_buffer(capsule, device, stream, copy):
            if device not in devices:
                return import_(capsule, device, stream, copy)
            assert stream == device.ready.ptr, "XLA takes only its own streams for outside events"
            return _JaxArray(_JaxBuffer(db.from_dlpack(capsule, stream=-1), device))

        replace(
            jax,
            "local_devices",
            lambda backend: devices if backend == "cuda" else local_devices(backend=backend),
        )
        replace(_jax, "dlpack_managed_tensor_to_buffer", to_buffer)
        replace(
            _jax,
            "buffer_to_dlpack_managed_tensor",
            lambda array, stream: _JaxExport(array) if type(array) is _JaxArray else export(array, stream),
        )
        replace(adapter, "_placement", adapter._placement.__wrapped__)
        replace(
            "dlbridge.interop.jax.gpu._ask_a_computation",
            lambda device: self._compute[device.local_hardware_id].ptr,
        )

    def from_dlpack(self, x):
        """jax.dlpack.from_dlpack, whose frame is one of JAX's."""
        device = self._devices[x.__dlpack_device__()[1]]
        ask = eval("lambda x, stream: x.__dlpack__(stream=stream)", {"__name__": "jax._src.dlpack"})
        return _JaxArray(_JaxBuffer(db.from_dlpack(ask(x, device.ready.ptr), stream=-1), device))

    def copy(self, array, donate=False):
        """A jitted identity, whose result is a CuPy array. A donated buffer is overwritten."""
        buffer = array.buffer
        index = buffer.device.local_hardware_id
        if donate and buffer.exports:
            raise RuntimeError("INVALID_ARGUMENT: Donation requested for buffer with external reference")
        self._cuda.order(buffer.device.ready, self._compute[index], index)
        result = self._queue_copy(buffer.tensor)
        if donate:
            with self._cuda.using(self._compute[index]):
                self._cuda.fill(db.to_cupy(buffer.tensor, stream=-1), 0)
        return result


class TensorFlow(_StandIn):
    """A GPU tensor is a real one on the CPU, with the simulated memory as an attribute.

    visible: each visible GPU's CUDA ordinal, with the number of logical devices that it is split into.
    """

    name = "tensorflow"

    def __init__(self, cuda, monkeypatch, visible):
        super().__init__(cuda, monkeypatch)
        self._visible = visible
        self._ordinals = [ordinal for ordinal, parts in visible.items() for _ in range(parts)]
        self._scope = None

    def patch(self, replace):
        import tensorflow as tf
        from tensorflow.python import pywrap_tfe

        export, import_ = pywrap_tfe.TFE_ToDlpackCapsule, pywrap_tfe.TFE_FromDlpackCapsule
        device, identity = tf.device, tf.identity
        physical = {
            tf.config.PhysicalDevice(f"/physical_device:GPU:{ordinal}", "GPU"): parts
            for ordinal, parts in self._visible.items()
        }

        def to_capsule(array):
            if not hasattr(array, "gpu"):
                return export(array)
            ordinal = self._ordinals[array.gpu.logical]
            self._cuda.wait(self._compute[ordinal], ordinal)
            capsule = array.gpu.tensor.__dlpack__(stream=-1)
            _head(capsule).device_id = array.gpu.logical
            return capsule

        def from_capsule(capsule, context):
            head = _head(capsule)
            if head.device_type != _CUDA:
                return import_(capsule, context)
            logical, ordinal = head.device_id, self._ordinals[head.device_id]
            block = self._cuda.machine.arena.find(head.data or 0)
            assert not block or block.device == ordinal, "TensorFlow was given another GPU's memory"
            head.device_id = ordinal
            return self._on_gpu(db.from_dlpack(capsule, stream=-1), logical)

        def enter_device(name):
            self._scope = int(name.rpartition(":")[2]) if "GPU" in name else None
            return device("CPU")

        def placed_identity(value):
            return identity(value) if self._scope is None else self.constant([value], self._scope)

        replace(pywrap_tfe, "TFE_ToDlpackCapsule", to_capsule)
        replace(pywrap_tfe, "TFE_FromDlpackCapsule", from_capsule)
        replace(tf, "device", enter_device)
        replace(tf, "identity", placed_identity)
        replace(tf.config, "list_logical_devices", lambda kind: self._ordinals)
        replace(tf.config, "get_visible_devices", lambda kind: list(physical))
        replace(
            tf.config,
            "get_logical_device_configuration",
            lambda each: [object()] * physical[each] if physical[each] > 1 else None,
        )

    @staticmethod
    def _on_gpu(tensor, logical):
        import tensorflow as tf

        array = tf.constant(np.zeros(1, np.float32))
        array.gpu = types.SimpleNamespace(tensor=tensor, logical=logical)
        return array

    def constant(self, values, logical):
        memory = self._cuda.cupy(np.asarray(values, np.float32), self._ordinals[logical])
        return self._on_gpu(db.from_dlpack(memory), logical)

    def copy(self, array):
        """An eager op, whose result is a CuPy array."""
        return self._queue_copy(array.gpu.tensor)
