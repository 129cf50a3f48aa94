"""Estimate the amplification `|(I - J)^-1|`, by which the error exceeds the residual.

Any two iterates satisfy `|dz| <= |(I - J)^-1| |dr|`, for the residual `r = f(z) - z`. So each time
the residual halves, the distance moved over the residual removed is a sample of the amplification,
whichever method took the steps. The estimate is the largest recent sample, for each leaf.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import (
    LeafMask,
    Mask,
    PerLeaf,
    PerSample,
    State,
    make_zeros,
    safe_divide,
)


class IterateNorms(NamedTuple):
    """`|f(z) - z|`, `|f(z)|` and `|z - reference_z|`."""

    residual: PerLeaf
    value: PerLeaf
    distance: PerLeaf


class AmplificationState(NamedTuple):
    """The history behind the estimate.

    Attributes:
        reference_z: The iterate at which the residual last halved or increased tenfold.
        completed: The largest recent sample that ended at or before `reference_z`.
        estimate: The same, including the incomplete sample that ends at the latest iterate.
        block_sample: The method's own sample from the steps since the last check, or zero.
    """

    reference_z: State
    reference_residual_norm: PerLeaf
    max_residual_norm: PerLeaf
    completed: PerLeaf
    estimate: PerLeaf
    block_sample: PerSample


def init_amplification_state(problem: Problem) -> AmplificationState:
    zero = problem.fill_leaves(0.0)
    inherited = zero if problem.amplification is None else zero + problem.amplification
    # With the reference at the origin, the first distance is `|z0|`.
    return AmplificationState(make_zeros(problem.z0), zero, zero, inherited, inherited, zero[0])


def update_amplification(
    problem: Problem,
    state: AmplificationState,
    z: State,
    norms: IterateNorms,
    is_first: LeafMask,
    is_valid: LeafMask,
    min_peak_norm: PerLeaf | float,
) -> AmplificationState:
    """Add the iterate `z` where it `is_valid`.

    `min_peak_norm` is a lower bound on the largest unmeasured residual since `reference_z`.
    """
    reference_norm = state.reference_residual_norm
    has_halved = is_valid & (norms.residual < reference_norm / 2)
    is_reset = has_halved | (is_valid & (is_first | (norms.residual > 10 * reference_norm)))

    # Until the residual halves, this makes the error estimate the distance moved.
    change = jnp.maximum(reference_norm - norms.residual, norms.residual)
    change = jnp.maximum(change, jnp.maximum(problem.unit_roundoff * norms.value, min_peak_norm))
    sample = safe_divide(norms.distance, _add_coupling(change, reference_norm, norms.value))
    # The Jacobian varies with `z`, so earlier samples expire as the iterate moves.
    retention = jnp.where(norms.distance < norms.value, 1 - norms.distance / norms.value, 0)
    estimate = jnp.maximum(retention * state.completed, jnp.where(jnp.isfinite(sample), sample, 0))
    estimate = jnp.maximum(estimate, state.block_sample)
    is_sampled = is_valid & ~is_first
    estimate = jnp.where(is_sampled, estimate, state.estimate)

    peak_norm = jnp.where(is_first, norms.residual, jnp.maximum(norms.residual, min_peak_norm))
    return state._replace(
        reference_z=problem.space.where_leaves(is_reset, z, state.reference_z),
        reference_residual_norm=jnp.where(is_reset, norms.residual, reference_norm),
        max_residual_norm=jnp.maximum(state.max_residual_norm, jnp.where(is_valid, peak_norm, 0)),
        completed=jnp.where(has_halved, estimate, state.completed),
        estimate=estimate,
    )


def get_amplification(
    problem: Problem,
    state: AmplificationState,
    initial_norm: PerLeaf,
    scale: PerLeaf,
    uses_prior: LeafMask,
) -> PerLeaf:
    """The estimate for a leaf of norm `scale`, raised to two lower bounds and to 1."""
    amplification = jnp.maximum(state.estimate, get_growth_sample(state, initial_norm, scale))
    bound = problem.known.max_amplification
    # The proven bound may hold in another norm, hence the margin.
    amplification = jnp.clip(amplification, 1, 10 * bound)
    if problem.is_linear:
        return amplification
    # A warm start with the relative residual `r0` may be that close to the root, or `1 / r0` times
    # as far along a slow mode. The prior is the geometric mean of the two amplifications.
    max_norm = _add_coupling(state.max_residual_norm, state.max_residual_norm, scale)
    prior = lax.rsqrt(jnp.clip(safe_divide(max_norm, scale), problem.unit_roundoff, 1))
    return jnp.maximum(amplification, jnp.where(uses_prior, jnp.minimum(prior, bound), 1))


def get_growth_sample(state: AmplificationState, initial_norm: PerLeaf, scale: PerLeaf) -> PerLeaf:
    """The sample from the growth of the state, to the norm `scale`.

    It never expires, so a state that extrapolation has inflated does not pass the relative test.
    """
    max_norm = _add_coupling(state.max_residual_norm, state.max_residual_norm, scale)
    growth = safe_divide(scale - initial_norm, max_norm)
    return jnp.where(jnp.isfinite(growth), growth, 0)


def _add_coupling(norm: PerLeaf, residual_norms: PerLeaf, value_norms: PerLeaf) -> PerLeaf:
    """Bound `norm` below, since other leaves' residuals can move a leaf that has none itself."""
    if len(norm) == 1:
        return norm
    largest = jnp.minimum(safe_divide(residual_norms, value_norms).max(0), 1)
    return jnp.maximum(norm, 1e-3 * largest * value_norms)


def get_contraction_amplification(problem: Problem, radius: PerSample, is_first: Mask) -> PerLeaf:
    """For a proven fast contraction, an estimate from the measured rate, which needs no history.

    `1 / (1 - radius^2)` lies between the values for a positive eigenvalue and for a complex one.
    """
    bound = problem.known.max_amplification
    estimate = jnp.where(is_first & (radius == 0), bound, jnp.minimum(1 / (1 - radius**2), bound))
    return problem.fill_leaves(1.0) * estimate
