"""The globalization that the named Anderson, Broyden and Newton methods share."""

import abc
import functools
import operator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.method import Method
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import Count, Mask, PerLeaf, PerSample, Space, State, add, make_zeros

_MAX_BACKTRACKING_STEPS = 8
# In periods of `stagnation_iters` steps without progress, those in which the method extrapolates.
# It takes damped Picard steps in the others, and aborts after the last.
_EXTRAPOLATING_PERIODS = (0, 2, 7, 18, 39)


class AcceptedIterate(NamedTuple):
    """The point to which a rejected step returns."""

    z: State
    residual: State
    norm: PerSample
    leaf_norms: PerLeaf

    def update_norm(self, space: Space) -> "AcceptedIterate":
        """The leaf weights may have changed since the point was accepted."""
        return self._replace(norm=space.combine_leaf_norms(self.leaf_norms))

    def select(self, iterate: EvaluatedIterate, is_accepted: Mask) -> "AcceptedIterate":
        """`iterate` where it is accepted, and this point elsewhere."""
        z, residual = iterate.space.where(is_accepted, (iterate.z, iterate.residual), self[:2])
        leaf_norms = jnp.where(is_accepted, iterate.leaf_norms, self.leaf_norms)
        return AcceptedIterate(
            z, residual, iterate.space.combine_leaf_norms(leaf_norms), leaf_norms
        )


def init_accepted_iterate(problem: Problem) -> AcceptedIterate:
    leaf_norms = problem.fill_leaves(0.0)
    return AcceptedIterate(problem.z0, make_zeros(problem.z0), leaf_norms[0], leaf_norms)


class SafeguardState(NamedTuple):
    """The last accepted point, and the progress since.

    Attributes:
        damping: The length of a Picard step, which shrinks while the residual changes direction.
        stagnant_steps: Accepted steps since `min_norm` last decreased.
        backtracking_steps: Consecutive rejected steps. A Picard step follows too many.
        is_picard_step: Whether the last step was one, and so may increase the residual.
    """

    previous: AcceptedIterate
    min_norm: PerSample
    damping: PerSample
    stagnant_steps: Int[Array, "*samples"]
    backtracking_steps: Int[Array, "*samples"]
    is_picard_step: Mask
    jacobian_approximation: Any


class SafeguardedMethod(Method):
    """Halves a step that increases the residual, and takes damped Picard steps on stagnation.

    Extrapolation can stop at a local minimum of the residual. Damped steps follow the flow
    `dz/dt = f(z) - z`, which leaves it.
    """

    # The factor by which an accepted step may increase the residual.
    max_residual_growth: ClassVar[float] = 100.0
    # Steps without progress before the first Picard steps.
    stagnation_iters: ClassVar[int] = 25

    @abc.abstractmethod
    def init_jacobian_approximation(self, problem: Problem) -> Any: ...

    @abc.abstractmethod
    def extrapolate(
        self,
        problem: Problem,
        iterate: EvaluatedIterate,
        previous: AcceptedIterate,
        update_mask: Mask,
        jacobian_approximation: Any,
        /,
    ) -> tuple[State, Any, Count | int]:
        """The proposed iterate, the updated approximation and the evaluation count.

        `update_mask` marks the samples for which the change since `previous` is a valid secant.
        """

    def init_state(self, problem: Problem) -> SafeguardState:
        count = problem.fill_samples(0)
        return SafeguardState(
            init_accepted_iterate(problem),
            problem.fill_samples(jnp.inf),
            problem.fill_samples(0.5),
            count,
            count,
            problem.fill_samples(True),
            self.init_jacobian_approximation(problem),
        )

    def accepts_iterate(
        self, space: Space, residual_norms: PerLeaf, value_norms: PerLeaf, state: SafeguardState
    ) -> Mask:
        norm = space.combine_leaf_norms(residual_norms)
        is_bounded = norm <= self.max_residual_growth * state.previous.update_norm(space).norm
        return jnp.isfinite(norm) & (is_bounded | state.is_picard_step)

    def propose_step(
        self, problem: Problem, iterate: EvaluatedIterate, state: SafeguardState
    ) -> StepProposal:
        space, previous = iterate.space, state.previous.update_norm(iterate.space)
        is_accepted, has_previous = iterate.is_accepted, jnp.isfinite(state.min_norm)
        is_backtracking = ~is_accepted & (state.backtracking_steps < _MAX_BACKTRACKING_STEPS)
        is_improved = iterate.norm < 0.99 * state.min_norm
        stagnant_steps = jnp.where(is_improved, 0, state.stagnant_steps + ~is_backtracking)

        overlap = space.dot(
            space.divide_by_scale(iterate.residual, iterate.norm), previous.residual
        )
        is_steady = overlap > previous.norm * jnp.where(iterate.norm > previous.norm, 0.97, 0)
        damping = jnp.clip(state.damping * jnp.where(is_steady, 1.05, 0.6), 1e-3, 1)
        damping = jnp.where(state.is_picard_step, damping, state.damping)

        # A rejected iterate may hold NaN, which must stay out of the Jacobian approximation.
        accepted = previous.select(iterate, is_accepted)
        is_extrapolating = (
            iterate.is_active & is_accepted & ~self._uses_picard_steps(stagnant_steps)
        )
        extrapolated_z, jacobian_approximation, evaluations = self.extrapolate(
            problem,
            iterate._replace(**accepted._asdict(), is_active=is_extrapolating),
            previous,
            iterate.is_active & is_accepted & has_previous,
            state.jacobian_approximation,
        )
        picard_z = add(accepted.z, space.scale(damping, accepted.residual))
        backtracked_z = jax.tree.map(lambda a, b: (a + b) / 2, iterate.z, previous.z)
        z = space.where(is_backtracking, backtracked_z, picard_z)

        is_aborted = ~is_accepted & (~has_previous | (state.is_picard_step & ~is_backtracking))
        # Within the tolerance, only the convergence test can tell a drift from rounding error.
        is_stagnated = stagnant_steps // self.stagnation_iters > _EXTRAPOLATING_PERIODS[-1]
        is_aborted |= is_stagnated & ~iterate.is_within_tolerance
        state = SafeguardState(
            accepted,
            jnp.where(is_improved, iterate.norm, state.min_norm),
            damping,
            stagnant_steps,
            jnp.where(is_backtracking, state.backtracking_steps + 1, 0),
            jnp.where(is_backtracking, state.is_picard_step, ~is_extrapolating),
            jacobian_approximation,
        )
        z = space.where(is_extrapolating, extrapolated_z, z)
        return StepProposal(z, state, is_aborted, evaluations=evaluations)

    def _uses_picard_steps(self, stagnant_steps: Array) -> Mask:
        period = stagnant_steps // self.stagnation_iters
        return functools.reduce(operator.and_, (period != p for p in _EXTRAPOLATING_PERIODS))
