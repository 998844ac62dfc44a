from collections.abc import Callable
from typing import Any, Protocol, TypeVar, Unpack, overload

from dlbridge._tensor import Source, Tensor
from dlbridge._typing import Array, Column, Conversion, Dataset, Keywords, SupportsDLPack

frame_switches: list[Callable[[object], object]]

from_dlpack: Conversion[Tensor]

_Like = TypeVar("_Like", bound=SupportsDLPack)
_Key = TypeVar("_Key")
_Array = TypeVar("_Array", bound=Array)

class _Convert(Protocol):
    @overload
    def __call__(self, x: object, /, *, like: Column, **keywords: Unpack[Keywords]) -> Any: ...
    @overload
    def __call__(self, x: Dataset, /, *, like: object, **keywords: Unpack[Keywords]) -> Any: ...
    @overload
    def __call__(self, x: Array, /, *, like: _Like, **keywords: Unpack[Keywords]) -> _Like: ...
    @overload  # for pyright, as in Conversion
    def __call__(
        self, x: dict[str, _Array], /, *, like: _Like, **keywords: Unpack[Keywords]
    ) -> dict[str, _Like]: ...
    @overload
    def __call__(
        self, x: dict[_Key, _Array], /, *, like: _Like, **keywords: Unpack[Keywords]
    ) -> dict[_Key, _Like]: ...
    @overload
    def __call__(self, x: list[_Array], /, *, like: _Like, **keywords: Unpack[Keywords]) -> list[_Like]: ...
    @overload
    def __call__(
        self, x: object, /, framework: str | None = None, *, like: object = None, **keywords: Unpack[Keywords]
    ) -> Any: ...

convert: _Convert

def own_array(tensor: Tensor) -> Any: ...
def may_overlap(first: object, second: object) -> bool: ...
def may_move(tensor: Tensor) -> bool: ...
def for_a_moment(tensor: Tensor) -> Tensor: ...
def follows_its_framework(tensor: Tensor) -> bool: ...
def framework_of(array: object) -> Source: ...
