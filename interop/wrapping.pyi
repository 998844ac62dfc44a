from collections.abc import Callable
from typing import Any, final

from dlbridge._adapter import Adapter

@final
class Wrapped:
    @property
    def function(self) -> Callable[..., Any]: ...
    @property
    def framework(self) -> str: ...
    @property
    def backward(self) -> Any: ...
    @property
    def copy(self) -> bool | None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        lead: object,
        caller: Adapter,
        detaches: bool,
    ) -> Any: ...

def unwatched(function: Callable[..., Any], *args: Any) -> Any: ...
def wrap(
    function: Callable[..., Any],
    framework: str,
    backward: Callable[..., Any] | None = None,
    *,
    copy: bool | None = False,
) -> Wrapped: ...
