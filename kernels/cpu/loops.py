"""Which loop computes a function, converts between two dtypes, or folds a row."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlbridge._dtype import DType
from dlbridge.kernels.cpu import _loops
from dlbridge.kernels.cpu._loops import Loop
from dlbridge.kernels.graph.promotion import (
    BFLOAT16,
    FLOAT8_DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    real_dtype,
)

LEVEL = _loops.HIGHEST_LEVEL
# These keep up with memory. Costs only decide when threads are worth waking, so they need not be close.
_QUICK = """add subtract multiply divide negative absolute sign square reciprocal maximum minimum clip
    copysign conjugate ceil floor trunc rint relu where add_rows dot chain first second equal not_equal less
    less_equal greater greater_equal isnan isinf isfinite signbit is_negative logical_and logical_or
    logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift"""


def cost_of_moving(itemsize: int) -> int:
    return max(itemsize // 4, 1)


def name_of(function: np.ufunc | str) -> str:
    return function if isinstance(function, str) else function.__name__


def _own(name: str, cost: int, table: NDArray[Any] | None = None) -> Loop:
    loop = _loops.own_loop(name, LEVEL, cost, table)
    if loop is None:
        raise LookupError(f"kernels/cpu/include has no loop {name}")
    return loop


@functools.cache
def loop_for(function: np.ufunc | str, dtypes: tuple[DType, ...]) -> Loop:
    """Ours of that name, for the first dtype or else for the result's width. Failing that, NumPy's."""
    name = name_of(function)
    slowness = 1 if name in _QUICK.split() else 64 if dtypes[0].kind == "complex" else 6
    cost = slowness * cost_of_moving(dtypes[0].itemsize)
    own = f"{name}_{dtypes[0]}"
    if isinstance(function, str) or dtypes[0] is BFLOAT16:
        return _loops.own_loop(own, LEVEL, cost) or _own(f"{name}_{dtypes[-1].bits}", cost)
    numpys = _loops.ufunc_loop(function, [dtype.numpy for dtype in dtypes], cost)
    return _loops.own_loop(own, LEVEL, cost, numpys) or numpys


@functools.cache
def one_pass_for(function: np.ufunc | str, half: DType) -> Loop | None:
    """A loop that widens its arguments and rounds its result by itself. It takes a number as a float32."""
    return _loops.own_loop(f"one_pass_{name_of(function)}_{half}", LEVEL, 1)


@functools.cache
def fold_for(combine: np.ufunc, dtype: DType) -> Loop:
    cost = cost_of_moving(dtype.itemsize)
    own = _loops.own_loop(f"fold_{combine.__name__}_{dtype}", LEVEL, cost)
    return own or _loops.ufunc_fold(combine, dtype.numpy, 2 * cost)


@functools.cache
def searches_for(largest: bool, dtype: DType) -> tuple[Loop, Loop]:
    return _loops.searching_loops(dtype.numpy, largest, cost_of_moving(dtype.itemsize))


@functools.cache
def conversion(source: DType, target: DType) -> tuple[tuple[Loop, DType], ...]:
    """The loops that convert, one after another, each with the dtype that it gives."""
    if source is target:
        return ()
    cost = cost_of_moving(max(source.itemsize, target.itemsize))
    if (source, target) == (FLOAT64, FLOAT16):
        return ((_own("round_to_odd", cost), FLOAT32), *conversion(FLOAT32, target))
    if target.kind == "complex" and source.kind != "complex" and source is not real_dtype(target):
        return conversion(source, real_dtype(target)) + conversion(real_dtype(target), target)
    if FLOAT32 not in (source, target) and {source, target} & (HALVES | FLOAT8_DTYPES):
        return conversion(source, FLOAT32) + conversion(FLOAT32, target)
    if source in FLOAT8_DTYPES:
        loop = _own("from_float8", 4, _table(np.arange(1 << 8, dtype="uint8").view(source.numpy), target))
    elif target in FLOAT8_DTYPES:
        every_bfloat16 = (np.arange(1 << 16, dtype="uint32") << 16).view("float32")
        loop = _own("to_float8", 8, _table(every_bfloat16, target))
    else:
        sign = "u" if target.kind == "int" and source.kind != "float" else ""
        loop = _own(f"cast_{source}_{sign}{target}", cost)
    return ((loop, target),)


def _table(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return values.astype(dtype.numpy)
