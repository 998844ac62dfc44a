"""NumPy versions of the elementwise functions that no ufunc gets right. Each is called as f(*operands, out),
where `out` may be one of the operands.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

_LARGEST_ERFC_ARGUMENT = 26.0  # erfc is about to underflow
_BLOCK = 1 << 14


def where(condition: Values, a: Values, b: Values, out: Values) -> None:
    np.copyto(out, np.where(condition, a, b))


def real(x: Values, out: Values) -> None:
    np.copyto(out, x.real)


def imag(x: Values, out: Values) -> None:
    np.copyto(out, x.imag)


def signed_power(base: Values, exponent: Values, out: Values) -> None:
    """NumPy refuses a negative exponent. A kernel cannot, so the true result is truncated, as torch does."""
    negative = exponent < 0
    if negative.any():
        base = np.where(negative & (base != 1) & (base != -1), 0, base)
        exponent = np.where(negative, 2 + (exponent & 1), exponent)
    np.power(base, exponent, out)


def complex_expm1(z: Values, out: Values) -> None:
    np.copyto(out, np.where(np.abs(z.real) < 1, np.expm1(z), np.exp(z) - 1))


def complex_log1p(z: Values, out: Values) -> None:
    """NumPy adds 1 first, which loses a small argument."""
    x, y, near_zero = z.real.copy(), z.imag.copy(), np.abs(z) < 0.5
    np.log1p(z, out)
    np.copyto(out.real, np.log1p(x * (2 + x) + y * y) / 2, where=near_zero)


def rsqrt(x: Values, out: Values) -> None:
    np.reciprocal(np.sqrt(x, out), out)


def relu(x: Values, out: Values) -> None:
    np.maximum(x, 0, out=out)


def sigmoid(x: Values, out: Values) -> None:
    np.exp(np.negative(x, out), out)
    np.reciprocal(np.add(out, 1, out), out)


def _evaluate(coefficients: list[float], u: Values) -> Any:
    """A polynomial, whose highest coefficient comes first."""
    total = np.zeros_like(u)
    for coefficient in coefficients:
        total *= u
        total += coefficient
    return total


@functools.cache
def _erfc_polynomial(degree: int) -> list[float]:
    """p in erfc(z) = t exp(p(2t - 1) - z²), where t = 2 / (2 + z)."""

    def exact(u: float) -> float:
        z = 4 / (u + 1) - 2
        return math.log(math.erfc(z) * math.exp(z * z) * 2 / (u + 1))

    domain = [4 / (2 + _LARGEST_ERFC_ARGUMENT) - 1, 1]
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), degree, domain)
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


@functools.cache
def _erf_series(terms: int) -> list[float]:
    """p in erf(x) = x p(x²), Taylor's, for |x| < 1."""
    return [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(terms)][::-1]


def _erfc(z: Values) -> Any:
    """For z >= 0."""
    t = 2 / (2 + np.minimum(z, _LARGEST_ERFC_ARGUMENT))
    return t * np.exp(_evaluate(_erfc_polynomial(10 if z.dtype == np.float32 else 24), 2 * t - 1) - z * z)


def _erf(x: Values) -> Any:
    near_zero = x * _evaluate(_erf_series(11 if x.dtype == np.float32 else 19), x * x)
    return np.where(np.abs(x) < 1, near_zero, np.copysign(1 - _erfc(np.abs(x)), x))


def _normal_cdf(x: Values) -> Any:
    return np.abs((x >= 0) - _erfc(np.abs(x) * math.sqrt(0.5)) / 2)


def _in_blocks(function: Callable[[Values], Any], x: Values, out: Values) -> None:
    """Keeps a long formula's temporaries in the cache."""
    with np.nditer(
        [x, out],
        ["external_loop", "buffered", "zerosize_ok"],
        [["readonly"], ["writeonly"]],
        buffersize=_BLOCK,
    ) as blocks:
        for source, target in blocks:
            target[...] = function(source)


def erf(x: Values, out: Values) -> None:
    _in_blocks(_erf, x, out)


def normal_cdf(x: Values, out: Values) -> None:
    _in_blocks(_normal_cdf, x, out)


def gelu(x: Values, out: Values) -> None:
    _in_blocks(lambda block: block * _normal_cdf(block), x, out)
