"""Optimistix's and lineax's solvers, driven by the one loop and its convergence test."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jaxtyping import Array, Float

from silva_jax.solvers import loops
from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.method import Method
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import Mask, PerSample, State, add, make_zeros, subtract


class _ExternalMethod(Method):
    solver: Any = eqx.field(kw_only=True)

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.solver).__name__


class OptimistixMethod(_ExternalMethod):
    """Any optimistix root finder or fixed-point solver."""

    def init_state(self, problem: Problem) -> Any:
        return eqx.filter(self._init_solver(problem), eqx.is_array)

    def propose_step(self, problem: Problem, iterate: EvaluatedIterate, state: Any) -> StepProposal:
        is_finite = jnp.isfinite(iterate.norm)
        function = self._build_function(problem, is_finite)
        static = eqx.filter(self._init_solver(problem), eqx.is_array, inverse=True)
        y = _to_real(problem.space.where(is_finite, iterate.z, make_zeros(iterate.z)))
        y, state, _ = self.solver.step(
            function, y, None, {}, eqx.combine(state, static), frozenset()
        )
        _, result = self.solver.terminate(function, y, None, {}, state, frozenset())
        z = _from_real(y, iterate.z)
        # An inexact inner solve can still give a useful step, so only a zero step ends the solve.
        is_unchanged = problem.space.compute_scale_factors(subtract(z, iterate.z)).max(0) == 0
        is_aborted = ~is_finite | (is_unchanged & (result != optx.RESULTS.successful))
        return StepProposal(z, eqx.filter(state, eqx.is_array), is_aborted, evaluations=1)

    def _init_solver(self, problem: Problem) -> Any:
        y = _to_real(problem.z0)
        is_finite = jnp.isfinite(problem.space.norm(problem.transition(problem.z0)))
        function = self._build_function(problem, is_finite)
        return self.solver.init(function, y, None, {}, jax.eval_shape(lambda: y), None, frozenset())

    def _build_function(self, problem: Problem, is_finite: Mask) -> Callable:
        """The solver's algebra spans all samples, so the non-finite ones are masked."""

        def evaluate(y: State, args: None) -> tuple[State, None]:
            z = _from_real(y, problem.z0)
            value = problem.space.where(is_finite, problem.transition(z), make_zeros(z))
            is_root_finder = isinstance(self.solver, optx.AbstractRootFinder)
            return _to_real(subtract(value, z) if is_root_finder else value), None

        return evaluate


class LineaxMethod(_ExternalMethod):
    """Any lineax solver on `z = offset + J z`, with iterative refinement while that helps."""

    def init_state(self, problem: Problem) -> PerSample:
        return problem.fill_samples(jnp.inf)

    def propose_step(
        self, problem: Problem, iterate: EvaluatedIterate, previous_norm: PerSample
    ) -> StepProposal:
        space, jacobian = problem.space, problem.transition.with_offset(None)
        norm = space.combine_leaf_norms(iterate.leaf_norms)
        is_aborted = ~(norm < 0.9 * previous_norm)
        is_moving, zeros = iterate.is_active & ~is_aborted, make_zeros(iterate.z)

        def apply_operator(y: State) -> State:
            v = loops.vary(_from_real(y, iterate.z), iterate.z)
            return _to_real(subtract(v, space.where(is_moving, jacobian(v), zeros)))

        def solve_system(vector: State) -> tuple[State, Array]:
            structure = jax.eval_shape(lambda: vector)
            operator = lx.FunctionLinearOperator(apply_operator, structure, closure_convert=False)
            x, _, stats = self.solver.compute(self.solver.init(operator, {}), vector, {})
            return loops.vary((x, jnp.int32(stats.get("num_steps", 0))), vector)

        # Unit norm, because lineax takes a tiny right-hand side for zero.
        vector = space.where(is_moving, space.divide_by_scale(iterate.residual, norm), zeros)
        x, product_count = jax.lax.cond(
            jnp.any(is_moving),
            solve_system,
            lambda v: loops.vary((v, jnp.int32(0))),
            _to_real(vector),
        )
        z = add(iterate.z, space.scale(norm, _from_real(x, iterate.z)))
        return StepProposal(z, norm, is_aborted, evaluations=product_count)


def _to_real(state: State) -> State:
    """Neither library handles complex maps that are not holomorphic."""

    def split_complex(x: Array) -> Float[Array, "..."]:
        return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x

    return jax.tree.map(split_complex, state)


def _from_real(real: State, like: State) -> State:
    def join_complex(x: Array, old: Array) -> Array:
        return jax.lax.complex(x[..., 0], x[..., 1]) if jnp.iscomplexobj(old) else x

    return jax.tree.map(join_complex, real, like)
