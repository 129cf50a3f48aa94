"""The adjoint's operator and solver under lineax's own interface."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import silva_jax as sj
from silva_jax.solvers.adjoint import AdjointSolver, ResidualJacobian
from silva_jax.solvers.failure import FailurePolicy
from silva_jax.solvers.problem import KnownProperties, make_tolerance
from silva_jax.solvers.sensitivity import RootAccuracy, estimate_root_effect
from silva_jax.solvers.space import Space
from silva_jax.solvers.staging import stage
from tests.oracles import assert_close, problem


def test_solver_transposes_and_conjugates_the_operator():
    real, (vector,) = problem(width=5, batch=1, norm=0.4)
    jacobian = real + 1j * problem(width=5, norm=0.3, seed=1)[0]
    vector, matrix = np.complex64(vector + 1j * vector[::-1]), np.eye(5) - jacobian
    policy = FailurePolicy("ignore", budgeted=False, backward=True)
    tolerance = make_tolerance(vector, None)
    solver = AdjointSolver(sj.Picard(), tolerance, 100, policy, Space(), KnownProperties())

    @jax.jit
    def solve_systems(vector):
        operator = ResidualJacobian(*stage(lambda v: jacobian @ v, vector))
        state = solver.init(operator, {})
        states = solver.transpose(state, {})[0], solver.conj(state, {})[0]
        solutions = [solver.compute(x, vector, {})[0] for x in states]
        return operator.as_matrix(), solver.compute(state, vector, {})[0], *solutions

    expected = [np.linalg.solve(x, vector) for x in (matrix, matrix.T, matrix.conj())]
    assert_close(solve_systems(vector), (matrix, *expected), 2e-5)


@pytest.mark.parametrize(("contraction", "is_failure"), [(None, True), (0.9998, False)])
def test_root_effect_at_a_kink_does_not_fail_a_proven_contraction(contraction, is_failure):
    """The root is just below 1, and the probe crosses the kink there."""

    @jax.jit
    def estimate(z):
        transition, z = stage(lambda z: 0.9998 * (z + 0.0002) - 0.01 * jax.nn.relu(z - 1), z)
        accuracy = RootAccuracy(*jnp.array([2e-7, 1e-3, 1e-5]))
        arguments = accuracy, Space(), KnownProperties(contraction), z / 5000, z, jnp.float32(5000)
        return estimate_root_effect(transition, z, *arguments)

    effect, is_excessive = estimate(jnp.full(3, 0.9998))
    assert effect > 1 and is_excessive == is_failure
