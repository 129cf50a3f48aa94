import warnings

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import silva_jax as sj
from tests.oracles import (
    METHODS,
    RUNTIME_ERRORS,
    affine_map,
    assert_close,
    exact,
    problem,
    root_and_gradients,
    solve,
)

EYE, ONES = np.eye(3, dtype="float32"), np.ones((1, 3), "float32")


@pytest.mark.parametrize("solver", METHODS)
def test_map_without_fixed_point_raises(solver):
    """`z + 1` has a constant residual, so its Anderson system is singular too."""
    with pytest.raises(sj.ConvergenceError, match=r"residual \d.*no fixed point"):
        solve(EYE, ONES, affine_map, solver=solver)
    for start in (1e3, -1.0):
        with pytest.raises(sj.ConvergenceError):
            solve(np.diag(np.float32([1, 0.5, 0.9])), ONES, affine_map, start * ONES, solver=solver)


def test_overflow_is_reported_as_divergence():
    with pytest.raises(sj.ConvergenceError, match="diverged"):
        solve(*problem(64, 1, 3, "skew"), affine_map, solver="picard")


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.grad,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x / 2, x])),
    ],
)
def test_failure_raises_under_transformations(transform):
    def root(a):
        return solve(a * EYE, ONES, affine_map, solver="picard", backward_mode="jfb").z.sum()

    jax.block_until_ready(transform(root)(0.5))
    with pytest.raises(RUNTIME_ERRORS, match="forward solve .* did not converge"):
        jax.block_until_ready(transform(root)(1.0))


def test_reaching_max_iter_warns_once_and_sets_max_iter_status():
    K, u = problem()
    step = jax.jit(jax.vmap(lambda u: solve(K, u, solver="picard", max_iter=3)))
    step(0 * u).z.block_until_ready()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        results = jax.block_until_ready([step(u), step(u)])
    assert [w.category for w in caught] == [sj.ConvergenceWarning]
    assert (results[0].status == sj.Status.MAX_ITER).all() and (results[0].iterations == 3).all()


def test_on_failure_overrides_the_default():
    K, u = problem()
    with pytest.raises(sj.ConvergenceError, match="still decreasing.*max_iter"):
        solve(K, u, max_iter=3, on_failure="raise", solver="picard")
    with pytest.warns(sj.ConvergenceWarning, match="non-finite"):
        assert (
            solve(K, u * np.nan, solver="picard", on_failure="warn").status == sj.Status.NONFINITE
        )
    with pytest.raises(sj.ConvergenceError, match="NaN or infinity in the inputs"):
        solve(K, u * np.nan, max_iter=3)


def test_unattainable_tolerance_error_mentions_rounding_error():
    with pytest.raises(sj.ConvergenceError, match="rounding error"):
        solve(*problem(64, 8), tol=1e-12)


@pytest.mark.parametrize(("action", "expected"), [("ignore", False), (None, True)])
def test_ignore_compiles_without_callbacks(action, expected):
    K, u = problem()
    lowered = jax.jit(jax.grad(lambda K: solve(K, u, on_failure=action).z.sum())).lower(K)
    assert ("callback" in lowered.as_text()) == expected


@pytest.mark.parametrize(
    ("solver", "backward_solver"),
    [*zip(METHODS, METHODS, strict=True), ("picard", "gmres"), (optx.Newton(1e-5, 1e-5), lx.LU())],
)
def test_nan_input_does_not_propagate_to_other_samples(solver, backward_solver):
    K, u = problem()
    z, (_, du) = exact(K, u)
    u[1, 0] = np.nan
    options = {"backward_solver": backward_solver, "anderson_batch_dims": 1, "on_failure": "ignore"}
    result, gradients = root_and_gradients(K, u, solver=solver, **options)
    assert result.status.tolist() == [sj.Status.CONVERGED, sj.Status.NONFINITE, sj.Status.CONVERGED]
    assert_close((result.z[::2], gradients[1][::2]), (z[::2], du[::2]))
    assert np.isnan(gradients[1][1]).all()


@pytest.mark.parametrize("solver", ["anderson", "broyden"])
def test_secant_methods_converge_with_linearly_dependent_history(solver):
    result = solve(0.9 * EYE, 0.1 * ONES, solver=solver, history=20, tol=2e-7)
    assert_close(result.z, exact(0.9 * EYE, 0.1 * ONES, ONES)[0], 1e-5)


@pytest.mark.parametrize("solver", ["auto", "anderson", "broyden", "newton"])
def test_step_outside_transition_domain_is_rejected(solver):
    result = sj.solve_equilibrium(
        lambda _, z, __: -3 * jnp.log(z), None, 3.0, None, sj.SolverConfig(solver=solver)
    )
    np.testing.assert_allclose(result.z, 0.7728830, rtol=1e-5)


@pytest.mark.parametrize("solver", METHODS)
def test_roots_of_zero_and_extreme_magnitude_are_accurate(solver):
    K, u = problem()
    inverse = np.linalg.inv(np.eye(len(K)) - K)

    @jax.jit
    def run(u, z0, cotangent):
        z, pull_back = jax.vjp(
            lambda u: solve(K, u, affine_map, z0, solver=solver, backward_solver=solver).z, u
        )
        return z, pull_back(cotangent)[0]

    for size in (0.0, 1e-25, 1e-12, 1e12, 1e25):
        assert_close(run(size * u, 0 * u, size * u), (size * u @ inverse, size * u @ inverse.T))
    assert np.abs(run(0 * u, u, u)[0]).max() < 1e-12
    assert_close(run(1e-12 * u, u, u)[0], 1e-12 * u @ inverse)


@pytest.mark.parametrize("backward_solver", ["gmres", lx.GMRES(1e-4, 1e-4)])
def test_linear_backward_solvers_are_invariant_to_cotangent_scale(backward_solver):
    K, u = problem()
    options = {"solver": "picard", "backward_solver": backward_solver}
    gradient = jax.jit(jax.grad(lambda u, size: size * jnp.sin(solve(K, u, **options).z).sum()))
    for size in (0.0, 1e-12, 1e12):
        assert_close(gradient(u, size), size * exact(K, u)[1][1])


def test_gradient_is_accurate_for_cotangents_near_underflow():
    K, u = problem(32, 1, 0.7)
    sizes = np.float32(np.geomspace(1e-28, 1e-40, 200))[:, None]
    rows = np.repeat(u, len(sizes), 0)
    actual = jax.grad(
        lambda u: (sizes * jnp.sin(solve(K, u, solver="picard", anderson_batch_dims=1).z)).sum()
    )(rows)
    np.testing.assert_allclose(actual, sizes * exact(K, u)[1][1], 1e-3, 1e-30)


class TestBackwardFailure:
    """Every state is a root of the identity map, and none has a derivative."""

    def compute_gradient(self, **options):
        return jax.grad(lambda u: solve(EYE, u, affine_map, solver="picard", **options).z.sum())(
            0 * ONES
        )

    @pytest.mark.parametrize("solver", ["auto", "gmres", "anderson", lx.LU()])
    def test_raises(self, solver):
        with pytest.raises(RUNTIME_ERRORS, match="backward solve"):
            self.compute_gradient(backward_solver=solver).block_until_ready()

    def test_raises_in_forward_mode(self):
        with pytest.raises(RUNTIME_ERRORS, match="singular"):
            jax.jacfwd(
                lambda u: solve(EYE, u, affine_map, solver="picard", backward_mode="implicit_jvp").z
            )(0 * ONES).block_until_ready()

    def test_warns(self):
        with pytest.warns(sj.ConvergenceWarning, match="backward solve"):
            self.compute_gradient(on_failure="warn", backward_solver="picard").block_until_ready()

    def test_adjoint_without_residual_decrease_raises_despite_backward_max_iter(self):
        with pytest.raises(RUNTIME_ERRORS, match="backward solve.*residual 1,"):
            self.compute_gradient(backward_max_iter=4, backward_solver="picard").block_until_ready()

    def test_is_nan_when_ignored(self):
        assert np.isnan(self.compute_gradient(on_failure="ignore")).all()


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (lambda z: {"a": z["a"][:2]}, r"z\['a'\] has shape \(3,\) and came back as \(2,\)"),
        (lambda z: {"a": z["a"] * 1j}, "is float32 and came back as complex64"),
        (lambda z: z["a"], "structure"),
    ],
)
def test_transition_that_changes_state_type_raises(transition, message):
    with pytest.raises(ValueError, match=message):
        sj.solve_equilibrium(lambda _, z, __: transition(z), None, {"a": jnp.ones(3)})


def test_invalid_initial_states_are_rejected():
    with pytest.raises(TypeError, match="int32"):
        sj.solve_equilibrium(affine_map, EYE, jnp.zeros(3, int), 1.0)
    with pytest.raises(ValueError, match=r"sample axes; got shapes \[\(2,\), \(3,\)\]"):
        solve(None, None, lambda _, z, __: z, (jnp.ones(2), jnp.ones(3)), anderson_batch_dims=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "andersen"}, "Unknown solver 'andersen'.*'anderson'"),
        ({"solver": "gmres"}, "Unknown solver"),
        ({"backward_solver": "lu"}, "Unknown backward_solver"),
        ({"backward_mode": "exact"}, "Unknown backward_mode"),
        ({"stop_mode": "rel"}, "Unknown stop_mode"),
        ({"on_failure": "skip"}, "Unknown on_failure"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"max_iter": 2.5}, "max_iter must be"),
        ({"tol": float("nan")}, "tol must be"),
        ({"alpha": 0}, "alpha must be"),
        ({"indexing": [9], "max_iter": 5}, "past max_iter"),
        ({"solver": "picard", "history": 3}, "would ignore history"),
        ({"solver": "newton", "alpha": 0.5}, "would ignore alpha"),
        ({"backward_mode": "unrolled", "backward_solver": "gmres"}, "would ignore backward_solver"),
        ({"backward_mode": "jfb", "backward_tol": 1e-3}, "would ignore backward_tol"),
        ({"phantom_steps": 3}, "would ignore phantom_steps"),
        ({"backward_mode": "shine", "solver": "picard"}, "needs solver='broyden'"),
        ({"solver": sj.Picard(), "tol": 1e-3}, "its own rtol"),
    ],
)
def test_invalid_configurations_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        sj.SolverConfig(**options)


def test_configurations_are_hashable_values():
    first, second = (sj.SolverConfig(indexing=[1], backward_solver=lx.LU()) for _ in range(2))
    assert len({first, second, sj.SolverConfig()}) == 2
