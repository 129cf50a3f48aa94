"""Picard iteration in *blocks* of steps, with a residual check between them.

The block's *rate*, the residual's reduction per step, decides what follows:

| Rate                          | Next block                                    |
|-------------------------------|-----------------------------------------------|
| Up to `_FAST_RATE`            | Picard steps                                  |
| Higher, real eigenvalues      | Momentum; the fallback if they are negative   |
| Up to `_SLOW_RATE`, otherwise | Picard steps                                  |
| Higher, but below 1           | The fallback, after the second such block     |
| 1 or more                     | Picard steps, for a quarter of the step limit |

A growing residual is followed because the iterate may be leaving a repelling root for an attracting
one. With `problem.acceleration`, Anderson steps take over at a lower rate than the table's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from silva_jax.solvers import loops
from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.methods.momentum import (
    Block,
    classify_eigenvalues,
    compute_momentum,
    estimate_radius,
    measure_block_distance,
)
from silva_jax.solvers.methods.picard import DampedMethod
from silva_jax.solvers.problem import (
    MAX_FAST_CONTRACTION,
    AccelerationPlan,
    Problem,
    SpectrumEstimate,
)
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerSample,
    State,
    add,
    make_zeros,
    safe_divide,
    subtract,
)
from silva_jax.solvers.staging.mixed_precision import MAX_RESIDUAL_REDUCTION

_FAST_RATE, _SLOW_RATE = 0.65, MAX_FAST_CONTRACTION
# A slower nonlinear map may be on a plateau, where momentum could carry it to another root.
_MAX_MOMENTUM_RATE = 0.96
# The extra slow blocks of Picard steps that follow a growing residual, for the same reason.
_BLOCKS_AFTER_GROWTH = 10
# The slow blocks in which to wait for that growth, after Anderson steps have met a saddle.
_BLOCKS_AFTER_REWIND = 25
_MAX_SLOW_BLOCKS = 2
_SHORT_BLOCK_STEPS, _MAX_BLOCK_STEPS = 5, 21
# A longer transition is compiled once in the inner loop, not twice.
_MAX_EQUATIONS_TO_UNROLL = 60


class BlockState(NamedTuple):
    block: Block
    spectrum: SpectrumEstimate
    slow_block_count: Int[Array, "*samples"]


class PicardBlocks(DampedMethod):
    """The first method of `Auto`. It aborts the samples that a fallback method should continue."""

    name = "picard"
    skips_residual_checks = True

    def init_state(self, problem: Problem) -> BlockState:
        z0, norms = problem.z0, problem.fill_leaves(0.0)
        start_z = z0 if problem.known.needs_fallback and not problem.is_linear else None
        unknown = SpectrumEstimate(problem.fill_samples(0.0), problem.fill_samples(False))
        block = Block(start_z, make_zeros(z0), norms, z0, jnp.int32(0))
        return BlockState(block, problem.spectrum or unknown, problem.fill_samples(0))

    def propose_step(
        self, problem: Problem, iterate: EvaluatedIterate, state: BlockState
    ) -> StepProposal:
        space, z, value, norms = problem.space, iterate.z, iterate.value, iterate.leaf_norms
        rate = _measure_rate(iterate, state.block)
        spectrum, slow_block_count, is_aborted = _classify_block(problem, iterate, state, rate)
        if (plan := problem.acceleration) is not None:
            is_aborted |= (slow_block_count >= 0) & _prefers_anderson(plan, iterate, spectrum, rate)
        if not problem.has_unique_root:
            # A block in which momentum may have changed the root is repeated without it, and
            # Anderson steps follow.
            is_rejected = _rejects_momentum(iterate, state, rate, spectrum.radius)
            z, value = (space.where(is_rejected, state.block.start_z, x) for x in (z, value))
            norms, is_aborted = jnp.where(is_rejected, 0, norms), is_aborted & ~is_rejected
            spectrum = spectrum._replace(is_real=spectrum.is_real & ~is_rejected)
            slow_block_count = jnp.where(is_rejected, _MAX_SLOW_BLOCKS, slow_block_count)
        is_aborted, spectrum = loops.prevent_fusion((is_aborted, spectrum))
        is_moving = iterate.is_active & ~is_aborted
        num_steps = _choose_block_length(problem, iterate, spectrum, is_moving)
        momentum, is_moving = compute_momentum(spectrum), loops.mark_saveable(is_moving)

        def take_step(previous_z: State, z: State, value: State, inactive_z: State) -> State:
            value = self.apply_damping(z, value)
            next_z = add(value, space.scale(momentum, subtract(value, previous_z)))
            return space.where(is_moving, next_z, inactive_z) if space.shape else next_z

        next_z = take_step(state.block.previous_z, z, value, z)
        carry = jnp.int32(1), z, next_z if space.shape else space.where(is_moving, next_z, z)
        if iterate.approximate_transition:
            # The rounding error of bfloat16 products would swamp a slow mode's residual.
            is_safe = ~jnp.any(is_moving & ((spectrum.radius > 0.99) | (slow_block_count != 0)))
            last_step = jnp.where(is_safe, num_steps, 0)
            carry = _run_steps(problem, iterate.approximate_transition, take_step, carry, last_step)
        _, previous_z, next_z = _run_steps(problem, problem.transition, take_step, carry, num_steps)

        start_z = None if state.block.start_z is None else z
        block = Block(
            start_z, iterate.residual, jnp.where(is_moving, norms, 0), previous_z, num_steps
        )
        state = BlockState(block, spectrum, slow_block_count)
        return StepProposal(
            next_z, state, is_aborted, num_steps, num_steps - 1, spectrum, is_masked=True
        )


def resume_blocks(state: BlockState, mask: Mask) -> BlockState:
    """Make the samples in `mask` take Picard steps, until their residual has grown and fallen."""
    return state._replace(
        spectrum=state.spectrum._replace(is_real=state.spectrum.is_real & ~mask),
        slow_block_count=jnp.where(mask, -_BLOCKS_AFTER_REWIND, state.slow_block_count),
    )


def _measure_rate(iterate: EvaluatedIterate, block: Block) -> PerSample:
    """The residual's reduction per step. It is zero for the samples that did not move."""
    start_norm = iterate.space.combine_leaf_norms(block.start_norms)
    is_measured = (start_norm > 0) & jnp.isfinite(iterate.norm)
    reduction = jnp.maximum(jnp.where(is_measured, safe_divide(iterate.norm, start_norm), 1), 1e-30)
    exponent = 1 / jnp.maximum(block.num_steps, 1).astype(reduction.dtype)
    return jnp.where(is_measured, reduction**exponent, 0)


def _rejects_momentum(
    iterate: EvaluatedIterate, state: BlockState, rate: PerSample, radius: PerSample
) -> Mask:
    """Whether a block with momentum contradicts the linear model that justified the momentum."""
    start_norm = iterate.space.combine_leaf_norms(state.block.start_norms)
    # Close to the root, momentum cannot reach another one.
    is_tested = iterate.is_active & state.spectrum.is_real & (start_norm > 0)
    is_tested &= ~(start_norm < 1e-5 * iterate.value_norm)
    # A linear map moves at most `1 / (1 - radius)` residuals. The earlier radius is an
    # underestimate, and the later one also absorbs the nonlinearity, hence the two margins.
    distance = measure_block_distance(iterate, state.block, is_tested)
    is_near = (distance * (1 - state.spectrum.radius) < 1.5) | (distance * (1 - radius) < 0.75)
    return is_tested & (~is_near | (rate > _MAX_MOMENTUM_RATE) | iterate.is_diverged)


def _classify_block(
    problem: Problem, iterate: EvaluatedIterate, state: BlockState, rate: PerSample
) -> tuple[SpectrumEstimate, Int[Array, "*samples"], Mask]:
    """Apply the module's table. Returns the spectrum, the slow block count and the aborted mask."""
    (radius, has_momentum), block = state.spectrum, state.block
    # With momentum, a block has to beat the rate of Picard steps.
    is_lagging = iterate.is_active & (rate > jnp.where(has_momentum, radius, _FAST_RATE))

    is_real, is_negative = classify_eigenvalues(problem, iterate, block, is_lagging)
    is_alternating = (
        is_lagging & is_negative & (rate < 1) & ~has_momentum & problem.known.needs_fallback
    )
    suits_momentum = is_real & ~is_alternating
    suits_momentum &= rate < (1 if problem.has_unique_root else _MAX_MOMENTUM_RATE)
    suits_momentum &= (state.slow_block_count == 0) | problem.known.real_spectrum

    is_growing = is_lagging & (rate >= 1) & ~has_momentum & ~iterate.is_within_tolerance
    is_growing &= (iterate.num_steps < problem.step_limit // 4) & (not problem.has_unique_root)
    is_slow = is_lagging & ~suits_momentum & (has_momentum | (rate > _SLOW_RATE))
    count = jnp.where(is_growing, -_BLOCKS_AFTER_GROWTH, state.slow_block_count + is_slow)

    # Near the rounding error, the rate says nothing about the Jacobian.
    is_resolved = (rate > 0) & ((iterate.norm > 30 * iterate.rounding_norm) | (radius == 0))
    spectrum = SpectrumEstimate(
        jnp.where(is_resolved & (rate < 1), estimate_radius(problem, state.spectrum, rate), radius),
        jnp.where(is_lagging, suits_momentum, has_momentum),
    )
    is_aborted = ~jnp.isfinite(iterate.norm)
    if problem.known.needs_fallback:
        is_aborted |= (
            (count >= _MAX_SLOW_BLOCKS)
            | is_alternating
            | iterate.is_diverged
            | iterate.is_stagnated
        )
        is_aborted |= is_lagging & has_momentum & (rate > _MAX_MOMENTUM_RATE)
        is_aborted |= is_lagging & (rate > 1) & problem.is_linear
    return spectrum, count, is_aborted


def _prefers_anderson(
    plan: AccelerationPlan, iterate: EvaluatedIterate, spectrum: SpectrumEstimate, rate: PerSample
) -> Array:
    """Whether any sample is slow, and has over a short block to go. All then switch together."""
    rate = jnp.maximum(rate, spectrum.radius)
    is_far = iterate.norm * rate**_SHORT_BLOCK_STEPS > iterate.target_norm
    is_far &= iterate.is_active
    is_preferred = jnp.any(is_far & (rate > plan.max_picard_rate))
    if plan.waits_for_majority:
        is_preferred &= 2 * jnp.sum(is_far) <= is_far.size
    return is_preferred


def _choose_block_length(
    problem: Problem, iterate: EvaluatedIterate, spectrum: SpectrumEstimate, is_moving: Mask
) -> Count:
    """The odd number of steps after which the slowest sample is predicted to converge."""
    norm, spectrum = lax.stop_gradient((iterate.norm, spectrum))
    is_unknown = spectrum.radius == 0
    rate = jnp.where(spectrum.is_real, jnp.sqrt(compute_momentum(spectrum)), spectrum.radius)
    # With momentum, the target keeps falling as the amplification estimate rises.
    reduction = safe_divide(iterate.target_norm, norm) * jnp.where(spectrum.is_real, 0.7, 1)
    if iterate.approximate_transition:
        reduction = jnp.maximum(reduction, 1 / MAX_RESIDUAL_REDUCTION)
    num_steps = jnp.log(reduction) / jnp.log(jnp.where(is_unknown, 0.5, rate))
    # Convergence slows as the fast modes decay, and an extra step costs less than an extra check.
    num_steps *= jnp.where(iterate.num_steps > 0, 1.05, 1)
    # Blocks are short until the choice between Picard steps and momentum is settled.
    is_unsettled = ~spectrum.is_real & (rate > _FAST_RATE)
    is_unsettled = is_unknown | (is_unsettled & (iterate.num_steps < 3 * _SHORT_BLOCK_STEPS))
    num_steps, is_unsettled = jnp.where(is_moving, num_steps, 0), is_moving & is_unsettled
    is_short, longest = jnp.any(is_unsettled), jnp.max(num_steps, initial=0)
    if problem.acceleration and problem.acceleration.waits_for_majority:
        # The slow samples will leave for Anderson steps, so the block is for the typical one.
        is_short = 2 * jnp.sum(is_unsettled) > is_unsettled.size
        mean = jnp.sum(jnp.minimum(num_steps, _MAX_BLOCK_STEPS)) / jnp.maximum(is_moving.sum(), 1)
        longest = jnp.where(longest > mean + _SHORT_BLOCK_STEPS, mean, longest)
    num_steps = jnp.clip(longest, 1, jnp.where(is_short, _SHORT_BLOCK_STEPS, _MAX_BLOCK_STEPS))
    pair_count = jnp.ceil((num_steps - 1) / 2).astype(jnp.int32)
    return 2 * jnp.minimum(pair_count, jnp.maximum(iterate.max_steps_until_check - 1, 0) // 2) + 1


def _run_steps(
    problem: Problem, transition: Callable, take_step: Callable, carry: tuple, last_step: Count
) -> tuple[Count, State, State]:
    # With two steps per iteration, XLA overwrites both iterates in place and copies neither.
    unroll = 1 if problem.transition.equation_count > _MAX_EQUATIONS_TO_UNROLL else 2

    def body_fun(carry: tuple[Count, State, State]) -> tuple[Count, State, State]:
        step, previous_z, z = carry
        for _ in range(unroll):
            previous_z, z = z, take_step(previous_z, z, transition(z), previous_z)
        return step + unroll, previous_z, z

    return problem.run_inner_loop(
        lambda carry: carry[0] < last_step, body_fun, carry, _MAX_BLOCK_STEPS // unroll
    )
