"""The default method, which returns the limit of Picard iteration whenever there is one.

Each sample passes through up to three methods, and stops in the first that converges.

1. `PicardBlocks`: Picard iteration, with momentum if the spectrum is real.
2. `StableAnderson`, if that is slow, oscillates or diverges, or as soon as its bookkeeping costs
   less than the evaluations that it saves (see `planning`). If it meets a saddle, its steps are
   undone, and Picard steps pass the saddle.
3. Newton-Krylov, if that is still slow or diverges too. It converges to any root.

A linear problem has one root. Its last method is GMRES, and it takes Anderson steps only to save
evaluations.
"""

from typing import NamedTuple

from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.method import Method
from silva_jax.solvers.methods.blocks import BlockState, PicardBlocks, resume_blocks
from silva_jax.solvers.methods.fallback import (
    FallbackState,
    init_fallback_state,
    propose_fallback_step,
)
from silva_jax.solvers.methods.krylov import GMRESThenPicard
from silva_jax.solvers.methods.newton import FiniteDifferenceNewtonKrylov
from silva_jax.solvers.methods.safeguard import SafeguardState
from silva_jax.solvers.methods.secant import LimitedMemoryMethod
from silva_jax.solvers.methods.stable_anderson import StableAnderson
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import Mask, PerLeaf, Space

_PICARD_INDEX, _ANDERSON_INDEX = 0, 1


class _AutoState(NamedTuple):
    blocks: BlockState
    fallback: FallbackState | None


class Auto(LimitedMemoryMethod):
    """Picard iteration with momentum, then safeguarded Anderson, then Newton-Krylov.

    If Picard iteration from the initial state converges, this returns the same root.
    """

    name = "auto"
    skips_residual_checks = True

    def returns_last_iterate(self, problem: Problem) -> bool:
        return problem.known.is_fast_contraction and not problem.is_budgeted

    def init_state(self, problem: Problem) -> _AutoState:
        methods = self._get_fallback_methods(problem)
        fallback = init_fallback_state(problem, methods) if methods else None
        return _AutoState(PicardBlocks(alpha=self.alpha).init_state(problem), fallback)

    def accepts_iterate(
        self, space: Space, residual_norms: PerLeaf, value_norms: PerLeaf, state: _AutoState
    ) -> Mask:
        last_state = state.fallback and state.fallback.method_states[-1]
        if not isinstance(last_state, SafeguardState):
            return super().accepts_iterate(space, residual_norms, value_norms, state)
        # Until Newton's method has taken a step, its state accepts every finite iterate.
        newton = FiniteDifferenceNewtonKrylov()
        return newton.accepts_iterate(space, residual_norms, value_norms, last_state)

    def propose_step(
        self, problem: Problem, iterate: EvaluatedIterate, state: _AutoState
    ) -> StepProposal:
        picard, (old_blocks, fallback) = PicardBlocks(alpha=self.alpha), state
        if fallback is None:
            proposal = picard.propose_step(problem, iterate, old_blocks)
            return proposal._replace(state=_AutoState(proposal.state, None))

        is_picard = iterate.is_active & (fallback.method_index == _PICARD_INDEX)
        proposal = picard.propose_step(problem, iterate._replace(is_active=is_picard), old_blocks)
        blocks, methods = proposal.state, self._get_fallback_methods(problem)
        proposal = propose_fallback_step(
            problem, methods, iterate, proposal, old_blocks.block, fallback
        )
        if not problem.is_linear:
            # The block keeps the iterate at which Anderson steps began, or Newton's last accepted.
            old_index, index = fallback.method_index, proposal.state.method_index
            is_kept = (old_index == _ANDERSON_INDEX) & (index <= _ANDERSON_INDEX)
            is_kept |= ~iterate.is_accepted
            z, residual = iterate.space.where(is_kept, old_blocks.block[:2], blocks.block[:2])
            blocks = blocks._replace(
                block=blocks.block._replace(start_z=z, start_residual=residual)
            )
            blocks = resume_blocks(blocks, proposal.is_restarted & (index == _PICARD_INDEX))
        return proposal._replace(state=_AutoState(blocks, proposal.state))

    def _get_fallback_methods(self, problem: Problem) -> tuple[Method, ...]:
        if not problem.known.needs_fallback:
            return ()
        anderson = StableAnderson(alpha=self.alpha, history=self.history)
        if not problem.is_linear:
            return anderson, FiniteDifferenceNewtonKrylov()
        return (anderson, GMRESThenPicard()) if problem.acceleration else (GMRESThenPicard(),)
