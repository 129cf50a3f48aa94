"""Learn `u'' = -u` with `u(0) = 0` and `u'(0) = 1`, from derivatives of the root in its input."""

import jax
import jax.numpy as jnp
import optax

import silva_jax as sj

# Forward mode is the cheap way to differentiate with respect to one input.
config = sj.SolverConfig(backward_mode="implicit_jvp")
model = sj.DenseEquilibrium(1, 8, 1, contraction=0.5, config=config, key=jax.random.key(0))
times, optimizer = jnp.linspace(0, 2, 16)[:, None], optax.adam(0.02)


def derivative(function):
    return lambda t: jax.jvp(function, (t,), (jnp.ones_like(t),))[1]


def loss(model):
    u, slope, bend = model(times), derivative(model)(times), derivative(derivative(model))(times)
    return jnp.mean((bend + u) ** 2) + u[0, 0] ** 2 + (slope[0, 0] - 1) ** 2


@jax.jit
def step(model, state):
    updates, state = optimizer.update(jax.grad(loss)(model), state)
    return optax.apply_updates(model, updates), state


state = optimizer.init(model)
for _ in range(400):
    model, state = step(model, state)
error = jnp.abs(model(times) - jnp.sin(times)).max()
print(f"largest error against the sine: {error:.3f}")
