"""`kernel(source, name)`: the user's CUDA C++, launched on any framework's arrays with checked arguments."""

cimport cython
from cpython.number cimport PyNumber_Index
from libc.math cimport isfinite
from libc.stdint cimport uintptr_t
from dlbridge._convert cimport frames_are_watched, swap_frame_watcher
from dlbridge._device cimport on_cuda
from dlbridge._dtype cimport DType
from dlbridge._lookup cimport is_known_array, read_operand, read_output
from dlbridge._tensor cimport Tensor, byte_count, recycle_all, summary
from dlbridge.gpu._driver_table cimport Handle
from dlbridge.gpu._ordering cimport CallStreams, join_streams
from dlbridge.kernels.runtime._launch cimport Argument, Geometry, as_scalar, launch_kernel, pack_scalar

from collections.abc import Sequence
from typing import Any

import numpy

from dlbridge.gpu import driver

cdef enum:
    MAX_PARAMETERS = 128
    MAX_THREADS = 1024

cdef tuple GRID_LIMITS = (2 ** 31 - 1, 65535, 65535), BLOCK_LIMITS = (MAX_THREADS, MAX_THREADS, 64)
cdef dict shared_allowances = {}  # by function handle


@cython.final
cdef class ArgumentCheck:
    """One parameter, and the checks on its argument."""

    cdef str label
    cdef bint is_pointer, is_const
    cdef Py_ssize_t nbytes
    cdef uintptr_t alignment
    cdef tuple dtypes
    cdef DType number  # for a parameter that takes a Python number
    cdef tuple scalar_types  # the Python numbers that it takes
    cdef bint is_real

    def __cinit__(self, str kernel, int position, parameter: Any) -> None:
        from dlbridge.kernels.graph.promotion import WIDEST, holds

        self.label = f"argument {position + 1} of {kernel} ({parameter.text})"
        self.is_pointer, self.is_const, self.nbytes, self.alignment, self.dtypes, _ = parameter
        if not self.is_pointer:
            self.number = next((dtype for dtype in self.dtypes if dtype.itemsize == parameter.nbytes), None)
            self.scalar_types = tuple([kind for kind in WIDEST if self.number is not None and holds(self.number, kind)])
            self.is_real = self.number is not None and self.number.kind == "float"

    cdef str advice(self, str for_input, str wanted):
        """A copy is no way out for an output: the kernel's writes would go to the copy."""
        return for_input if self.is_const else f"the kernel may write to it, so pass {wanted}"

    cdef Tensor take_array(self, object array):
        if not is_known_array(array) and as_scalar(array) is not None:
            raise TypeError(f"{self.label} needs an array, not the number {array!r}")
        cdef Tensor tensor = read_operand(array, True) if self.is_const else read_output(array)
        if self.dtypes and tensor.dtype is not self.dtypes[0] and tensor.dtype not in self.dtypes:
            advice = self.advice("convert it with dlbridge.astype", f"a {self.dtypes[0]} array")
            raise TypeError(f"{self.label} got {tensor.dtype}; {advice}")
        if tensor.needs_gradient:
            raise BufferError(
                f"{self.label} requires grad, and a kernel has no gradient; pass x.detach(), or launch it "
                "inside dlbridge.wrap(..., backward=) or a torch.autograd.Function"
            )
        if not on_cuda(tensor.dl.device):
            advice = self.advice("move it with from_dlpack(x, device='cuda', copy=None)", "an array that is there")
            raise ValueError(f"{self.label} is on {tensor.device}, not on a CUDA device; {advice}")
        if not tensor.extent.row_major:
            raise ValueError(
                f"{self.label} has shape {tensor.shape} and strides {tensor.strides}, but a kernel sees only "
                "a pointer; " + self.advice("make it compact with dlbridge.copy(x, layout='C')", "a compact array")
            )
        if <uintptr_t>tensor.dl.data & (self.alignment - 1) or (self.nbytes and byte_count(tensor) % self.nbytes):
            raise ValueError(
                f"{self.label} needs whole {self.nbytes}-byte items aligned to {self.alignment} bytes, "
                f"and got {byte_count(tensor)} bytes at {<uintptr_t>tensor.dl.data:#x}; "
                + self.advice("from_dlpack(x, copy=True) aligns it", "an aligned array")
            )
        if tensor.readonly and not self.is_const:
            raise ValueError(
                f"{self.label} is read-only ({summary(tensor)}); pass a writable array, or declare the pointer const"
            )
        return tensor

    cdef bytes take_value(self, object given, Argument* value):
        """Fill in `value` and return None, or return the argument's bytes."""
        scalar = as_scalar(given)
        if scalar is None and self.number is None:
            return self.take_struct(given)
        if scalar is None or type(scalar) not in self.scalar_types:
            found = f"a {type(given).__name__}" if scalar is None else f"the {type(scalar).__name__} {scalar}"
            raise TypeError(f"{self.label} cannot take {found}")
        if self.is_real and self.nbytes < 4:
            with numpy.errstate(all="ignore"):
                narrow = numpy.array(float(scalar), self.number.to_numpy())
            self.check_finite(scalar, float(narrow))
            return narrow.tobytes()
        try:
            pack_scalar(scalar, self.number, value)
        except (ValueError, OverflowError):
            raise ValueError(f"{self.label} is out of range: {scalar!r:.40}") from None
        if self.is_real and self.nbytes == 4:
            self.check_finite(scalar, value.float32[0])
        return None

    cdef int check_finite(self, double given, double stored) except -1:
        if isfinite(given) and not isfinite(stored):
            raise ValueError(f"{self.label} is out of range: {given}")
        return 0

    cdef bytes take_struct(self, object given):
        try:
            raw = memoryview(given).tobytes()
        except (TypeError, BufferError):
            raise TypeError(
                f"{self.label} needs bytes, a ctypes structure or a NumPy record, not {type(given).__name__}"
            ) from None
        if len(raw) != self.nbytes:
            raise TypeError(f"{self.label} needs {self.nbytes} bytes, and got {len(raw)}")
        return raw


@cython.final
cdef class Kernel:
    """A CUDA kernel. Launch it as `k[grid, block](*args)` or `k[grid, block, shared_bytes](*args)`."""

    cdef readonly str source
    cdef readonly str name
    cdef readonly tuple options
    cdef tuple build_options
    cdef tuple checks
    cdef dict functions  # by device

    def __init__(self, str source not None, str name not None, options: Any = ()) -> None:
        from dlbridge.kernels.user.parameters import check_name, unique_options  # slow to import

        self.source = source.removeprefix("\ufeff")
        self.name = name.strip()
        self.options = (options,) if isinstance(options, str) else tuple(options)
        self.build_options = unique_options(source, self.options)
        self.functions = {}
        check_name(self.name)
        if "\0" in source:
            raise ValueError("the source has a NUL character; was it read with the wrong encoding?")

    def compile(self, architecture: object = 80) -> tuple[str, ...]:
        """Compile now, which needs no GPU, and return the parameter types. A launch does this by itself.

        architecture: 90 for sm_90.
        """
        from dlbridge.kernels.user.parameters import compile_kernel

        if not isinstance(architecture, int | numpy.integer):
            raise TypeError(f"architecture is a number such as 90, for sm_90, not {architecture!r}")
        compiled = compile_kernel(self.source, self.name, self.build_options, architecture)
        return tuple([parameter.text for parameter in compiled.parameters])

    cdef Handle function_on(self, int device_id) except 0:
        function = self.functions.get(device_id)
        if function is None:
            from dlbridge.kernels.user.parameters import load_with_parameters

            function, parameters = load_with_parameters(self.source, self.name, self.build_options, device_id)
            if len(parameters) > MAX_PARAMETERS:
                raise ValueError(f"{self.name} has {len(parameters)} parameters; the limit is {<int>MAX_PARAMETERS}")
            self.checks = tuple([ArgumentCheck(self.name, *numbered) for numbered in enumerate(parameters)])
            self.functions[device_id] = function
        return function

    def __getitem__(self, configuration: Any) -> Launcher:
        if type(configuration) is not tuple or not 2 <= len(<tuple>configuration) <= 3:
            raise TypeError(f"launch as k[grid, block] or k[grid, block, shared_bytes], not k[{configuration}]")
        cdef tuple parts = <tuple>configuration
        cdef Launcher launcher = Launcher.__new__(Launcher)
        launcher.kernel = self
        launcher.is_empty = read_dimensions(parts[0], launcher.geometry.grid, GRID_LIMITS, "grid") == 0
        if not 0 < read_dimensions(parts[1], launcher.geometry.block, BLOCK_LIMITS, "block") <= MAX_THREADS:
            raise ValueError(f"a block has 1 to {<int>MAX_THREADS} threads, not {parts[1]}")
        if len(parts) == 3:
            if not 0 <= PyNumber_Index(parts[2]) < 2 ** 31:
                raise ValueError(f"{parts[2]} is no amount of shared memory")
            launcher.geometry.shared_bytes = parts[2]
        return launcher

    def __call__(self, *args: object, **kwargs: object) -> Any:
        raise TypeError(f"give the launch's size first: {self.name}[grid, block](...)")

    def __reduce__(self) -> tuple | str:
        return Kernel, (self.source, self.name, self.options)

    def __repr__(self) -> str:
        return f"<dlbridge kernel {self.name}>"


def kernel(source: str, name: str, *, options: Sequence[str] = ()) -> Kernel:
    """The `__global__` function `name` of this CUDA C++ source, such as "scale" or "scale<float>".

    It is compiled at its first launch. `options` go to NVRTC.
    """
    return Kernel(source, name, options)


cdef double read_dimensions(object given, unsigned int* extents, tuple limits, str what) except -1:
    """Fill in three extents and return their product."""
    cdef tuple values = (given,) if type(given) is int or not hasattr(given, "__len__") else tuple(given)
    cdef double product = 1
    cdef Py_ssize_t axis
    if not 1 <= len(values) <= 3:
        raise ValueError(f"a {what} has 1 to 3 dimensions, not {given}")
    for axis in range(3):
        extent = PyNumber_Index(values[axis]) if axis < len(values) else 1
        if extent < 0 or extent > limits[axis]:
            raise ValueError(f"{what} {given} is outside the limits of {limits}")
        extents[axis] = extent
        product *= extents[axis]
    return product


cdef int allow_shared(Handle function, unsigned int nbytes, int device_id) except -1:
    if nbytes > shared_allowances.get(function, 0):
        limit = driver.properties(device_id).max_shared_bytes
        if nbytes > limit:
            raise ValueError(f"{nbytes} bytes of shared memory were asked for, and a block can have {limit}")
        driver.allow_shared_memory(function, nbytes, device_id)
        shared_allowances[function] = nbytes
    return 0


@cython.final
@cython.freelist(4)
cdef class Launcher:
    """A kernel with its grid and block. It runs on the current stream of its first array's framework."""

    cdef Kernel kernel
    cdef Geometry geometry
    cdef bint is_empty

    def __call__(self, *arguments: object) -> None:
        if not frames_are_watched():
            self.launch(arguments)
            return
        watcher = swap_frame_watcher(None)
        try:
            self.launch(arguments)
        finally:
            swap_frame_watcher(watcher)

    cdef object launch(self, tuple arguments):
        cdef Argument values[MAX_PARAMETERS]
        cdef void* addresses[MAX_PARAMETERS]
        cdef Kernel kernel = self.kernel
        cdef Tensor tensor, lead = None
        cdef Py_ssize_t position
        cdef ArgumentCheck check
        cdef list kept = []  # by position: a Tensor, bytes or None
        if kernel.checks is None:
            kernel.function_on(first_device(arguments))
        if len(arguments) != len(kernel.checks):
            raise TypeError(f"{kernel.name} takes {len(kernel.checks)} arguments, and got {len(arguments)}")
        for position in range(len(arguments)):
            check, given, taken = <ArgumentCheck>kernel.checks[position], arguments[position], None
            addresses[position] = &values[position]
            if not check.is_pointer:
                taken = check.take_value(given, &values[position])
                if taken is not None:
                    addresses[position] = <char*><bytes>taken
            elif given is None:
                values[position].pointer = NULL
            else:
                taken = tensor = check.take_array(given)
                values[position].pointer = tensor.dl.data
                if lead is None:
                    lead = tensor
                elif tensor.dl.device.device_id != lead.dl.device.device_id:
                    raise ValueError(f"{check.label} is on {tensor.device}, and the first array on {lead.device}")
            kept.append(taken)
        if lead is None:
            raise TypeError(f"{kernel.name} needs at least one array, which gives it its device and stream")
        cdef Handle function = kernel.function_on(lead.dl.device.device_id)
        if self.geometry.shared_bytes:
            allow_shared(function, self.geometry.shared_bytes, lead.dl.device.device_id)
        if self.is_empty:
            return
        for position in range(len(kept)):
            if type(kept[position]) is Tensor and not (<ArgumentCheck>kernel.checks[position]).is_const:
                (<Tensor>kept[position]).source.mark_written(<Tensor>kept[position])
        cdef CallStreams streams = join_streams(lead, kept)
        launch_kernel(streams, function, &self.geometry, addresses, kernel.name)
        streams.finish()
        streams = lead = tensor = taken = None
        recycle_all(kept)


cdef int first_device(tuple arguments) except -1:
    """Which device to compile for, before it is known which arguments are arrays."""
    cdef Tensor tensor
    for given in arguments:
        if hasattr(given, "__dlpack__"):
            tensor = read_operand(given, True)
            if on_cuda(tensor.dl.device):
                return tensor.dl.device.device_id
    return driver.current_device()
