"""The axes of the exchange matrix, written without dlbridge. Values are compared as bit patterns."""

import ml_dtypes
import numpy as np
import torch
from dlpack_structs import aligned_bytes

STANDARD = {
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32",
    "float64", "complex64", "complex128",
}  # fmt: skip
TORCH_FLOAT8 = {f"float8_{variant}" for variant in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
FLOAT8 = TORCH_FLOAT8 | {"float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"}
DTYPES_OF = {
    "numpy": STANDARD | FLOAT8 | {"bfloat16", "int4_padded"},
    "torch": STANDARD | TORCH_FLOAT8 | {"bfloat16", "complex32", "float4_e2m1fn_x2"},
    "cupy": STANDARD | FLOAT8 | {"bfloat16"},
    "jax": STANDARD | FLOAT8 | {"bfloat16"},
    "tensorflow": STANDARD | {"bfloat16"},
}
DTYPES_OF["Tensor"] = set().union(*DTYPES_OF.values())
DTYPES_OF["torch"] = {name for name in DTYPES_OF["torch"] if hasattr(torch, name)}  # 2.6 lacks two
_STAND_INS = {"complex32": "uint32", "float4_e2m1fn_x2": "uint8", "int4_padded": "int4"}


def numpy_dtype(name):
    """For a dtype that NumPy lacks, one of the same size."""
    name = _STAND_INS.get(name, name)
    return np.dtype(getattr(ml_dtypes, name, name))


def _shifted_by_a_byte(base):
    return np.ndarray(base.shape, base.dtype, base.base, base.ctypes.data - base.base.ctypes.data + 1)


def _with_strides(base, shape, strides):
    offset = base.ctypes.data - base.base.ctypes.data
    return np.ndarray(shape, base.dtype, base.base, offset, [stride * base.itemsize for stride in strides])


# Each layout is a view of an aligned (2, 3, 4) array, with what a consumer might hold against it.
LAYOUTS = {
    "row-major": (lambda base: base, set()),
    "vector": (lambda base: base.reshape(-1), set()),
    "0-d": (lambda base: base[0, 0, 0, ...], set()),
    "empty": (lambda base: base[:, :0, ::2], set()),
    "odd stride on a unit axis": (lambda base: _with_strides(base, (3, 1, 4), (4, 7, 1)), set()),
    "column-major": (lambda base: base.T, {"permuted"}),
    "permuted": (lambda base: base.transpose(1, 2, 0)[:, None], {"permuted"}),
    "stepped": (lambda base: base[..., ::2], {"gaps"}),
    "cropped": (lambda base: base[:, :2, :3], {"gaps"}),
    "broadcast": (lambda base: _with_strides(base, (3, 4), (0, 1)), {"gaps"}),
    "overlapping": (lambda base: _with_strides(base, (3, 4), (1, 1)), {"gaps"}),
    "reversed": (lambda base: base[::-1, :, ::-1], {"negative"}),
    "offset": (lambda base: base.reshape(-1)[1:], {"offset"}),
    "misaligned": (_shifted_by_a_byte, {"offset", "misaligned"}),
}
_FRAMEWORK_LIMITS = {"negative", "gaps", "offset", "misaligned"}
REFUSED_BY = {
    "Tensor": set(),
    "numpy": set(),
    "cupy": {"misaligned", "read-only"},
    "torch": {"negative", "misaligned", "read-only"},
    "jax": _FRAMEWORK_LIMITS,
    "tensorflow": _FRAMEWORK_LIMITS | {"permuted"},
}


def sample(dtype, layout):
    """A writable NumPy view of random bits, and its traits."""
    element = numpy_dtype(dtype)
    block = aligned_bytes(25 * element.itemsize)
    block[:] = np.random.default_rng(0).integers(
        {"bool": 2, "int4_padded": 16}.get(dtype, 256), size=len(block)
    )
    view, traits = LAYOUTS[layout]
    if element.itemsize == 1:
        traits = traits - {"misaligned"}
    return view(block.view(element)[:24].reshape(2, 3, 4)), traits
