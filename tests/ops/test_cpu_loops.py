"""Our own loops, in each instruction set that this processor has, against wider arithmetic and ml_dtypes."""

import itertools
import math
import operator
import platform

import ml_dtypes
import numpy as np
import pytest
from ops_support import DTYPES, HALVES, assert_close, dtype_of, edge_values, sample, widened

import dlbridge as db
from dlbridge._dtype import CONVERTIBLE_FLOAT8_NAMES
from dlbridge.kernels.cpu import _loops, loops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references' overflows

ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


@pytest.fixture(params=range(_loops.HIGHEST_LEVEL + 1), ids="level {}".format)
def call(request, monkeypatch):
    """Calls an op through a new function, which has no plan yet."""
    monkeypatch.setattr(loops, "LEVEL", request.param)
    caches = (loops.loop_for, loops.one_pass_for, loops.fold_for, loops.conversion)
    for cache in caches:
        cache.cache_clear()
    yield lambda op, *arrays, **settings: db.fuse(lambda a, b=None: op(*(a, b)[: len(arrays)], **settings))(
        *arrays
    )
    for cache in caches:
        cache.cache_clear()


def convert(call, x, dtype):
    return call(lambda x: db.astype(x, dtype), x)


def assert_same_bits(actual, expected, label=""):
    """But for a NaN's."""
    assert actual.dtype == expected.dtype, label
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan, label)
    np.testing.assert_array_equal(actual[~is_nan].view("uint8"), expected[~is_nan].view("uint8"), label)


def every_value(name):
    dtype = dtype_of(name)
    return np.arange(1 << 8 * dtype.itemsize, dtype=f"uint{8 * dtype.itemsize}").view(dtype)


def around_every_tie(name, wide):
    """Each value of a narrow type, each point halfway between two, and the wide type's next ones to those."""
    values = np.unique(np.abs(every_value(name).astype("float64")))
    values = values[np.isfinite(values)]
    ties = (values + np.append(values[1:], 2 * values[-1] - values[-2])) / 2
    points = np.concatenate([values, ties, np.abs(edge_values(wide))]).astype(wide)
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, 0)])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("name", [*HALVES, *CONVERTIBLE_FLOAT8_NAMES])
def test_narrow_floats_are_widened_and_rounded_exactly(call, name):
    values = every_value(name)
    assert_same_bits(convert(call, values, "float32"), values.astype("float32"))
    any_bits = np.random.default_rng(0).integers(1 << 32, size=100_003, dtype="uint32").view("float32")
    nans = np.array([0x7F800001, 0xFF80FFFF, 0x7FFFFFFF, 0xFFFFFFFF], "uint32").view("float32")
    points = np.concatenate([around_every_tie(name, "float32"), any_bits, nans])
    assert_same_bits(convert(call, points, name), points.astype(values.dtype))


def test_float64_is_rounded_to_float16_once(call):
    points = around_every_tie("float16", "float64")
    assert_same_bits(convert(call, points, "float16"), points.astype("float16"))


@pytest.mark.parametrize("half", HALVES)
def test_half_arithmetic_is_float32s_rounded_once(call, half):
    a = every_value(half)[:-5]
    b = np.random.default_rng(0).permutation(a)
    formulas = [
        *ARITHMETIC,
        lambda a, b: a * 0.1, lambda a, b: 0.1 / b, lambda a, b: a - b[20_000], lambda a, b: -abs(a),
    ]  # fmt: skip
    for formula in formulas:
        assert_same_bits(call(formula, a, b), formula(widened(a), widened(b)).astype(a.dtype))
    for name in ("square", "sqrt", "reciprocal", "floor", "ceil", "trunc", "round"):
        assert_same_bits(call(getattr(db, name), a), getattr(np, name)(widened(a)).astype(a.dtype))
    for name in ("maximum", "minimum", "copysign"):
        expected = getattr(np, name)(widened(a), widened(b)).astype(a.dtype)
        assert_same_bits(call(getattr(db, name), a, b), expected)
    assert_same_bits(call(db.relu, a), REFERENCES["relu"](widened(a)).astype(a.dtype))


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("width", [5, 40, 600])
def test_halves_beside_a_column(call, half, width):
    a, b = sample((9, width), half), sample((9, 1), half, 1)
    for op in ARITHMETIC:
        assert_same_bits(call(op, a, b), op(widened(a), widened(b)).astype(a.dtype))
        assert_same_bits(call(op, b, a), op(widened(b), widened(a)).astype(a.dtype))


@pytest.mark.parametrize("half", HALVES)
def test_columns_of_halves_are_added_in_float32(call, half):
    x = sample((301, 2100), "int8").astype(dtype_of(half))[:, 3:]
    assert_same_bits(call(db.sum, x, axis=0, dtype="float32"), widened(x).sum(0))
    assert_same_bits(call(db.mean, x[:7], axis=0), widened(x[:7]).mean(0).astype(x.dtype))


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    whole = (0 if value != value else int(min(max(value, limits.min), limits.max)) for value in x.tolist())
    return np.array(list(whole), dtype)


@pytest.mark.parametrize("source", DTYPES)
def test_every_conversion(call, source):
    x = np.concatenate([edge_values(source), sample(131, source)])
    if source.startswith("float"):
        limits = np.array(
            [sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)], source
        )
        x = np.concatenate([x, limits, np.nextafter(limits, 0)])
    for target in map(dtype_of, DTYPES):
        if x.dtype.kind == "c" and target.kind not in "cb":
            continue
        if "float" in source and target.kind in "iu":
            expected = saturated(widened(x), target)
        else:
            expected = (x.astype("float32") if target.name == "bfloat16" else widened(x)).astype(target)
        assert_same_bits(convert(call, x, target), expected, target.name)


def wide_erfc(x):
    """math.erfc of a float64 near x, corrected by the slope."""
    near = x.astype("float64")
    slope = np.nan_to_num((x - near) * np.exp(-x * x)) * 2 / math.sqrt(math.pi)
    return np.vectorize(math.erfc)(near) - slope


REFERENCES = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.vectorize(math.erf)(x.astype("float64")),
    "gelu": lambda x: x * wide_erfc(-x / np.sqrt(x.dtype.type(2))) / 2,
    "relu": lambda x: np.where(x <= 0, 0, x),
}
# The largest error, in units of the last place. At some levels these are NumPy's loops.
ULPS = {
    "sqrt": 0.5, "sign": 0, "relu": 0, "copysign": 0, "rsqrt": 2, "exp": 1.5, "expm1": 3, "sigmoid": 3,
    "erf": 3,
    "gelu": 8, "log": 4, "log2": 3, "log10": 3, "log1p": 3, "sinh": 3, "cosh": 3, "asinh": 4, "acosh": 4,
    "atanh": 4, "asin": 4, "acos": 4, "atan": 3, "atan2": 4, "hypot": 2, "logaddexp": 3, "remainder": 0.5,
    "tanh": 3, "sin": 2, "cos": 2, "tan": 4, "reciprocal": 0.5,
}  # fmt: skip


def arguments(dtype, seed):
    """Of every size, and crowded where functions change their formula, overflow or underflow."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    any_size = 2 ** rng.uniform(np.log2(limits.smallest_subnormal), limits.maxexp - 1e-3, 4000)
    near_one = 1 + 2 ** rng.uniform(-limits.nmant, 0, 1000) * rng.choice([-1, 1], 1000)
    near_limits = rng.uniform(-2, 2, 1500) + np.log(
        [limits.max, 1 / limits.tiny, limits.smallest_subnormal] * 500
    )
    sizes = [any_size, near_one, near_limits, *(rng.uniform(0, top, 3000) for top in (1, 5, 40))]
    values = rng.permutation(np.concatenate(sizes))
    return (values * rng.choice([-1, 1], len(values))).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ULPS)
def test_accuracy_and_special_values(call, name, dtype):
    op, limits = getattr(db, name), np.finfo(dtype)
    edges = np.array(list(itertools.product(edge_values(dtype), repeat=2))).T
    operands = [np.concatenate([arguments(dtype, n), edges[n]]) for n in range(len(op.operands))]
    if name in ("sin", "cos", "tan"):  # sorted, as one huge angle sends its neighbours to NumPy's loop
        turns = np.pi / 2 * np.arange(6000) * (1 if dtype == "float32" else 99_991)
        operands = [np.array(sorted([*operands[0][~np.isnan(operands[0])], *turns], key=abs), dtype)]
    wide = "float64" if dtype == "float32" else "longdouble"
    exact = (REFERENCES.get(name) or getattr(np, name))(*(x.astype(wide) for x in operands))
    pieces = zip(*(np.array_split(x, 20) for x in operands), strict=True)
    actual, rounded = np.concatenate([call(op, *piece) for piece in pieces]), exact.astype(dtype)

    is_special = ~np.isfinite(rounded) | (exact == 0)
    assert_same_bits(actual[is_special], rounded[is_special])
    unit = np.spacing(np.minimum(np.abs(rounded), limits.max / 2 * 1.5))
    if name == "gelu":  # the rounding of x² is magnified
        unit = np.maximum(unit, limits.tiny) * np.clip(np.minimum(operands[0], 0) ** 2 / 8, 1, 200)
    elif name == "sigmoid":
        unit = np.maximum(unit, limits.tiny)
    elif name == "logaddexp":  # its terms can cancel
        unit = np.maximum(unit, limits.eps * (np.maximum(*operands) < 0))
    errors = np.where(is_special, 0, np.abs(actual - exact) / unit)
    assert errors.max() <= ULPS[name] + 0.01, [x[errors.argmax()] for x in operands]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint16", "int32", "uint32"])
def test_division_by_floats_is_numpys(call, dtype):
    rng = np.random.default_rng(0)
    if dtype.startswith("float"):
        b = (rng.normal(size=5000) * 2.0 ** rng.integers(-140, 100, 5000)).astype(dtype)
        a = b * (rng.integers(-9, 9, 5000) * rng.choice([1, 100_000], 5000)).astype(dtype)
        a = np.concatenate([a, np.nextafter(a, np.inf), np.nextafter(a, -np.inf), a * 0.77, b * 1e-30])
        b = np.tile(b, 5)
    else:
        values = np.append(
            edge_values(dtype), rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 99, dtype)
        )
        a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    for name in ("floor_divide", "remainder"):
        assert_same_bits(call(getattr(db, name), a, b), getattr(np, name)(a, b), name)


@pytest.mark.parametrize("exponent", [-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 7, 2.5, 1001])
def test_a_power_by_one_number(call, exponent):
    x = np.concatenate([edge_values("float32"), sample(1500)])
    actual = call(lambda x: x**exponent, x)
    expected = np.power(x.astype("float64"), np.full(len(x), exponent)).astype("float32")
    assert_close(actual, expected, 2)
    assert_same_bits(actual[expected == 0], expected[expected == 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [3, 16, 77])
def test_two_ops_in_one_pass_round_as_they_do_apart(call, dtype, length):
    a, b = sample((2, length), dtype), sample((2, length), dtype, 1)
    a[0, 0] = -0.0

    for first, second in itertools.product(ARITHMETIC, repeat=2):

        def formulas(a, b, first=first, second=second):
            return second(first(a, b), a), second(0.3, first(b, a)), second(first(a, -0.0), b[:, :1])

        for actual, expected in zip(call(formulas, a, b), formulas(a, b), strict=True):
            assert_same_bits(actual, expected)


def generated_chain(rng, length):
    """A function of a module and four arrays, whose ops each take any earlier values."""
    comparisons = (operator.lt, operator.le, operator.gt, operator.ge)
    steps = [(rng.integers(12), rng.integers(-min(count + 4, 6), 0, 4)) for count in range(length)]
    kept = {length - 1, *rng.integers(length, size=2)}

    def function(xp, *values):
        values = [*values]
        for kind, picks in steps:
            a, b, c, d = (values[each] for each in picks)
            number = 0.3 if picks[2] == -2 else b
            if kind < 4:
                values.append(ARITHMETIC[kind](*(a, number)[:: 1 if picks[3] % 2 else -1]))
            elif kind < 8:
                condition = comparisons[kind - 4](a, number)
                values.append(xp.where(condition, c, d) + xp.where(condition, 0, a))
            else:
                values.append((xp.negative, xp.square, lambda x: xp.sqrt(abs(x)), xp.floor)[kind - 8](a))
        return tuple(values[4 + each] for each in kept)

    return function


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("extreme", [db.maximum, db.minimum])
def test_extremes_in_a_chain_settle_ties_and_nans_as_they_do_alone(call, dtype, extreme):
    a, b = (each.ravel() for each in np.meshgrid(*[edge_values(dtype)] * 2))

    def each_order(a, b):
        return extreme(-a, b), extreme(b, -a), extreme(-a, 0.0), extreme(0.0, -a), db.clip(a, -0.0, b)

    for actual, expected in zip(call(each_order, a, b), each_order(a, b), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_rounds_as_its_ops_do_apart(call, seed):
    rng = np.random.default_rng(seed)
    dtype, width = ("float32", "float64")[seed % 2], rng.choice([1, 5, 16, 33, 70, 257, 271, 600, 1003])
    x = rng.permutation(np.resize(np.append(edge_values(dtype), sample(997, dtype)), 14 * width))
    a, b = x.reshape(2, 7, width)
    function = generated_chain(rng, 200 if seed < 4 else rng.integers(2, 20))

    def of_two(xp, a, b):
        return function(xp, b[0], b[:, :1], a, b[::-1])

    for actual, expected in zip(call(lambda a, b: of_two(db, a, b), a, b), of_two(np, a, b), strict=True):
        assert_same_bits(actual, np.ascontiguousarray(expected))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [33, 100, 777, 1000])
def test_a_sum_of_products_rounds_as_the_two_ops_do(call, dtype, length):
    a, b = sample((5, length), dtype), sample((5, length + 3), dtype, 1)[:, 3:]
    for other in (a, b, b[0], b[:, :1]):
        assert_same_bits(call(lambda a, b: db.sum(a * b, axis=1), a, other), call(db.sum, a * other, axis=1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", [db.sin, db.cos, db.tan])
def test_an_unusual_element_changes_no_other(call, op, dtype):
    x = np.linspace(0, 50, 3001, dtype=dtype)
    expected = call(op, x)
    x[[7, 2000]] = np.nan, 1e30
    expected[[7, 2000]] = getattr(np, op.__name__)(x[[7, 2000]])
    assert_same_bits(call(op, x), expected)


def test_logarithms_of_whole_powers_are_whole(call):
    for dtype in ("float32", "float64"):
        powers = np.arange(-120, 121)
        np.testing.assert_array_equal(call(db.log2, (2.0**powers).astype(dtype)), powers)
        powers = np.arange(-np.finfo(dtype).minexp * 3 // 10)
        powers = np.concatenate([powers, -powers])
        np.testing.assert_array_equal(call(db.log10, np.array([f"1e{n}" for n in powers], dtype)), powers)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("name", ["bitwise_left_shift", "bitwise_right_shift"])
def test_narrow_shifts_are_numpys(call, name, dtype):
    x, op, reference = every_value(dtype), getattr(db, name), getattr(np, name)
    for count in np.array([*range(-2, 18), 32, 64, 127, 256, 257]).astype(dtype):
        np.testing.assert_array_equal(call(op, x, np.array(count)), reference(x, count), strict=True)
        np.testing.assert_array_equal(call(op, x, np.full_like(x, count)), reference(x, count))
    np.testing.assert_array_equal(call(op, np.array(x[-77]), x), reference(x[-77], x))


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "int" in name])
def test_integers_are_clipped_to_numbers(call, dtype):
    x = np.concatenate([edge_values(dtype), sample(700, dtype)])
    for view in (x, x[::-3], np.broadcast_to(x[:, None], (len(x), 40)), x[:1]):
        for low, high in ((2, 5), (5, 2), (int(x.min()), int(x.max()) - 1)):
            actual = call(db.clip, view, min=low, max=high)
            np.testing.assert_array_equal(actual, np.minimum(np.maximum(view, low), high), strict=True)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("length", [1, 7, 31, 64, 129, 1000])
def test_complex_products(call, dtype, length):
    x = np.exp(sample((3, length), "complex128") / 50).astype(dtype)
    expected = x.astype("clongdouble").prod(1)
    np.testing.assert_allclose(call(db.prod, x, axis=1), expected, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_of_every_length(call, dtype):
    x = sample((3, 140), "int8").astype(dtype)
    x[1, 33], x[2, 70] = np.nan, -np.nan
    for length in range(32, 140, 7):
        for name in ("sum", "max", "min"):
            row = x[:, :length]
            assert_same_bits(call(getattr(db, name), row, axis=1), getattr(np, name)(row, 1))


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "int" in name])
def test_integer_powers_wrap_around(call, dtype):
    x, largest = np.concatenate([edge_values(dtype), sample(2100, dtype)]), np.iinfo(dtype).max
    for exponent in np.array([0, 1, 2, 3, 6, 37, largest], dtype):
        np.testing.assert_array_equal(call(db.pow, x, np.array(exponent)), np.power(x, exponent), strict=True)
    exponents = (np.arange(len(x)) % 100).astype(dtype)
    np.testing.assert_array_equal(call(db.pow, x, exponents), np.power(x, exponents))
    np.testing.assert_array_equal(call(db.pow, np.array(3, dtype), exponents), 3**exponents)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("exponent", [2, 3, 2 + 1j])
def test_complex_powers(dtype, exponent):
    x = sample(101, dtype)
    np.testing.assert_allclose(db.pow(x, exponent), np.power(x, exponent), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nextafter_is_numpys(call, dtype):
    values = np.concatenate([edge_values(dtype), sample((50,), dtype)])
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    assert_same_bits(call(db.nextafter, a, b), np.nextafter(a, b))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_complex_reciprocal_is_numpys(call, dtype):
    parts = np.concatenate([edge_values(dtype), sample((50,), dtype)])
    x = np.stack(np.meshgrid(parts, parts), -1).reshape(-1).view(np.result_type(dtype, 1j))
    limits, expected = np.finfo(dtype), np.reciprocal(x)
    expected[x == 0] = complex(np.inf, np.nan)  # as 1 / x is; older releases have NaN in both parts
    np.testing.assert_allclose(
        call(db.reciprocal, x).view(dtype),
        expected.view(dtype),
        4 * limits.eps,
        limits.smallest_subnormal,
    )


def test_nextafter_of_every_bfloat16():
    x = every_value("bfloat16")
    for toward in np.array([-np.inf, -0.0, 1, np.inf, np.nan], ml_dtypes.bfloat16):
        others = np.full_like(x, toward)
        np.testing.assert_array_equal(widened(db.nextafter(x, others)), widened(np.nextafter(x, others)))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("name", ["sum", "prod"])
def test_integer_folds_wrap_around(call, name, dtype):
    x = np.random.default_rng(0).integers(0, 2**63, (3, 300), dtype) | 1
    for length in (32, 33, 63, 64, 131, 300):
        rows = x[:, :length]
        np.testing.assert_array_equal(call(getattr(db, name), rows, axis=1), getattr(np, name)(rows, 1))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("exponent", [2, 3, 4])
def test_whole_powers_of_complex_numbers(call, dtype, exponent):
    re, im = np.random.default_rng(0).normal(size=(2, 1003))
    x = (re + 1j * im).astype(dtype)
    expected = x.astype(np.clongdouble) ** exponent
    errors = abs(call(lambda x: x**exponent, x) - expected) / abs(expected)
    assert errors.max() <= 4 * np.finfo(dtype).eps


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere the compiler fuses multiplies")
def test_a_complex_cube_does_not_depend_on_its_place(call):
    x = np.random.default_rng(0).normal(size=600).astype("float32").view("complex64")
    pieces = [call(lambda x: x**3, piece) for piece in np.split(x, 100)]
    np.testing.assert_array_equal(np.concatenate(pieces), call(lambda x: x**3, x))
