"""What the ops and the views need from a value that stands for an array while a function is traced."""

from collections.abc import Iterable, Mapping
from typing import Any


class StandIn:
    def apply(self, op: Any, operands: tuple[Any, ...], parameters: Mapping[str, Any], out: object) -> Any:
        """The answer of an op that has this among its operands."""
        raise NotImplementedError

    def permuted(self, axes: Iterable[int]) -> Any:
        raise TypeError("permute_dims needs an array")

    def broadcast(self, shape: Any) -> Any:
        raise TypeError("broadcast_to needs an array")
