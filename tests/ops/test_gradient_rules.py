"""The table's gradient rules, called as the autograd layer calls them, against torch's own gradients."""

import numpy as np
import pytest
import torch
from ops_support import assert_close, sample

import dlbridge as db
from dlbridge.kernels.ops.table import FAMILIES

IN_TORCH = {
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "cross_entropy": torch.nn.functional.cross_entropy,
    "copy": torch.clone,
    "max": torch.amax,
    "min": torch.amin,
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "sign": torch.sgn,
    "nextafter": lambda a, b: a + 0 * b,  # older releases have no rule for it
}
ELEMENTWISE = [
    definition.name
    for family in FAMILIES.values()
    for definition in family
    if definition.gradient
    and definition.build
    and tuple(definition.signature.parameters) in (("x",), ("x1", "x2"))
]


def check(name, *operands, device=None, torch_function=None, **parameters):
    op, put, get = getattr(db, name), *((device.put, device.get) if device else (np.asarray, db.to_numpy))
    leaves = [
        torch.tensor(x, requires_grad=x.dtype.kind in "fc") if isinstance(x, np.ndarray) else x
        for x in operands
    ]
    reference = (torch_function or IN_TORCH.get(name) or getattr(torch, name))(*leaves, **parameters)
    grad = sample(tuple(reference.shape), str(reference.dtype).removeprefix("torch."), seed=9)
    reference.backward(torch.tensor(grad))

    handles = [db.from_dlpack(put(x)) if isinstance(x, np.ndarray) else x for x in operands]
    rules = op.definition.gradient(
        db.from_dlpack(put(grad)), op(*handles, **parameters), *handles, **parameters
    )
    assert len(rules) == len(operands)
    for leaf, rule in zip(leaves, rules, strict=True):
        if getattr(leaf, "requires_grad", False):
            actual = torch.tensor(get(rule()).copy()).sum_to_size(leaf.shape)
            actual = (actual if leaf.is_complex() else actual.real).to(leaf.dtype)
            torch.testing.assert_close(actual, leaf.grad, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name, dtype):
    operands = [sample((5, 6), dtype), sample(6, dtype, seed=1)][: len(getattr(db, name).operands)]
    try:
        getattr(db, name)(*operands)
    except TypeError:
        return
    if name == "round" and dtype == "complex128":  # torch has none
        return
    if name in ("log1p", "atanh", "log", "log2", "log10", "acosh") and dtype == "float64":
        operands = [np.tanh(abs(operands[0])) + (name == "acosh")]
    check(name, *operands)


def test_kinks_and_ties():
    a, b = np.array([0.0, 0.0, 1.0, 2.0, 0.0]), np.array([0.0, 2.0, 1.0, 0.0, 1.0])
    for name in ("maximum", "minimum", "pow"):
        check(name, a, b)
    for name in ("abs", "relu"):
        check(name, a)


def test_scalar_and_mixed_operands():
    x = abs(sample(5, "float64"))
    check("pow", x, 3)
    check("pow", 2.0, x)
    check("multiply", x, sample(5, "complex128"))
    check("divide", sample(5, "int32"), x)


def test_selection():
    x, low, high = (sample(30, "float64", seed) for seed in range(3))
    check("where", x > 0, low, high)
    for bounds in [(low, high), (None, high), (-0.5, None)]:
        check("clip", x, *bounds)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("parameters", [{}, {"axis": 1}, {"axis": (0, -1), "keepdims": True}], ids=str)
def test_reductions(name, parameters):
    check(name, sample((3, 4, 5), "float64").round(), **parameters)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_prod_with_zeros(dtype):
    x = sample((3, 4), dtype)
    x[1, 0], x[2, 1:3] = 0, 0
    check("prod", x, axis=1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(device, name):
    check(name, sample((3, 7)), device=device, axis=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(device, reduction):
    check(
        "cross_entropy", sample((4, 5, 2)), np.arange(8).reshape(4, 2) % 5, device=device, reduction=reduction
    )


def test_a_half_gradient_is_one_kernel_that_rounds_once(cuda):
    x, grad = sample(50, "float16"), sample(50, "float16", seed=1)
    handles = [db.from_dlpack(cuda.cupy(each)) for each in (grad, db.gelu(x), x)]
    with db.trace() as events:
        (rule,) = db.gelu.definition.gradient(*handles)
        actual = cuda.read(rule())
    assert [event.kind for event in events].count("launch") == 1
    wanted = torch.ops.aten.gelu_backward(torch.tensor(grad).float(), torch.tensor(x).float())
    assert_close(actual, wanted.half().numpy(), atol=1e-6)
