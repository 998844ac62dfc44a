"""Whether a route's result is the right one."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dlbridge.benchmarks import arrays
from dlbridge.benchmarks.case import Case

_LEAST_TOLERANCE, _TOLERANCE_IN_EPSILONS = 1e-4, 4
_ERROR_PER_TERM = 1e-6


class Answer:
    """What NumPy makes of a case's operands: an array, or a tuple of them."""

    def __init__(self, case: Case, contents: Mapping[str, NDArray[Any]]) -> None:
        inputs = {name: arrays.view(contents[name], operand) for name, operand in case.operands.items()}
        inputs.pop("out", None)
        bytes_read = sum(values.nbytes for values in inputs.values())
        if not case.exact:
            inputs = {name: _widened(values) for name, values in inputs.items()}
        expected = eval(case.expected, {"np": np, **case.helpers, **inputs})
        terms = max(values.size for values in inputs.values())
        self._parts = [_Part(case, np.asarray(values), terms) for values in _as_tuple(expected)]
        self.bytes_moved = bytes_read + sum(part.nbytes for part in self._parts)

    def objection(self, result: object) -> str | None:
        results = _as_tuple(result)
        if len(results) != len(self._parts):
            return f"{len(results)} results, not {len(self._parts)}"
        return next(filter(None, map(_Part.objection, self._parts, results)), None)


class _Part:
    """One array of an answer, with a tolerance of its own."""

    def __init__(self, case: Case, values: NDArray[Any], terms: int) -> None:
        self._values = values
        self._dtype = self._values.dtype if case.exact else arrays.numpy_dtype(case.work.dtype)
        self._allowed_error = 0.0
        if not case.exact:
            epsilon = float(ml_dtypes.finfo(self._dtype).eps)  # type: ignore[no-untyped-call]
            tolerance = max(_LEAST_TOLERANCE, _TOLERANCE_IN_EPSILONS * epsilon)
            self._allowed_error = tolerance * _largest_magnitude(self._values)
            # The terms of a long sum may cancel, and their rounding errors do not.
            self._allowed_error += _ERROR_PER_TERM * math.sqrt(terms / self._values.size)
        self.nbytes = self._values.size * self._dtype.itemsize

    def objection(self, result: object) -> str | None:
        values = arrays.values_of(result)
        if (values.shape, values.dtype) != (self._values.shape, self._dtype):
            return f"{values.dtype}{list(values.shape)}, not {self._dtype}{list(self._values.shape)}"
        if not self._allowed_error:
            return None if np.array_equal(values, self._values) else "values differ"
        error = _largest_magnitude(_widened(values) - self._values)
        return None if error <= self._allowed_error else f"values off by {error:.2g}"


def _as_tuple(result: object) -> tuple[object, ...]:
    return result if isinstance(result, tuple) else (result,)


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.float32) if values.itemsize < 4 else values


def _largest_magnitude(values: NDArray[Any]) -> float:
    """NaN if there is one."""
    return float(np.maximum(values.max(), -values.min()))
