from collections.abc import Callable
from typing import Any

from typing_extensions import disjoint_base

@disjoint_base
class HostStep:
    """Work on the CPU that is run from compiled code."""

def reads_hold(reads: list[Any], equal: Callable[[Any, Any], bool] | None) -> bool: ...
