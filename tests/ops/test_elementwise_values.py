"""Every elementwise op on every dtype that it takes, against NumPy, on both devices."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops_support import (
    COMPLEXES,
    DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    assert_close,
    dtype_of,
    edge_values,
    is_inexact,
    sample,
    seeded,
    widened,
)

import dlbridge as db

# The kinds of dtype that each op takes: bool, integer, float, complex. Written out, so that an op that
# starts to refuse one fails instead of going untested.
TAKES = {
    "bifc": """add multiply divide sqrt reciprocal exp expm1 log log1p log2 log10 sin cos tan asin acos atan
        sinh cosh tanh asinh acosh atanh equal not_equal isnan isinf isfinite logical_and logical_or
        logical_xor logical_not""",
    "bif": """hypot maximum minimum copysign logaddexp atan2 less less_equal greater greater_equal signbit
        sigmoid gelu rsqrt erf""",
    "ifc": "subtract pow negative positive abs sign square real conj round",
    "if": "floor_divide remainder ceil floor trunc relu",
    "bi": "bitwise_and bitwise_or bitwise_xor bitwise_invert",
    "i": "bitwise_left_shift bitwise_right_shift",
    "f": "nextafter",
    "c": "imag",
}
KINDS = {name: kinds for kinds, names in TAKES.items() for name in names.split()}
# Tested one by one: the first two below, and the rest in other files.
NOT_IN_THE_LOOP = """where clip copy astype empty_like zeros_like ones_like full_like sum prod mean max min
    argmax argmin any all matmul softmax log_softmax cross_entropy var std logsumexp concat stack"""
RESULTS_PER_KERNEL = 16
# The standard leaves their infinite and NaN complex cases open, and C libraries differ.
OPEN_COMPLEX_CASES = {"multiply", "square", "divide", "reciprocal", "pow"}
OPEN_SIGN_OF_ZERO = {"maximum", "minimum", "relu", "gelu", "sign", "nextafter"}


def integer_power(base, exponent):
    def one(a, b):
        return pow(a, b, 1 << 64) if b >= 0 else a ** (b % 2) % (1 << 64) if abs(a) == 1 else 0

    return np.array(list(map(one, base.tolist(), exponent.tolist())), np.uint64).astype(base.dtype)


def complex_expm1(z):
    return np.where(np.isfinite(z), np.expm1(z), np.exp(z) - 1)


REFERENCES = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)),
    "gelu": lambda x: x * (np.vectorize(math.erfc)(-x.astype(float) / math.sqrt(2)) / 2),
    "pow": lambda a, b: np.pow(a, b) if is_inexact(a.dtype) else integer_power(a, b),
    "expm1": lambda x: complex_expm1(x) if x.dtype.kind == "c" else np.expm1(x),
}


def expected(name, operands, dtype):
    if name in ("ceil", "floor", "trunc") and operands[0].dtype.kind in "iu":
        return operands[0].astype(dtype)  # NumPy 2.0 would go through float64
    if name != "nextafter":
        operands = [widened(x) for x in operands]
    if is_inexact(dtype) and not is_inexact(operands[0].dtype):
        operands = [x.astype(np.float32) for x in operands]
    with np.errstate(all="ignore"):
        return (REFERENCES.get(name) or getattr(np, name))(*operands).astype(dtype)


def arity(name):
    return len(getattr(db, name).operands)


def accepted(dtype):
    kind = "i" if dtype in INTEGERS else "f" if dtype in FLOATS else "c" if dtype in COMPLEXES else "b"
    return [name for name, kinds in KINDS.items() if kind in kinds]


def test_no_op_is_left_out():
    assert sorted([*KINDS, *NOT_IN_THE_LOOP.split()]) == db.ops()


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_other_dtype_is_refused(dtype):
    for name in KINDS.keys() - accepted(dtype):
        with pytest.raises(TypeError, match=dtype):
            getattr(db, name)(*[np.ones(1, dtype_of(dtype))] * arity(name))


@db.fuse(static="names")
def many(a, b, names):
    return [getattr(db, name)(*(a, b)[: arity(name)]) for name in names]


def results(device, dtype, a, b):
    """One op at a time on the CPU. On CUDA they are fused, to save compiles."""
    names = accepted(dtype)
    if device.name == "cpu":
        return {name: getattr(db, name)(*(a, b)[: arity(name)]) for name in names}
    groups = [tuple(names[start:][:RESULTS_PER_KERNEL]) for start in range(0, len(names), RESULTS_PER_KERNEL)]
    return {
        name: result
        for group in groups
        for name, result in zip(group, device.call(many, a, b, group), strict=True)
    }


def check(device, dtype, a, b):
    # Reversed views take the scalar kernel, which compiles fastest.
    a, b = a[::-1], b[::-1]
    for name, actual in results(device, dtype, a, b).items():
        operands = (a, b)[: arity(name)]
        wanted = expected(name, operands, actual.dtype)
        keep = np.ones(len(a), bool)
        if dtype in COMPLEXES and name in OPEN_COMPLEX_CASES:
            keep = np.all([np.isfinite(x) for x in (*operands, wanted)], axis=0)
        assert keep.any(), name
        cancels = name in ("gelu", "logaddexp", "sigmoid") or dtype in COMPLEXES
        atol = 4 * np.finfo(widened(actual).dtype).eps if cancels and is_inexact(actual.dtype) else 0
        assert_close(actual[keep], wanted[keep], 64 if name == "pow" else 8, atol, name)
        if dtype not in COMPLEXES and name not in OPEN_SIGN_OF_ZERO:
            zeros = wanted == 0
            assert (np.signbit(widened(actual[zeros])) == np.signbit(widened(wanted[zeros]))).all(), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values(device, dtype):
    values = edge_values(dtype)
    others = values[::7] if dtype in COMPLEXES else values
    check(device, dtype, np.repeat(values, len(others)), np.tile(others, len(values)))


@pytest.mark.parametrize("dtype", DTYPES)
@seeded(4)
@given(seed=st.integers(0, 1000), scale=st.sampled_from([1, 3]))
def test_ordinary_values(device, dtype, seed, scale):
    a, b = sample(101, dtype, seed), sample(101, dtype, seed + 1)
    check(device, dtype, (a * scale).astype(a.dtype), b)


@pytest.mark.parametrize("dtype", COMPLEXES)
def test_complex_branch_cuts_follow_the_sign_of_zero(device, dtype):
    z = np.array([complex(*parts) for r in (-2, 2) for o in (0.0, -0.0) for parts in ((r, o), (o, r))], dtype)
    check(device, dtype, z, np.ones_like(z))


def test_complex_log1p_and_expm1_keep_a_tiny_argument(device):
    z = np.array([1e-20 + 1e-21j, -3e-18j])
    for actual in device.call(many, z, z, ("log1p", "expm1")):
        assert_close(actual, z)


@pytest.mark.parametrize(("dtype", "lowest", "rtol"), [("float64", -36, 1e-12), ("float32", -12, 3e-5)])
def test_gelu_is_accurate_in_the_tail(device, dtype, lowest, rtol):
    x = np.linspace(lowest, 8, 2001, dtype=dtype)
    np.testing.assert_allclose(device.call(db.gelu, x), REFERENCES["gelu"](x), rtol=rtol)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_types_compute_in_float32_but_compare_as_stored(device, dtype):
    x = np.array([2.0**-10, 0.1]).astype(dtype_of(dtype))
    assert_close(device.call(db.multiply, x, 100000.0), (widened(x) * 100000).astype(x.dtype))
    assert device.call(db.equal, x, 0.1).tolist() == [False, True]


def test_scalars_on_either_side(device):
    x = np.array([0, 5, 200], np.uint8)
    assert_close(device.call(db.subtract, 3, x), 3 - x)
    assert_close(device.call(db.divide, x, 255), x / np.float32(255))
    assert_close(device.call(db.multiply, x, 1j), x * np.complex64(1j))
    assert_close(device.call(db.logical_and, x, 0.5), x != 0)
    with pytest.raises(ValueError, match=r"300.*uint8"):
        device.call(db.add, x, 300)


def test_where(device):
    condition, a, b = sample((5, 1), "bool"), sample((5, 7), "float16"), sample(7, "int32")
    assert_close(device.call(db.where, condition, a, b), np.where(condition, a, b.astype(a.dtype)))
    assert_close(device.call(db.where, condition, 1.5, 0), np.where(condition, np.float32(1.5), 0))
    with pytest.raises(TypeError, match="bool condition, not float16"):
        device.call(db.where, a, a, a)


@pytest.mark.parametrize("bounds", [(-1, 1), (None, 0.5), (0, None), (None, None), (1, -1), (np.nan, 1)])
def test_clip(device, bounds):
    x = edge_values("float32")
    assert_close(device.call(db.clip, x, *bounds), x if bounds == (None, None) else np.clip(x, *bounds))


def test_clip_with_array_bounds(device):
    x, low = sample((4, 6), "int16"), sample(6, "int8", 1)
    assert_close(device.call(db.clip, x, low, max=50), np.clip(x, low, 50))


def test_numbers_alone_are_compared_as_python_does():
    out = np.empty((), bool)
    for a, b in ((1e300, 1e301), (1.0, 1.0 + 1e-12), (2**24, 2.0**24 + 1)):
        assert db.less(a, b, out=out)
        assert db.isfinite(b, out=out)
        assert not db.equal(a * 1j, b * 1j, out=out)


@pytest.mark.parametrize("number", [2**63, 2**70, 0, 1e-300, np.nan, 1j])
@pytest.mark.parametrize("name", ["logical_and", "logical_or", "logical_xor"])
def test_a_logical_op_takes_any_number(device, name, number):
    x, op = np.array([0, 5], "uint64"), getattr(db, name)
    expected = getattr(np, name)(x, bool(number)).tolist()
    assert device.call(op, x, number).tolist() == expected
    assert device.call(db.fuse(lambda x: op(x, number)), x).tolist() == expected
    assert device.call(db.fuse(lambda x, y: op(x, y)), x, number).tolist() == expected
