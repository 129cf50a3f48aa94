import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import silva_jax as sj
from tests.oracles import (
    METHODS,
    affine_map,
    assert_close,
    exact,
    problem,
    root_and_gradients,
    solve,
    tanh_map,
)

EXTERNAL = [optx.Newton(1e-5, 1e-5), optx.Chord(1e-5, 1e-5), optx.FixedPointIteration(1e-5, 1e-5)]


@pytest.mark.parametrize("solver", METHODS + EXTERNAL[:1])
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_root_and_gradients_match_a_dense_solve(solver, batch_dims):
    K, u = problem()
    result, gradients = root_and_gradients(
        K, u, solver=solver, backward_solver=solver, anderson_batch_dims=batch_dims
    )
    assert_close((result.z, gradients), exact(K, u))
    assert result.converged.all() and result.status.shape == u.shape[:batch_dims]
    value, axis = tanh_map(K, result.z, u), 1 if batch_dims else None
    residual = np.linalg.norm(value - result.z, axis=axis) / np.linalg.norm(value, axis=axis)
    np.testing.assert_allclose(result.residual, residual, rtol=0.05, atol=2e-7)


@pytest.mark.parametrize("solver", METHODS)
def test_float64_solve_reaches_float64_tolerance(solver, x64):
    K, u = map(np.float64, problem())
    result, gradients = root_and_gradients(K, u, solver=solver, backward_solver=solver)
    assert result.z.dtype == np.float64
    assert_close((result.z, gradients), exact(K, u), 1e-9)


def test_bfloat16_default_tolerance_is_attainable():
    K, u = problem(norm=0.5)
    result = solve(jnp.bfloat16(K), jnp.bfloat16(u))
    assert result.z.dtype == jnp.bfloat16
    assert_close(np.float32(result.z), exact(K, u)[0], 0.05)


@pytest.mark.parametrize("solver", EXTERNAL[1:])
def test_optimistix_solvers_match_dense_root(solver):
    K, u = problem(norm=0.5)
    result = solve(K, u, solver=solver)
    assert result.solver == type(solver).__name__
    assert_close(result.z, exact(K, u)[0])


def test_optimistix_solver_convergence_uses_residual_not_step_size():
    K, u = problem()
    damped_solver = optx.FixedPointIteration(1e-3, 1e-3, damp=0.999)
    assert not solve(K, u, solver=damped_solver, max_iter=20, on_failure="ignore").converged


@pytest.mark.parametrize("method", [sj.Auto, sj.Picard, sj.Anderson, sj.Broyden, sj.NewtonKrylov])
def test_built_in_methods_run_in_optimistix_fixed_point(method):
    K, u = problem()
    solution = optx.fixed_point(lambda z, u: tanh_map(K, z, u), method(rtol=1e-6), 0 * u, u)
    assert_close(solution.value, exact(K, u)[0], 1e-5)


def test_auto_uses_fallback_inside_optimistix():
    solution = optx.fixed_point(lambda z, _: 4 - 3 * z, sj.Auto(), jnp.zeros(2))
    np.testing.assert_allclose(solution.value, 1, rtol=1e-5)


def test_method_instance_rtol_sets_tolerance():
    K, u = problem()
    assert 1e-5 < solve(K, u, solver=sj.Picard(rtol=1e-2)).residual <= 1e-2


@pytest.mark.parametrize("solver", METHODS + EXTERNAL[:1])
def test_pytree_and_complex_states(solver):
    """The conjugate makes the map linear over the reals only."""

    def transition(a, z, b):
        return {"c": a * jnp.conj(z["c"]) + b * z["r"][0], "r": (0.3 * jnp.abs(z["c"]).mean() + 1,)}

    z0 = {"c": jnp.ones(3, jnp.complex64), "r": (jnp.zeros(()),)}
    a, b = jnp.complex64(0.3 + 0.4j), jnp.array([0.2j, 0.1 - 0.3j, 0.5])

    config = sj.SolverConfig(
        solver=solver, backward_solver="auto" if solver == "auto" else "picard"
    )

    def by_solver(a):
        return sj.solve_equilibrium(transition, a, z0, b, config).z

    def by_loop(a):
        return jax.lax.fori_loop(0, 80, lambda _, z: transition(a, z, b), z0)

    def with_gradient(root):
        def compute_loss(a):
            z = root(a)
            return (z["c"] ** 2).imag.sum(), z

        return jax.jit(jax.grad(compute_loss, has_aux=True))(a)

    assert_close(with_gradient(by_solver), with_gradient(by_loop))


def test_auto_matches_picard_evaluation_count_on_fast_contractions():
    for seed, norm in enumerate([0.2, 0.5, 0.9, 1.2]):
        K, u = problem(64, 8, norm, seed=seed)
        assert solve(K, u).evaluations <= solve(K, u, solver="picard").evaluations + 3


@pytest.mark.parametrize("kind", ["symmetric", "positive", "skew"])
def test_auto_accelerates_slow_maps_and_keeps_the_error_small(kind):
    K, u = problem(64, 8, 0.99, kind, scale=0.01)
    result = solve(K, u)
    assert result.evaluations < solve(K, u, solver="picard").evaluations / 2.5
    assert_close(result.z, exact(K, u, result.z)[0])


@pytest.mark.parametrize(("kind", "norm"), [("positive", -3), ("positive", -20), ("skew", 2)])
def test_auto_converges_where_picard_oscillates(kind, norm):
    K, u = problem(64, 8, norm, kind, scale=0.1)
    assert not solve(K, u, solver="picard", on_failure="ignore").converged
    result, gradients = root_and_gradients(K, u)
    assert_close((result.z, gradients), exact(K, u, result.z))


def test_auto_converges_in_under_30_evaluations_for_negative_spectrum():
    K, u = problem(64, 8, -0.97, "positive", scale=0.01)
    result, gradients = root_and_gradients(K, u)
    assert result.evaluations < 30
    assert_close((result.z, gradients), exact(K, u, result.z))


def test_auto_converges_to_stable_root_from_near_unstable_root():
    for gain in (2.0, 100.0):
        z = solve(jnp.array([[gain]]), jnp.zeros((1, 1)), z0=jnp.full((1, 1), 1e-8)).z
        assert z > 0.9


def test_anderson_accelerates_problem_with_small_residuals():
    K, u = np.float32([[0.7]]), np.float32([[0.01]])
    steps = {name: solve(K, u, solver=name, tol=1e-6).iterations for name in ("anderson", "picard")}
    assert steps["anderson"] < steps["picard"] / 3


def test_picard_takes_the_damped_step_and_reports_the_undamped_residual():
    K, u = problem()
    options = {"alpha": 0.3, "max_iter": 4, "stop_mode": "absolute", "on_failure": "ignore"}
    result = solve(K, u, solver="picard", **options)
    z, residuals = 0 * u, []
    for _ in range(5):
        last, z = z, z + 0.3 * (tanh_map(K, z, u) - z)
        residuals.append(np.linalg.norm(tanh_map(K, last, u) - last))
    assert_close((result.z, result.residuals), (last, np.array(residuals)), 1e-5)
    assert (result.iterations, result.evaluations) == (4, 5)


def test_broyden_iterates_match_dense_reference(x64):
    K, u = map(np.float64, problem(batch=1))
    z, inverse = 0 * u[0], np.eye(len(K))
    for _ in range(5):
        residual = tanh_map(K, z, u[0]) - z
        step = inverse @ residual
        z = z + step
        change = residual - (tanh_map(K, z, u[0]) - z)
        inverse += np.outer(step - inverse @ change, change) / (change @ change)
    assert_close(solve(K, u, solver="broyden", max_iter=5, on_failure="ignore").z[0], z, 1e-10)


@pytest.mark.parametrize("solver", METHODS)
def test_samples_of_different_magnitudes_converge_independently(solver):
    K, u = problem()
    u *= np.float32([[1e-6], [1], [1e6]])
    result = solve(K, u, affine_map, solver=solver, anderson_batch_dims=1)
    assert_close(list(result.z), list(u @ np.linalg.inv(np.eye(len(K)) - K)))


def test_groups_of_rows_converge_separately():
    rates, u = np.float32([[0.1], [0.9], [0.1]]), np.float32([[1e6], [1e-6], [1e6]])
    result = sj.solve_equilibrium(
        lambda a, z, u: a * z + u, rates, 0 * u, u, groups=jnp.array([2, 0, 2]), num_groups=3
    )
    np.testing.assert_allclose(result.z, u / (1 - rates), rtol=1e-4)
    assert result.iterations[0] > result.iterations[2] > result.iterations[1] == 0


@pytest.mark.parametrize("solver", METHODS)
def test_warm_start_reduces_evaluation_count(solver):
    K, u = problem()
    cold = solve(K, u, solver=solver)
    again = solve(K, u, z0=cold.z, solver=solver)
    assert again.evaluations < cold.evaluations / 2
    assert_close(again.z, exact(K, u)[0], 1e-5)
    at_root = solve(K, 0 * u, solver=solver)
    assert (at_root.iterations, at_root.evaluations) == (0, 1)
    assert solve(K, u + 1e-4, z0=cold.z, solver=solver).evaluations < cold.evaluations


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson"])
def test_indexing_returns_iterates_and_residual_history(solver):
    K, u = problem()
    result = solve(K, u, solver=solver, indexing=(4, 2, 0, 500))
    for steps, state in zip((4, 2), result.states, strict=False):
        assert_close(state, solve(K, u, solver=solver, max_iter=steps, on_failure="ignore").z, 1e-6)
    assert_close(result.states[2:], (0 * u, result.z), 0)
    assert result.residuals[0] == 1 and result.residuals[result.iterations] == result.residual
    assert np.isnan(result.residuals[result.iterations + 1 :]).all()


def test_gradient_is_accurate_for_ten_million_elements():
    u = jnp.linspace(-1, 1, 10_000_000)
    gradient = jax.grad(lambda u: solve(0.5, u, lambda a, z, u: a * z + u).z @ u)(u)
    assert jnp.abs(gradient - 4 * u).max() < 2e-4


class TestGMRES:
    def test_terminates_at_first_step_within_rtol(self):
        K, b = problem(200, 1, norm=1.0)
        A = jnp.eye(200) - K
        steps = {}
        for rtol in (1e-2, 1e-5):
            solution = lx.linear_solve(lx.MatrixLinearOperator(A), b[0], sj.GMRES(rtol))
            assert rtol / 4 < np.linalg.norm(A @ solution.value - b) / np.linalg.norm(b) <= rtol
            steps[rtol] = solution.stats["num_steps"]
        assert steps[1e-2] < steps[1e-5] < 20

    @pytest.mark.parametrize("size", [0.0, 1e-20, 1.0, 1e20])
    def test_restarted_solve_and_gradient_are_scale_invariant(self, size):
        K, b = problem(40, 1)
        A, b = 1e3 * (np.eye(40) - K), b[0] * size

        def solution(b):
            return lx.linear_solve(lx.MatrixLinearOperator(A), b, sj.GMRES(restart=4)).value

        assert_close(solution(b), np.linalg.solve(A, b))
        assert_close(jax.grad(lambda b: solution(b).sum())(b), np.linalg.inv(A).sum(0))

    def test_reports_failure(self):
        operator = lx.MatrixLinearOperator(jnp.diag(jnp.array([1.0, 2.0, 0.0])))
        for solver, result_name in (
            (sj.GMRES(), "stagnation"),
            (sj.GMRES(max_steps=1), "max_steps_reached"),
        ):
            solution = lx.linear_solve(operator, jnp.ones(3), solver, throw=False)
            assert solution.result == getattr(lx.RESULTS, result_name)
