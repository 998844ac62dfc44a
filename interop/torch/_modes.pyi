from collections.abc import Callable, Sequence
from typing import Any

from dlbridge.interop.flat_functions import FlatFunction

set_grad_enabled: Callable[[bool], object]

def run_plainly(flat: FlatFunction, *arrays: Any, **keywords: Any) -> Sequence[Any]: ...
def run_in_place_of(
    flat: FlatFunction, function: Callable[..., Any], arrays: tuple[Any, ...], keywords: dict[str, Any]
) -> Sequence[Any]: ...
