"""An equilibrium layer inside a Flax model, trained by a plain optax loop."""

import flax.linen as nn
import jax
import optax

import silva_jax as sj


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        # A layer is a pytree of arrays, so Flax can hold it as one parameter.
        layer = self.param("layer", lambda key: sj.SILVAFixedPointBlock(32, 16, key=key))
        return nn.Dense(10)(layer(nn.relu(nn.Dense(32)(x))))


data, model, optimizer = sj.load_dataset("digits"), Classifier(), optax.adam(0.02)
x, y = data.x[:256].reshape(-1, 64), data.y[:256]
params = jax.jit(model.init)(jax.random.key(0), x)


@jax.jit
def step(params, state):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    value, gradient = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state, value


state = optimizer.init(params)
for _ in range(50):
    params, state, value = step(params, state)
print(f"loss {value:.3f}")
