"""Write a family, check it, and train five seeds into an evidence report."""

import equinox as eqx
import jax
import jax.numpy as jnp

import silva_jax as sj


class Rectified(sj.Equilibrium):
    encoder: eqx.nn.Linear
    weight: jax.Array
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.encoder = eqx.nn.Linear(64, 16, key=keys[0])
        self.head = eqx.nn.Linear(16, 10, key=keys[1])
        self.weight = jax.random.normal(keys[2], (16, 16))

    def context(self, x):
        return jax.vmap(self.encoder)(x), sj.limit_norm(self.weight, 0.8)

    def initial_state(self, context):
        return jnp.zeros_like(context[0])

    def transition(self, z, context):
        return jax.nn.softplus(z @ context[1] + context[0])

    def readout(self, z, context):
        return jax.vmap(self.head)(z)

    def lipschitz_constant(self):
        return 0.8


data = sj.load_dataset("digits")
examples = sj.ArrayExamples(data.x.reshape(-1, 64), data.y)
splits = sj.Splits(*map(examples.subset, (data.train, data.validation, data.test)))
task = sj.TrainingTask(
    Rectified, splits, sj.TrainConfig(epochs=4, batch_size=64, learning_rate=0.03)
)
report = sj.run_silva_evidence("rectified", "digits", task, range(5), data_receipt=data.receipt)
print(report.earned_level(), report.checks, report.metrics["accuracy"].interval, sep="\n")
