"""The elementwise ops, one entry each: name, summary, dtype rule, CUDA expression, CPU loop, then one
derivative per operand. In a derivative, y is the result and g is its gradient.
"""

import math
from typing import Any

import numpy as np

from dlbridge.kernels.frontend.derivatives import conj, unchanged
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.graph.casting import COPY
from dlbridge.kernels.graph.nodes import Function
from dlbridge.kernels.ops.rules import ANY, INTEGERS, NUMBERS, ORDERED, REAL_FLOATING, REALS, Rule, entry

_NUMERIC = Rule(NUMBERS)
_REAL = Rule(REALS)
_INTEGER = Rule(INTEGERS)
_BITWISE = Rule(("bool", *INTEGERS))
_FLOATING = ANY._replace(computes="floating")
_ROUNDING = _REAL._replace(copies_integers=True)
_COMPONENT = _NUMERIC._replace(returns="real")
_TESTING = ANY._replace(returns="bool")
_ORDERING = ORDERED._replace(returns="bool")
_EXTREME = ORDERED._replace(selects=True)
_LOGICAL = ANY._replace(computes="bool")


def _flat(g: Any, *_: Any) -> Any:
    return xp.zeros_like(g)


def _share(g: Any, tied: Any, lost: Any) -> Any:
    """Of maximum and minimum: equal operands split the gradient."""
    return xp.where(lost, 0, xp.where(tied, g / 2, g))


def _sign_derivative(g: Any, y: Any, x: Any) -> Any:
    if x.dtype.kind != "complex":
        return _flat(g)
    return xp.where(x == 0, 0, (g - y * y * conj(g)) / (2 * xp.where(x == 0, 1, abs(x))))


def _base_derivative(g: Any, y: Any, a: Any, b: Any) -> Any:
    """What `where` leaves out must be finite too, or the second derivative would be NaN."""
    return xp.where(b == 0, 0, g * conj(b * a ** xp.where(b == 0, 1, b - 1)))


def _exponent_derivative(g: Any, y: Any, a: Any, b: Any) -> Any:
    is_flat = (a == 0) & (xp.real(b) >= 0)
    return xp.where(is_flat, 0, g * conj(y * xp.log(xp.where(is_flat, 1, a))))


def _gelu_derivative(g: Any, y: Any, x: Any) -> Any:
    return g * (g.call(_NORMAL_CDF, [x]) + x * _normal_density(x))


def _normal_density(x: Any) -> Any:
    return xp.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _per_squared_radius(numerator: Any, a: Any, b: Any) -> Any:
    """The angle's derivative, which is taken as 0 at the origin."""
    squared = a * a + b * b
    return xp.where(squared == 0, 0, numerator / xp.where(squared == 0, 1, squared))


_NORMAL_CDF = entry(
    "normal_cdf",
    "",
    REAL_FLOATING,
    "normal_cdf({0})",
    "normal_cdf",
    lambda g, y, x: g * _normal_density(x),
)

# fmt: off
ARITHMETIC = (
    entry("add", "x1 + x2.", ANY, "wrapping({0}) + wrapping({1})", np.add, unchanged, unchanged),
    entry("subtract", "x1 - x2.", _NUMERIC, "wrapping({0}) - wrapping({1})", np.subtract,
          unchanged, lambda g, y, a, b: -g),
    entry("multiply", "x1 * x2.", ANY, "wrapping({0}) * wrapping({1})", np.multiply,
          lambda g, y, a, b: g * conj(b), lambda g, y, a, b: g * conj(a)),
    entry("divide", "x1 / x2.", _FLOATING, "{0} / {1}", np.divide,
          lambda g, y, a, b: g / conj(b), lambda g, y, a, b: -g * conj(y / b)),
    entry("floor_divide", "x1 // x2. An integer divided by zero is 0.", _REAL,
          "floor_divide({0}, {1})", np.floor_divide, _flat, _flat),
    entry("remainder", "x1 % x2, with the sign of x2. An integer modulo zero is 0.", _REAL,
          "floor_remainder({0}, {1})", np.remainder, unchanged, lambda g, y, a, b: -g * (a // b)),
    entry("pow", "x1 ** x2. An integer to a negative power is truncated.", _NUMERIC,
          "power({0}, {1})", np.power,
          _base_derivative, _exponent_derivative),
    entry("negative", "-x.", _NUMERIC, "-wrapping({0})", np.negative, lambda g, y, x: -g),
    entry("positive", "+x.", _NUMERIC, *COPY, unchanged),
    entry("abs", "Absolute value.", _COMPONENT, "magnitude({0})", np.absolute,
          lambda g, y, x: g * xp.sign(x)),
    entry("sign", "x / abs(x), and 0 at 0.", _NUMERIC, "sign({0})", np.sign, _sign_derivative),
    entry("square", "x * x.", _NUMERIC, "wrapping({0}) * wrapping({0})", np.square,
          lambda g, y, x: g * conj(2 * x)),
    entry("sqrt", "Square root.", _FLOATING, "sqrt({0})", np.sqrt, lambda g, y, x: g / conj(2 * y)),
    entry("rsqrt", "1 / sqrt(x).", REAL_FLOATING, "1 / sqrt({0})", "rsqrt",
          lambda g, y, x: g * y * y * y / -2),
    entry("reciprocal", "1 / x.", _FLOATING, "reciprocal({0})", np.reciprocal,
          lambda g, y, x: -g * conj(y * y)),
    entry("hypot", "sqrt(x1² + x2²), without overflow.", REAL_FLOATING, "hypot({0}, {1})", np.hypot,
          lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    entry("maximum", "The larger operand, or NaN.", _EXTREME, "maximum({0}, {1})", np.maximum,
          lambda g, y, a, b: _share(g, a == b, a < b), lambda g, y, a, b: _share(g, a == b, a > b)),
    entry("minimum", "The smaller operand, or NaN.", _EXTREME, "minimum({0}, {1})", np.minimum,
          lambda g, y, a, b: _share(g, a == b, a > b), lambda g, y, a, b: _share(g, a == b, a < b)),
    entry("copysign", "x1 with the sign of x2.", REAL_FLOATING, "copysign({0}, {1})", np.copysign,
          lambda g, y, a, b: g * xp.sign(a) * xp.sign(y), _flat),
    entry("nextafter", "The next float after x1 toward x2.", Rule(("float",), computes="stored"),
          "next_after({0}, {1})", np.nextafter, unchanged, _flat),
    entry("real", "The real part, as a new array.", _COMPONENT, *COPY, unchanged,
          special={"complex": Function("{0}.re", "first")}),
    entry("imag", "The imaginary part, as a new array.", Rule(("complex",), returns="real"),
          "{0}.im", "second", lambda g, y, x: g * 1j),
    entry("conj", "Complex conjugate.", _NUMERIC, *COPY, lambda g, y, x: conj(g),
          special={"complex": Function("conjugate({0})", np.conjugate)}),
)

ROUNDING = (
    entry("ceil", "Round up.", _ROUNDING, "ceil({0})", np.ceil, _flat),
    entry("floor", "Round down.", _ROUNDING, "floor({0})", np.floor, _flat),
    entry("trunc", "Round toward zero.", _ROUNDING, "trunc({0})", np.trunc, _flat),
    entry("round", "Round to nearest, ties to even.", _ROUNDING._replace(kinds=NUMBERS),
          "rint({0})", np.rint, _flat),
)

EXPONENTIAL = (
    entry("exp", "e ** x.", _FLOATING, "exp({0})", np.exp, lambda g, y, x: g * conj(y)),
    entry("expm1", "exp(x) - 1, accurate near 0.", _FLOATING, "expm1({0})", np.expm1,
          lambda g, y, x: g * conj(y + 1)),
    entry("log", "Natural logarithm.", _FLOATING, "log({0})", np.log, lambda g, y, x: g / conj(x)),
    entry("log1p", "log(1 + x), accurate near 0.", _FLOATING, "log1p({0})", np.log1p,
          lambda g, y, x: g / conj(1 + x)),
    entry("log2", "Base-2 logarithm.", _FLOATING, "log2({0})", np.log2,
          lambda g, y, x: g / conj(x * math.log(2))),
    entry("log10", "Base-10 logarithm.", _FLOATING, "log10({0})", np.log10,
          lambda g, y, x: g / conj(x * math.log(10))),
    entry("erf", "The error function.", REAL_FLOATING, "erf({0})", "erf",
          lambda g, y, x: g * xp.exp(-x * x) * (2 / math.sqrt(math.pi))),
    entry("logaddexp", "log(exp(x1) + exp(x2)), without overflow.", REAL_FLOATING,
          "log_add_exp({0}, {1})", np.logaddexp,
          lambda g, y, a, b: g * xp.sigmoid(a - b), lambda g, y, a, b: g * xp.sigmoid(b - a)),
)

TRIGONOMETRIC = (
    entry("sin", "Sine.", _FLOATING, "sin({0})", np.sin, lambda g, y, x: g * conj(xp.cos(x))),
    entry("cos", "Cosine.", _FLOATING, "cos({0})", np.cos, lambda g, y, x: -g * conj(xp.sin(x))),
    entry("tan", "Tangent.", _FLOATING, "tan({0})", np.tan, lambda g, y, x: g * conj(1 + y * y)),
    entry("asin", "Inverse sine.", _FLOATING, "asin({0})", np.arcsin,
          lambda g, y, x: g / conj(xp.sqrt(1 - x * x))),
    entry("acos", "Inverse cosine.", _FLOATING, "acos({0})", np.arccos,
          lambda g, y, x: -g / conj(xp.sqrt(1 - x * x))),
    entry("atan", "Inverse tangent.", _FLOATING, "atan({0})", np.arctan,
          lambda g, y, x: g / conj(1 + x * x)),
    entry("atan2", "The angle of the point (x2, x1).", REAL_FLOATING, "atan2({0}, {1})", np.arctan2,
          lambda g, y, a, b: _per_squared_radius(g * b, a, b),
          lambda g, y, a, b: _per_squared_radius(-g * a, a, b)),
    entry("sinh", "Hyperbolic sine.", _FLOATING, "sinh({0})", np.sinh,
          lambda g, y, x: g * conj(xp.cosh(x))),
    entry("cosh", "Hyperbolic cosine.", _FLOATING, "cosh({0})", np.cosh,
          lambda g, y, x: g * conj(xp.sinh(x))),
    entry("tanh", "Hyperbolic tangent.", _FLOATING, "tanh({0})", np.tanh,
          lambda g, y, x: g * conj(1 - y * y)),
    entry("asinh", "Inverse hyperbolic sine.", _FLOATING, "asinh({0})", np.arcsinh,
          lambda g, y, x: g / conj(xp.sqrt(x * x + 1))),
    entry("acosh", "Inverse hyperbolic cosine.", _FLOATING, "acosh({0})", np.arccosh,
          lambda g, y, x: g / conj(xp.sqrt(x - 1) * xp.sqrt(x + 1))),
    entry("atanh", "Inverse hyperbolic tangent.", _FLOATING, "atanh({0})", np.arctanh,
          lambda g, y, x: g / conj(1 - x * x)),
)

ACTIVATIONS = (
    entry("relu", "maximum(x, 0).", _REAL, "relu({0})", "relu",
          lambda g, y, x: xp.where(y <= 0, 0, g)),
    entry("sigmoid", "1 / (1 + exp(-x)).", REAL_FLOATING, "1 / (1 + exp(-{0}))", "sigmoid",
          lambda g, y, x: g * y * (1 - y)),
    entry("gelu", "x times the normal distribution function of x (the exact form).", REAL_FLOATING,
          "{0} * normal_cdf({0})", "gelu", _gelu_derivative),
)

COMPARISON = (
    entry("equal", "x1 == x2.", _TESTING, "{0} == {1}", np.equal),
    entry("not_equal", "x1 != x2.", _TESTING, "{0} != {1}", np.not_equal),
    entry("less", "x1 < x2.", _ORDERING, "{0} < {1}", np.less),
    entry("less_equal", "x1 <= x2.", _ORDERING, "{0} <= {1}", np.less_equal),
    entry("greater", "x1 > x2.", _ORDERING, "{0} > {1}", np.greater),
    entry("greater_equal", "x1 >= x2.", _ORDERING, "{0} >= {1}", np.greater_equal),
    entry("isnan", "Whether x is NaN.", _TESTING, "{0} != {0}", np.isnan),
    entry("isinf", "Whether x is infinite.", _TESTING, "is_infinite({0})", np.isinf,
          special={"complex": Function("isinf({0}.re) || isinf({0}.im)", np.isinf)}),
    entry("isfinite", "Whether x is neither infinite nor NaN.", _TESTING, "is_finite({0})", np.isfinite,
          special={"complex": Function("isfinite({0}.re) && isfinite({0}.im)", np.isfinite)}),
    entry("signbit", "Whether the sign bit is set.", _ORDERING, "{0} < 0", "is_negative",
          special={"float": Function("signbit({0})", np.signbit)}),
)

LOGICAL = (
    entry("logical_and", "Whether both are nonzero.", _LOGICAL, "{0} && {1}", np.logical_and),
    entry("logical_or", "Whether either is nonzero.", _LOGICAL, "{0} || {1}", np.logical_or),
    entry("logical_xor", "Whether exactly one is nonzero.", _LOGICAL, "{0} != {1}", np.logical_xor),
    entry("logical_not", "Whether x is zero.", _LOGICAL, "!{0}", np.logical_not),
    entry("bitwise_and", "x1 & x2.", _BITWISE, "{0} & {1}", np.bitwise_and),
    entry("bitwise_or", "x1 | x2.", _BITWISE, "{0} | {1}", np.bitwise_or),
    entry("bitwise_xor", "x1 ^ x2.", _BITWISE, "{0} ^ {1}", np.bitwise_xor),
    entry("bitwise_invert", "~x.", _BITWISE, "~{0}", np.invert,
          special={"bool": Function("!{0}", np.invert)}),
    entry("bitwise_left_shift", "x1 << x2. A count outside the dtype's width shifts all bits out.", _INTEGER,
          "shift_left({0}, {1})", np.left_shift),
    entry("bitwise_right_shift", "x1 >> x2. A count outside the dtype's width shifts all bits out.", _INTEGER,
          "shift_right({0}, {1})", np.right_shift),
)
# fmt: on
