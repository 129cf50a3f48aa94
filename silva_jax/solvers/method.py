"""The base class of the fixed-point methods, which implements optimistix's solver interface."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx

from silva_jax.solvers.loop_state import (
    EvaluatedIterate,
    LoopState,
    StepProposal,
    apply_step,
    build_result,
    get_final_iterate,
    init_loop_state,
)
from silva_jax.solvers.measurement import evaluate_iterate
from silva_jax.solvers.problem import Problem, make_tolerance
from silva_jax.solvers.space import Mask, PerLeaf, Space, State
from silva_jax.solvers.staging import stage


class SolverState(NamedTuple):
    """The state that passes between `init`, `step` and `terminate`.

    Attributes:
        z0: The initial state, if `options` holds no `Problem`.
    """

    loop_state: LoopState
    method_state: Any
    z0: State = None


class Method(optx.AbstractFixedPointSolver):
    """A fixed-point method. A subclass supplies `init_state` and `propose_step`.

    It stops when the residual and the estimated error of every leaf are at most
    `atol + rtol |f(z)|`. `rtol=None` selects the default of each leaf's dtype.

    `solve_equilibrium` passes a `Problem` in `options`.
    """

    rtol: float | None = None  # type: ignore[assignment]
    atol: float = 0.0
    norm: Callable = eqx.field(default=optx.two_norm, static=True, kw_only=True)
    name: ClassVar[str]
    # Whether the method takes several steps between two residual checks.
    skips_residual_checks: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if self.norm is not optx.two_norm:
            raise ValueError("These methods measure in the Euclidean norm; leave out norm.")
        if not (self.atol >= 0 and (self.rtol is None or self.rtol >= 0)):
            raise ValueError(f"Tolerances must be 0 or more, got {self.rtol=} and {self.atol=}.")

    @abc.abstractmethod
    def init_state(self, problem: Problem) -> Any:
        """The method's own initial state."""

    @abc.abstractmethod
    def propose_step(self, problem: Problem, iterate: EvaluatedIterate, state: Any) -> StepProposal:
        """Choose the next iterate. The proposal for an inactive sample is discarded."""

    def accepts_iterate(
        self, space: Space, residual_norms: PerLeaf, value_norms: PerLeaf, state: Any
    ) -> Mask:
        """Whether to accept an iterate with these norms. The error estimate skips the others."""
        return jnp.isfinite(residual_norms).all(0)

    def returns_last_iterate(self, problem: Problem) -> bool:
        """Whether an unconverged solve returns its last iterate instead of its best."""
        return False

    def init(self, fn, y, args, options, f_struct, aux_struct, tags):  # type: ignore[no-untyped-def]
        problem = options.get("problem") or self._build_problem(fn, y, args)
        z0 = None if "problem" in options else y
        return SolverState(init_loop_state(problem, self), self.init_state(problem), z0)

    def step(self, fn, y, args, options, state, tags):  # type: ignore[no-untyped-def]
        problem = options.get("problem") or self._build_problem(fn, state.z0, args)
        iterate, loop_state = evaluate_iterate(
            problem, self, y, state.loop_state, state.method_state
        )
        proposal = self.propose_step(problem, iterate, state.method_state)
        y, loop_state = apply_step(problem, iterate, proposal, loop_state)
        aux = None if "problem" in options else fn(y, args)[1]
        return y, SolverState(loop_state, proposal.state, state.z0), aux

    def terminate(self, fn, y, args, options, state, tags):  # type: ignore[no-untyped-def]
        is_finished, results = ~state.loop_state.any_active, optx.RESULTS
        if "problem" in options:
            return is_finished, results.successful  # `build_result` gives each sample's status.
        result = build_result(
            self._build_problem(fn, state.z0, args), y, state.loop_state, self.name
        )
        has_failed = is_finished & ~result.converged
        return is_finished, results.where(
            has_failed, results.nonlinear_divergence, results.successful
        )

    def postprocess(self, fn, y, aux, args, options, state, tags, result):  # type: ignore[no-untyped-def]
        return (
            get_final_iterate(y, state.loop_state),
            aux,
            {"evaluations": state.loop_state.stats.evaluations},
        )

    def _build_problem(self, fn: Callable, z0: State, args: Any) -> Problem:
        transition, z0 = stage(lambda z: fn(z, args)[0], z0)
        tolerance, max_iter = make_tolerance(z0, self.rtol, self.atol), 2**30
        # Optimistix enforces its own `max_steps`, and may differentiate the steps.
        options = {"unrolled": True, "records_residuals": False}
        return Problem(transition, z0, Space(), tolerance, max_iter, max_iter, **options)  # type: ignore[arg-type]
