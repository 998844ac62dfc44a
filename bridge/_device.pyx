"""Devices: one interned object for each DLPack device."""

cimport cython
from dlbridge.dlpack cimport DLDevice, DLDeviceType

import numbers

TYPE_NAMES = {
    1: "cpu", 2: "cuda", 3: "cuda_host", 4: "opencl", 7: "vulkan", 8: "metal", 9: "vpi", 10: "rocm",
    11: "rocm_host", 12: "ext_dev", 13: "cuda_managed", 14: "oneapi", 15: "webgpu", 16: "hexagon", 17: "maia",
    18: "trn", 19: "tpu", 20: "tpu_host", 21: "ascend",
}
cdef dict TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()} | {"gpu": 2}
cdef dict by_fields = {}
cdef dict by_text = {}
translators = {}  # by framework: what it means by a name like "/GPU:0", where its numbers are not CUDA's


@cython.final
cdef class Device:
    """Where memory lives. It equals its own name, and every framework's device of that name."""

    def __init__(self, *args: object) -> None:
        raise TypeError("a Device comes from Tensor.device; elsewhere, pass its name")

    @property
    def index(self) -> int:
        return self.dl.device_id

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self.label == other
        if "device" not in type(other).__name__.lower():
            return NotImplemented
        try:
            return self is as_device(other)
        except ValueError:
            return False

    def __hash__(self) -> int:
        return hash(self.label)

    def __repr__(self) -> str:
        return self.label

    def __reduce__(self) -> tuple | str:
        return as_device, ((<int>self.dl.device_type, self.dl.device_id),)


cdef Device device_from_dlpack(DLDevice dl):
    if on_host(dl):
        dl.device_id = 0  # there is one host, however its producer numbers it
    key = (<unsigned long long><unsigned int>dl.device_type << 32) | <unsigned int>dl.device_id
    cdef Device device = by_fields.get(key)
    if device is None:
        device = by_fields[key] = Device.__new__(Device)
        device.dl = dl
        device.type = TYPE_NAMES.get(<int>dl.device_type, f"device_type_{<int>dl.device_type}")
        unnumbered = dl.device_id == ANY_INDEX or on_host(dl) or dl.device_type == kDLCUDAManaged
        device.label = device.type if unnumbered else f"{device.type}:{dl.device_id}"
    return device


cdef Device parse(str text):
    cdef Device device
    if text.startswith("/"):
        for translate in translators.values():
            device = translate(text)
            if device is not None:
                return device
    device = by_text.get(text)
    if device is not None:
        return device
    name, colon, number = text.strip().lower().rpartition("device:")[2].lstrip("/").partition(":")
    if name not in TYPE_CODES or (colon and not (number.isdecimal() and len(number) < 10)):
        raise ValueError(f"{text!r} is not a device; pass 'cpu', 'cuda' or 'cuda:<index>'")
    cdef DLDevice dl = DLDevice(<DLDeviceType><int>TYPE_CODES[name], int(number) if colon else ANY_INDEX)
    if dl.device_type == kDLCUDAManaged:
        dl.device_id = 0
    device = by_text[text] = device_from_dlpack(dl)
    return device


cpdef Device as_device(object device):
    """Understand a name, a CUDA index, a DLPack pair, or any framework's device."""
    if type(device) is str:
        return parse(<str>device)
    if type(device) is Device:
        return <Device>device
    if isinstance(device, tuple):
        code, index = device
        return device_from_dlpack(DLDevice(<DLDeviceType><int>code, index))
    if hasattr(device, "platform"):
        return parse(f"{device.platform}:{device.local_hardware_id}")
    index = getattr(device, "id", device)
    return parse(f"cuda:{index}" if isinstance(index, numbers.Integral) else str(device))
