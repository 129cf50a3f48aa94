"""Matrix-free Newton-Krylov."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from silva_jax.solvers.loop_state import EvaluatedIterate
from silva_jax.solvers.methods.krylov import choose_restart_length, run_gmres_cycle
from silva_jax.solvers.methods.safeguard import AcceptedIterate, SafeguardedMethod
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import Count, Mask, State, add, get_epsilon, subtract


class NewtonKrylov(SafeguardedMethod):
    """Inexact Newton steps, solved by GMRES to the forcing terms of Eisenstat and Walker (1996).

    It needs forward-mode derivatives of the transition, and never forms the Jacobian.
    """

    name = "newton"
    max_residual_growth = 1.001  # A step along a drift keeps the residual, up to rounding.
    stagnation_iters = 10

    def init_jacobian_approximation(self, problem: Problem) -> None:
        return None

    def build_operator(self, problem: Problem, iterate: EvaluatedIterate) -> Callable:
        """The map `v -> (I - J) v` at the iterate."""
        jacobian = problem.transition.jacobian(iterate.z)
        return lambda v: subtract(v, jacobian(v))

    def extrapolate(
        self,
        problem: Problem,
        iterate: EvaluatedIterate,
        previous: AcceptedIterate,
        update_mask: Mask,
        jacobian_approximation: None,
    ) -> tuple[State, None, Count]:
        space, has_rate = iterate.space, update_mask & (previous.norm > 0)
        rate = jnp.where(has_rate, iterate.norm / jnp.where(has_rate, previous.norm, 1), 1)
        forcing = jnp.minimum(0.9 * rate**2, 0.1)
        restart = choose_restart_length(problem)
        step, product_count, remaining_norm = run_gmres_cycle(
            problem,
            space,
            self.build_operator(problem, iterate),
            iterate.residual,
            jnp.where(iterate.is_active, iterate.norm, 0),
            jnp.maximum(forcing * iterate.norm, 0.5 * iterate.target_norm),
            restart,
            restart,
        )
        # Where `I - J` is singular along the residual, only a Picard step moves the iterate.
        step = space.where(remaining_norm < 0.9999 * iterate.norm, step, iterate.residual)
        return add(iterate.z, step), None, product_count


class FiniteDifferenceNewtonKrylov(NewtonKrylov):
    """The last method of `Auto`, which cannot assume that the transition has a derivative rule."""

    def build_operator(self, problem: Problem, iterate: EvaluatedIterate) -> Callable:
        space = iterate.space
        spacing = 3 * get_epsilon(iterate.z) ** 0.5 * jnp.maximum(iterate.value_norm, iterate.norm)

        def apply_operator(unit_vector: State) -> State:
            z = add(iterate.z, space.scale(spacing, unit_vector))
            change = subtract(iterate.residual, subtract(problem.transition(z), z))
            product = space.divide_by_scale(change, spacing)
            # Outside the transition's domain, take `J` as zero.
            return jax.tree.map(lambda x, v: jnp.where(jnp.isfinite(x), x, v), product, unit_vector)

        return apply_operator
