"""GMRES as a lineax solver."""

from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array

from silva_jax.solvers import loops
from silva_jax.solvers.methods.krylov import choose_restart_length, run_gmres_cycle
from silva_jax.solvers.problem import Problem, make_tolerance
from silva_jax.solvers.space import Space, State, add, make_zeros, subtract
from silva_jax.solvers.staging import stage


class GMRES(lx.AbstractLinearSolver):
    """Restarted GMRES that stops at the first step with `|b - A x| <= atol + rtol |b|`.

    Success is confirmed on the true residual, whatever the size of `b`.

    Attributes:
        rtol: `None` selects the default of the vector's dtype.
        restart: The length of the basis. `None` chooses 10 to 100, by the vector's size.
        max_steps: The maximum number of Krylov steps, over all restarts.
    """

    rtol: float | None = None
    atol: float = 0.0
    restart: int | None = None
    max_steps: int = 2000

    def __check_init__(self) -> None:
        if self.max_steps < 1 or (self.restart is not None and self.restart < 1):
            raise ValueError(f"Need 1 or more steps, got {self.restart=} and {self.max_steps=}.")

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> Any:
        if options:
            raise ValueError(f"GMRES takes no options, got {sorted(options)}.")
        if operator.in_size() != operator.out_size():
            raise ValueError(
                f"GMRES needs a square operator, got {operator.out_size()} x {operator.in_size()}."
            )
        return lx.linearise(operator)

    @loops.allow_promotion()
    def compute(
        self, state: Any, vector: State, options: dict[str, Any]
    ) -> tuple[State, Any, dict]:
        with jax.default_matmul_precision("highest"):
            operator, vector = stage(state.mv, vector)
        space, tolerance = Space(), make_tolerance(vector, self.rtol, self.atol)
        problem = Problem(operator, vector, space, tolerance, self.max_steps, self.max_steps)
        restart, vector_norm = self.restart or choose_restart_length(problem), space.norm(vector)
        target_norm = self.atol + max(tolerance.rtols) * vector_norm

        def cond_fun(carry: tuple) -> Array:
            _, _, norm, previous_norm, num_steps = carry
            is_decreasing = norm < 0.999 * previous_norm
            return (norm > target_norm) & is_decreasing & (num_steps < self.max_steps)

        def run_cycle(carry: tuple) -> tuple:
            x, residual, norm, _, num_steps = carry
            limits = target_norm, restart, self.max_steps - num_steps
            change, count, _ = run_gmres_cycle(problem, space, operator, residual, norm, *limits)
            x = add(x, change)
            residual = subtract(vector, operator(x))
            return x, residual, space.norm(residual), norm, num_steps + count

        carry = make_zeros(vector), vector, vector_norm, problem.fill_samples(jnp.inf), jnp.int32(0)
        x, _, norm, _, num_steps = problem.run_inner_loop(
            cond_fun, run_cycle, carry, self.max_steps
        )
        results = lx.RESULTS
        failure = results.where(
            num_steps < self.max_steps, results.stagnation, results.max_steps_reached
        )
        result = results.where(norm <= target_norm, results.successful, failure)
        return x, result, {"num_steps": num_steps, "max_steps": self.max_steps}

    def transpose(self, state: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return state.transpose(), options

    def conj(self, state: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return lx.conj(state), options

    def assume_full_rank(self) -> bool:
        return True
