"""@fuse: one kernel, the same answers as op by op, and clear errors."""

import inspect
import math
import operator
import sys

import numpy as np
import pytest
import torch
from ops_support import assert_close, sample

import dlbridge as db
from dlbridge.kernels.cuda import compiler


def launches(op, *arguments):
    with db.trace() as events:
        op(*arguments)
    return [event.kind for event in events].count("launch")


@db.fuse
def activation(x, weight, bias=0.5):
    """A docstring."""
    return db.relu(x * weight + bias) / 2 - 1


@db.fuse
def moments(x, scale):
    y = x * scale
    return y, db.sum(y, axis=-1), db.max(y * y, axis=-1, keepdims=True)


def test_it_looks_like_the_function():
    assert (activation.__name__, activation.__doc__) == ("activation", "A docstring.")
    assert str(inspect.signature(activation)) == "(x, weight, bias=0.5, *, out=None)"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int16"])
@pytest.mark.parametrize("op", [activation, moments], ids=lambda op: op.__name__)
def test_results_match_op_by_op(device, op, dtype):
    operands = sample((6, 67), dtype), sample(67, dtype, seed=1)
    actual, wanted = device.call(op, *operands), op.definition.function(*map(db.from_dlpack, operands))
    for one, other in zip(actual, wanted, strict=True) if op is moments else [(actual, wanted)]:
        assert_close(one, db.to_numpy(other), atol=1e-5)


def test_one_kernel(cuda):
    x = cuda.cupy(sample((6, 67)))
    assert launches(activation, x, x[0]) == launches(moments, x, x[0]) == 1


def test_every_operator(device):
    def operators(a, b):
        return (
            a + b,
            3 - a,
            a * b,
            a / 4,
            a // b,
            50 % b,
            a**2,
            -a + abs(+b),
            ~a & b | a ^ 5,
            a << 1,
            64 >> b,
            a <= b,
        )

    a, b = sample(9, "int32"), np.arange(1, 10, dtype=np.int32)
    for actual, wanted in zip(device.call(db.fuse(operators), a, b), operators(a, b), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_results_of_different_shapes_and_repeated_results(device):
    @db.fuse
    def several(a, b):
        total = a + b
        return a, total, total, db.sum(total, axis=0), db.sum(total, axis=1), -b

    a, b = sample((3, 1), "int64"), sample(4, "int64")
    wanted = a, a + b, a + b, (a + b).sum(0), (a + b).sum(1), -b
    for actual, each in zip(device.call(several, a, b), wanted, strict=True):
        assert_close(actual, each)


def test_more_reductions_than_one_kernel_holds(device):
    x = sample((40, 6), "float64")
    totals = device.call(db.fuse(lambda x: [db.sum(x * n, axis=0) for n in range(10)]), x)
    for n, total in enumerate(totals):
        assert_close(total, (x * n).sum(0), atol=1e-12)


def test_in_place(device):
    values = sample(50)
    x = device.put(values.copy())
    assert db.fuse(lambda x: (x + 1) * x - x)(x, out=x) is x
    assert_close(device.get(x), values * values, atol=1e-6)


def test_updating_a_temporary_in_place_and_testing_a_scalars_type():
    def update(x, s):
        y = alias = x * 2
        y += s if isinstance(s, float) else -s
        return alias

    x = sample(3)
    for s in (1.0, 1):
        assert_close(db.fuse(update)(x, s), update(x, s))


def test_a_long_chain_and_a_shared_subexpression(device):
    @db.fuse
    def chain(x):
        for _ in range(600):
            x = db.maximum(x, x) + 1
        return x

    assert device.call(chain, np.zeros(4, np.int32)[::2]).tolist() == [600, 600]


def test_scalars_are_neither_traced_nor_compiled_again(device, monkeypatch):
    traces = []

    @db.fuse
    def blend(a, b, weight, steps):
        traces.append(1)
        return a * (1 - weight) + b * weight / steps**0.5 + 2**-steps

    a, b = sample(9), sample(9, seed=1)
    for weight, steps in [(0.25, 1), (0.5, 4), (-3.0, 9)]:
        wanted = a * (1 - weight) + b * weight / steps**0.5 + 2**-steps
        assert_close(device.call(blend, a, b, weight, steps), wanted, atol=1e-6)
        monkeypatch.setattr(compiler, "load_kernel", None)
    assert len(traces) == 1


def test_scalar_arithmetic_is_pythons(device):
    x = np.ones(3, np.uint8)
    shifted = db.fuse(lambda x, n: x + (n * n - n * n + n // 10**20))
    assert device.call(shifted, x, 5 * 10**20).tolist() == [6, 6, 6]
    with pytest.raises(ValueError, match=r"300.*uint8"):
        device.call(shifted, x, 300 * 10**20)
    with pytest.raises(ZeroDivisionError):
        device.call(db.fuse(lambda x, n: x * (1 / n)), x, 0)
    with pytest.raises(TypeError, match="came out as a float"):
        device.call(db.fuse(lambda x, n: x * 2**n), x, -1)


def test_one_scalar_in_two_dtypes_with_an_overlapping_out(device):
    values = sample(9, "int8")
    x = device.put(values.copy())
    db.fuse(lambda x, n: db.where(x / n > 1, x, n))(x[:-1], 3, out=x[1:])
    assert_close(device.get(x)[1:], np.where(values > 3, values, 3)[:-1])


def test_static_parameters_optional_operands_and_nesting():
    @db.fuse(static=["axis", "then"])
    def total(x, bias=None, axis=0, then=db.abs):
        x = activation(x, x.shape[0])
        return db.sum(then(x if bias is None else x + bias), axis=axis)

    x = sample((3, 4))
    assert_close(total(x), abs(activation(x, 3)).sum(0))
    assert_close(total(x, 2, 1, then=db.negative), -(activation(x, 3) + 2).sum(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, s: x if x > 0 else -x, "branch on a tensor"),
        (lambda x, s: x * float(x), "branch on a tensor"),
        (lambda x, s: x if s > 0 else -x, "static"),
        (lambda x, s: x * math.sqrt(s), "static"),
        (lambda x, s: x * max(s, 1), "static"),
        (lambda x, s: x * db.sqrt(s), "needs an array"),
        (lambda x, s: x + np.ones(3), "ndarray that is not one of its arguments"),
        (lambda x, s: np.ones(3) + x, "ndarray that is not one of its arguments"),
        (lambda x, s: x[x > 0], "not by arrays"),
        (lambda x, s: x[[0, 1]], "not by arrays"),
        (lambda x, s: x[:s], "static"),
        (lambda x, s: x.sum(s), "static"),
        (lambda x, s: x * s.real, "static"),
        (lambda x, s: x * {2: 5}.get(s), "static"),
        (lambda x, s: x * (type(s) in (int, float)), "isinstance"),
        (lambda x, s: np.round(x, 2), r"numpy.round takes only \(a\)"),
        (lambda x, s: x * torch.finfo(x.dtype).min, "ml_dtypes.finfo"),
        (lambda x, s: operator.setitem(x * 2, 0, s), "assign to part"),
        (lambda x, s: operator.iadd((x * 2)[1:], s), "or a view"),
        (lambda x, s: x.var(), "correction=0 or 1"),
        (lambda x, s: x[None].max(0)[0], "torch"),
        (lambda x, s: x * hasattr(x, "is_cuda"), "no attribute 'is_cuda'"),
        (lambda x, s: x * float(f"{s:.1f}"), "static"),
        (lambda x, s: np.cumsum(x), "numpy.cumsum cannot"),
        (lambda x, s: np.add.accumulate(x), "numpy.add.accumulate cannot"),
        (lambda x, s: np.add(x, s, where=True), "where="),
        (lambda x, s: np.asarray(x), "NumPy array cannot"),
        (lambda x, s: np.array([x, x]), "NumPy array cannot"),
        (lambda x, s: torch.sin(x), "torch's sin"),
        (lambda x, s: torch.ones(3) * x, "not one of its arguments"),
        (lambda x, s: db.add(x, s, out=x), "out="),
        (operator.iadd, "in place"),
        (lambda x, s: operator.iadd(x > 0, s), "dtype bool"),
        (lambda x, s: s, "returned a scalar"),
        (lambda x, s: None, "returned a NoneType"),
        (lambda x, s: x & 1, "float32"),
    ],
)
def test_errors_are_the_same_on_both_devices(device, function, message):
    with pytest.raises(TypeError, match=message):
        device.call(db.fuse(function), sample(3), 2.0)


def test_a_symbol_kept_from_another_call_is_refused():
    kept = []
    db.fuse(lambda x: kept.append(x) or x)(sample(3))
    with pytest.raises(TypeError, match="another fused call"):
        db.fuse(lambda y: y + kept[0])(sample(3))


def test_signatures_that_cannot_be_fused():
    for function in (lambda *xs: xs[0], lambda x, out: x):
        with pytest.raises(TypeError, match="cannot be fused"):
            db.fuse(function)
    with pytest.raises(ValueError, match="axes"):
        db.fuse(lambda x, axis: x, static=["axes"])


@pytest.mark.parametrize("shape", [(300_001,), (701, 433), (1, 3, 331, 307), (2, 150_001)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_host_arrays_run_in_blocks(shape, order):
    def function(x, row, column, scale):
        shifted = (x - row) * scale
        return shifted * (column + 1) + x, shifted > column

    generator = np.random.default_rng(0)
    x = np.asarray(generator.random(shape), order=order)
    arguments = x, generator.random(shape[-1]), generator.random((*shape[:-1], 1)), 0.5
    expected = function(*arguments)
    for result, wanted in zip(db.fuse(function)(*arguments), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
    db.fuse(lambda x, row, column, scale: function(x, row, column, scale)[0])(*arguments, out=x)
    np.testing.assert_array_equal(x, expected[0])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_may_name_a_type_that_is_not_imported():
    @db.fuse
    def double(x: Unimported) -> Unimported:  # noqa: F821
        return x * 2

    assert double(np.ones(2)).tolist() == [2, 2]
    assert list(inspect.signature(double).parameters) == ["x", "out"]
