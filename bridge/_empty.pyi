# mypy: disable-error-code=overload-overlap
# pyright: reportOverlappingOverload=false
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar, overload

from numpy import generic
from numpy.typing import NDArray

from dlbridge._tensor import Tensor
from dlbridge._typing import Array, Column

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_Scalar = TypeVar("_Scalar", bound=generic)
_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

# The result is of the type that the array's own operators give, which for a torch Parameter is Tensor.
class _Like(Protocol[_T_co]):
    @property
    def __dlpack__(self) -> Any: ...
    def __neg__(self) -> _T_co: ...

@overload
def empty(shape: _Shape, *, like: NDArray[_Scalar], dtype: None = None) -> NDArray[_Scalar]: ...
@overload
def empty(shape: _Shape, *, like: NDArray[Any], dtype: object) -> NDArray[Any]: ...
@overload
def empty(shape: _Shape, *, like: Column, dtype: object = None) -> Tensor: ...
@overload
def empty(shape: _Shape, *, like: _Like[_T], dtype: object = None) -> _T: ...
@overload
def empty(shape: _Shape, *, like: Array, dtype: object = None) -> Any: ...
