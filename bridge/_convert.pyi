from collections.abc import Callable
from typing import Any

from dlbridge._tensor import Source, Tensor

frame_switches: list[Callable[[object], object]]

def from_dlpack(
    x: object,
    /,
    *,
    copy: bool | None = False,
    device: object = None,
    stream: object = None,
    allow_readonly: bool = False,
) -> Tensor: ...
def convert(
    x: object,
    /,
    framework: str | None = None,
    *,
    like: object = None,
    copy: bool | None = False,
    device: object = None,
    stream: object = None,
    allow_readonly: bool = False,
) -> Any: ...
def own_array(tensor: Tensor) -> Any: ...
def may_overlap(first: object, second: object) -> bool: ...
def may_move(tensor: Tensor) -> bool: ...
def for_a_moment(tensor: Tensor) -> Tensor: ...
def follows_its_framework(tensor: Tensor) -> bool: ...
def framework_of(array: object) -> Source: ...
