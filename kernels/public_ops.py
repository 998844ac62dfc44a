# Generated from the op table by `make generate`.
# fmt: off
"""The public ops, declared without importing the table that defines them."""

from dlbridge.kernels.runtime._dispatch import Op

__all__ = [
    "abs", "acos", "acosh", "add", "all", "any", "argmax", "argmin", "asin", "asinh", "astype", "atan",
    "atan2", "atanh", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "concat", "conj", "copy", "copysign", "cos",
    "cosh", "cross_entropy", "divide", "empty_like", "equal", "erf", "exp", "expm1", "floor",
    "floor_divide", "full_like", "gelu", "greater", "greater_equal", "hypot", "imag", "isfinite", "isinf",
    "isnan", "less", "less_equal", "log", "log10", "log1p", "log2", "log_softmax", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul", "max", "maximum",
    "mean", "min", "minimum", "multiply", "negative", "nextafter", "not_equal", "ones_like", "positive",
    "pow", "prod", "real", "reciprocal", "relu", "remainder", "round", "rsqrt", "sigmoid", "sign",
    "signbit", "sin", "sinh", "softmax", "sqrt", "square", "stack", "std", "subtract", "sum", "tan", "tanh",
    "trunc", "var", "where", "zeros_like",
]
globals().update({name: Op(name) for name in __all__})
