"""A torch model whose parameters are JAX arrays, fitted with jax.grad under jit."""

import jax
import jax.numpy as jnp
import torch

import dlbridge as db

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
# As an argument, the parameters get gradients. Those that the model holds would be constants.
predict = db.wrap(lambda parameters, x: torch.func.functional_call(model, parameters, x), "torch")


def loss(parameters, x, y):
    return jnp.mean((predict(parameters, x) - y) ** 2)


@jax.jit
def step(parameters, x, y):
    value, gradients = jax.value_and_grad(loss)(parameters, x, y)
    return jax.tree.map(lambda each, gradient: each - 0.05 * gradient, parameters, gradients), value


def main():
    x = jnp.linspace(-2, 2, 64)[:, None]
    y = jnp.sin(2 * x)
    parameters = {name: jnp.array(each.detach().numpy()) for name, each in model.named_parameters()}
    for number in range(1001):
        parameters, value = step(parameters, x, y)
        if number % 250 == 0:
            print(f"step {number:4}: loss {value:.5f}")
    model.load_state_dict({name: db.to_torch(each, copy=True) for name, each in parameters.items()})


if __name__ == "__main__":
    main()
