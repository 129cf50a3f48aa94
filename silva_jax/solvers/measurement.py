"""Evaluate the transition at an iterate, run the convergence test, and record the outcome."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from silva_jax.solvers import convergence, loops
from silva_jax.solvers.amplification import (
    IterateNorms,
    get_amplification,
    get_contraction_amplification,
    update_amplification,
)
from silva_jax.solvers.convergence import ConvergenceCheck
from silva_jax.solvers.loop_state import BestIterate, EvaluatedIterate, LoopState
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import (
    LeafMask,
    Mask,
    PerLeaf,
    PerSample,
    State,
    safe_divide,
    subtract,
)

if TYPE_CHECKING:
    from silva_jax.solvers.method import Method

# The residual has diverged when it exceeds this multiple of the larger of 1 and `|z0|`.
_DIVERGENCE_FACTOR = 2.0**60
# The most by which a step with momentum is longer than the residuals that it accumulates.
_MAX_STEP_RATIO = 20
# The least number of steps without progress that ends refinement. It spans a full backtracking.
_REFINEMENT_STEPS = 12


def evaluate_iterate(
    problem: Problem, method: "Method", z: State, loop_state: LoopState, method_state: Any
) -> tuple[EvaluatedIterate, LoopState]:
    """Evaluate the transition at `z`, test for convergence, and record the measurement."""
    space, stats = problem.space, loop_state.stats
    if method.skips_residual_checks and problem.anchor_transition:
        value, approximate_transition = problem.anchor_transition(z)
    else:
        value, approximate_transition = problem.transition(z), None
    residual, factors = subtract(value, z), space.compute_scale_factors(z, value)
    if (history := loop_state.amplification_state) is None:
        residual_norms, value_norms = space.compute_stacked_norms((residual, value), factors)
        distances = value_norms  # Without a reference iterate, the distance from the origin.
    else:
        vectors = residual, value, subtract(z, history.reference_z)
        residual_norms, value_norms, distances = space.compute_stacked_norms(vectors, factors)
    differentiable_norms = loops.prevent_fusion(
        IterateNorms(residual_norms, value_norms, distances)
    )
    norms = lax.stop_gradient(differentiable_norms)
    space = dataclasses.replace(space, leaf_weights=stats.leaf_weights)
    is_accepted = method.accepts_iterate(space, norms.residual, norms.value, method_state)
    check, is_stagnated, loop_state = _check_iterate(
        problem, method, z, norms, is_accepted, loop_state
    )

    stats = loop_state.stats
    space = dataclasses.replace(space, leaf_weights=stats.leaf_weights)
    norm = space.combine_leaf_norms(differentiable_norms.residual)
    value_norm = space.combine_leaf_norms(differentiable_norms.value)

    def predict_norm(leaf_norms: PerLeaf) -> PerSample:
        """The norm at which every leaf that is not done has fallen to `leaf_norms`."""
        reduction = jnp.where(check.is_done, 1, safe_divide(leaf_norms, norms.residual)).min(0)
        return reduction * lax.stop_gradient(norm)

    max_steps = problem.step_limit - stats.num_steps
    for index in problem.indexing:
        remaining = index - stats.num_steps
        max_steps = jnp.where(remaining > 0, jnp.minimum(max_steps, remaining), max_steps)
    return EvaluatedIterate(
        z=z,
        value=value,
        residual=residual,
        approximate_transition=approximate_transition,
        space=space,
        norm=norm,
        leaf_norms=differentiable_norms.residual,
        value_norm=value_norm,
        tolerance_norm=predict_norm(check.tolerance_norm),
        target_norm=predict_norm(check.target_norm),
        rounding_norm=space.combine_leaf_norms(problem.unit_roundoff * norms.value),
        is_accepted=is_accepted,
        is_active=~stats.is_done & ~stats.is_aborted & (max_steps > 0),
        is_within_tolerance=check.is_within_tolerance.all(0),
        is_stagnated=(is_stagnated | check.is_done).all(0),
        is_diverged=stats.is_diverged,
        best_z=loop_state.best.z,
        exceeds_best=~(norm <= 10 * loop_state.best.residual * stats.offset_norm),
        spectrum=stats.spectrum,
        num_steps=stats.num_steps,
        max_steps_until_check=max_steps,
    ), loop_state


def _check_iterate(
    problem: Problem,
    method: "Method",
    z: State,
    norms: IterateNorms,
    is_accepted: Mask,
    loop_state: LoopState,
) -> tuple[ConvergenceCheck, LeafMask, LoopState]:
    """Update the histories and run the convergence test. Also returns the stagnated leaves."""
    stats, is_valid = loop_state.stats, is_accepted & jnp.isfinite(norms.residual)
    progress = convergence.update_progress(
        loop_state.progress_state, norms, stats.num_steps, is_valid
    )
    progress = loops.prevent_fusion(progress)
    is_stagnated = convergence.detect_stagnation(progress, stats.num_steps)
    is_idle = convergence.detect_stagnation(progress, stats.num_steps, _REFINEMENT_STEPS)
    scale = convergence.compute_scale(problem, progress, norms.value, is_stagnated)

    history, is_first = loop_state.amplification_state, stats.num_steps == 0
    if history is None:
        amplification = get_contraction_amplification(problem, stats.spectrum.radius, is_first)
    else:
        # The residuals within a block are not measured, but the distance moved bounds them below.
        max_ratio = _MAX_STEP_RATIO * jnp.maximum(stats.num_steps, 1)
        is_unmeasured = (history.block_sample == 0) & method.skips_residual_checks
        peak = jnp.where(is_unmeasured, norms.distance / max_ratio, 0)
        constant_z = lax.stop_gradient(z)
        history = update_amplification(
            problem, history, constant_z, norms, is_first, is_valid, peak
        )
        # Steps that leave a resolvable residual and do not drift have ruled out a slow mode.
        uses_prior = ~is_idle | (norms.residual <= 8 * problem.unit_roundoff * norms.value)
        amplification = get_amplification(
            problem, history, progress.initial_norm, norms.value, uses_prior
        )
    check = convergence.check_convergence(problem, norms.residual, scale, amplification, is_idle)
    check, amplification, scale = loops.prevent_fusion((check, amplification, scale))

    max_norms = _DIVERGENCE_FACTOR * jnp.maximum(progress.initial_norm, 1)
    stats = stats._replace(
        amplification=jnp.where(is_valid, amplification, stats.amplification),
        is_done=check.is_done.all(0),
        is_diverged=~jnp.all(jnp.isfinite(norms.residual) & (norms.residual <= max_norms), 0),
    )
    if stats.leaf_weights is not None:
        leaf_scale = jnp.maximum(norms.value, 1e-3 * progress.initial_norm)
        weights = _update_leaf_weights(stats.leaf_weights, problem.unit_roundoff * leaf_scale)
        stats = stats._replace(leaf_weights=jnp.where(is_accepted, weights, stats.leaf_weights))
    loop_state = loop_state._replace(
        amplification_state=history, progress_state=progress, stats=stats
    )
    loop_state = _record_iterate(problem, z, norms.residual, scale, check, loop_state)
    return check, is_stagnated, loop_state


def _update_leaf_weights(weights: PerLeaf, rounding_error: PerLeaf) -> PerLeaf:
    """Weights that give all leaves a similar rounding error, for a method's inner products.

    A change invalidates a method's history, so it is made only when a weight is off by 8 times.
    """
    is_known = (rounding_error > 0) & jnp.isfinite(rounding_error)
    min_error = rounding_error.min(0, where=is_known, initial=jnp.inf)
    ideal = jnp.where(is_known, jnp.maximum(safe_divide(min_error, rounding_error), 1e-30), weights)
    return jnp.where(jnp.any((ideal > 8 * weights) | (weights > 8 * ideal), 0), ideal, weights)


def _record_iterate(
    problem: Problem,
    z: State,
    leaf_norms: PerLeaf,
    scale: PerLeaf,
    check: ConvergenceCheck,
    loop_state: LoopState,
) -> LoopState:
    """Update the best iterate, the residual history and the states that `indexing` selects."""
    space, stats, best = problem.space, loop_state.stats, loop_state.best
    if problem.is_linear:
        norm = space.combine_leaf_norms(leaf_norms)
        residual = jnp.where(norm == 0, 0, norm / stats.offset_norm)
    else:
        residual = convergence.compute_measure(problem, leaf_norms, scale)
    is_within_tolerance = check.is_within_tolerance.all(0)
    current = BestIterate(z, residual, leaf_norms, scale, is_within_tolerance)

    if best.z is None:
        best = current._replace(z=None)
    else:
        is_tie = is_within_tolerance == best.is_within_tolerance
        is_better = jnp.where(is_tie, residual < best.residual, is_within_tolerance)
        is_better |= jnp.all(leaf_norms <= check.target_norm, 0) & is_within_tolerance
        is_better |= (stats.num_steps == 0) & (~jnp.isfinite(residual) | (not problem.is_linear))
        scalars = (jnp.where(is_better, *pair) for pair in zip(current[1:], best[1:], strict=True))
        best = BestIterate(space.where(is_better, z, best.z), *scalars)

    indexed_states = zip(problem.indexing, loop_state.states, strict=True)
    history, mask = (
        lax.dynamic_update_index_in_dim(buffer, entry, stats.num_steps, 0)
        for buffer, entry in (
            (loop_state.residual_history, jnp.max(residual, initial=0)),
            (loop_state.residual_mask, jnp.array(True)),
        )
    )
    return loop_state._replace(
        best=best,
        states=tuple(space.where(stats.num_steps <= i, z, old) for i, old in indexed_states),
        residual_history=history,
        residual_mask=mask,
    )
