"""The one solver loop, which drives a method through optimistix's solver interface."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import lax

from silva_jax.solvers import loops
from silva_jax.solvers.loop_state import build_result, get_final_iterate
from silva_jax.solvers.method import Method, SolverState
from silva_jax.solvers.planning import plan_acceleration
from silva_jax.solvers.problem import Problem, SpectrumEstimate
from silva_jax.solvers.result import SolverResult
from silva_jax.solvers.space import PerSample, State


class IterationOutput(NamedTuple):
    """A result, with the estimates and the method's state that its derivative can reuse."""

    result: SolverResult
    spectrum: SpectrumEstimate
    amplification: PerSample
    method_state: Any


@loops.allow_promotion()
def iterate(problem: Problem, method: Method) -> IterationOutput:
    """Run `method` until no sample is active or the step limit is reached."""
    fn, options = None, {"problem": problem}
    tags: frozenset[object] = frozenset()

    def cond_fun(carry: tuple[State, SolverState]) -> jax.Array:
        return ~method.terminate(fn, carry[0], None, options, carry[1], tags)[0]

    def body_fun(carry: tuple[State, SolverState]) -> tuple[State, SolverState]:
        return method.step(fn, carry[0], None, options, carry[1], tags)[:2]

    carry = problem.z0, method.init(fn, problem.z0, None, options, None, None, tags)
    loop = loops.differentiable_loop if problem.unrolled else loops.while_loop
    z, (loop_state, method_state, _) = loop(cond_fun, body_fun, carry, problem.max_iter + 1)
    result = build_result(problem, get_final_iterate(z, loop_state), loop_state, method.name)
    stats = loop_state.stats
    return IterationOutput(result, stats.spectrum, stats.amplification.max(0), method_state)


def iterate_undifferentiated(problem: Problem, method: Method) -> IterationOutput:
    """`iterate`, with the optimizations that are valid when the steps need no derivative."""
    transition, z0 = lax.stop_gradient((problem.transition, problem.z0))
    # The iterates that `indexing` returns have to be the exact ones.
    may_approximate = method.skips_residual_checks and not problem.indexing
    if method.skips_residual_checks and problem.known.needs_fallback:
        problem = plan_acceleration(dataclasses.replace(problem, transition=transition, z0=z0))
    problem = dataclasses.replace(
        problem,
        transition=transition.apply_rewrites(z0),
        z0=z0,
        anchor_transition=transition.reduce_precision(z0) if may_approximate else None,
    )
    return iterate(problem, method)
