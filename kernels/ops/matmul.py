"""matmul: NumPy's BLAS on the CPU, and on the GPU the cuBLAS of a framework that the program has."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlbridge import registry
from dlbridge._adapter import Adapter
from dlbridge._dtype import DType
from dlbridge._lookup import adapter_named, adapter_of
from dlbridge._tensor import Tensor
from dlbridge.kernels.cpu.sums import LONGEST_SERIAL_SUM
from dlbridge.kernels.entry_points import fuse
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.frontend.derivatives import conj
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.graph import promotion
from dlbridge.kernels.graph.shapes import Shape, broadcast_shapes
from dlbridge.kernels.runtime.plan import Array, Plan, Request, result_layout
from dlbridge.layouts import dense_strides
from dlbridge.registry import services
from dlbridge.views import permute_dims


def _result_shape(first: Shape, second: Shape) -> Shape:
    if not first or not second or first[-1] != second[max(len(second) - 2, 0)]:
        raise ValueError(
            f"matmul cannot multiply shapes {first} and {second}: it needs arrays of at least one dimension, "
            "and as many columns in the first as rows in the second"
        )
    columns = second[-1:] if len(second) > 1 else ()
    return (*broadcast_shapes([first[:-2], second[:-2]]), *first[-2:-1], *columns)


def _suits_blas(array: Array) -> bool:
    """For any other layout NumPy has a loop of its own, which is slow and drifts over a long sum."""
    axes = sorted((s, n) for s, n in zip(array.strides[-2:], array.shape[-2:], strict=True) if n > 1)
    if len(axes) < 2:
        return all(stride == 1 for stride, _ in axes)
    return axes[0][0] == 1 and axes[1][0] >= axes[0][1]


def _on_host(
    first: NDArray[Any], second: NDArray[Any], result: NDArray[Any], loop: np.dtype[Any], orders: list[Any]
) -> None:
    result[...] = np.matmul(np.asarray(first, loop, orders[0]), np.asarray(second, loop, orders[1]))


def _as_matrices(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return first[None] if first.ndim == 1 else first, second[:, None] if second.ndim == 1 else second


def _engines(frameworks: list[Any]) -> Iterator[Any]:
    """Adapters that can multiply: the operands' own, then those already imported, then those installed."""
    yield from (framework for framework in frameworks if isinstance(framework, Adapter))
    names = [name for name, framework in registry.frameworks.items() if framework.has_streams]
    yield from (adapter_named(name) for name in names if name in sys.modules)
    yield from (adapter_named(name) for name in names if importlib.util.find_spec(name))


@functools.cache
def _sum_of_products() -> Any:
    @fuse
    def integer_matmul(rows: Any, columns: Any) -> Any:
        products = rows * columns
        if products.dtype == "bool":
            return xp.any(products, axis=-2)
        return xp.sum(products, axis=-2, dtype=products.dtype)

    return integer_matmul


def _by_cublas(operands: list[Any], dtype: DType, lead: Any) -> Any:
    conversion = services["conversion"]
    for engine in _engines([conversion.framework_of(array) for array in (lead, *operands)]):
        if engine.multiplies(dtype):
            return engine.matmul(
                *(
                    conversion.convert(array, engine.name, copy=None, allow_readonly=True)
                    for array in operands
                )
            )
    if dtype is promotion.BFLOAT16:
        return xp.astype(
            _by_cublas([xp.astype(x, "float32") for x in operands], promotion.FLOAT32, lead), dtype
        )
    raise ImportError("matmul on the GPU uses the cuBLAS of torch or CuPy; install one of them")


def _on_gpu(
    first: Any,
    second: Any,
    *,
    out: Any,
    described: tuple[Array, ...],
    dtype: DType,
    shape: Shape,
    is_plain: bool,
) -> Any:
    own = adapter_of(first)
    if is_plain and out is None and type(first) is type(second) and own.multiplies(dtype):
        return own.matmul(first, second)
    conversion = services["conversion"]
    lead = first if out is None else out
    operands = [
        array if each.dtype is dtype else xp.astype(array, dtype)
        for array, each in zip((first, second), described, strict=True)
    ]
    if dtype.kind in ("float", "complex"):
        product = _by_cublas(operands, dtype, lead)
    else:  # cuBLAS has no integer product
        rows, columns = _as_matrices(*(conversion.from_dlpack(array, copy=None) for array in operands))
        product = _sum_of_products()(rows[..., None], columns[..., None, :, :]).reshape(shape)
    if out is not None:
        return xp.copy(product, out=out)
    return conversion.convert(product, like=lead, copy=None)


def _plan(_: Definition, request: Request) -> Plan:
    first, second = request.operands
    if not (isinstance(first, Array) and isinstance(second, Array)):
        raise TypeError("matmul needs two arrays; to scale by a number, use multiply")
    dtype, shape = promotion.result_dtype([first, second]), _result_shape(first.shape, second.shape)
    results = [result_layout(request.out, shape, dense_strides(shape), dtype)]
    if request.device_id is not None:
        is_plain = first.dtype is second.dtype and dtype.kind in ("float", "complex")
        return Plan(
            composite=functools.partial(
                _on_gpu, described=(first, second), dtype=dtype, shape=shape, is_plain=is_plain
            )
        )
    loop = promotion.compute_dtype(dtype)
    is_long = first.shape[-1] > LONGEST_SERIAL_SUM
    unsuited = [
        is_long and each is not None and not _suits_blas(each) for each in (first, second, request.out)
    ]
    if first.dtype is second.dtype is loop and not any(unsuited):
        return Plan(results, host=np.matmul)
    orders = ["C" if each else "K" for each in unsuited[:2]]
    return Plan(results, host=functools.partial(_on_host, loop=loop.numpy, orders=orders))


def _gradient(grad: Tensor, _: Tensor, first: Tensor, second: Tensor) -> tuple[Callable[[], Tensor], ...]:
    rows, columns = _as_matrices(first, second)
    matrix = grad.reshape(_result_shape(rows.shape, columns.shape))

    def adjoint(x: Tensor) -> Any:
        return conj(permute_dims(x, (*range(x.ndim - 2), -1, -2)))

    def of_second() -> Tensor:
        product: Tensor = xp.matmul(adjoint(rows), matrix)
        return product[..., 0] if second.ndim == 1 else product

    return lambda: xp.matmul(matrix, adjoint(columns)), of_second


MATMUL = Definition(
    "matmul",
    "The matrix product, by BLAS or cuBLAS.",
    Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("x1", "x2")]),
    ("x1", "x2"),
    build=None,
    gradient=_gradient,
    gradient_reads=(("x2",), ("x1",)),
    planner=_plan,
)
