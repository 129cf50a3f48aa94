"""Damped Picard iteration."""

import jax
import jax.numpy as jnp

from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.method import Method
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import State


class DampedMethod(Method):
    """A method built on the step `z + alpha (f(z) - z)`."""

    alpha: float = 1.0

    def __check_init__(self) -> None:
        if not 0 < self.alpha < 2:
            raise ValueError(f"alpha must lie between 0 and 2, exclusive; got {self.alpha}.")

    def apply_damping(self, z: State, value: State) -> State:
        if self.alpha == 1:
            return value
        return jax.tree.map(lambda x, y: x + float(self.alpha) * (y - x), z, value)


class Picard(DampedMethod):
    """`z <- (1 - alpha) z + alpha f(z)`, with the residual measured at every step."""

    name = "picard"

    def returns_last_iterate(self, problem: Problem) -> bool:
        return not problem.is_linear

    def init_state(self, problem: Problem) -> None:
        return None

    def propose_step(
        self, problem: Problem, iterate: EvaluatedIterate, state: None
    ) -> StepProposal:
        z = self.apply_damping(iterate.z, iterate.value)
        return StepProposal(z, None, is_aborted=~jnp.isfinite(iterate.norm))


class NeumannSeries(Picard):
    """Picard iteration on a linear problem, whose last iterate is a truncated Neumann series."""

    def returns_last_iterate(self, problem: Problem) -> bool:
        return True
