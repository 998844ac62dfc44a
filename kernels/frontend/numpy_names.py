"""NumPy's ufuncs and functions, called on stand-ins, as the ops of the same meaning."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dlbridge import views
from dlbridge.kernels.frontend.definition import bare_signature
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.graph.shapes import normalize_axes

# The other ufuncs have their op's name. The last is SciPy's.
_OP_OF_UFUNC = {
    "absolute": "abs",
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    "expit": "sigmoid",
}


def refusal(what: str) -> str:
    return f"{what} cannot be fused; use dlbridge's ops and Python's operators, or call it outside"


def is_fusable(function: object) -> bool:
    """Whether it depends on its arguments alone, as far as a trace goes."""
    if isinstance(function, np.ufunc):  # not one that frompyfunc made
        return "O" * function.nin + "->O" not in function.types or function.ntypes > 1
    return type(function) is type(np.sum) and function in _FUNCTIONS


def op_name(ufunc: np.ufunc, method: str, keywords: Mapping[str, Any]) -> str:
    name = _OP_OF_UFUNC.get(ufunc.__name__, ufunc.__name__)
    if method != "__call__" or not hasattr(xp, name):
        raise TypeError(refusal(f"numpy.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")))
    if keywords:
        raise TypeError(refusal(f"numpy.{ufunc.__name__}({next(iter(keywords))}=)"))
    return name


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function not in _FUNCTIONS:
        raise TypeError(refusal(f"numpy.{function.__name__}"))
    signature = bare_signature(_FUNCTIONS[function])
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        raise TypeError(
            f"in a fused function numpy.{function.__name__} takes only {signature}; "
            "use dlbridge's ops for the rest"
        ) from None
    return _FUNCTIONS[function](*args, **kwargs)


def _folding(name: str) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: getattr(xp, name)(a, axis=axis, keepdims=keepdims)


def _accumulating(name: str) -> Callable[..., Any]:
    def reduction(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        total = getattr(xp, name)(a if dtype is None else xp.astype(a, dtype), axis=axis, keepdims=keepdims)
        return total if dtype is None else xp.astype(total, dtype, copy=False)

    return reduction


def _spread(name: str) -> Callable[..., Any]:
    def reduction(
        a: Any, axis: Any = None, *, ddof: Any = 0, correction: Any = 0, keepdims: bool = False
    ) -> Any:
        return getattr(xp, name)(a, axis=axis, correction=ddof or correction, keepdims=keepdims)

    return reduction


def _dot(a: Any, b: Any) -> Any:
    ranks = [getattr(each, "ndim", 0) for each in (a, b)]
    if ranks[1] > 2 and ranks[0] > 1:
        raise TypeError(refusal("numpy.dot of an array with more than two dimensions"))
    return a * b if 0 in ranks else a @ b


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return xp.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _transpose(a: Any, axes: Any = None) -> Any:
    return a.T if axes is None else a.permuted(axes)


def _expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    added = normalize_axes(axis, rank)
    return a[tuple(None if each in added else slice(None) for each in range(rank))]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _folding(name) for name in ("max", "min", "argmax", "argmin", "any", "all")},
    **{getattr(np, name): _accumulating(name) for name in ("sum", "prod", "mean")},
    **{getattr(np, name): _spread(name) for name in ("var", "std")},
    np.amax: _folding("max"),
    np.amin: _folding("min"),
    np.dot: _dot,
    np.clip: _clip,
    np.where: lambda condition, x, y: xp.where(condition, x, y),
    np.round: lambda a: xp.round(a),
    np.copy: lambda a: xp.copy(a),
    np.astype: lambda x, dtype, copy=True: xp.astype(x, dtype, copy=copy),
    np.zeros_like: lambda a, dtype=None: xp.zeros_like(a, dtype=dtype),
    np.ones_like: lambda a, dtype=None: xp.ones_like(a, dtype=dtype),
    np.full_like: lambda a, fill_value, dtype=None: xp.full_like(a, fill_value, dtype=dtype),
    np.concatenate: lambda arrays, axis=0: xp.concat(arrays, axis=axis),
    np.stack: lambda arrays, axis=0: xp.stack(arrays, axis=axis),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.transpose: _transpose,
    np.expand_dims: _expand_dims,
    np.broadcast_to: lambda array, shape: array.broadcast(shape),
    np.split: lambda ary, indices_or_sections, axis=0: views.split(ary, indices_or_sections, axis),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: getattr(a, "ndim", 0),
}
