"""The methods that a Tensor shares with the stand-ins of a fused function. They mean what NumPy's do."""

from typing import Any

from dlbridge.registry import ops


def _stated_correction(name: str, keywords: dict[str, Any]) -> dict[str, Any]:
    if "ddof" in keywords:
        keywords["correction"] = keywords.pop("ddof")
    if "correction" not in keywords:
        raise TypeError(f"{name}() divides by n in NumPy and by n - 1 in torch; pass correction=0 or 1")
    return keywords


class ArrayMethods:
    """Each takes the other keywords of the op of its name."""

    def astype(self: Any, dtype: object, **keywords: Any) -> Any:
        return ops.astype(self, dtype, **keywords)

    def sum(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.sum(self, axis=axis, **keywords)

    def prod(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.prod(self, axis=axis, **keywords)

    def mean(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.mean(self, axis=axis, **keywords)

    def var(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.var(self, axis=axis, **_stated_correction("var", keywords))

    def std(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.std(self, axis=axis, **_stated_correction("std", keywords))

    def max(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.max(self, axis=axis, **keywords)

    def min(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.min(self, axis=axis, **keywords)

    def argmax(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.argmax(self, axis=axis, **keywords)

    def argmin(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.argmin(self, axis=axis, **keywords)

    def any(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.any(self, axis=axis, **keywords)

    def all(self: Any, axis: Any = None, **keywords: Any) -> Any:
        return ops.all(self, axis=axis, **keywords)
