"""Running a fused function op by op on torch tensors, eagerly or while Dynamo traces it."""

from collections.abc import Mapping
from typing import Any

import torch

from dlbridge._dtype import DType, as_dtype
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.frontend.symbols import ArraySymbol, Traced
from dlbridge.kernels.graph.promotion import ARITHMETIC_DTYPES, FLOAT8_DTYPES
from dlbridge.kernels.runtime._dispatch import Op

_DTYPE_FIELDS = {
    getattr(torch, dtype.name): (dtype.name, dtype.kind, dtype.bits, dtype.itemsize)
    for dtype in ARITHMETIC_DTYPES | FLOAT8_DTYPES
    if hasattr(torch, dtype.name)
}


class PlainDType:
    """A DType in plain Python, as Dynamo cannot hold a compiled one."""

    def __init__(self, name: str, kind: str, bits: int, itemsize: int) -> None:
        self.name, self.kind, self.bits, self.itemsize = name, kind, bits, itemsize

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, PlainDType) else other)

    def __str__(self) -> str:
        return self.name


class Stepwise(Traced):
    """An argument of a fused function whose gradient is not one kernel: each op on it joins the graph."""

    why_no_value = ArraySymbol.why_no_value

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()

    @property
    def dtype(self) -> DType | PlainDType:
        dtype = self.tensor.dtype
        return PlainDType(*_DTYPE_FIELDS[dtype]) if torch.compiler.is_dynamo_compiling() else as_dtype(dtype)

    def apply(self, op: Op, operands: tuple[Any, ...], parameters: Mapping[str, Any], out: object) -> Any:
        if not isinstance(op.definition, Definition):
            return op.definition.inline(operands, parameters)
        return Stepwise(op.invoke([getattr(operand, "tensor", operand) for operand in operands], parameters))
