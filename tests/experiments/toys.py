"""A user's own family, small enough to compile quickly, and data for it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import silva_jax as sj


def transition(params, z, stimulus):
    return jnp.tanh(params.gain * jnp.tanh(params.feedback) * z + stimulus)


class Toy(eqx.Module):
    encoder: eqx.nn.Linear
    feedback: jax.Array
    decoder: eqx.nn.Linear
    gain: float = eqx.field(static=True)
    dropout: float = eqx.field(static=True)
    config: sj.SolverConfig = eqx.field(static=True)

    def __init__(self, key, width=8, gain=0.6, dropout=0.0, **options):
        keys = jax.random.split(key, 3)
        self.encoder = eqx.nn.Linear(2, width, key=keys[0])
        self.feedback = jax.random.normal(keys[1], (width,))
        self.decoder = eqx.nn.Linear(width, 3, key=keys[2])
        self.gain, self.dropout = gain, dropout
        self.config = sj.SolverConfig(solver="picard", backward_solver="picard", **options)

    def __call__(self, x, key=None):
        stimulus = jax.vmap(self.encoder)(x)
        if key is not None and self.dropout:
            stimulus *= jax.random.bernoulli(key, 1 - self.dropout, stimulus.shape)
        result = sj.solve_equilibrium(transition, self, 0 * stimulus, stimulus, self.config)
        return jax.vmap(self.decoder)(result.z)


def spirals():
    data = sj.make_spirals(150, seed=0)
    examples = sj.ArrayExamples(data.x, data.y)
    return sj.Splits(*map(examples.subset, (data.train, data.validation, data.test)))


CONFIG = sj.TrainConfig(epochs=12, batch_size=32, learning_rate=0.05)


def fit(model=None, config=CONFIG, splits=None, **options):
    model, splits = model or Toy(jax.random.key(0)), splits or spirals()
    return sj.fit_supervised(
        model, *splits[:2], config, key=jax.random.key(1), progress=False, **options
    )


def flat(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(eqx.filter(model, eqx.is_array))])
