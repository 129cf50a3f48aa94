"""Anderson acceleration with the safeguards that keep it on the path of Picard iteration.

Unsafeguarded Anderson steps converge to the nearest root, attracting or not. Here, with the
residual `r = f(z) - z` and the extrapolated step `d`:

1. `d` is taken only if `<d, r> > 0`, and if it would let an unstable mode grow, as Picard steps do.
   Otherwise the step is along `r`.
2. `|d|` is at most `radius |r|`. The radius doubles when it binds. If the residual doubles or is
   not finite, the step is rejected, the history is cleared and the radius is quartered.
3. A residual that grows in a steady direction shows a saddle, on whose wrong side the earlier steps
   may have ended. The sample is reported as unstable, so that `Auto` can undo them.

The steps run in blocks, between two checks of the solver loop. Each block starts a new history.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from silva_jax.solvers import loops
from silva_jax.solvers.compaction import map_active_samples
from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.methods import mixing
from silva_jax.solvers.methods.secant import LimitedMemoryMethod
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerSample,
    Space,
    State,
    add,
    safe_divide,
    safe_sqrt,
    select_samples,
    subtract,
)
from silva_jax.solvers.staging import StagedTransition
from silva_jax.solvers.staging.mixed_precision import MAX_RESIDUAL_REDUCTION

_INITIAL_RADIUS = 2.0
_MAX_RELATIVE_STEP = 0.05
# Below this radius a step is accepted whatever the residual, which may be discontinuous.
_MIN_RADIUS = 1e-4
# Above this radius, the rounding error of bfloat16 products would swamp a slow mode's residual.
_MAX_LOW_PRECISION_RADIUS = 32
_MAX_BLOCK_STEPS = 50
# Within the tolerance, a block ends after this many steps without progress.
_MAX_IDLE_STEPS = 8
# A sample is unstable when its residual has grown by this factor, in a steady direction.
_MIN_UNSTABLE_GROWTH = 1.03
# The method is too slow if it needs more steps than this in which the residual does not grow.
_MAX_CONTRACTING_STEPS = 150


class _AndersonState(NamedTuple):
    radius: PerSample
    contracting_steps: Int[Array, "*samples"]
    growth: PerSample


class _BlockStart(NamedTuple):
    """The fields of `EvaluatedIterate`. Residuals and norms in a block are divided by `unit`."""

    z: State
    residual: State
    unit: PerSample
    value_norm: PerSample
    tolerance_norm: PerSample
    target_norm: PerSample
    rounding_norm: PerSample
    is_active: Mask
    state: _AndersonState


class _BlockEnd(NamedTuple):
    z: State
    state: _AndersonState
    amplification: PerSample
    evaluations: Int[Array, "*samples"]


class _Point(NamedTuple):
    z: State
    residual: State
    norm: PerSample


class _Trial(NamedTuple):
    """The end of a step that is not yet evaluated. `ratio` is its length over the residual's."""

    z: State
    mode_steps: mixing.PerMode
    ratio: PerSample


class _Progress(NamedTuple):
    """`idle_steps` have passed since the residual's norm halved, to `record_norm`."""

    amplification: PerSample
    record_norm: PerSample
    idle_steps: Int[Array, "*samples"]
    is_converged: Mask
    is_active: Mask


class _Carry(NamedTuple):
    num_steps: Count
    accepted: _Point
    trial: _Trial
    history: mixing.MixingHistory
    state: _AndersonState
    progress: _Progress


class StableAnderson(LimitedMemoryMethod):
    """The second method of `Auto`."""

    name = "anderson"

    def init_state(self, problem: Problem) -> _AndersonState:
        return _AndersonState(*map(problem.fill_samples, (_INITIAL_RADIUS, 0, 1.0)))

    def propose_step(
        self, problem: Problem, iterate: EvaluatedIterate, state: _AndersonState
    ) -> StepProposal:
        # A linear problem has no root to select, so GMRES takes over after one full block.
        step_limit = _MAX_BLOCK_STEPS if problem.is_linear else _MAX_CONTRACTING_STEPS
        is_aborted = state.contracting_steps >= step_limit - 1
        is_aborted |= iterate.is_stagnated | iterate.is_diverged
        is_active, unit = iterate.is_active & ~is_aborted, lax.stop_gradient(iterate.norm)
        start = _BlockStart(
            iterate.z,
            iterate.space.divide_by_scale(iterate.residual, unit),
            unit,
            safe_divide(iterate.value_norm, unit),
            safe_divide(iterate.tolerance_norm, unit),
            safe_divide(iterate.target_norm, unit),
            safe_divide(iterate.rounding_norm, unit),
            is_active,
            state,
        )
        max_steps = jnp.minimum(iterate.max_steps_until_check, _MAX_BLOCK_STEPS)

        def run_chunk(transition: StagedTransition, space: Space, start: _BlockStart) -> _BlockEnd:
            anchor = iterate.approximate_transition and transition.reduce_precision(start.z)
            transitions = transition.apply_rewrites(start.z), anchor and anchor(start.z)[1]
            return self._run_block(problem, transitions, space, start, max_steps)

        if compaction := problem.acceleration and problem.acceleration.compaction:
            # Samples that are predicted to need a similar number of steps share a chunk.
            rate = jnp.clip(iterate.spectrum.radius, 0.1, 0.99)
            num_steps = jnp.log(jnp.clip(start.target_norm, 1e-30, 0.5)) / jnp.log(rate)
            end = _BlockEnd(iterate.z, state, jnp.zeros_like(unit), problem.fill_samples(0))
            end = map_active_samples(
                compaction, run_chunk, iterate.space, is_active, num_steps, start, end
            )
        else:
            transitions = problem.transition, iterate.approximate_transition
            end = self._run_block(problem, transitions, iterate.space, start, max_steps)
        mean_evaluations = jnp.sum(end.evaluations) / jnp.maximum(end.evaluations.size, 1)
        return StepProposal(
            end.z,
            end.state,
            is_aborted,
            num_steps=jnp.max(end.evaluations, initial=0) + 1,
            evaluations=jnp.ceil(mean_evaluations).astype(jnp.int32),
            amplification=end.amplification,
            is_unstable=end.state.growth >= _MIN_UNSTABLE_GROWTH,
        )

    def _run_block(
        self,
        problem: Problem,
        transitions: tuple[Callable, Callable | None],
        space: Space,
        start: _BlockStart,
        max_steps: Count,
    ) -> _BlockEnd:
        """`transitions` are the exact one, and a low-precision one if there is any."""
        transition, approximate_transition = transitions
        if approximate_transition and problem.acceleration:
            radius, contracting_steps, _ = start.state
            is_slow = (radius > _MAX_LOW_PRECISION_RADIUS) | (contracting_steps > _MAX_BLOCK_STEPS)
            is_exact = jnp.any(start.is_active & is_slow)
            min_norm = jnp.where(is_exact, 0, 1 / MAX_RESIDUAL_REDUCTION)
            start = start._replace(
                tolerance_norm=jnp.maximum(start.tolerance_norm, min_norm),
                target_norm=jnp.maximum(start.target_norm, min_norm),
            )
            transition = functools.partial(
                loops.choose_branch, is_exact, transition, approximate_transition
            )

        ones, ratio = jnp.ones_like(start.unit), jnp.minimum(start.state.radius, self.alpha)
        history = mixing.init_history(start.z, 0 * ones, self.history, not problem.has_unique_root)
        first_z = add(start.z, space.scale(ratio * start.unit, start.residual))
        counts = jnp.zeros_like(start.state.contracting_steps)
        carry = _Carry(
            jnp.int32(0),
            _Point(start.z, start.residual, ones),
            _Trial(first_z, history.mode_value_changes[0] + ratio, ratio),
            history,
            start.state,
            _Progress(ones, ones, counts, ~start.is_active, start.is_active),
        )
        carry = problem.run_inner_loop(
            lambda carry: jnp.any(carry.progress.is_active) & (carry.num_steps + 1 < max_steps),
            lambda carry: self._take_step(problem, transition, space, start, carry),
            carry,
            _MAX_BLOCK_STEPS,
        )
        # The check that follows evaluates the last trial, and cannot reject it.
        is_safe = start.is_active & (carry.progress.is_converged | (carry.num_steps == 0))
        z = space.where(is_safe, carry.trial.z, carry.accepted.z)
        return _BlockEnd(z, carry.state, carry.progress.amplification, counts + carry.num_steps)

    def _take_step(
        self, problem: Problem, transition: Callable, space: Space, start: _BlockStart, old: _Carry
    ) -> _Carry:
        """Evaluate the trial, accept or reject it, and propose the next."""
        previous, is_active = old.accepted, old.progress.is_active
        point, is_accepted = _evaluate_trial(problem, transition, space, start, old)
        change = space.divide_by_scale(subtract(point.z, previous.z), start.unit)
        history = mixing.add_secant(
            space,
            old.history,
            old.num_steps,
            mixing.Step(change, old.trial.mode_steps),
            (previous.residual, point.residual),
            self.alpha,
            8 * start.rounding_norm,
            is_accepted,
        )
        # By the law of cosines, the two residuals point the same way.
        overlap = point.norm**2 + previous.norm**2 - history.change_norm**2
        is_steady = is_accepted & (overlap > 2 * 0.99 * point.norm * previous.norm)
        radius = jnp.where(is_accepted, old.state.radius, old.trial.ratio / 4)
        trial = self._propose_trial(problem, space, start, point, history, radius, is_steady)
        trial = trial._replace(z=space.where(is_active, trial.z, old.trial.z))

        is_measured = is_steady & (previous.norm > 30 * start.rounding_norm)
        growth = jnp.where(is_measured, safe_divide(point.norm, previous.norm), 1)
        state = _AndersonState(
            jnp.where(is_accepted & (trial.ratio >= radius), 2 * radius, radius),
            jnp.maximum(old.state.contracting_steps + jnp.where(growth > 1, -4, 1), 0),
            jnp.clip(lax.stop_gradient(growth) * old.state.growth, 1, 2),
        )
        state = select_samples(is_active, state, old.state)
        progress = _update_progress(start, old, point.norm, history.change_norm, state, is_accepted)
        return _Carry(old.num_steps + 1, point, trial, history, state, progress)

    def _propose_trial(
        self,
        problem: Problem,
        space: Space,
        start: _BlockStart,
        point: _Point,
        history: mixing.MixingHistory,
        radius: PerSample,
        is_steady: Mask,
    ) -> _Trial:
        step = mixing.extrapolate(space, history, point.residual, point.norm, self.alpha)
        ratio = safe_divide(safe_sqrt(space.dot(step.state, step.state)), point.norm)
        is_refused = ~jnp.isfinite(ratio)
        if not problem.has_unique_root:
            is_refused |= jnp.any(step.modes <= 0, 0)
            is_refused |= ~(space.dot(step.state, point.residual) > 0)
        uses_step = ~is_refused & ~history.is_empty
        # While the residual keeps its direction, one long step equals many Picard steps.
        ratio = jnp.where(uses_step, ratio, jnp.where(is_steady, radius, self.alpha))

        z_norm = start.value_norm
        if not problem.has_unique_root:
            scaled_z = space.divide_by_scale(point.z, start.unit * start.value_norm)
            z_norm *= safe_sqrt(space.dot(scaled_z, scaled_z))
        relative_radius = _MAX_RELATIVE_STEP * safe_divide(z_norm, point.norm)
        max_ratio = jnp.minimum(radius, jnp.maximum(relative_radius, _INITIAL_RADIUS))
        bounded = jnp.where(uses_step & problem.is_linear, ratio, jnp.minimum(ratio, max_ratio))
        factor = jnp.where(uses_step, safe_divide(bounded, ratio), bounded)
        uses_step, factor = loops.prevent_fusion((uses_step, factor))
        direction = space.where(uses_step, step.state, point.residual)
        z = add(point.z, space.scale(factor * start.unit, direction))
        return _Trial(z, factor * jnp.where(uses_step, step.modes, 1), bounded)


def _evaluate_trial(
    problem: Problem, transition: Callable, space: Space, start: _BlockStart, carry: _Carry
) -> tuple[_Point, Mask]:
    """The last accepted point, and whether that is the trial."""
    trial, previous = carry.trial, carry.accepted
    residual = space.divide_by_scale(subtract(transition(trial.z), trial.z), start.unit)
    norm = safe_sqrt(space.dot(residual, residual))
    # A long step along a slow mode amplifies the rounding error in the fast ones.
    is_bounded = norm <= 2 * jnp.maximum(previous.norm, 100 * start.rounding_norm)
    is_bounded |= (trial.ratio < _MIN_RADIUS) | problem.is_linear
    is_accepted = loops.prevent_fusion(carry.progress.is_active & jnp.isfinite(norm) & is_bounded)
    z, residual = space.where(is_accepted, (trial.z, residual), previous[:2])
    return _Point(z, residual, jnp.where(is_accepted, norm, previous.norm)), is_accepted


def _update_progress(
    start: _BlockStart,
    old: _Carry,
    norm: PerSample,
    change_norm: PerSample,
    state: _AndersonState,
    is_accepted: Mask,
) -> _Progress:
    """Predict the outcome of the next check, and stop the samples that need it."""
    previous, length = old.progress, old.trial.ratio * old.accepted.norm
    sample = jnp.maximum(safe_divide(length, jnp.maximum(change_norm, old.accepted.norm / 3)), 1)
    # The Jacobian varies with `z`, so earlier samples expire as the iterate moves.
    retention = 1 - jnp.minimum(10 * safe_divide(length, start.value_norm), 1)
    amplification = jnp.maximum(retention * previous.amplification, sample)
    amplification = jnp.where(is_accepted, amplification, previous.amplification)
    target_norm = jnp.maximum(start.tolerance_norm / amplification, 8 * start.rounding_norm)
    is_converged = norm <= jnp.minimum(target_norm, start.target_norm)

    is_record = norm < previous.record_norm / 2
    idle_steps = jnp.where(
        is_record | (state.radius > old.state.radius), 0, previous.idle_steps + 1
    )
    is_idle = (idle_steps >= _MAX_IDLE_STEPS) & (norm <= start.tolerance_norm)
    is_unstable = state.growth >= _MIN_UNSTABLE_GROWTH
    is_unstable &= start.state.growth < _MIN_UNSTABLE_GROWTH
    # The error estimate has to see the peak of a growing residual.
    is_active = previous.is_active & ~is_converged & ~is_idle & ~is_unstable & (norm <= 10)
    record_norm = jnp.where(is_record, norm, previous.record_norm)
    return _Progress(amplification, record_norm, idle_steps, is_converged, is_active)
