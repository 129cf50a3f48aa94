"""The state of the solver loop, what it exchanges with a method, and the result that it becomes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from silva_jax.solvers import convergence, loops
from silva_jax.solvers.amplification import (
    AmplificationState,
    get_growth_sample,
    init_amplification_state,
)
from silva_jax.solvers.convergence import ProgressState
from silva_jax.solvers.problem import Problem, SpectrumEstimate
from silva_jax.solvers.result import SolverResult, Status
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerLeaf,
    PerSample,
    Space,
    State,
    make_zeros,
)

if TYPE_CHECKING:
    from silva_jax.solvers.method import Method


class EvaluatedIterate(NamedTuple):
    """A state whose residual has just been measured. Norms are those of `space`.

    Attributes:
        value: `f(z)`.
        residual: `f(z) - z`.
        approximate_transition: A faster, low-precision transition that is exact at `z`, if any.
        space: The problem's space, with the leaves weighted by their present scales.
        norm: The residual's norm.
        leaf_norms: The unweighted norms of the residual's leaves.
        tolerance_norm: The norm at which the residual is predicted to meet the tolerance.
        target_norm: The norm at which the sample is predicted to stop.
        rounding_norm: The norm of the rounding error in `value`.
        is_accepted: The outcome of the method's `accepts_iterate`.
        is_active: The samples that take the next step.
        is_stagnated: Whether the residual has long stopped decreasing, and `z` drifting.
        best_z: The iterate with the smallest residual so far, if the solve keeps it.
        exceeds_best: For a linear problem, whether the residual is over ten times that one.
        max_steps_until_check: The most steps that may precede the next measurement.
    """

    z: State
    value: State
    residual: State
    approximate_transition: Callable[[State], State] | None
    space: Space
    norm: PerSample
    leaf_norms: PerLeaf
    value_norm: PerSample
    tolerance_norm: PerSample
    target_norm: PerSample
    rounding_norm: PerSample
    is_accepted: Mask
    is_active: Mask
    is_within_tolerance: Mask
    is_stagnated: Mask
    is_diverged: Mask
    best_z: State
    exceeds_best: Mask
    spectrum: SpectrumEstimate
    num_steps: Count
    max_steps_until_check: Count


class StepProposal(NamedTuple):
    """A method's next iterate and state.

    Attributes:
        is_aborted: The samples that the method cannot improve.
        evaluations: Evaluations made beyond the one that measured the iterate.
        is_masked: Whether `z` already leaves the inactive and aborted samples unchanged.
        amplification: A sample of `|(I - J)^-1|`, for steps whose residuals the method has
            measured itself. Otherwise zero.
        is_switching: The samples that another method is to continue.
        is_unstable: The samples whose residual grows in a steady direction, as near a saddle.
        is_restarted: The samples that `z` returns to an earlier iterate.
    """

    z: State
    state: Any
    is_aborted: Mask
    num_steps: Count | int = 1
    evaluations: Count | int = 0
    spectrum: SpectrumEstimate | None = None
    is_masked: bool = False
    amplification: PerSample | None = None
    is_switching: Mask | None = None
    is_restarted: Mask | None = None
    is_unstable: Mask | None = None


class BestIterate(NamedTuple):
    """The iterate that the solve returns, and its measurements. `z` is `None` for the last one."""

    z: State
    residual: PerSample
    leaf_norms: PerLeaf
    scale: PerLeaf
    is_within_tolerance: Mask


class LoopStats(NamedTuple):
    """Counters, and the outcome of the latest check.

    Attributes:
        offset_norm: The norm of a linear problem's right-hand side.
    """

    num_steps: Count
    evaluations: Count
    iterations: Int[Array, "*samples"]
    offset_norm: PerSample
    amplification: PerLeaf
    spectrum: SpectrumEstimate
    is_done: Mask
    is_aborted: Mask
    is_diverged: Mask
    leaf_weights: PerLeaf | None


class LoopState(NamedTuple):
    any_active: Bool[Array, ""]
    amplification_state: AmplificationState | None
    progress_state: ProgressState
    best: BestIterate
    stats: LoopStats
    states: tuple[State, ...]
    residual_history: Float[Array, " max_iter+1"]
    residual_mask: Bool[Array, " max_iter+1"]


def init_loop_state(problem: Problem, method: "Method") -> LoopState:
    zero, false, count = problem.fill_samples(0.0), problem.fill_samples(False), jnp.int32(0)
    ones = problem.fill_leaves(1.0)
    # The zero vector has relative residual 1, and a linear solve has to improve on it.
    best_z = (
        None if problem.unrolled or method.returns_last_iterate(problem) else make_zeros(problem.z0)
    )
    best = BestIterate(best_z, zero + 1, ones, ones, false)
    spectrum = problem.spectrum or SpectrumEstimate(zero, false)
    offset_norm = problem.space.norm(lax.stop_gradient(problem.z0)) if problem.is_linear else zero
    flags, weights = (false, false, false), ones if len(ones) > 1 else None
    counts = count, count, problem.fill_samples(0)
    stats = LoopStats(*counts, offset_norm, ones, spectrum, *flags, weights)
    uses_rate = method.skips_residual_checks and problem.known.is_fast_contraction
    states = (problem.z0,) * len(problem.indexing)
    history = jnp.zeros(problem.max_iter + 1 if problem.records_residuals else 1, zero.dtype)
    return LoopState(
        jnp.array(True),
        None if uses_rate else init_amplification_state(problem),
        convergence.init_progress_state(problem),
        best,
        stats,
        states,
        history,
        history.astype(bool),
    )


def apply_step(
    problem: Problem, iterate: EvaluatedIterate, proposal: StepProposal, loop_state: LoopState
) -> tuple[State, LoopState]:
    """Move the active samples to the proposed iterate, and update the counters."""
    stats, is_moving = loop_state.stats, iterate.is_active & ~proposal.is_aborted
    any_active = jnp.any(is_moving)
    num_steps = stats.num_steps + jnp.where(any_active, proposal.num_steps, 0).astype(jnp.int32)
    stats = stats._replace(
        num_steps=num_steps,
        evaluations=stats.evaluations + 1 + proposal.evaluations,
        iterations=jnp.where(is_moving, num_steps, stats.iterations),
        spectrum=proposal.spectrum or stats.spectrum,
        is_aborted=stats.is_aborted | (iterate.is_active & proposal.is_aborted),
    )
    z, history, progress = proposal.z, loop_state.amplification_state, loop_state.progress_state
    if not proposal.is_masked:
        z = problem.space.where(loops.mark_saveable(is_moving), z, iterate.z)
    if history is not None and proposal.amplification is not None:
        history = history._replace(block_sample=lax.stop_gradient(proposal.amplification))
    if history is not None and proposal.is_restarted is not None:
        # The next residual exceeds a zero reference tenfold, and so becomes the new reference.
        reference_norm = jnp.where(proposal.is_restarted, 0, history.reference_residual_norm)
        history = history._replace(reference_residual_norm=reference_norm)
        min_norm = jnp.where(proposal.is_restarted, jnp.inf, progress.min_residual_norm)
        progress = progress._replace(min_residual_norm=min_norm)
    if proposal.is_switching is not None:
        progress = convergence.restart_progress(progress, num_steps, proposal.is_switching)
    return z, loop_state._replace(
        any_active=any_active, amplification_state=history, progress_state=progress, stats=stats
    )


def get_final_iterate(z: State, loop_state: LoopState) -> State:
    return z if loop_state.best.z is None else loop_state.best.z


def build_result(problem: Problem, z: State, loop_state: LoopState, solver: str) -> SolverResult:
    best, stats = lax.stop_gradient((loop_state.best, loop_state.stats))
    is_at_limit = ~stats.is_done & ~stats.is_aborted
    amplification, history = stats.amplification, loop_state.amplification_state
    if history is not None and not problem.known.is_contraction:
        # The best iterate can be far from the last accepted one, which `amplification` describes.
        growth = get_growth_sample(history, loop_state.progress_state.initial_norm, best.scale)
        amplification = jnp.maximum(amplification, lax.stop_gradient(growth))
    error, is_accurate = convergence.estimate_error(
        problem, best.leaf_norms, best.scale, amplification, ~is_at_limit
    )
    is_converged = best.is_within_tolerance & is_accurate
    is_nonfinite = (stats.is_diverged & stats.is_aborted) | ~jnp.isfinite(best.residual)
    status = jnp.where(is_at_limit, Status.MAX_ITER, Status.STALLED)
    status = jnp.where(is_nonfinite, Status.NONFINITE, status)
    return SolverResult(
        z=z,
        status=jnp.where(is_converged, Status.CONVERGED, status).astype(jnp.int32),
        residual=best.residual,
        error_estimate=error,
        residual_history=loop_state.residual_history,
        residual_mask=loop_state.residual_mask,
        iterations=stats.iterations,
        evaluations=stats.evaluations,
        states=loop_state.states,
        solver=solver,
    )
