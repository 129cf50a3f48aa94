"""The contract of `solve_equilibrium`, on maps whose roots are known in closed form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import silva_jax as sj
from tests.oracles import (
    RUNTIME_ERRORS,
    affine_map,
    assert_close,
    count_compilations,
    problem,
    solve,
)

PICARD = {"solver": "picard", "backward_solver": "picard"}


def apply_scalar_map(coefficients, z, _):
    slope, offset, gain, bump = coefficients
    return z + ((slope - 1) * z + offset + jnp.tanh(gain * z) + bump / (1 + z * z))


@functools.partial(jax.jit, static_argnums=2)
def _solve_scalar_map(coefficients, z0, solver):
    config = sj.SolverConfig(solver=solver, on_failure="ignore")
    return sj.solve_equilibrium(apply_scalar_map, coefficients, z0, None, config)


def solve_scalar(z0, slope=0.0, offset=0.0, gain=0.0, bump=0.0, solver="auto"):
    return _solve_scalar_map(np.float32([slope, offset, gain, bump]), np.float32(z0), solver)


@pytest.mark.parametrize("gain", [1.001, 1.05, 3.0, 100.0])
@pytest.mark.parametrize("z0", [1e-20, -1e-6, 0.01, -4.0])
def test_auto_returns_attracting_root_on_side_of_z0(gain, z0):
    gain = float(np.float32(gain))
    expected = np.sign(z0) * scipy.optimize.brentq(lambda m: np.tanh(gain * m) - m, 1e-3, 2)
    result = solve_scalar(z0, gain=gain)
    assert result.converged
    assert abs(result.z / expected - 1) <= 3 * max(1e-5, result.error_estimate)


@pytest.mark.parametrize("slope", [2.0, 1.01, -1.0, -30.0])
def test_auto_finds_repelling_root_when_picard_does_not_converge(slope):
    result = solve_scalar(0.0, slope, offset=-1.0)
    assert result.converged
    np.testing.assert_allclose(result.z, 1 / (slope - 1), rtol=3e-5)


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson", "broyden", "newton"])
def test_drifting_state_never_converges_and_reports_true_residual(solver):
    for z0, offset, bump in [(0, 0.01, 1), (0, 1, 0), (1e4, 0.01, 0), (-50, 0, 1), (300, 2e-3, 0)]:
        result = solve_scalar(z0, 1.0, offset, bump=bump, solver=solver)
        value = apply_scalar_map(np.float32([1, offset, 0, bump]), result.z, None)
        assert not result.converged
        np.testing.assert_allclose(result.residual, abs(1 - result.z / value), 1e-3, 2e-7)


@pytest.mark.parametrize("gap", [2.0**-7, 2.0**-10, 2.0**-13])
@pytest.mark.parametrize("z0", [0.0, 0.9, 0.995, 1.002])
def test_warm_start_does_not_change_root(gap, z0):
    result = solve_scalar(z0, 1 - gap, gap)
    assert result.converged
    assert abs(result.z - 1) <= 10 * max(1e-5, result.error_estimate)
    assert result.error_estimate <= 2e-3


def test_warm_start_at_noise_floor_of_transition_converges():
    def transition(offset, z, _):
        return (
            (offset + jnp.tanh(z[::-1] / 2 + jnp.arange(64.0) / 64))
            - offset
            + 2e-6 * jnp.sin(1e7 * z)
        )

    cold = sj.solve_equilibrium(transition, 8.0, jnp.zeros(64))
    assert_close(sj.solve_equilibrium(transition, 8.0, cold.z).z, cold.z, 2e-5)


def test_insufficient_precision_raises_and_float64_succeeds():
    def solve_with_dtype(dtype):
        gap = np.array(2.0**-21, dtype)
        return sj.solve_equilibrium(lambda gap, z, _: z + gap * (1.3 - z), gap, 0.5 + 0 * gap)

    with pytest.raises(sj.ConvergenceError, match="ill-conditioned.*float64"):
        solve_with_dtype("float32")
    with jax.enable_x64():
        np.testing.assert_allclose(solve_with_dtype("float64").z, 1.3, rtol=1e-8)


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson"])
def test_each_leaf_converges_at_its_own_scale_and_dtype(solver):
    def transition(_, z, __):
        return 0.1 * z[0] + 9e4, 0.9 * z[1] + 1e-6, z[2] / 2 + 1, 0.99 * z[3] + 1, 0.8 * z[4]

    z0 = 0.0, 0.0, jnp.bfloat16(0), 0.0, 1.0
    result = sj.solve_equilibrium(transition, None, z0, None, sj.SolverConfig(solver=solver))
    np.testing.assert_allclose([result.z[i] for i in (0, 1, 3)], [1e5, 1e-5, 100], rtol=1e-4)
    assert abs(result.z[2] - 2) <= 0.05 and abs(result.z[4]) < 1e-15


def test_leaf_that_is_zero_by_cancellation_converges():
    """The velocity of the heavy-ball method ends at the rounding error of the gradient."""
    matrix, target = problem(24, 1, 0.9, "positive")
    matrix += np.float32(0.2 * np.eye(24))

    def transition(_, state, __):
        velocity = 0.5 * state[1] - (state[0] @ matrix - target)
        return state[0] + velocity, velocity

    position, velocity = sj.solve_equilibrium(transition, None, (0 * target, 0 * target)).z
    assert_close(position, target @ np.linalg.inv(matrix))
    assert np.abs(velocity).max() < 1e-5


def test_auto_solves_jacobi_sweeps_that_need_a_million_picard_steps(x64):
    size = 300
    grid = np.arange(1, size + 1) / (size + 1)

    def transition(_, u, __):
        return (jnp.pad(u[1:], (0, 1)) + jnp.pad(u[:-1], (1, 0)) + 2 / (size + 1) ** 2) / 2

    result = sj.solve_equilibrium(transition, None, jnp.zeros(size))
    assert_close(result.z, grid * (1 - grid), 1e-9)


def test_budgeted_solve_returns_best_measured_iterate():
    weights, inputs = map(
        np.stack, zip(*(problem(16, 1, 6, seed=s) for s in range(16)), strict=True)
    )
    options = {"solver": "anderson", "max_iter": 12, "on_failure": "ignore"}
    result = jax.jit(jax.vmap(functools.partial(solve, **options)))(weights, inputs)
    value = np.tanh(result.z @ weights + inputs)
    residual = np.linalg.norm(value - result.z, axis=(1, 2)) / np.linalg.norm(value, axis=(1, 2))
    np.testing.assert_allclose(result.residual, residual, rtol=1e-3, atol=1e-6)
    np.testing.assert_array_equal(result.residual, np.nanmin(result.residuals, 1))
    assert np.any(result.residuals[:, -1] > result.residual)


def test_budgeted_adjoint_improves_on_zero_and_reports_true_residual():
    weights, inputs = problem(100, 1, 6)
    options = {"solver": "picard", "max_iter": 1, "backward_max_iter": 12, "on_failure": "ignore"}

    def compute_loss(inputs, probe):
        return solve(weights, inputs, affine_map, probe=probe, **options).z.sum()

    adjoint, probe = jax.jit(jax.grad(compute_loss, (0, 1)))(inputs, sj.BackwardProbe())
    residual = np.linalg.norm(adjoint - adjoint @ weights.T - 1) / 10
    assert probe.status == sj.Status.MAX_ITER and residual < 0.99
    np.testing.assert_allclose(probe.residual, residual, rtol=1e-3)


class TestConservationLaw:
    """Two species exchange mass at `rates`, and `z0` fixes their total."""

    arguments = np.float32([1, 2]), np.float32([3, 0])

    def compute_amount(self, rates, z0, **options):
        def transition(rates, z, _):
            return z + 0.1 * (rates[0] * z[0] - rates[1] * z[1]) * jnp.array([-1, 1])

        return sj.solve_equilibrium(transition, rates, z0, None, sj.SolverConfig(**options)).z[0]

    def test_reverse_mode_names_singular_matrix_and_remedy(self):
        function = functools.partial(self.compute_amount, solver="picard")
        with pytest.raises(RUNTIME_ERRORS, match="I - J is singular.*'unrolled'"):
            jax.jit(jax.grad(function, 1))(*self.arguments).block_until_ready()

    @pytest.mark.parametrize(
        ("differentiate", "options"),
        [
            (jax.grad, {"backward_mode": "unrolled", "max_iter": 60}),
            (jax.jacfwd, {"backward_mode": "implicit_jvp", "backward_solver": "picard"}),
        ],
    )
    def test_derivative_is_exact_from_cold_and_exact_starts(self, differentiate, options):
        function = functools.partial(self.compute_amount, solver="picard", **options)
        derivative = jax.jit(differentiate(function, (0, 1)))
        for z0 in (self.arguments[1], np.float32([2, 1])):
            expected = np.array([-2 / 3, 1 / 3]), np.array([2 / 3, 2 / 3])
            assert_close(derivative(self.arguments[0], z0), expected, 1e-3)


@pytest.mark.parametrize("mode", ["implicit", "unrolled"])
def test_states_from_exact_start_have_gradient_of_root(mode):
    def compute_state(offset):
        config = sj.SolverConfig(solver="picard", backward_mode=mode, indexing=[3], max_iter=40)
        return sj.solve_equilibrium(affine_map, jnp.eye(1) / 2, jnp.full(1, 2.0), offset, config)

    gradient = jax.jit(jax.grad(lambda offset: compute_state(offset).states[0].sum()))(1.0)
    np.testing.assert_allclose(gradient, 2, rtol=1e-4)


def test_gradient_error_estimate_includes_effect_of_root_error():
    """Near the fold of `z = z^2 + c`, the root's relative error is amplified in `dz/dc`."""
    offset = np.float32(0.25 - 1e-4)

    def compute_root(offset, probe):
        config = sj.SolverConfig(**PICARD, tol=1e-4)
        return sj.solve_equilibrium(
            lambda c, z, _: z * z + c, offset, 0.0, None, config, probe=probe
        ).z

    gradient, probe = jax.jit(jax.grad(compute_root, (0, 1)))(offset, sj.BackwardProbe())
    error = abs(gradient * np.sqrt(1 - 4 * float(offset)) - 1)
    assert error > 1e-3
    assert error / 3 < probe.error_estimate < 3 * error


def test_tol_and_step_limit_are_inputs_of_compiled_solver():
    weights, inputs = problem()
    config = sj.SolverConfig(solver="picard", max_iter=40, on_failure="ignore")
    run = functools.partial(sj.solve_equilibrium, affine_map, weights, 0 * inputs, inputs, config)
    loose = run(tol=1e-2, step_limit=40)
    with count_compilations() as compilations:
        tight, truncated = run(tol=1e-4, step_limit=40), run(tol=1e-4, step_limit=3)
    assert not compilations
    assert tight.error_estimate <= 1e-4 < loose.error_estimate <= 1e-2
    assert (truncated.status, truncated.iterations) == (sj.Status.MAX_ITER, 3)

    traced = jax.jit(jax.vmap(lambda tol, limit: run(tol=tol, step_limit=limit).iterations))
    iterations = traced(np.float32([1e-2, 0, 0]), np.array([40, 5, 99]))
    assert iterations[0] == loose.iterations and iterations[1] == 5 and 5 < iterations[2] <= 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": -1.0}, "tol must be a finite number"),
        ({"tol": np.ones(2)}, "tol must be a finite number"),
        ({"step_limit": 2001}, "step_limit must be an integer from 0 to max_iter=2000"),
        ({"step_limit": 2.5}, "step_limit must be an integer"),
        ({"groups": np.array([1, 2]), "num_groups": 2}, "got values from 1 to 2"),
        ({"groups": np.array([0, 1])}, r"shape \(2,\) and num_groups=None"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        sj.solve_equilibrium(affine_map, jnp.eye(2) / 2, jnp.zeros(2), 1.0, **options)


def test_rows_with_traced_out_of_range_group_are_measured():
    def find_root(groups):
        arguments = jnp.array([0.1, 0.9]), jnp.zeros(2), None, sj.SolverConfig(solver="picard")
        return sj.solve_equilibrium(
            lambda a, z, _: a * z + 1 - a, *arguments, groups=groups, num_groups=2
        ).z

    np.testing.assert_allclose(jax.jit(find_root)(np.array([1, 2])), 1, rtol=1e-4)
