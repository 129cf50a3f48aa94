"""The convergence test, which is the same for every method and separate for every leaf.

The error estimate is the amplification times the residual, or times the rounding error of `z` if
that is larger. A leaf is iterated until the estimate meets the tolerance. If rounding prevents
that, it stops with the residual within the tolerance, and has converged provided that the estimate
is at most `get_max_error`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from silva_jax.solvers.amplification import IterateNorms
from silva_jax.solvers.problem import Problem, get_default_tolerance
from silva_jax.solvers.space import (
    Count,
    LeafMask,
    Mask,
    PerLeaf,
    PerSample,
    State,
    get_epsilon,
    safe_divide,
)

# The lower bound of the relative residual's divisor, as a fraction of the leaf's initial norm.
_MIN_SCALE_FRACTION = 1e-13
# The least number of steps without progress after which a leaf has stagnated.
_STAGNATION_STEPS = 100


def get_max_error(state: State) -> float:
    """The largest relative error estimate of a converged solve, unless `tol` is larger."""
    return 1e-2 if get_epsilon(state) < 1e-4 else 0.5


class ProgressState(NamedTuple):
    """The history from which stagnation is detected.

    Attributes:
        initial_norm: `|z0|`, or if that is zero, the first nonzero `|f(z)|`.
        min_residual_norm: The norm that the residual has to halve to count as progress.
        max_distance: The distance that has to grow to count as progress.
        last_step: The last step with either kind of progress.
        first_step: The step at which the present method started.
    """

    initial_norm: PerLeaf
    min_residual_norm: PerLeaf
    max_distance: PerLeaf
    last_step: Int[Array, "leaves *samples"]
    first_step: Int[Array, "*samples"]


class ConvergenceCheck(NamedTuple):
    """The test's outcome at one iterate.

    Attributes:
        tolerance_norm: The residual norm that meets the tolerance.
        target_norm: The residual norm at which the leaf stops.
        is_within_tolerance: Whether the residual, as opposed to the error, meets the tolerance.
        is_done: Whether further steps are unnecessary, or do not help.
    """

    tolerance_norm: PerLeaf
    target_norm: PerLeaf
    is_within_tolerance: LeafMask
    is_done: LeafMask


def init_progress_state(problem: Problem) -> ProgressState:
    zero = problem.fill_leaves(0.0)
    return ProgressState(zero, zero, zero, problem.fill_leaves(0), problem.fill_samples(0))


def update_progress(
    state: ProgressState, norms: IterateNorms, num_steps: Count, is_valid: LeafMask
) -> ProgressState:
    is_record = (num_steps == 0) | (norms.residual < state.min_residual_norm / 2)
    # A slow mode shows progress in the distance moved long before it does in the residual.
    is_drifting = is_valid & (norms.distance > state.max_distance + norms.residual / 4)
    # The record follows a growing residual, so that the later decrease counts as progress.
    min_norm = jnp.maximum(state.min_residual_norm, jnp.where(is_valid, norms.residual / 100, 0))
    max_distance = jnp.where(is_drifting, norms.distance, state.max_distance)
    initial_norm = jnp.where(num_steps == 0, norms.distance, state.initial_norm)
    return state._replace(
        initial_norm=jnp.where((initial_norm == 0) & is_valid, norms.value, initial_norm),
        min_residual_norm=jnp.where(is_record, norms.residual, min_norm),
        max_distance=jnp.where(is_record, 0, max_distance),
        last_step=jnp.where(is_record | is_drifting, num_steps, state.last_step),
    )


def restart_progress(state: ProgressState, num_steps: Count, mask: Mask) -> ProgressState:
    """Count the steps without progress from `num_steps`, for the samples in `mask`."""
    return state._replace(
        last_step=jnp.where(mask, num_steps, state.last_step),
        first_step=jnp.where(mask, num_steps, state.first_step),
    )


def detect_stagnation(
    state: ProgressState, num_steps: Count, min_steps: int = _STAGNATION_STEPS
) -> LeafMask:
    """Whether the last `min_steps`, and the last quarter of the method's steps, had no progress."""
    method_steps = num_steps - state.first_step
    return num_steps - state.last_step >= jnp.maximum(min_steps, method_steps // 4)


def compute_scale(
    problem: Problem, state: ProgressState, value_norm: PerLeaf, is_stagnated: LeafMask
) -> PerLeaf:
    """The divisor of the relative residual: `|f(z)|`, bounded below."""
    scale = jnp.maximum(value_norm, _MIN_SCALE_FRACTION * state.initial_norm)
    # A leaf that is small by cancellation keeps the rounding error of the larger terms. Its divisor
    # is raised until the default tolerance is 8 machine epsilons of the largest leaf.
    is_noise = is_stagnated & (state.min_residual_norm > _compute_threshold(problem, scale))
    fraction = problem.map_leaves(lambda x: min(8 * get_epsilon(x) / get_default_tolerance(x), 0.1))
    noise_scale = fraction * jnp.maximum(value_norm, state.initial_norm).max(0)
    return jnp.where(is_noise, jnp.maximum(scale, noise_scale), scale)


def check_convergence(
    problem: Problem,
    residual_norm: PerLeaf,
    scale: PerLeaf,
    amplification: PerLeaf,
    is_idle: LeafMask,
) -> ConvergenceCheck:
    """`is_idle` marks the leaves that the method has stopped improving."""
    threshold, max_error = _compute_threshold(problem, scale), problem.map_leaves(get_max_error)
    # A residual of four machine epsilons is final, unless the error is still near its limit.
    rounding_limit = jnp.minimum(8 * problem.unit_roundoff, 0.1 * max_error / amplification)
    target_norm = jnp.clip(threshold / amplification, rounding_limit * scale, threshold)
    is_within_tolerance = (residual_norm <= threshold) & jnp.isfinite(residual_norm)
    is_refined = is_idle & _is_plausible_root(problem, residual_norm, scale, amplification, is_idle)
    is_done = is_within_tolerance & ((residual_norm <= target_norm) | is_refined)
    return ConvergenceCheck(threshold, target_norm, is_within_tolerance, is_done)


def estimate_error(
    problem: Problem, residual_norm: PerLeaf, scale: PerLeaf, amplification: PerLeaf, is_final: Mask
) -> tuple[PerSample, Mask]:
    """The error estimate in the measure that `tol` bounds, and whether it is acceptable.

    `is_final` is false where the step limit interrupted the refinement.
    """
    error = amplification * jnp.maximum(residual_norm, problem.unit_roundoff * scale)
    max_error = problem.map_leaves(get_max_error) * scale
    is_acceptable = error <= jnp.maximum(_compute_threshold(problem, scale), max_error)
    is_acceptable &= _is_plausible_root(problem, residual_norm, scale, amplification, is_final)
    return compute_measure(problem, error, scale), is_acceptable.all(0)


def compute_measure(problem: Problem, leaf_norms: PerLeaf, scale: PerLeaf) -> PerSample:
    """The largest relative norm of any leaf, or with an absolute tolerance, the state's norm."""
    if problem.tolerance.is_absolute:
        return problem.space.combine_leaf_norms(leaf_norms)
    relative_norms = jnp.where(jnp.isfinite(leaf_norms), safe_divide(leaf_norms, scale), leaf_norms)
    return relative_norms.max(0)


def _is_plausible_root(
    problem: Problem, residual_norm: PerLeaf, scale: PerLeaf, amplification: PerLeaf, is_final: Mask
) -> LeafMask:
    """Whether the residual is rounding error, or else gives nearly the requested accuracy.

    Any other residual that stops decreasing is a slow drift or a local minimum, and not a root.
    """
    max_error = jnp.maximum(10 * _compute_threshold(problem, scale), 1e-4 * scale)
    # A small leaf can carry the rounding error of the largest.
    is_rounding_error = residual_norm <= 32 * problem.unit_roundoff * scale.max(0)
    # A proven contraction has neither, so whatever residual remains is rounding error.
    is_rounding_error |= problem.known.is_contraction
    return (is_final & is_rounding_error) | (amplification * residual_norm <= max_error)


def _compute_threshold(problem: Problem, scale: PerLeaf) -> PerLeaf:
    rtol = problem.stack_leaf_scalars(problem.tolerance.rtols)
    return (problem.tolerance.atol / len(scale) ** 0.5 + rtol * scale).astype(scale.dtype)
