"""Real layers, written plainly: their values, their gradients, and how many kernels they take."""

import math

import numpy as np
import pytest
import torch
from ops_support import assert_close, differentiate, sample, widened

import dlbridge as db

F = torch.nn.functional


@db.fuse
def layer_norm(x, weight, bias):
    centered = x - x.mean(-1, keepdims=True)
    return centered * db.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-5) * weight + bias


@db.fuse
def layer_norm_by_var(x, weight, bias):
    return (x - db.mean(x, axis=-1)[..., None]) / db.sqrt(
        db.var(x, axis=-1, keepdims=True) + 1e-5
    ) * weight + bias


@db.fuse
def rms_norm(x, weight, bias):
    return x * db.rsqrt(db.mean(x * x, axis=-1, keepdims=True) + 1e-5) * weight


@db.fuse
def masked_softmax(x, weight, bias):
    return db.softmax(db.where(weight > -1, x * 0.125 + bias, -math.inf))


@db.fuse
def swiglu(x, weight, bias):
    gate, value = db.split(x * weight + bias, 2, axis=-1)
    return gate * db.sigmoid(gate) * value


IN_TORCH = {
    layer_norm: lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    layer_norm_by_var: lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    rms_norm: lambda x, weight, bias: F.rms_norm(x, x.shape[-1:], weight, 1e-5),
    masked_softmax: lambda x, weight, bias: (
        (x * 0.125 + bias).masked_fill(weight <= -1, -math.inf).softmax(-1)
    ),
    swiglu: lambda x, weight, bias: (
        F.silu((x * weight + bias).chunk(2, -1)[0]) * (x * weight + bias).chunk(2, -1)[1]
    ),
}
NORMS = [layer_norm, layer_norm_by_var, rms_norm, masked_softmax]


def name_of(value):
    return getattr(value, "__name__", str(value))


def operands_of(shape, dtype="float32"):
    return [sample(each, dtype, seed) for seed, each in enumerate((shape, shape[-1], shape[-1]))]


def launches(events, name):
    return sum(event.kind == "launch" and event.what.split()[0] == name for event in events)


@pytest.mark.parametrize("shape", [(2, 5, 96), (700, 64)], ids=str)
@pytest.mark.parametrize("layer", IN_TORCH, ids=name_of)
def test_values_gradients_and_kernels(device, layer, shape):
    operands = operands_of(shape)
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in operands]
    expected = IN_TORCH[layer](*leaves)
    grad = sample(expected.shape, seed=5)
    expected.backward(torch.tensor(grad).double())

    with db.trace() as events:
        plain = device.call(layer, *operands)
        (result,), gradients = differentiate(
            layer, list(map(device.put, operands)), [True] * 3, lambda _: [device.put(grad)]
        )
    for each in (plain, device.get(result)):
        assert_close(each, expected.detach().float().numpy(), atol=1e-5)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert (gradient is None) == (leaf.grad is None)
        if gradient is not None:
            assert_close(device.get(gradient), leaf.grad.float().numpy(), atol=2e-4)
    if device.name == "cuda":
        assert launches(events, layer.__name__) == 2  # one for each of the two calls
        assert launches(events, f"{layer.__name__}_backward") <= (3 if layer in NORMS else 5)


@pytest.mark.parametrize("layer", NORMS, ids=name_of)
def test_a_half_types_backward_pass_takes_no_more_kernels(cuda, layer):
    operands = operands_of((1100, 32), "bfloat16")
    grad = sample((1100, 32), "bfloat16", seed=5)
    with db.trace() as events:
        _, gradients = differentiate(
            layer, list(map(cuda.cupy, operands)), [True] * 3, lambda _: [cuda.cupy(grad)]
        )
    assert launches(events, f"{layer.__name__}_backward") <= 3
    _, expected = differentiate(layer, list(map(widened, operands)), [True] * 3, lambda _: [widened(grad)])
    for gradient, wanted in zip(gradients, expected, strict=True):
        if wanted is not None:
            np.testing.assert_allclose(widened(cuda.read(gradient)), wanted, atol=0.03 * abs(wanted).max())


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 1), "float32"),
        ((70, 3), "float32"),
        ((5, 1001), "float32"),
        ((3, 768), "bfloat16"),
        ((3, 4100), "float16"),
        ((2, 16384), "float32"),
        ((9, 50), "float64"),
    ],
    ids=str,
)
def test_rows_of_any_length_are_one_kernel(cuda, shape, dtype):
    operands = operands_of(shape, dtype)
    with db.trace() as events:
        result = cuda.read(layer_norm(*map(cuda.cupy, operands)))
    assert launches(events, "layer_norm") == 1
    expected = layer_norm.definition.function(*map(db.from_dlpack, operands))
    assert_close(result, db.to_numpy(expected), atol=1e-5 if result.itemsize > 2 else 0.04)


@db.fuse(static="axis")
def standardized(x, axis):
    mean = db.mean(x, axis=axis, keepdims=True)
    return (
        (x - mean) / db.max(abs(x - mean), axis=axis, keepdims=True),
        -mean,
        db.sum(x - mean > 0, axis=axis),
    )


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [
        ((40, 70), 0, 1),
        ((1024, 9), 0, 1),
        ((3, 20, 33), 1, 1),
        ((4, 6, 8), (1, 2), 1),
        ((4, 6, 8), (0, 2), 1),
        ((30, 7), None, 1),
        ((2, 16400), 1, None),
        ((1030, 5), 0, None),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: np.flip(np.repeat(x, 2, -1))[..., ::2]], ids=["C", "gaps"]
)
def test_any_axes_and_results_for_each_row(device, shape, axis, kernels, layout):
    x = layout(sample(shape, "float64"))
    with db.trace() as events:
        results = device.call(standardized, x, axis)
    mean = x.mean(axis, keepdims=True)
    expected = (x - mean) / abs(x - mean).max(axis, keepdims=True), -mean, (x - mean > 0).sum(axis)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, atol=1e-12)
    assert kernels is None or launches(events, "standardized") == kernels


@pytest.mark.parametrize("layer", NORMS, ids=name_of)
def test_large_rows_on_the_cpu_run_in_slabs(layer):
    operands = operands_of((3, 301, 520))
    expected = IN_TORCH[layer](*map(torch.tensor, operands)).numpy()
    assert_close(layer(*operands), expected, atol=1e-5)
    assert_close(layer(*operands, out=operands[0]), expected, atol=1e-5)


@db.fuse
def adam(p, m, v, grad, rate, step):
    m = 0.9 * m + 0.1 * grad
    v = 0.999 * v + 0.001 * grad * grad
    return p - rate * (m / (1 - 0.9**step)) / (db.sqrt(v / (1 - 0.999**step)) + 1e-8), m, v


@pytest.mark.parametrize("size", [1001, 200_000])
def test_adams_step_is_one_kernel_in_place(device, size):
    reference = torch.tensor(sample(size), requires_grad=True)
    optimizer = torch.optim.Adam([reference], lr=0.01)
    state = tuple(map(device.put, (sample(size), np.zeros(size, "f"), np.zeros(size, "f"))))
    for step in (1, 2):
        reference.grad = torch.tensor(grad := sample(size, seed=step))
        optimizer.step()
        with db.trace() as events:
            assert adam(*state, device.put(grad), 0.01, step, out=state) is state
        assert [event.kind for event in events] == ["launch"]
    assert_close(device.get(state[0]), reference.detach().numpy(), atol=1e-6)


def test_outs_may_be_any_arguments_and_may_interleave(device):
    rotate = db.fuse(lambda a, b, c: (b + 1, c[::-1], a - a.mean()))
    values = sample((6, 3), "float64")
    table = device.put(values.copy())
    columns = table[:, 0], table[:, 1], table[:, 2]
    rotate(*columns, out=list(columns))
    expected = values[:, 1] + 1, values[::-1, 2], values[:, 0] - values[:, 0].mean()
    assert_close(device.get(table), np.stack(expected, 1), atol=1e-12)


def test_wrong_outs_are_refused_before_anything_is_written():
    pair, x, other = db.fuse(lambda x: (x + 1, x + 2)), np.zeros(4), np.zeros(4)
    for out, error, message in [
        (other, TypeError, "one array for each result"),
        ((), TypeError, "one array for each result"),
        ((other, other), ValueError, "overlap"),
        ((other, other[::-1]), ValueError, "overlap"),
        ((other, np.zeros(5)), ValueError, "shape"),
        ((other, np.broadcast_to(x, 4)), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=message):
            pair(x, out=out)
    assert not other.any()


def test_products_and_losses_inside(cublas):
    @db.fuse
    def loss(x, first, second, labels):
        return db.cross_entropy(db.relu(x @ first - 1) @ second.T, labels)

    operands = [sample((5, 4)), sample((4, 8), seed=1), sample((3, 8), seed=2), np.arange(5) % 3]
    expected = loss.definition.function(*map(torch.tensor, operands)).numpy()
    with cublas.using(cublas.stream("torch")), cublas.using(cublas.stream("cupy")):
        placed = [cublas.cupy(operands[0]), *map(cublas.torch, operands[1:])]
        assert_close(cublas.read(loss(*placed)), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_empty_arrays(cublas, device, shape):
    def function(x):
        shifted = db.softmax(x - x.sum(0), axis=0)
        return (
            shifted.T @ shifted + 1,
            db.concat([shifted, x]).sum(1),
            db.logsumexp(x[1:], axis=0),
            x.reshape(-1),
        )

    x = np.ones(shape)
    for result, wanted in zip(device.call(db.fuse(function), x), function(db.from_dlpack(x)), strict=True):
        assert_close(result, widened(db.to_numpy(wanted)))
