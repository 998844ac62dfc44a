"""Every op gives on any layout of its operands and of `out` what it gives on compact arrays."""

import itertools

import numpy as np
import pytest
from ops_support import DTYPES, Device, assert_close, is_inexact, sample

import dlbridge as db

# A row fills the widest vector of bytes, and leaves a tail. NumPy may gather several rows into a buffer, so
# only a single one is sure to reach its loops with its own stride.
SHAPES = [(3, 70), (1, 70)]
FILLER = 1


def inside(shape, dtype, steps, order=None):
    """A view with these steps into a larger array."""
    order = order or range(len(shape))
    base = np.full([shape[axis] * abs(steps[axis]) + 2 for axis in order], FILLER, dtype)
    view = base[(*(slice(1, -1) for _ in shape), ...)].transpose(np.argsort(order).astype(int))
    return view[(*(slice(None, None, step) for step in steps), ...)]


def stepped(step, outer=1, transposed=False):
    def lay_out(values):
        steps = [outer] * (values.ndim - 1) + [step] * bool(values.ndim)
        order = list(range(values.ndim))[:: -1 if transposed else 1]
        view = inside(values.shape, values.dtype, steps, order)
        view[...] = values
        return view

    return lay_out


def broadcast(axis):
    return lambda values: np.broadcast_to(values.take([0], axis), values.shape)


# Steps of 4 and 8 are there because NumPy's negative mistakes a step of itemsize elements for none.
WRITABLE = {
    "compact": np.copy,
    "step 2": stepped(2),
    "step 4": stepped(4),
    "step 8": stepped(8),
    "reversed": stepped(-1, -1),
    "reversed step 3": stepped(-3, 2),
    "transposed": stepped(1, transposed=True),
}
READABLE = {
    **WRITABLE,
    "same rows": broadcast(0),
    "same columns": broadcast(-1),
    "same rows step 2": lambda values: np.broadcast_to(stepped(2)(values)[:1], values.shape),
}


JOINING = ("concat", "stack")


def op_named(name):
    op = getattr(db, name)
    return (lambda *arrays, **keywords: op(arrays, **keywords)) if name in JOINING else op


def arguments(name, dtype, shape=SHAPES[0]):
    """The positional arguments, and each set of keywords to try."""
    op = getattr(db, name)
    arrays = [sample(shape, dtype, seed) for seed in range(2 if name in JOINING else len(op.operands))]
    if name in ("isnan", "isinf", "isfinite") and is_inexact(arrays[0].dtype):
        arrays[0][:, ::3], arrays[0][:, 1::5] = np.nan, np.inf
    special = {
        "where": [sample(shape, "bool"), *arrays[1:]],
        "astype": [arrays[0], "complex64" if dtype.startswith("complex") else "int16"],
        "full_like": [arrays[0], False],
        "matmul": [arrays[0], sample((shape[1], shape[1]), dtype, 1)],
        "cross_entropy": [arrays[0], np.array([0, 69, 5][: shape[0]])],
    }
    if name == "cross_entropy":
        return special[name], [{"reduction": "none"}, {}]
    has_axis = "axis" in op.__signature__.parameters
    return special.get(name, arrays), [{"axis": 0}, {"axis": 1}] if has_axis else [{}]


def laid_out(given, layouts):
    return [
        READABLE[layout](each) if isinstance(each, np.ndarray) else each
        for each, layout in zip(given, itertools.cycle(layouts))
    ]


def on_compact_copies(name, given, keywords):
    copies = [np.array(each, order="C") if isinstance(each, np.ndarray) else each for each in given]
    return op_named(name)(*copies, **keywords)


def dtypes_taken(name, candidates):
    taken = []
    for dtype in candidates:
        given, (keywords, *_) = arguments(name, dtype)
        try:
            op_named(name)(*given, **keywords)
        except TypeError:
            continue
        taken.append(dtype)
    assert taken, f"{name} takes none of the arguments that this file makes up for it"
    return taken


def compare(name, actual, expected, label):
    if name == "empty_like":
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    elif actual.tobytes() != expected.tobytes() or actual.shape != expected.shape:
        # A sum that cancels is only as exact as its terms.
        atol = 1e-4 if name in ("sum", "mean", "matmul") else 1e-6
        assert_close(actual, expected, ulps=64, atol=atol, label=label)


def check(device, name, given, keywords, layouts, out_layout):
    """`out_layout` may also be None for no `out`, or "operand" for the first operand that can be it."""
    op, label = op_named(name), f"{name} {keywords} of {given[0].dtype} {layouts} into {out_layout}"
    given = laid_out(given, layouts)
    expected = on_compact_copies(name, given, keywords)
    placed = [device.put(each) if isinstance(each, np.ndarray) else each for each in given]
    if out_layout is None:
        compare(name, device.get(op(*placed, **keywords)), expected, label)
        return
    if out_layout == "operand":
        fitting = [
            position
            for position, each in enumerate(given)
            if isinstance(each, np.ndarray) and (each.shape, each.dtype) == (expected.shape, expected.dtype)
        ]
        if fitting:
            out = op(*placed, **keywords, out=placed[fitting[0]])
            compare(name, device.get(out), expected, label)
            return
        out_layout = layouts[0]
    out = WRITABLE[out_layout](np.full_like(expected, FILLER))
    written = device.get(op(*placed, **keywords, out=device.put(out)))
    compare(name, written, expected, label)
    if out.base is not None:  # on the CPU, a write between its elements would show
        out[...] = FILLER
        assert (out.base == FILLER).all(), label


CPU = Device("cpu", lambda x: x, np.asarray)
CASES = [
    *(((layout, "compact"), None) for layout in READABLE),
    *((("compact", layout), "step 2") for layout in READABLE),
    *(((layout,), out) for layout in WRITABLE for out in ("operand", "compact", "transposed")),
    *((("step 4", "reversed"), out) for out in WRITABLE),
    (("same rows",), "reversed"),
]
# A layout costs a compile unless it has as many axes as an earlier one, and is as scattered.
CUDA_CASES = [
    (("reversed step 3", "step 2"), "step 4"),
    (("step 4", "reversed"), "operand"),
    (("same rows step 2", "reversed"), "reversed step 3"),
]


@pytest.mark.parametrize("name", db.ops())
def test_on_the_cpu(name):
    for dtype, shape in itertools.product(dtypes_taken(name, DTYPES), SHAPES):
        given, keyword_sets = arguments(name, dtype, shape)
        for keywords, (layouts, out_layout) in itertools.product(keyword_sets, CASES):
            check(CPU, name, given, keywords, layouts, out_layout)


@pytest.mark.parametrize("name", db.ops())
def test_on_cuda(cublas, name):
    given, keyword_sets = arguments(name, dtypes_taken(name, ["float32", "int32", "complex64"])[0])
    for keywords, (layouts, out_layout) in itertools.product(keyword_sets, CUDA_CASES):
        check(Device("cuda", cublas.cupy, cublas.read), name, given, keywords, layouts, out_layout)


@pytest.mark.parametrize("last", ["negative", "isnan", "signbit", "sigmoid"])
@pytest.mark.parametrize(
    "shape", [(1, 70), (300, 513), (512, 321)], ids=["whole", "slabs", "one column left"]
)
def test_the_last_op_of_a_fused_function_on_the_cpu(last, shape):
    def function(x):
        return getattr(db, last)(db.sqrt(x) - 1)

    values = sample(shape)
    fused, expected = db.fuse(function), function(values)
    for layout, out_layout in itertools.product(["compact", "transposed", "step 4"], WRITABLE):
        out = WRITABLE[out_layout](np.full_like(expected, FILLER))
        compare(last, fused(WRITABLE[layout](values), out=out), expected, f"{layout} into {out_layout}")


def test_a_column_in_place():
    m = sample((64, 4))
    expected = m.copy()
    expected[:, 0] = 1 / (1 + np.exp(-m[:, 0]))
    db.sigmoid(m[:, 0], out=m[:, 0])
    assert_close(m, expected)
