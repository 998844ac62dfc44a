from collections.abc import Iterable, Mapping
from typing import Literal, final

_Strides = Literal["any", "non-negative", "dense", "row-major"]

STRIDE_RULES: tuple[str, ...]
STANDARD_DTYPES: tuple[str, ...]

@final
class Accepts:
    def __new__(
        cls,
        *,
        dtypes: Iterable[object] = ...,
        devices: Mapping[str, str] | None = None,
        strides: _Strides = "row-major",
        alignment: int = 0,
        read_only: bool = False,
        versioned: bool = False,
    ) -> Accepts: ...
    @property
    def dtypes(self) -> frozenset[str]: ...
    @property
    def devices(self) -> dict[str, str]: ...
    @property
    def strides(self) -> _Strides: ...
    @property
    def alignment(self) -> int: ...
    @property
    def read_only(self) -> bool: ...
    @property
    def versioned(self) -> bool: ...
