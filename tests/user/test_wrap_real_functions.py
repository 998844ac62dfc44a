"""`wrap` over functions of NumPy and SciPy, against calling them directly."""

import copy
import ctypes
import ctypes.util
import dataclasses
import io

import numpy as np
import pytest
import torch

import dlbridge as db

scipy = pytest.importorskip("scipy")

RNG = np.random.default_rng(0)
V, W, M, SQUARE = (RNG.standard_normal(shape) for shape in (12, 12, (6, 4), (4, 4)))
GRID, LABELS = np.linspace(0, 1, 12), RNG.integers(0, 3, 12)


def case(path, *args, **kwargs):
    return pytest.param(path, args, kwargs, id=path)


def c_cosine():
    function = ctypes.CDLL(ctypes.util.find_library("m")).cos
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double]
    return function


CASES = [
    # Dtypes, classes and other settings among the arguments
    case("np.sum", V, dtype=np.float32),
    case("np.cumsum", LABELS, dtype=np.dtype("int16")),
    case("np.astype", V, np.complex64),
    case("np.full_like", M, 7, dtype=int),
    case("np.ndarray.view", V, type=np.ndarray),
    case("np.pad", M, ((1, 2), (0, 1)), mode="reflect"),
    case("np.einsum", "ij,jk->ik", M, SQUARE, optimize=["einsum_path", (0, 1)]),
    case("np.clip", V, np.float64(-0.5), None),
    case("np.quantile", M, [0.25, 0.5], axis=0),
    case("np.ndarray.__getitem__", V, (slice(2, 9, 3), ..., None)),
    case("scipy.ndimage.gaussian_filter", M, sigma=(1, 0.5), output=np.float32),
    case("scipy.stats.kstest", V, scipy.stats.norm.cdf),
    case("scipy.stats.probplot", V, dist=scipy.stats.norm),
    # Callables
    case("np.apply_along_axis", np.sort, 0, M),
    case("np.piecewise", V, [V < 0, V >= 0], [np.abs, lambda x: x**2]),
    case("scipy.optimize.curve_fit", lambda x, a, b: a * x + b, GRID, V),
    case("scipy.integrate.quad", scipy.LowLevelCallable(c_cosine()), 0, 1, points=GRID[1:3]),
    case("scipy.integrate.quad", c_cosine(), 0, 1, points=GRID[1:3]),
    # Lists of arrays, in and out
    case("np.concatenate", [V, W]),
    case("np.block", [[SQUARE, SQUARE], [M, M]]),
    case("np.linalg.multi_dot", (M, SQUARE, SQUARE)),
    case("np.split", V, 3),
    case("np.meshgrid", V, GRID, sparse=True),
    case("np.histogramdd", M, bins=2),
    case("np.nonzero", M > 0),
    case("scipy.signal.find_peaks", V, height=0, width=1),
    # Named tuples and result objects
    case("np.linalg.svd", M),
    case("np.linalg.slogdet", SQUARE),
    case("np.unique_all", LABELS),
    case("np.linalg.lstsq", M, V[:6]),
    case("scipy.stats.describe", M),
    case("scipy.stats.pearsonr", V, W),
    case("scipy.stats.spearmanr", V, W),
    case("scipy.stats.linregress", V, W),
    case("scipy.stats.ttest_ind", V, W),
    case("scipy.stats.mode", LABELS),
    case("scipy.stats.binned_statistic", GRID, V, np.median, bins=3),
    case("scipy.stats.chi2_contingency", np.abs(M) + 1),
    case("scipy.optimize.minimize", scipy.optimize.rosen, V[:3]),
    case("scipy.optimize.least_squares", lambda x, y: x - y, V[:3], args=(W[:3],)),
    case("scipy.integrate.solve_ivp", lambda t, y: -y, (0, 1), V[:2], t_eval=GRID),
    case("scipy.stats.bootstrap", (V,), np.mean, n_resamples=20, method="percentile", rng=0),
    case("scipy.interpolate.CubicSpline", GRID, V),
    case("np.polynomial.Polynomial.fit", GRID, V, 2),
    # Scalars
    case("np.mean", V),
    case("np.argmax", V),
    case("np.any", V > 0),
    case("np.allclose", V, W),
    case("np.vdot", V + 1j * W, W),
    case("np.shape", M),
    case("np.result_type", V, np.complex64),
    # Writes
    case("np.add", V, W, out=np.zeros(12)),
    case("np.multiply", V, 2, np.zeros(12), where=V > 0),
    case("np.modf", V, out=(np.zeros(12), np.zeros(12))),
    case("np.add.at", np.zeros(3), LABELS, V),
    case("np.copyto", dst=np.zeros(12), src=V),
    case("np.fill_diagonal", SQUARE, 0),
    case("np.ndarray.sort", V),
    case("np.nan_to_num", np.array([np.nan, 1]), copy=False),
    case("scipy.ndimage.label", M > 0, output=np.zeros((6, 4), "int32")),
    case("scipy.linalg.lu_factor", np.asfortranarray(SQUARE), overwrite_a=True),
    # Views and layouts that torch lacks
    case("np.flip", M),
    case("np.broadcast_to", V, (2, 12)),
    case("np.diagonal", SQUARE),
    case("np.lib.stride_tricks.sliding_window_view", V, 3),
    case("np.astype", V, ">f8"),
    case("np.fft.rfft", V),
    case("np.compress", V > 9, V),
    # Results that only NumPy or SciPy can hold
    case("np.ma.masked_less", V, 0),
    case("np.ma.average", GRID, weights=np.ma.masked_less(V, 0)),
    case("np.ma.corrcoef", V, W),
    case("np.char.mod", "%.1f", V),
    case("np.array2string", V),
    case("np.astype", V, object),
    case("np.astype", V, np.longdouble),
    case("np.sum", V, dtype=np.longdouble),
    case("np.astype", LABELS, "datetime64[D]"),
    case("np.rec.fromarrays", [V, LABELS]),
    case("np.choose", LABELS, [np.array(each) for each in "abc"]),
    case("np.savetxt", io.StringIO(), M),
    case("scipy.sparse.csr_array", M),
    case("scipy.sparse.dok_array", M),
    case("scipy.sparse.linalg.spsolve", scipy.sparse.csc_array(SQUARE), V[:4]),
    case("scipy.sparse.dok_array.dot", scipy.sparse.dok_array(SQUARE), V[:4]),
]


def is_plain(value):
    """Whether every framework can hold it."""
    return (
        (type(value) is np.ndarray or isinstance(value, np.generic))
        and value.dtype.kind in "biufc"
        and value.dtype != np.longdouble
    )


def lent(value, make):
    if type(value) is np.ndarray and is_plain(value):
        return make(value.copy("K"))
    if type(value) in (tuple, list):
        return type(value)(lent(each, make) for each in value)
    if type(value) is dict:
        return {key: lent(each, make) for key, each in value.items()}
    return copy.copy(value) if isinstance(value, io.StringIO) else value


def assert_same(actual, expected, array_type):
    """With `array_type` None, plain arrays must still be NumPy's."""
    if is_plain(expected):
        assert type(actual) is (array_type or type(expected))
        native = np.asarray(expected, expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(np.asarray(actual), native, strict=True)
        return
    assert type(actual) is type(expected)
    if scipy.sparse.issparse(expected):
        np.testing.assert_array_equal(actual.toarray(), expected.toarray())
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), array_type)
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, array_type)
        for name, value in getattr(expected, "__dict__", {}).items():
            assert_same(getattr(actual, name), value, None if name.startswith("_") else array_type)
    elif isinstance(expected, io.StringIO):
        assert actual.getvalue() == expected.getvalue()
    elif isinstance(expected, scipy.interpolate.PPoly | np.polynomial.Polynomial):
        assert_same(actual(GRID), expected(GRID), None)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected), None)
    else:
        assert actual == expected


def find(path):
    root, *names = path.split(".")
    found = {"np": np, "scipy": scipy}[root]
    for name in names:
        found = getattr(found, name)
    return found


@pytest.mark.parametrize("make", [torch.from_numpy, db.from_dlpack], ids=["torch", "Tensor"])
@pytest.mark.parametrize(("path", "args", "kwargs"), CASES)
def test_against_the_direct_call(path, args, kwargs, make):
    function, array_type = find(path), type(make(np.zeros(1)))
    own, theirs = lent((args, kwargs), np.asarray), lent((args, kwargs), make)
    expected = function(*own[0], **own[1])
    assert_same(db.wrap(function, "numpy")(*theirs[0], **theirs[1]), expected, array_type)
    for written, direct in zip(flat(theirs), flat(own), strict=True):
        if isinstance(direct, np.ndarray | io.StringIO):
            assert_same(written, direct, array_type)


def flat(value):
    if type(value) is dict:
        value = list(value.values())
    return [leaf for each in value for leaf in flat(each)] if type(value) in (tuple, list) else [value]


def test_a_results_method_is_called_inside_the_function():
    def interval(x, y):
        return scipy.stats.pearsonr(x, y).confidence_interval()

    assert_same(
        db.wrap(interval, "numpy")(torch.from_numpy(V), torch.from_numpy(W)), interval(V, W), torch.Tensor
    )


def test_torchs_named_tuples():
    result = db.wrap(torch.sort, "torch")(V)
    assert_same(result.values, np.sort(V), np.ndarray)
    assert_same(result.indices, np.argsort(V), np.ndarray)
