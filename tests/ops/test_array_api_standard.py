"""Names, signatures, promotion and values against the reference implementation; torch where it is silent."""

import inspect
import itertools

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ops_support import DTYPES, HALVES, assert_close, dtype_of, seeded

import dlbridge as db

strict = pytest.importorskip("array_api_strict")

ELEMENTWISE = sorted(
    name
    for name in strict.__all__
    if getattr(getattr(strict, name), "__module__", "").endswith("_elementwise_functions")
)
REDUCTIONS = ["sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "all"]
STANDARD_DTYPES = [name for name in DTYPES if name not in HALVES]


def standard_answer(name, *operands, **keywords):
    """None where the standard defines nothing."""
    try:
        with np.errstate(all="ignore"):
            arguments = (strict.asarray(x) if isinstance(x, np.ndarray) else x for x in operands)
            return np.from_dlpack(getattr(strict, name)(*arguments, **keywords))
    except (TypeError, ValueError):
        return None


def test_the_standards_elementwise_functions_were_found():
    assert {"abs", "clip", "trunc"} <= set(ELEMENTWISE)


@pytest.mark.parametrize(
    "name",
    [*ELEMENTWISE, *REDUCTIONS, "where", "astype", "empty_like", "zeros_like", "ones_like", "full_like"],
)
def test_signature_is_the_standard_one_plus_out(name):
    def described(function):
        return [(p.name, p.kind) for p in inspect.signature(function).parameters.values()]

    *ours, (out, _) = described(getattr(db, name))
    assert (ours, out) == (described(getattr(strict, name)), "out")


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_result_dtypes(name):
    arity = 1 if name == "clip" else len(getattr(db, name).operands)
    arrays = [np.ones(1, dtype) for dtype in STANDARD_DTYPES]
    cases = list(itertools.product(arrays, repeat=arity))
    if arity == 2:
        takes_complex = standard_answer(name, arrays[-1], arrays[-1]) is not None
        cases += itertools.product(arrays, [True, 1, 1.0, 1j] if takes_complex else [True, 1, 1.0])
    defined = [(case, wanted) for case in cases if (wanted := standard_answer(name, *case)) is not None]
    assert defined
    for operands, wanted in defined:
        assert getattr(db, name)(*operands).dtype == wanted.dtype, operands


@pytest.mark.parametrize("name", ELEMENTWISE)
@seeded(15)
@given(data=st.data())
def test_elementwise_values(name, data):
    arity = len(getattr(db, name).operands)
    real = ["bool", "int8", "uint32", "int64", "float32", "float64"]
    dtypes = [each for each in real if standard_answer(name, *[np.ones(1, each)] * arity) is not None]
    dtype = data.draw(st.sampled_from(dtypes or ["complex64"]))
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=arity, max_dims=2, max_side=3))
    operands = [data.draw(hnp.arrays(dtype, shape)) for shape in shapes.input_shapes]
    wanted = standard_answer(name, *operands)
    assume(wanted is not None)  # Hypothesis fails a test that never gets past this
    assert_close(getattr(db, name)(*operands), wanted)


@pytest.mark.parametrize("name", REDUCTIONS)
@seeded(40)
@given(data=st.data(), dtype=st.sampled_from(STANDARD_DTYPES), keepdims=st.booleans())
def test_reduction_values(name, data, dtype, keepdims):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=3, max_side=3))
    x = data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-2, 2))).astype(dtype)
    axes = st.integers(-x.ndim, x.ndim - 1) if name.startswith("arg") else hnp.valid_tuple_axes(x.ndim)
    axis = data.draw(st.none() | axes) if x.ndim else None
    wanted = standard_answer(name, x, axis=axis, keepdims=keepdims)
    assume(wanted is not None)
    assert_close(getattr(db, name)(x, axis=axis, keepdims=keepdims), wanted)


def test_mixed_kinds_promote_as_in_torch():
    names = [name for name in DTYPES if name not in ("uint16", "uint32", "uint64")]
    operands = [*(np.ones(1, dtype_of(name)) for name in names), True, 1, 1.0, 1j]

    def in_torch(x):
        return torch.ones(1, dtype=getattr(torch, x.dtype.name)) if isinstance(x, np.ndarray) else x

    for a, b in itertools.product(operands[: len(names)], operands):
        wanted = str(torch.result_type(in_torch(a), in_torch(b))).removeprefix("torch.")
        assert db.add(a, b).dtype.name == ("complex64" if wanted.endswith("complex32") else wanted), (a, b)


def test_uint64_and_a_signed_integer_have_no_common_dtype():
    with pytest.raises(TypeError, match="int8 and uint64"):
        db.add(np.ones(1, np.uint64), np.ones(1, np.int8))
