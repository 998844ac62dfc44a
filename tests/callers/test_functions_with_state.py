"""A wrapped function that has state, or settings that change, gives the right gradient or an error."""

import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
from jax_transforms import jax, jnp
from torch import nn

import dlbridge as db

X = np.arange(1, 4, dtype="float32")


def slope(function):
    return jax.grad(lambda x: function(x).sum())


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.seen = update, []
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.update(self, x.detach().mean() * self.scale)
        return x * self.scale * (1 + len(self.seen))


UPDATES = {
    "assign": lambda module, value: setattr(module, "scale", value),
    "data": lambda module, value: setattr(module.scale, "data", value),
    "append": lambda module, value: module.seen.append(value),
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_trace_leaves_a_module_as_it_was(update):
    module = Stateful(UPDATES[update])
    wrapped = db.wrap(lambda x: module(x), "torch")
    if update == "data":  # which torch cannot do with a fake tensor
        with pytest.raises(TypeError, match="pass result= to wrap"):
            jax.eval_shape(wrapped, X)
        wrapped = db.wrap(module, "torch", result=lambda x: x)
    jax.eval_shape(wrapped, X)
    assert (module.scale.item(), module.seen) == (1, [])
    assert jax.jit(wrapped)(X).tolist() == [2, 4, 6]
    cause = "other results now" if update == "append" else "replaces a module's buffer"
    with pytest.raises(RuntimeError, match=cause):
        slope(wrapped)(X)


def test_a_fake_tensor_kept_elsewhere_is_reported():
    cache = []
    with pytest.raises(RuntimeError, match="pass result= to wrap"):
        jax.jit(db.wrap(lambda x: cache.append(x * 2) or x, "torch"))(X)


def test_saved_values_that_a_second_run_does_not_reproduce():
    factors = iter([2, 3])

    def scaled(x, *, saved):
        saved["factor"] = next(factors)
        return x * saved["factor"]

    with pytest.raises(RuntimeError, match="other results now"):
        slope(db.wrap(scaled, "numpy", lambda grad, x, *, saved: grad * saved["factor"]))(X)


def test_on_a_gpu_a_result_that_differs_gives_nan(cuda):
    def scaled(x, *, saved):
        return db.multiply(x, factor)

    wrapped = db.wrap(scaled, "cupy", lambda grad, x, *, saved: db.multiply(grad, factor), result=lambda x: x)
    x, factor = db.from_dlpack(cuda.cupy(X)), 2
    parts = wrapped.bind((x,), {}).differentiated([True])
    operands = [x, x, *parts.forward.run([x])]
    assert cuda.read(parts.backward((True,)).call.run(operands)[0]).tolist() == [2, 4, 6]
    factor = 3
    assert np.isnan(cuda.read(parts.backward((True,)).call.run(operands)[0])).all()


def test_a_module_that_keeps_its_parameters_under_jit():
    lstm, x = nn.LSTM(3, 2), torch.ones(2, 3)
    wrapped = db.wrap(lambda params, x: torch.func.functional_call(lstm, params, x)[0], "torch")
    params = db.to_jax(dict(lstm.state_dict()), copy=True)
    found = jax.jit(jax.grad(lambda params: wrapped(params, jnp.ones((2, 3))).sum()))(params)
    lstm(x)[0].sum().backward()
    np.testing.assert_allclose(found["weight_ih_l0"], lstm.weight_ih_l0.grad, rtol=1e-5)


@dataclasses.dataclass
class Record:
    factor: float


class Plain:
    def __init__(self, factor):
        self.factor = factor


@pytest.mark.parametrize("kind", [Record, types.SimpleNamespace])
def test_settings_count_as_of_each_call(kind):
    def twice(x):
        settings = kind(factor=1.0)
        first = wrapped(x, settings)
        settings.factor = 2.0
        return first + wrapped(x, settings)

    wrapped = db.wrap(lambda x, settings: x * settings.factor, "torch")
    assert jax.jit(twice)(X).tolist() == [3, 6, 9]
    assert slope(twice)(X).tolist() == [3] * 3


@pytest.mark.parametrize("kind", [Record, types.SimpleNamespace, Plain])
def test_a_jax_functions_object_is_not_frozen(kind):
    wrapped, settings = db.wrap(lambda x, settings: x * settings.factor, "jax"), kind(factor=1.0)
    for settings.factor in (2.0, 3.0):
        x = torch.ones(1, requires_grad=True)
        y = wrapped(x, settings)
        assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (settings.factor,) * 2


@pytest.mark.parametrize(
    "loss", [lambda x: (x + 1).sum(), lambda x: x @ jnp.ones(3)], ids=["cheap", "costly"]
)
def test_an_unused_result_does_not_make_the_gradient_nan(loss):
    x = torch.zeros(3, requires_grad=True)
    db.wrap(lambda x: (loss(x), {"norm": jnp.linalg.norm(x)}), "jax")(x)[0].backward()
    assert x.grad.tolist() == [1] * 3


def test_a_random_key_is_an_argument_like_any_other():
    wrapped = db.wrap(lambda x, key: x * jax.random.normal(key, (3,)), "jax")
    for key in map(jax.random.key, range(2)):
        x = torch.ones(3, requires_grad=True)
        wrapped(x, key).sum().backward()
        np.testing.assert_allclose(x.grad, jax.random.normal(key, (3,)), rtol=1e-6)


@pytest.mark.parametrize("decorate", [torch.autograd.function.once_differentiable, torch.no_grad()])
def test_forward_mode_through_a_backward_that_is_not_differentiable(decorate):
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(decorate(lambda ctx, grad: grad * 3))

    wrapped = db.wrap(Triple.apply, "torch")
    assert slope(wrapped)(X).tolist() == [3] * 3
    with pytest.raises(RuntimeError, match="not differentiable in turn"):
        jax.jvp(wrapped, (X,), (X,))


def test_a_function_that_takes_a_gradient_itself():
    def force(x):
        with torch.enable_grad():
            return torch.autograd.grad((x.requires_grad_() ** 3).sum(), x, create_graph=True)[0]

    wrapped = db.wrap(force, "torch")
    assert jax.jit(wrapped)(X).tolist() == [3, 12, 27]
    assert jax.jit(slope(wrapped))(X).tolist() == [6, 12, 18]


def test_a_variable_does_not_keep_the_callers_memory():
    previous, x = pytest.importorskip("tensorflow").Variable(np.zeros(64, "float32")), torch.ones(64)
    db.wrap(lambda x: previous.assign(x) * 1, "tensorflow")(x)
    x += 1
    assert previous.numpy()[0] == 1


@pytest.mark.parametrize("exp", [db.exp, db.wrap(torch.exp, "torch")])
def test_tensorflows_forward_mode_where_the_result_is_saved(exp):
    tf = pytest.importorskip("tensorflow")
    x, one = tf.constant([1.0]), tf.ones(1)
    with tf.autodiff.ForwardAccumulator(x, one) as outer, tf.autodiff.ForwardAccumulator(x, one) as inner:
        y = exp(x)
    np.testing.assert_allclose([inner.jvp(y), outer.jvp(inner.jvp(y))], np.e, rtol=1e-6)


def test_batch_norm_does_not_change_jaxs_statistics():
    mean, variance = jnp.zeros(2), jnp.ones(2)
    normed = db.wrap(lambda *each: nn.functional.batch_norm(*each, training=True), "torch")
    jax.jit(normed)(jnp.arange(4.0).reshape(2, 2), mean, variance).block_until_ready()
    assert (mean + 0).tolist() == [0, 0]


def test_a_callers_out_is_not_lost_under_jit():
    def sine(x, *, out=None):
        return torch.sin(x, out=out)

    with pytest.raises(ValueError, match="drop out="):
        jax.jit(lambda x: db.wrap(sine, "torch")(x, out=torch.zeros(3)))(X)
    found = jax.jit(lambda x: db.wrap(sine, "torch", result=lambda x, **_: x)(x, out=None))(X)
    np.testing.assert_allclose(found, np.sin(X), rtol=1e-6)


def test_copies_under_the_functions_own_framework():
    np.testing.assert_allclose(jax.jit(db.wrap(jnp.sin, "jax", copy=True))(X), np.sin(X), rtol=1e-6)
    doubled, x = db.wrap(lambda x: x.mul_(2), "torch", copy=True), torch.ones(2, 2, requires_grad=True)
    doubled(x).sum().backward()
    assert (x.grad == 2).all() and (torch.vmap(doubled)(x.detach()) == 2).all() and (x == 1).all()


def test_a_batch_keeps_hooks_and_draws_for_each_entry():
    reversal = nn.Identity()
    reversal.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    mapped = jax.vmap(db.wrap(reversal, "torch"))
    assert (jax.jit(jax.grad(lambda x: mapped(x).sum()))(jnp.ones((2, 2))) == -1).all()
    rng = np.random.default_rng(0)
    assert np.diff(jax.jit(jax.vmap(db.wrap(lambda x: x + rng.random(), "torch")))(jnp.zeros(3))).all()


def test_a_trace_for_shapes_is_no_step():
    norm, x = nn.BatchNorm1d(2, momentum=None).requires_grad_(False), jnp.array([[1.0, 2.0], [3.0, -4.0]])
    jax.jit(db.wrap(norm, "torch"))(x).block_until_ready()
    assert (norm.num_batches_tracked.item(), norm.running_mean.tolist()) == (1, [2, -1])


class Centring(nn.Module):
    """It centres on its first batch, counts its calls in three ways, and keeps a queue."""

    def __init__(self):
        super().__init__()
        self.is_ready, self.calls = False, 0
        self.lazy = nn.LazyBatchNorm1d(affine=False, momentum=None)
        for name, shape in {"mean": (), "rebound": (), "swapped": (), "queue": (3,)}.items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, x):
        if not self.is_ready:
            self.mean.copy_(x.mean())
            self.is_ready = True
        self.queue[self.calls] = x.sum()
        self.calls, self.rebound, self.swapped.data = self.calls + 1, self.rebound + 1, self.swapped + 1
        return (x - self.mean) * self.rebound + self.lazy(x)


def test_a_modules_state_is_as_after_plain_calls():
    ours, native, x = Centring(), Centring(), np.array([[4, 6], [1, 9]], "f")
    jitted = jax.jit(db.wrap(ours, "torch"))
    for _ in range(2):
        np.testing.assert_allclose(jitted(x), native(torch.from_numpy(x)))
        torch.testing.assert_close(ours.state_dict(), native.state_dict())
        assert ours.calls == native.calls


def test_a_trace_does_not_undo_what_functional_call_puts_back():
    norm = nn.BatchNorm1d(2, affine=False).eval()
    own, other = norm.running_mean, {"running_mean": torch.ones(2)}
    wrapped = db.wrap(lambda x: torch.func.functional_call(norm, other, x), "torch")
    jax.jit(jax.grad(lambda x: wrapped(x).sum()))(jnp.ones((3, 2))).block_until_ready()
    assert norm.running_mean is own


def test_a_flag_that_cannot_be_put_back_is_reported():
    scale, done = torch.ones(()), []

    def scaled(x):
        if not done:
            done.append(scale.mul_(3) is scale)
        return x * scale

    with pytest.raises(RuntimeError, match="sets itself up once"):
        jax.jit(db.wrap(scaled, "torch"))(jnp.ones(()))
    done.clear()
    scaled(torch.ones(()))
    assert jax.jit(db.wrap(scaled, "torch"))(jnp.ones(())) == 3


def test_a_backward_pass_does_not_replace_a_buffer_again():
    class Totalling(nn.Module):
        def forward(self, x):
            self.total = self.total + x.detach().sum()
            return x * 2

    module = Totalling()
    module.register_buffer("total", torch.zeros(()))
    with pytest.raises(RuntimeError, match="replaces a module's buffer"):
        jax.grad(lambda x: db.wrap(module, "torch")(x).sum())(jnp.ones(1))
    assert module.total == 1


@dataclasses.dataclass
class Counting:
    calls: int = 0


@pytest.mark.parametrize(
    ("state", "change"),
    [
        ({"n": 0}, lambda state: state.update(n=1)),
        ({"n": jnp.zeros(())}, lambda state: state.update(n=state["n"] + 1)),
        ({"n": 0}, lambda state: state.update(m=state.pop("n"))),
        ([], lambda state: state.append(1)),
        (Counting(), lambda state: setattr(state, "calls", state.calls + 1)),
    ],
)
def test_a_change_to_an_argument_is_not_lost_silently(state, change):
    wrapped = db.wrap(lambda x, state: (change(state), x * 2)[1], "jax")
    with pytest.raises(RuntimeError, match="changed a list, dict or dataclass"):
        wrapped(torch.ones((), requires_grad=True), state)


@pytest.mark.parametrize("source", ["generator", "module", "counter"])
def test_a_jax_function_that_seldom_branches_runs_as_it_would_alone(source):
    def make():
        rng, state = np.random.default_rng(0), {"calls": 0}
        random.seed(0)

        def counted(x):
            state["calls"] += 1
            return x * (state["calls"] > 3)

        return {
            "generator": lambda x: x if rng.random() < 0.2 else 2 * x,
            "module": lambda x: x if random.random() < 0.3 else 2 * x,
            "counter": counted,
        }[source]

    native = make()
    expected, wrapped = [native(1.0) for _ in range(8)], db.wrap(make(), "jax")
    assert len(set(expected)) == 2
    assert [wrapped(torch.ones((), requires_grad=True)).item() for _ in range(8)] == expected


def test_a_gradient_penalty_leaves_an_unused_parameter_alone():
    x, w, unused = (torch.ones(2, requires_grad=True) for _ in range(3))
    y = db.wrap(lambda x, w, unused: jnp.tanh(x * w), "jax")(x, w, unused).sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    slope.square().sum().backward()
    assert (w.grad.all(), unused.grad) == (True, None)


@pytest.mark.parametrize("source", ["number", "array", "keys"])
def test_a_jax_functions_noise_is_fresh_at_each_call(source):
    rng, keys = np.random.default_rng(0), iter(list(jax.random.split(jax.random.key(0), 9)))
    draw = {
        "number": rng.random,
        "array": lambda: rng.random(2),
        "keys": lambda: jax.random.uniform(next(keys)),
    }[source]
    noisy, seen = db.wrap(lambda x: x * draw(), "jax"), set()
    for _ in range(3):
        x = torch.ones(2, requires_grad=True)
        y = noisy(x)
        y.sum().backward()
        assert y.tolist() == x.grad.tolist()
        seen.add(y[0].item())
    assert len(seen) == 3


def test_state_that_is_out_of_sight():
    def keys(key):
        while True:
            key, drawn = jax.random.split(key)
            yield drawn

    drawn, x = keys(jax.random.key(0)), torch.ones((), requires_grad=True)
    noisy = db.wrap(lambda x: x * jax.random.uniform(next(drawn)), "jax")
    assert noisy(x) != noisy(x)
    table = functools.cache(lambda: jnp.arange(3.0) + 1)
    looking_up = db.wrap(lambda x: x * table(), "jax")
    with pytest.raises(RuntimeError, match="fill a cache by a call with no gradient"):
        looking_up(x)
    table.cache_clear()
    looking_up(x.detach())
    assert looking_up(x).tolist() == [1, 2, 3]


@pytest.mark.parametrize("holder", ["closure", "dict", "list", "attribute"])
def test_a_jax_function_may_advance_its_key(holder):
    def make():
        key = jax.random.key(0)
        keys, state = {"dict": {0: key}, "list": [key]}.get(holder), types.SimpleNamespace(key=key)

        def noisy(x):
            nonlocal key
            if holder == "closure":
                key, drawn = jax.random.split(key)
            elif holder == "attribute":
                state.key, drawn = jax.random.split(state.key)
            else:
                keys[0], drawn = jax.random.split(keys[0])
            return x * jax.random.uniform(drawn)

        return noisy

    wrapped, native = db.wrap(make(), "jax"), make()
    for _ in range(3):
        x = torch.ones((), requires_grad=True)
        y = wrapped(x)
        y.backward()
        assert y.item() == x.grad.item() == native(1.0)


def test_a_function_with_side_effects_runs_for_each_entry():
    count, dropout = torch.zeros(()), nn.Dropout().eval()
    counting = jax.jit(jax.vmap(db.wrap(lambda x: x * count.add_(1), "torch")))
    assert np.diff(counting(jnp.ones(3))).tolist() == [1, 1]
    dropping, ones = jax.jit(jax.vmap(db.wrap(dropout, "torch"))), jnp.ones((2, 64))
    assert (dropping(ones) == 1).all()
    dropout.train()
    for function in (dropping, jax.jit(jax.vmap(db.wrap(dropout, "torch")))):
        assert np.diff(function(ones), axis=0).any()


@pytest.mark.parametrize("per_sample", [False, True])
def test_jaxs_own_vmap_spares_a_conversion_for_each_entry(per_sample):
    def gradients(f, size):
        w, x = torch.linspace(0, 1, 3), torch.linspace(-1, 1, size * 3).reshape(size, 3)
        if per_sample:
            return torch.vmap(torch.func.grad(f), (None, 0))(w, x)
        return torch.func.grad(lambda w: torch.vmap(f, (None, 0))(w, x).sum())(w)

    wrapped, counts = db.wrap(lambda w, x: jnp.tanh(w @ x), "jax"), []
    for size in (2, 20):
        with db.trace() as events:
            found = gradients(wrapped, size)
        counts.append([event.kind for event in events].count("share"))
        torch.testing.assert_close(found, gradients(lambda w, x: torch.tanh(w @ x), size))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("fill", [0, -1e4, -1e9, -np.inf, np.nan])
@pytest.mark.parametrize(
    "hide", [torch.Tensor.masked_fill, lambda y, mask, fill: y + torch.where(mask, fill, 0)]
)
def test_a_mask_does_not_hide_that_a_second_run_differs(fill, hide):
    def gradient(factors):
        masked = db.wrap(
            lambda x: hide(x * next(factors), torch.arange(3) == 0, fill), "torch", result=lambda x: x
        )
        return jax.vjp(masked, jnp.asarray(X))[1](jnp.ones(3))[0]

    assert gradient(iter([2, 2.0001]))[1:].tolist() == pytest.approx([2, 2], 1e-3)
    with pytest.raises(RuntimeError, match="other results now"):
        gradient(iter([2, 3]))


class Scaling:
    factor = 2.0

    def __call__(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return x * self.factor


class Settings(dict):
    factor = 2.0


def scaled_by(x, settings):
    return x * settings.factor


def through_helpers(function, count):
    return through_helpers(lambda x: jnp.asarray(function(x)), count - 1) if count else function


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        (Scaling(), lambda settings: db.wrap(settings, "jax")),
        (Scaling(), lambda settings: db.wrap(through_helpers(lambda x: x * settings.factor, 20), "jax")),
        (type("Subclass", (Scaling,), {}), lambda settings: db.wrap(settings(), "jax")),
        (
            types.SimpleNamespace(factor=2.0),
            lambda settings: db.wrap(lambda x: scaled_by(x, settings), "jax"),
        ),
        (Settings(), lambda settings: functools.partial(db.wrap(scaled_by, "jax"), settings=settings)),
    ],
)
def test_a_jitted_layer_sees_a_changed_attribute(settings, make):
    layer, x = make(settings), torch.ones((), requires_grad=True)
    assert layer(x).item() == 2
    settings.factor = 3.0
    assert layer(x).item() == torch.autograd.grad(layer(x), x)[0].item() == 3


def test_a_jitted_layer_sees_a_change_in_a_long_list():
    factors, x = [2.0] * 5000, torch.ones((), requires_grad=True)
    layer = db.wrap(lambda x: x * factors[-1], "jax")
    assert layer(x).item() == 2
    factors[-1] = 3.0
    assert layer(x).item() == 3


def test_an_attribute_that_no_code_names_costs_no_trace():
    traces, settings, x = [], Scaling(), torch.ones((), requires_grad=True)
    layer = db.wrap(lambda x: traces.append(0) or scaled_by(x, settings), "jax")
    layer(x)
    count, settings.step = len(traces), 1
    assert layer(x).item() == 2 and len(traces) == count


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_transformer_in_evaluation_mode(transform, is_frozen):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval().requires_grad_(not is_frozen)
    x, padding = torch.randn(2, 6, 8, requires_grad=True), (torch.arange(6) >= 4).expand(2, 6)

    def loss(x):
        return encoder(x, src_key_padding_mask=padding)[..., 0].sum()

    value, gradient = transform(jax.value_and_grad(db.wrap(loss, "torch")))(jnp.asarray(x.detach().numpy()))
    np.testing.assert_allclose(value, loss(x).item(), 1e-5)
    np.testing.assert_allclose(gradient, torch.autograd.grad(loss(x), x)[0], atol=1e-5)
