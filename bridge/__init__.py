"""Pass tensors between PyTorch, CuPy, NumPy, JAX and TensorFlow with no copy, and run kernels on them."""

import os
from typing import TYPE_CHECKING, Any

from dlbridge import registry

__version__ = "0.1.0"

registry.frameworks.update(
    numpy=registry.Framework("dlbridge.interop._numpy:NumPyAdapter", ("numpy",), "numpy"),
    torch=registry.Framework("dlbridge.interop._torch:TorchAdapter", ("torch",), "torch", has_streams=True),
    cupy=registry.Framework(
        "dlbridge.interop._cupy:CuPyAdapter", ("cupy",), "cupy-cuda13x", has_streams=True
    ),
    jax=registry.Framework("dlbridge.interop._jax:JaxAdapter", ("jax", "jaxlib"), "jax"),
    tensorflow=registry.Framework(
        "dlbridge.interop._tensorflow:TensorFlowAdapter", ("tensorflow",), "tensorflow"
    ),
    pyarrow=registry.Framework("dlbridge.interop._pyarrow:ArrowAdapter", ("pyarrow",), "pyarrow"),
)
registry.service_paths.update(
    assign="dlbridge.kernels.operations:assign",
    autograd="dlbridge.interop.torch_autograd",
    conversion="dlbridge.interop._convert",
    duplicate="dlbridge.kernels._transfer:duplicate",
    export="dlbridge._export:export",
    is_operand="dlbridge.interop.protocols:is_operand",
    ops="dlbridge.kernels.operations:OPS",
    pickling="dlbridge.pickling",
    protocols="dlbridge.interop.protocols:adapter_for_type",
    traceable_call="dlbridge.interop.traceable:call",
    views="dlbridge.views",
)

from dlbridge import _exchange_api  # noqa: F401 (gives Tensor its C exchange table)
from dlbridge._accepts import Accepts
from dlbridge._adapter import Adapter
from dlbridge._device import Device
from dlbridge._driver import CudaError
from dlbridge._dtype import DType
from dlbridge._layout import Layout
from dlbridge._lookup import register
from dlbridge._tensor import Tensor
from dlbridge.interop._convert import (
    convert,
    from_dlpack,
    to_cupy,
    to_jax,
    to_numpy,
    to_tensorflow,
    to_torch,
)
from dlbridge.interop._require import require
from dlbridge.tracing import trace

if TYPE_CHECKING:
    from dlbridge.interop.torch_cupy import share_memory_pool as share_memory_pool
    from dlbridge.interop.torch_cupy import shared_stream as shared_stream
    from dlbridge.interop.wrapping import wrap as wrap
    from dlbridge.kernels.compiler import CompileError as CompileError
    from dlbridge.kernels.functions import *  # noqa: F403
    from dlbridge.kernels.fusion import fuse as fuse
    from dlbridge.kernels.operations import ops as ops
    from dlbridge.kernels.placement import options as options
    from dlbridge.kernels.user_kernel import kernel as kernel
    from dlbridge.views import broadcast_to as broadcast_to
    from dlbridge.views import permute_dims as permute_dims
    from dlbridge.views import split as split

# Imported on first use, as are the ops.
_LAZY_MODULES = {
    "CompileError": "kernels.compiler",
    "broadcast_to": "views",
    "fuse": "kernels.fusion",
    "kernel": "kernels.user_kernel",
    "ops": "kernels.operations",
    "options": "kernels.placement",
    "permute_dims": "views",
    "share_memory_pool": "interop.torch_cupy",
    "shared_stream": "interop.torch_cupy",
    "split": "views",
    "wrap": "interop.wrapping",
}

__all__ = [
    "Accepts", "Adapter", "CudaError", "DType", "Device", "Layout", "Tensor", "convert", "from_dlpack",
    "get_include", "register", "require", "to_cupy", "to_jax", "to_numpy", "to_tensorflow", "to_torch",
    "trace",
]  # fmt: skip


def get_include() -> str:
    """The folder of dlbridge.h."""
    return os.path.join(os.path.dirname(__file__), "include")


def _import_lazily(name: str) -> Any:
    if name in _LAZY_MODULES:
        globals()[name] = registry.load(f"dlbridge.{_LAZY_MODULES[name]}:{name}")
    elif not name.startswith("_") and not _is_submodule(name) and name in registry.services["ops"]:
        globals()[name] = registry.services["ops"][name]
    else:
        raise AttributeError(f"module 'dlbridge' has no attribute {name!r}")
    return globals()[name]


def _is_submodule(name: str) -> bool:
    """`from dlbridge import driver` asks for the attribute first, even while the ops are being imported."""
    import importlib.util

    return name.isidentifier() and importlib.util.find_spec(f"dlbridge.{name}") is not None


if not TYPE_CHECKING:  # so that a type checker reports a misspelt name
    __getattr__ = _import_lazily


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, *registry.services["ops"]})
