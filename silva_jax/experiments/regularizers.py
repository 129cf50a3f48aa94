"""Terms that an objective adds to the loss in training."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from silva_jax.data.examples import Batch
from silva_jax.experiments.objectives import cross_entropy


@dataclasses.dataclass(frozen=True)
class Consistency:
    """A regularizer that uses no labels, after Feng et al. (2020).

    It pulls every row's prediction under dropout towards its sharpened prediction without.
    """

    weight: float

    def __call__(self, model: Any, batch: Batch, logits: Array) -> Array:
        arrays, rest = eqx.partition(model, eqx.is_array)
        clean = eqx.combine(jax.lax.stop_gradient(arrays), rest)(*batch.inputs)
        clean = jax.lax.stop_gradient(clean)  # Or the loop's probe would ask for a backward solve.
        difference = jax.nn.softmax(logits) - jax.nn.softmax(2 * clean)
        return self.weight * (difference**2).sum(1).mean()


@dataclasses.dataclass(frozen=True)
class IntervalPenalty:
    """A regularizer: the cross-entropy of a certified model's worst logits within `radius`.

    The radius grows from zero over the first third of training. At full size from the start, the
    quickest way to tight bounds is to switch every unit off.
    """

    radius: float
    weight: float = 1.0
    domain: tuple[float, float] | None = None

    def __call__(self, model: Any, batch: Batch, logits: Array) -> Array:
        radius = self.radius * jnp.minimum(3 * batch.progress, 1)
        margins = model.certify(*batch.inputs, radius, batch.target, self.domain).margins
        return self.weight * cross_entropy(-margins, batch.target).mean()


@dataclasses.dataclass(frozen=True)
class KLPenalty:
    """A regularizer for a Bayesian model. A `weight` of one over the examples gives the ELBO."""

    weight: float
    prior_std: float = 1.0

    def __call__(self, model: Any, batch: Batch, output: Array) -> Array:
        return self.weight * model.kl_divergence(self.prior_std)
