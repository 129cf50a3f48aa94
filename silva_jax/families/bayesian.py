"""A dense equilibrium whose weights have a diagonal Gaussian posterior.

Every draw's recurrent rows are scaled to absolute sums of at most `contraction`, so every draw is a
contraction in the infinity norm.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_count
from silva_jax.layers.blocks import DenseContext, DenseEquilibrium, transition
from silva_jax.layers.equilibrium import EquilibriumResult
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.sequence import jit_unless_recording, solve_in_sequence
from silva_jax.solvers.solve import solve_equilibrium
from silva_jax.solvers.tracing import retracing_jit


class BayesianResult(EquilibriumResult):
    """`output` is the mean of `sample_outputs`. The state has a leading axis of draws."""

    sample_outputs: Float[Array, "draws batch outputs"]

    @property
    def predictive_variance(self) -> Float[Array, "batch outputs"]:
        """Over the draws. For regression, add the variance of the observations' noise."""
        return self.sample_outputs.var(0)

    @property
    def probabilities(self) -> Float[Array, "batch outputs"]:
        """For classes: the mean of the draws' probabilities, not of their logits."""
        return jax.nn.softmax(self.sample_outputs).mean(0)

    @property
    def entropy(self) -> Float[Array, " batch"]:
        return jax.scipy.special.entr(self.probabilities).sum(1)


class SILVABayesianDEQ(eqx.Module):
    """A call with a `key` averages `posterior_samples` draws. Without one it uses the mean weights.

    The injection and the recurrent matrix are random, and the readout is not.

    Args:
        sequential: Solve the draws in turn, each from the root before, and not side by side.
        posterior_std: Every weight's initial deviation.
        options: `injection`, `readout`, `activation` and `config`, as for the mean model.
    """

    mean: DenseEquilibrium
    log_deviations: tuple[Array, ...]
    posterior_samples: int = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        output_dim: int,
        *,
        posterior_samples: int = 4,
        sequential: bool = False,
        posterior_std: float = 0.03,
        contraction: float = 0.5,
        **options: Any,
    ):
        if not 0 < posterior_std < math.inf:
            raise ValueError(f"posterior_std must be positive, got {posterior_std}.")
        self.mean = DenseEquilibrium(
            input_dim, state_dim, output_dim, contraction=contraction, norm="infinity", **options
        )
        spread = math.log(posterior_std)
        self.log_deviations = tuple(jnp.full_like(x, spread) for x in _random_weights(self.mean))
        self.posterior_samples = check_count("posterior_samples", posterior_samples)
        self.sequential = sequential

    def draw(self, key: PRNGKeyArray) -> DenseEquilibrium:
        """One model from the posterior."""
        parts, spreads = _random_parts(self.mean), self.log_deviations
        # On a CPU, JAX's default generator would be the larger part of a training step.
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), "uint32"), impl="philox4x32")
        pairs = zip(spreads, jax.random.split(key, len(spreads)), strict=True)
        noise = [jnp.exp(s) * jax.random.normal(key, s.shape, s.dtype) for s, key in pairs]
        noise = jax.tree.unflatten(
            jax.tree.structure(eqx.filter(parts, eqx.is_inexact_array)), noise
        )
        return eqx.tree_at(_random_parts, self.mean, eqx.apply_updates(parts, noise))

    def kl_divergence(self, prior_std: float = 1.0) -> Float[Array, ""]:
        """From the posterior to independent zero-mean Gaussians."""
        total = jnp.zeros(())
        for mean, spread in zip(_random_weights(self.mean), self.log_deviations, strict=True):
            spread -= math.log(prior_std)
            total += jnp.sum((jnp.exp(2 * spread) + (mean / prior_std) ** 2 - 1) / 2 - spread)
        return total

    def __call__(
        self,
        x: ArrayLike,
        *,
        key: PRNGKeyArray | None = None,
        posterior_samples: int | None = None,
        probe: BackwardProbe | None = None,
        return_result: bool = False,
    ) -> Any:
        if key is None and posterior_samples is not None:
            raise ValueError("Drawing posterior_samples needs a key.")
        count = self.posterior_samples if posterior_samples is None else posterior_samples
        contexts = _contexts(self, x, key, check_count("posterior_samples", count))
        mean, start = self.mean, jnp.zeros_like(contexts.stimulus)
        config = dataclasses.replace(mean.config, anderson_batch_dims=1 if self.sequential else 2)
        if self.sequential:
            result = _solve_sequentially(mean, start[0], contexts, config, probe)
        else:
            contraction = mean.lipschitz_constant()
            result = solve_equilibrium(
                transition, mean, start, contexts, config, contraction=contraction, probe=probe
            )
        report = _report(mean, result, contexts)
        return report if return_result else report.output


@jit_unless_recording
def _solve_sequentially(
    mean: Any, start: Array, contexts: DenseContext, config: Any, probe: BackwardProbe | None
) -> Any:
    steps = (lambda _, context: context), (lambda *_: None), None, contexts
    options: Any = {"contraction": mean.lipschitz_constant(), "probe": probe}
    return solve_in_sequence(transition, mean, start, *steps, config, **options)[2]


def _random_weights(model: DenseEquilibrium) -> list[Array]:
    return jax.tree.leaves(eqx.filter(_random_parts(model), eqx.is_inexact_array))


def _random_parts(model: DenseEquilibrium) -> tuple[Any, Array]:
    return model.injection, model.recurrent


@retracing_jit
def _contexts(
    model: SILVABayesianDEQ, x: ArrayLike, key: PRNGKeyArray | None, count: int
) -> DenseContext:
    if key is None:
        return jax.tree.map(lambda part: part[None], model.mean.context(x))
    # In turn: each draw's weights then stay in the cache, and their gradients add up as they come.
    return jax.lax.map(lambda key: model.draw(key).context(x), jax.random.split(key, count))


@retracing_jit
def _report(mean: DenseEquilibrium, result: SolverResult, contexts: DenseContext) -> BayesianResult:
    outputs = jax.vmap(mean.readout)(result.z, contexts)
    return BayesianResult(outputs.mean(0), result, outputs)
