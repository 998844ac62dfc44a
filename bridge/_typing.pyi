"""What the stubs of the conversions share. There is no such module at run time."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, overload

from typing_extensions import Buffer, CapsuleType

class SupportsDLPack(Protocol):
    @property
    def __dlpack__(self) -> Any: ...

class _SupportsArray(Protocol):
    @property
    def __array__(self) -> Any: ...

class _HasArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> Any: ...

class _HasCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

class Column(Protocol):
    """Of pandas, polars, xarray or Arrow. What is made like one is a Tensor."""

    @property
    def to_numpy(self) -> Any: ...

Dataset: TypeAlias = Mapping[Hashable, Column]  # xarray's, which has __array__ too
Array: TypeAlias = (
    SupportsDLPack | _SupportsArray | _HasArrayInterface | _HasCudaArrayInterface | Buffer | CapsuleType
)

class Keywords(TypedDict, total=False):
    copy: bool | None
    dtype: object
    device: object
    stream: object
    allow_readonly: bool

_Result = TypeVar("_Result")
_Key = TypeVar("_Key")
_Array = TypeVar("_Array", bound=Array)

class Conversion(Protocol[_Result]):
    """Tuples and dataclasses give Any, as no type says what becomes of their fields."""

    @overload
    def __call__(self, x: Dataset, /, **keywords: Unpack[Keywords]) -> Any: ...
    @overload
    def __call__(self, x: Array, /, **keywords: Unpack[Keywords]) -> _Result: ...
    @overload  # pyright gives Any for the next one if the values are NumPy's
    def __call__(self, x: dict[str, _Array], /, **keywords: Unpack[Keywords]) -> dict[str, _Result]: ...
    @overload
    def __call__(self, x: dict[_Key, _Array], /, **keywords: Unpack[Keywords]) -> dict[_Key, _Result]: ...
    @overload
    def __call__(self, x: list[_Array], /, **keywords: Unpack[Keywords]) -> list[_Result]: ...
    @overload
    def __call__(self, x: object, /, **keywords: Unpack[Keywords]) -> Any: ...
