"""Pass each sample through a sequence of methods, within the one solver loop.

Method 0 has already proposed its step. A later one runs only when the earlier ones have no sample
to move, in a conditional, so a solve that needs no fallback never touches its buffers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from silva_jax.solvers import loops
from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.method import Method
from silva_jax.solvers.methods.momentum import Block
from silva_jax.solvers.methods.safeguard import SafeguardState
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import Count, Mask, PerSample, State, select_samples


class FallbackState(NamedTuple):
    """Each sample's position in the sequence.

    Attributes:
        is_new: The samples that have not yet taken a step of their method.
        has_diverged: The samples that have been restarted for that reason.
        method_states: One for each method after the first. They hold no copy of `z`.
    """

    method_index: Int[Array, "*samples"]
    is_new: Mask
    has_diverged: Mask
    method_states: tuple[Any, ...]


class _Step(NamedTuple):
    """The fields of `StepProposal`, and whether a method has moved any sample."""

    z: State
    state: FallbackState
    num_steps: Count
    evaluations: Count
    amplification: PerSample
    is_restarted: Mask
    has_moved: Bool[Array, ""]


def init_fallback_state(problem: Problem, methods: Sequence[Method]) -> FallbackState:
    states = tuple(_replace_previous(x.init_state(problem), None, None) for x in methods)
    false = problem.fill_samples(False)
    return FallbackState(problem.fill_samples(0), false, false, states)


def propose_fallback_step(
    problem: Problem,
    methods: Sequence[Method],
    iterate: EvaluatedIterate,
    first_proposal: StepProposal,
    block: Block,
    state: FallbackState,
) -> StepProposal:
    """Continue the samples that `first_proposal` aborts, or that left method 0 earlier.

    `block` starts at the iterate to which a method returns if it rejects a later one.
    """
    is_first = iterate.is_active & (state.method_index == 0)
    is_leaving = is_first & first_proposal.is_aborted
    # A sample that was never finite has non-finite inputs, which no method can repair.
    is_invalid = (iterate.num_steps == 0) & ~jnp.isfinite(iterate.norm)
    method_index = jnp.where(is_invalid, len(methods) + 1, state.method_index + is_leaving)
    iterate = iterate._replace(spectrum=first_proposal.spectrum or iterate.spectrum)

    def run_methods_from(index: int, step: _Step) -> _Step:
        def run_methods(step: _Step) -> _Step:
            step = _run_method(problem, methods[index - 1], index, iterate, block, step)
            return step if index == len(methods) else run_methods_from(index + 1, step)

        indices = step.state.method_index
        is_waiting = iterate.is_active & (index <= indices) & (indices <= len(methods))
        return loops.update_if_any(jnp.any(is_waiting) & ~step.has_moved, run_methods, step)

    step = _Step(
        first_proposal.z,
        state._replace(method_index=method_index, is_new=state.is_new | is_leaving),
        jnp.int32(first_proposal.num_steps),
        jnp.int32(first_proposal.evaluations),
        problem.fill_samples(0.0),
        problem.fill_samples(False),
        jnp.any(is_first & ~is_leaving),
    )
    step = run_methods_from(1, step)
    return first_proposal._replace(
        z=step.z,
        state=step.state,
        is_aborted=step.state.method_index > len(methods),
        num_steps=step.num_steps,
        evaluations=step.evaluations,
        amplification=step.amplification,
        is_switching=step.state.is_new | (step.state.method_index != state.method_index),
        is_restarted=step.is_restarted,
    )


def _run_method(
    problem: Problem,
    method: Method,
    index: int,
    iterate: EvaluatedIterate,
    block: Block,
    step: _Step,
) -> _Step:
    space, (method_index, is_new, has_diverged, states) = iterate.space, step.state
    is_selected = iterate.is_active & (method_index == index) & ~step.has_moved
    # A sample that has diverged returns to `z0`, or if linear, to its best iterate.
    is_restarted, restart_z = is_selected & is_new & iterate.is_diverged, problem.z0
    if problem.is_linear and iterate.best_z is not None:
        is_restarted, restart_z = is_selected & is_new & iterate.exceeds_best, iterate.best_z
    # The others wait for one evaluation, so that all share the next block.
    is_stepping = is_selected & ~jnp.any(is_restarted)

    old_state = states[index - 1]
    proposal = method.propose_step(
        problem,
        iterate._replace(is_active=is_stepping, is_stagnated=iterate.is_stagnated & ~is_new),
        _replace_previous(old_state, block.start_z, block.start_residual),
    )
    state = select_samples(is_stepping, _replace_previous(proposal.state, None, None), old_state)
    is_leaving = is_stepping & proposal.is_aborted
    is_moving = loops.mark_saveable(is_stepping & ~is_leaving)
    z = space.where(is_moving, proposal.z, space.where(is_restarted, restart_z, step.z))
    is_new = jnp.where(is_stepping, is_leaving, is_new & ~is_restarted)
    method_index, has_diverged = method_index + is_leaving, has_diverged | is_restarted

    if proposal.is_unstable is not None and not problem.has_unique_root:
        # Only Picard steps show on which side of a saddle Picard iteration passes.
        is_rewound = is_moving & proposal.is_unstable & ~has_diverged
        is_rewound &= iterate.num_steps < problem.step_limit // 4
        z, is_restarted = space.where(is_rewound, block.start_z, z), is_restarted | is_rewound
        method_index = jnp.where(is_rewound, 0, method_index)
        state = select_samples(is_rewound, method.init_state(problem), state)

    states = *states[: index - 1], state, *states[index:]
    has_moved = jnp.any(is_moving | is_restarted)
    amplification = 1 if proposal.amplification is None else proposal.amplification
    return _Step(
        z,
        FallbackState(method_index, is_new, has_diverged, states),
        jnp.where(has_moved, proposal.num_steps, step.num_steps).astype(jnp.int32),
        step.evaluations + proposal.evaluations,
        jnp.where(is_moving, amplification, step.amplification),
        step.is_restarted | is_restarted,
        step.has_moved | has_moved,
    )


def _replace_previous(state: Any, z: State, residual: State) -> Any:
    """Newton's method keeps its last accepted iterate in the first method's block."""
    if not isinstance(state, SafeguardState):
        return state
    return state._replace(previous=state.previous._replace(z=z, residual=residual))
