"""Randomised smoothing of a dense equilibrium (Cohen et al., 2019), with warm starts (Gao et al.).

A warm-started solve stops as soon as its class is beyond doubt: for a `rho`-contraction a step of
length `d` ends within `d rho / (1 - rho)` of the root, which bounds the error in every difference
of logits. A vote still in doubt is not counted. So no count exceeds that of the exact classifier on
the same independent draws, and Cohen's certificate holds as it is.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from silva_jax.arguments import check_counts
from silva_jax.layers.blocks import DenseContext, DenseEquilibrium, Rows, transition
from silva_jax.nn.bounds import Norm
from silva_jax.solvers.solve import solve_equilibrium
from silva_jax.solvers.tracing import retracing_jit

_CHUNK = 250
# The share of a chunk that takes steps in each stage. Rows that are settled drop out between them.
_STAGES = (1, 1 / 2, 1 / 8)
# An allowance for float32 rounding, relative to the state.
_ROUNDING = 1e-6
# Doubtful votes may be given up once they are this few beside the votes that are lost anyway.
_DOUBT_PER_DISSENT = 0.1


class SmoothingCertificate(NamedTuple):
    """One entry per example. Each is wrong with probability at most `alpha`.

    Attributes:
        predicted_class: That of the smoothed classifier, or -1 to abstain.
        radius: No smaller change of the input, in the l2 norm, alters that class.
        lower_probability: The Clopper-Pearson bound on the chosen class's probability.
        counts: The votes for each class, without the selection draws.
        evaluations: Of the transition on one noisy input, over all draws.
    """

    predicted_class: Int[np.ndarray, " batch"]
    radius: Float[np.ndarray, " batch"]
    lower_probability: Float[np.ndarray, " batch"]
    counts: Int[np.ndarray, "batch classes"]
    evaluations: Float[np.ndarray, " batch"]


class SILVASerializedSmoothingEquilibrium(DenseEquilibrium):
    """A call with a `key` adds the noise, for training. `certify` judges the smoothed classifier.

    Args:
        sigma: The deviation of the Gaussian noise.
        norm: That of the contraction. `"spectral"` constrains the model less, and costs more.
        options: `injection`, `readout`, `activation`, `config` and `key`.
    """

    sigma: float = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        num_classes: int,
        *,
        sigma: float = 0.25,
        contraction: float | None = 0.5,
        norm: Norm = "infinity",
        **options: Any,
    ):
        if not 0 < sigma < math.inf:
            raise ValueError(f"sigma must be positive, got {sigma}.")
        self.sigma = float(sigma)
        super().__init__(
            input_dim, state_dim, num_classes, contraction=contraction, norm=norm, **options
        )

    def context(self, x: ArrayLike, key: PRNGKeyArray | None = None) -> DenseContext:  # type: ignore[override]
        x = jnp.asarray(x)
        if key is not None:
            x += self.sigma * jax.random.normal(key, x.shape, jnp.result_type(x, 1.0))
        return super().context(x)

    def certify(
        self,
        x: ArrayLike,
        samples: int = 10_000,
        *,
        selection_samples: int = 100,
        alpha: float = 0.001,
        serialized: bool = True,
        seed: int | None = None,
        key: PRNGKeyArray | None = None,
    ) -> SmoothingCertificate:
        """Choose each class on `selection_samples` draws, and count its votes on fresh ones.

        Give a `seed` or a `key`. Memory does not depend on `samples`. The quantiles are taken in
        float64 on the host, so call this outside `jit`.

        Args:
            serialized: Warm-start and stop early. Without it, or where the error cannot be bounded
                (a readout that is not linear, or no contraction), each draw is solved from zero.
        """
        from scipy.special import betaincinv, ndtri

        check_counts(samples=samples, selection_samples=selection_samples)
        if (seed is None) == (key is None) or not 0 < alpha < 1:
            raise ValueError("Give one of seed and key, and an alpha between 0 and 1.")
        if not np.isfinite(np.asarray(x)).all():
            raise ValueError("The inputs hold NaN or infinity.")
        key = jax.random.key(seed) if seed is not None else key
        warm = (
            serialized and isinstance(self.head, eqx.nn.Linear) and bool(self.lipschitz_constant())
        )
        draws = jnp.array([selection_samples, samples])
        found = _count_votes(self, jnp.asarray(x), key, draws, min(_CHUNK, samples), warm)
        counts, evaluations = jax.device_get(found)
        chosen = counts[:, 0].argmax(1)
        votes = counts[np.arange(len(chosen)), 1, chosen].astype(float)
        lower = np.where(votes > 0, betaincinv(np.maximum(votes, 1), samples - votes + 1, alpha), 0)
        radius = self.sigma * ndtri(np.maximum(lower, 0.5))
        chosen = np.where(lower > 0.5, chosen, -1)
        return SmoothingCertificate(chosen, radius, lower, counts[:, 1], evaluations.sum(1))


Model = SILVASerializedSmoothingEquilibrium
Votes = tuple[Int[Array, " rows"], Array, Rows]


@retracing_jit
@jax.default_matmul_precision("highest")
def _count_votes(
    model: Model, x: Array, key: PRNGKeyArray, draws: Array, chunk: int, warm: bool
) -> tuple[Int[Array, "batch 2 classes"], Float[Array, "batch 2"]]:
    recurrent, draw = model.recurrent_weight().T, _noisy_stimuli(model, chunk)
    vote = _warm_votes(model) if warm else _cold_votes(model)
    classes = model.output_dim or 0

    def count(x: Array, clean: Array, key: PRNGKeyArray, total: Array) -> tuple[Array, Array]:
        def add_chunk(index: Array, tally: tuple) -> tuple:
            counts, evaluations, start = tally
            context = DenseContext(draw(x, clean, jax.random.fold_in(key, index)), recurrent)
            votes, steps, z = vote(context, start)
            wanted = index * chunk + jnp.arange(chunk) < total
            counts += _tally(jnp.where(wanted, votes, -1), classes)
            # The mean of the last roots is nearer the next than any one of them is.
            return counts, evaluations + jnp.sum(steps * wanted), z.mean(0)

        tally = jnp.zeros(classes, int), jnp.zeros((), float), model.activation(clean)
        return lax.fori_loop(0, -(-total // chunk), add_chunk, tally)[:2]

    def both_rounds(example: tuple) -> tuple[Array, Array]:
        x, clean, keys = example
        return lax.map(lambda each: count(x, clean, *each), (keys, draws))

    return lax.map(both_rounds, (x, model.stimulus(x), jax.random.split(key, (len(x), 2))))


def _noisy_stimuli(model: Model, rows: int) -> Callable[[Array, Array, PRNGKeyArray], Rows]:
    """A linear injection's noise is drawn in the state's space, where it has the same law."""
    if not isinstance(model.injection, eqx.nn.Linear):
        return lambda x, _, key: model.context(jnp.broadcast_to(x, (rows, *x.shape)), key).stimulus
    factor = model.sigma * jnp.linalg.qr(model.injection.weight.T, mode="r")
    shape = rows, len(factor)
    return lambda _, clean, key: clean + jax.random.normal(key, shape, factor.dtype) @ factor


def _cold_votes(model: Model) -> Callable[[DenseContext, Array], Votes]:
    config = dataclasses.replace(model.config, anderson_batch_dims=1)

    def vote(context: DenseContext, _: Array) -> Votes:
        start, rate = model.initial_state(context), model.lipschitz_constant()
        result = solve_equilibrium(transition, model, start, context, config, contraction=rate)
        votes = model.readout(result.z, context).argmax(1)
        return jnp.where(result.converged, votes, -1), result.iterations + 1, result.z

    return vote


def _warm_votes(model: Any) -> Callable[[DenseContext, Array], Votes]:
    head, rate = model.head.weight, model.contraction
    order, dual = (2, 2) if model.norm == "spectral" else (jnp.inf, 1)
    spans = lax.map(lambda row: jnp.linalg.norm(head - row, dual, 1), head)
    most_steps = math.ceil(math.log(_ROUNDING) / math.log(rate)) + 1

    def step(context: DenseContext, carry: Votes) -> Votes:
        _, steps, before = carry
        z = transition(model, before, context)
        moved, size = (jnp.linalg.norm(rows, order, 1) for rows in (z - before, z))
        error = rate * moved + _ROUNDING * size
        logits = model.readout(z, context)
        leader, leads = logits.argmax(1), logits.max(1, keepdims=True) - logits
        beaten = jnp.sum(leads > spans[leader] * error[:, None] / (1 - rate), 1)
        return jnp.where(beaten == len(head) - 1, leader, -1), steps + 1, z

    def vote(context: DenseContext, start: Array) -> Votes:
        # All rows share the start, so the first step needs one product, not one per row.
        z = transition(model, start, context)
        votes, steps, count = jnp.full(len(z), -1, int), jnp.ones(len(z), int), jnp.ones((), int)
        for share, next_share in itertools.pairwise((*_STAGES, 0)):
            rows, tally = (
                jnp.argsort(votes >= 0)[: math.ceil(share * len(z))],
                _tally(votes, len(head)),
            )
            spare = int(next_share * len(z)) or _DOUBT_PER_DISSENT * (tally.sum() - tally.max())
            found, later, roots = lax.while_loop(
                functools.partial(in_doubt, spare),
                functools.partial(step, context._replace(stimulus=context.stimulus[rows])),
                (votes[rows], count, z[rows]),
            )
            votes, z = votes.at[rows].max(found), z.at[rows].set(roots)
            steps, count = steps.at[rows].add(later - count), later
        return votes, steps, z

    def in_doubt(spare: Array | int, carry: Votes) -> Array:
        return (jnp.sum(carry[0] < 0) > spare) & (carry[1] < most_steps)

    return vote


def _tally(votes: Int[Array, " rows"], classes: int) -> Int[Array, " classes"]:
    return jnp.sum(votes[:, None] == jnp.arange(classes), 0)
