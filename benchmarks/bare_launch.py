"""The floor for a launch from Python: cuda-bindings' cuLaunchKernel, with arguments packed beforehand."""

import ctypes
import math
from typing import Any

from dlbridge.benchmarks import arrays, gpu, libraries
from dlbridge.benchmarks.case import Route
from dlbridge.benchmarks.options import is_large
from dlbridge.kernels.cuda import compiler

NAME, THREADS = "add_vectors", 256
SOURCE = """
extern "C" __global__ void add_vectors(const float* x, const float* y, float* out, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = x[i] + y[i];
}
"""


def geometry(size: int) -> tuple[int, int]:
    """The elements of a matrix operand, and the blocks that cover them."""
    count = math.prod(arrays.matrix_shape(size))
    return count, math.ceil(count / THREADS)


def prepare(x: object, y: object, out: object, count: int) -> tuple[Any, Any, int, object]:
    """The function, the stream, the address of the arguments, and what keeps that address valid."""
    cuda_driver = libraries.load(libraries.ALIASES["cuda_driver"])
    values = [*(ctypes.c_void_p(arrays.address(array)) for array in (x, y, out)), ctypes.c_int(count)]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function = cuda_driver.CUfunction(compiler.load_kernel(SOURCE, NAME, gpu.DEVICE_ID))
    return function, cuda_driver.CUstream(0), ctypes.addressof(pointers), (values, pointers)


def routes(device: str, dtype: str, size: int) -> tuple[Route, ...]:
    """For a case that writes x + y to `out`, if the kernel fits it and the launch is the cost."""
    if device != "cuda" or dtype != "float32" or is_large(size):
        return ()
    count, blocks = geometry(size)
    statement = (
        f"cuda_driver.cuLaunchKernel(function, {blocks}, 1, 1, {THREADS}, 1, 1, 0, stream, arguments, 0)"
    )
    setup = f"from {__name__} import prepare; function, stream, arguments, kept = prepare(x, y, out, {count})"
    return (Route("a bare cuLaunchKernel", statement, "reference", setup),)
