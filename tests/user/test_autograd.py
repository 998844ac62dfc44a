"""Ops and fused functions as nodes of torch's autograd graph."""

import functools
import itertools
import operator

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import dlbridge as db
from dlbridge.kernels.ops.table import OPS


def leaf(*shape, low=0.2, high=0.9, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(shape, dtype=dtype, generator=generator)
    return (values * (high - low) + low).requires_grad_()


SPECIAL = {"where", "clip", "astype", "matmul", "cross_entropy", "concat", "stack"}
# Written out, so that an op that loses its gradient, or starts to refuse complex numbers, fails.
NO_GRADIENT = """all any argmax argmin bitwise_and bitwise_invert bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor empty_like equal full_like greater greater_equal isfinite isinf
    isnan less less_equal logical_and logical_not logical_or logical_xor not_equal ones_like signbit
    zeros_like"""
REAL_ONLY = """atan2 ceil copysign erf floor floor_divide gelu hypot log_softmax logaddexp logsumexp
    max maximum min minimum nextafter relu remainder rsqrt sigmoid softmax std trunc var"""
DIFFERENTIABLE = sorted(set(db.ops()) - SPECIAL - set(NO_GRADIENT.split()))
ON_REALS = [name for name in DIFFERENTIABLE if name != "imag"]


def operands_for(name, dtype):
    low = 1.2 if name == "acosh" else 0.2
    shapes = [(2, 3), (3,)][: len(OPS[name].operands)]
    return [leaf(*shape, low=low, high=low + 0.7, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", ON_REALS)
def test_every_rule_matches_finite_differences(name):
    operands = operands_for(name, torch.float64)
    assert OPS[name](*operands).requires_grad
    assert gradcheck(OPS[name], operands)
    assert gradgradcheck(OPS[name], operands)


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name not in REAL_ONLY.split()])
def test_complex_rules_match_finite_differences(name):
    assert gradcheck(OPS[name], operands_for(name, torch.complex128))
    assert gradgradcheck(OPS[name], operands_for(name, torch.complex128))


@pytest.mark.parametrize("name", ON_REALS)
def test_a_value_overwritten_before_backward_is_an_error_or_harmless(name):
    def gradients(spoil):
        leaves = operands_for(name, torch.float64)
        operands = [x * 1 for x in leaves]
        result = OPS[name](*operands)
        weights = torch.arange(1.0, result.numel() + 1, dtype=result.dtype).reshape(result.shape)
        loss = (result * weights).sum()
        if spoil is not None:
            with torch.no_grad():
                [*operands, result][spoil].fill_(0.123)
        return torch.autograd.grad(loss, leaves)

    expected = gradients(None)
    for spoil in range(len(expected) + 1):
        try:
            torch.testing.assert_close(gradients(spoil), expected)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: db.add(x, y).relu_(),
        lambda x, y: db.matmul(x, y).add_(1),
        lambda x, y: db.multiply(x, y).mul_(2),
        lambda x, y: db.sum(db.add(x, y)).div_(3),
        lambda x, y: db.mean(db.add(x, y), axis=0).div_(3),
        lambda x, y: db.cross_entropy(x + y, torch.tensor([0, 2, 1])).div_(3),
    ],
)
def test_results_that_the_gradient_ignores_may_be_changed_in_place(function):
    assert gradcheck(function, [leaf(3, 3), leaf(3, 3, seed=1)])


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "var", "std", "logsumexp"])
@pytest.mark.parametrize(("axis", "keepdims"), [(0, False), (-1, True), ((0, 2), False)])
def test_reductions_over_axes(name, axis, keepdims):
    assert gradcheck(lambda x: OPS[name](x, axis=axis, keepdims=keepdims), [leaf(2, 3, 4)])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((3,), (3,)),
        ((2, 3), (3,)),
        ((3,), (3, 2)),
        ((2, 3), (3, 4)),
        ((2, 1, 2, 3), (3, 3, 2)),
        ((3,), (2, 3, 4)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_matmul(first, second, dtype):
    operands = [leaf(*first, dtype=dtype), leaf(*second, dtype=dtype, seed=1)]
    assert gradcheck(db.matmul, operands)
    assert gradgradcheck(db.matmul, operands)


def test_selection_and_losses():
    mask, labels = np.array([True, False, True]), np.array([2, 0])
    assert gradcheck(lambda x, y: db.where(mask, x, y), [leaf(2, 3), leaf(3, seed=1)])
    assert gradcheck(lambda x, high: db.clip(x, 0.4, high), [leaf(2, 3), leaf(3, low=0.5, seed=1)])
    for reduction, ignored in itertools.product(("mean", "sum", "none"), (None, 2)):
        loss = functools.partial(
            lambda x, **options: db.cross_entropy(x, labels, **options), reduction=reduction
        )
        assert gradcheck(functools.partial(loss, ignore_index=ignored), [leaf(2, 3)])
        assert gradgradcheck(functools.partial(loss, ignore_index=ignored), [leaf(2, 3)])


def test_second_derivative_of_a_product_with_zeros():
    x = torch.tensor([[2.0, 3, 4], [0, 3, 4], [0, 0, 4], [0, 0, 0]], dtype=torch.float64, requires_grad=True)
    hessians = [
        torch.autograd.functional.hessian(total, x)
        for total in (lambda x: db.prod(x, axis=1).sum(), lambda x: (x[:, 0] * x[:, 1] * x[:, 2]).sum())
    ]
    torch.testing.assert_close(*hessians)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: db.concat([x, np.ones((2, 1)), y, x], axis=-1),
        lambda x, y: db.concat([np.ones(2), x, y], axis=None),
        lambda x, y: db.stack([x, y, np.ones((2, 3))], axis=1),
        lambda x, y: db.permute_dims(x, (1, 0)) @ y,
        lambda x, y: db.broadcast_to(x, (4, 2, 3)) * y,
        lambda x, y: db.split(x, [1], axis=1)[1] * db.split(y, 3, axis=-1)[0],
    ],
)
def test_joining_and_views(function):
    assert gradcheck(function, [leaf(2, 3), leaf(2, 3, seed=1)])
    assert gradgradcheck(function, [leaf(2, 3), leaf(2, 3, seed=1)])


def test_gradients_come_back_in_each_operands_dtype():
    narrow, real = leaf(3, dtype=torch.float32), leaf(3, seed=1)
    result = db.multiply(db.astype(narrow, "float64"), db.multiply(real, 2 + 1j))
    result.real.sum().backward()
    torch.testing.assert_close(narrow.grad, 2 * real.detach().float())
    torch.testing.assert_close(real.grad, 2 * narrow.detach().double())


def test_another_frameworks_first_operand_still_gives_a_torch_result():
    weights, batch = leaf(3), np.arange(3.0)[::-1]
    result = db.multiply(batch, weights)
    batch[:] = -1  # as a loader that reuses its buffer would
    result.sum().backward()
    assert weights.grad.tolist() == [2, 1, 0]


def test_gradients_do_not_share_memory():
    x, y = leaf(3), leaf(3)
    for _ in range(2):
        (db.add(x, y) * 2).sum().backward()
        db.sum(x).backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([6] * 3, [4] * 3)


def test_results_without_a_gradient_are_plain_torch_tensors():
    x = leaf(3)
    for result in (db.greater(np.ones(3), x), db.argmax(x), db.astype(x, "int32"), db.zeros_like(x)):
        assert isinstance(result, torch.Tensor)
        assert not result.requires_grad


def test_out_is_refused_while_recording():
    x, out = leaf(3), np.zeros(3)
    with pytest.raises(ValueError, match="out="):
        db.add(x, 1, out=out)
    with pytest.raises(ValueError, match="out="):
        db.add(out, 1, out=x)
    with torch.no_grad():
        np.testing.assert_array_equal(db.add(x, 1, out=out), x + 1)


@pytest.mark.parametrize("exp", [db.exp, db.wrap(np.exp, "numpy", lambda grad, x: grad * np.exp(x))])
def test_sparse_and_memoryless_gradients(exp):
    x = leaf(3, 2)
    torch.sgn(exp(x)).sum().backward()
    torch.nn.functional.embedding(torch.tensor([1]), exp(x), sparse=True).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().exp() * torch.tensor([[0], [1], [0]]))


def test_an_argument_comes_back_as_itself_from_astype_and_as_a_copy_from_a_fused_function():
    x = leaf(3) * 1
    assert db.astype(x, x.dtype, copy=False) is x
    same, doubled, again = db.fuse(lambda x: (x, (y := x * 2), y))(x)
    assert len({each.data_ptr() for each in (x, same, doubled, again)}) == 4
    assert gradcheck(db.fuse(lambda x: (x, (y := x * 2), y)), [leaf(3)])


def test_an_unused_argument_and_a_constant_result_have_no_gradient():
    x, unused = leaf(3), leaf(3)
    doubled, constant = db.fuse(lambda x, unused: (x * 2, db.ones_like(unused)))(x, unused)
    doubled.sum().backward()
    assert (unused.grad, constant.requires_grad) == (None, False)


def test_fused_functions_join_the_graph():
    offset = np.linspace(0, 1, 3)

    @db.fuse
    def both(shift, x, y, scale):
        hidden = db.tanh(shift + x * scale) * y
        return hidden**2, db.sum(1 - hidden, axis=0)

    assert gradcheck(lambda x, y: both(offset, x, y, 1.5), [leaf(2, 3), leaf(3, seed=1)])


FUSED = {
    "chain": lambda x, y, s: db.gelu(x * s + y) / (1 + db.exp(-x)) ** 2,
    "reused": lambda x, y, s: (x * y + x) * (x - (1 - s) * y),
    "selecting": lambda x, y, s: (
        db.where(x > y, db.clip(x, 0.3, None), s * y) + db.astype(x > 0.5, "float64")
    ),
    "unused": lambda x, y, s: x * s,
    "constant": lambda x, y, s: db.ones_like(x) * db.astype(db.astype(y, "int32"), "float64"),
    "identity": lambda x, y, s: y,
    "through complex": lambda x, y, s: db.abs(db.exp(x * 1j) + y),
    "sum": lambda x, y, s: db.sum(x + y, axis=0),
    "mean": lambda x, y, s: db.mean(db.square(x - y) * s),
    "max": lambda x, y, s: db.max(x * y, axis=1),
    "nested": lambda x, y, s: squared(squared(x) + y),
    "in place": lambda x, y, s: operator.imul(operator.iadd(x * 2, y), s),
    "layer norm": lambda x, y, s: (
        (x - x.mean(-1, keepdims=True)) * db.rsqrt(db.var(x, axis=-1)[:, None] + s) * y
    ),
    "gated": lambda x, y, s: db.sigmoid((x * y)[:, :1]) * (x * y)[:, 1:] @ x[:, ::2],
    "attention": lambda x, y, s: db.softmax(db.where(x @ x.T > 0.1, (x * y) @ x.mT * s, -np.inf)) @ x,
    "reshaped": lambda x, y, s: db.concat([x.T.reshape(-1), y[::-1]]).reshape(3, 3) * y[-1],
}
squared = db.fuse(lambda x: x * x)


@pytest.mark.parametrize("name", FUSED)
def test_fused_gradients(name):
    fused, x, y = db.fuse(FUSED[name]), leaf(2, 3), leaf(3, seed=1)
    for scale in (0.7, 1.3):
        torch.testing.assert_close(fused(x, y, scale), fused(x.detach(), y.detach(), scale))
        assert gradcheck(fused, [x, y, scale])
        assert name == "constant" or gradgradcheck(fused, [x, y, scale])
        assert gradcheck(lambda y, s=scale: fused(x.detach().numpy(), y, s), [y])


@pytest.mark.parametrize("name", ON_REALS)
def test_every_rule_can_be_fused(name):
    op = OPS[name]
    fused = db.fuse(lambda x, y=None: op(x * 1) if y is None else op(x * 1, y))
    assert gradcheck(fused, operands_for(name, torch.float64))


def test_a_fused_gradient_is_one_kernel():
    fused, x, y = db.fuse(FUSED["chain"]), leaf(2, 3), leaf(2, 3, seed=1)
    with db.trace() as events:
        fused(x, y, 2.0).backward(torch.ones(2, 3))
    assert [event.what for event in events if event.kind == "launch"] == [
        "<lambda> on cpu",
        "<lambda>_backward on cpu",
    ]


def test_a_captured_number_counts_as_of_the_forward_call():
    scale = 2.0
    scaled = db.fuse(lambda x: x * scale)
    x = leaf(3)
    result = scaled(x)
    scale = 5.0
    result.sum().backward()
    assert x.grad.tolist() == [2] * 3
    scaled(x).sum().backward()
    assert x.grad.tolist() == [7] * 3


@pytest.mark.device_only
@pytest.mark.parametrize("name", FUSED)
def test_fused_gradients_on_the_gpu(cuda, name):
    x, y = (each.detach().cuda().requires_grad_() for each in (leaf(2, 3), leaf(3, seed=1)))
    assert gradcheck(db.fuse(FUSED[name]), [x, y, 0.7])


@pytest.mark.device_only
def test_mixed_frameworks_on_a_side_stream(cuda):
    values = np.linspace(0.1, 2, 12).reshape(3, 4)
    with cuda.using(cuda.stream("torch")):
        weights, other = leaf(4, 2).detach().cuda().requires_grad_(), cuda.cupy(values)
        assert gradcheck(lambda w: db.softmax(db.relu(db.matmul(other, w)), axis=1), [weights])


def test_a_view_that_leaves_a_broadcast_arguments_values_as_they_are():
    x, weights = leaf(1).expand(3, 3), leaf(3, 3, seed=1).detach()
    (gradient,) = torch.autograd.grad(db.fuse(lambda x, w: x.T[::-1] * w)(x, weights).sum(), x)
    torch.testing.assert_close(gradient, weights.flip(0).T)


def under(mode):
    def function(x):
        with mode():
            size = db.sum(abs(x))[None]
        return x / size

    return function


@pytest.mark.parametrize(
    "function",
    [under(torch.no_grad), under(lambda: torch.set_grad_enabled(False)), lambda x: x / abs(x).detach()],
)
def test_stopping_a_gradient_inside_a_fused_function(function):
    x = leaf(3)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(x).sum(), x) for each in (function, db.fuse(function)))
    )


def test_second_derivatives_where_a_rule_leaves_a_case_out():
    def second(function, x):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0].tolist()

    x = torch.tensor([[0.0, 2.0]], requires_grad=True)
    assert second(db.fuse(lambda x: sum(c * x**i for i, c in enumerate([1.0, 2, 3]))), x) == [[6, 6]]
    assert second(lambda x: db.pow(torch.zeros(1), x + 1), x) == [[0, 0]]
    assert second(lambda x: db.cross_entropy(x, torch.tensor([-100]), ignore_index=-100), x) == [[0, 0]]
