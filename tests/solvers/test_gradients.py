import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

import silva_jax as sj
from tests.oracles import (
    METHODS,
    PICARD_CONFIG,
    PICARD_OPTIONS,
    assert_close,
    directional_difference,
    exact,
    problem,
    root_and_gradients,
    solve,
    tanh_map,
)


def iterate_100_steps(K, u):
    return jax.lax.fori_loop(0, 100, lambda _, z: tanh_map(K, z, u), jnp.zeros_like(u))


@pytest.mark.parametrize(
    "backward_solver",
    ["gmres", sj.GMRES(), lx.LU(), lx.GMRES(1e-4, 1e-4), lx.AutoLinearSolver(True)],
)
def test_linear_backward_solvers_match_dense_gradient(backward_solver):
    K, u = problem()
    options = {"solver": "picard", "backward_solver": backward_solver, "anderson_batch_dims": 1}
    _, gradients = root_and_gradients(K, u, **options)
    assert_close(gradients, exact(K, u)[1])


def test_gradients_propagate_to_closed_over_values():
    K, u = problem()

    def loss(K, u, z0):
        return jnp.sin(sj.solve_equilibrium(lambda _, z, __: tanh_map(K, z, u), None, z0).z).sum()

    *gradients, start = jax.grad(loss, (0, 1, 2))(K, u, 0 * u)
    assert_close(gradients, exact(K, u)[1])
    assert not start.any()


def test_gradient_supports_integers_prng_keys_and_unused_leaves():
    def transition(params, z, context):
        noise = jax.random.uniform(context["key"], (3,))
        return 0.5 * z[0][context["order"]] + params["b"] * noise, z[0].sum() + params[
            "unused"
        ].size

    context = {"key": jax.random.key(0), "order": jnp.array([2, 0, 1]), "name": "text"}
    params = {"b": jnp.ones(3), "unused": jnp.ones(2)}
    z0 = jnp.zeros(3), jnp.zeros(())
    gradient = jax.grad(
        lambda p: sj.solve_equilibrium(transition, p, z0, context, PICARD_CONFIG).z[0].sum()
    )(params)
    assert_close(
        gradient, {"b": 2 * jax.random.uniform(context["key"], (3,)), "unused": jnp.zeros(2)}
    )


def test_gradient_supports_transition_with_custom_vjp():
    @jax.custom_vjp
    def squash(x):
        return jnp.tanh(x)

    squash.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (1 - y**2),))
    K, u = problem()
    _, gradients = root_and_gradients(K, u, transition=lambda K, z, u: squash(z @ K + u))
    assert_close(gradients, exact(K, u)[1])


@pytest.mark.parametrize(
    ("mode", "outer", "options"),
    [
        ("implicit", jax.jacfwd, {}),
        ("implicit", jax.jacrev, PICARD_OPTIONS),
        ("implicit_jvp", jax.jacfwd, PICARD_OPTIONS),
        ("implicit_jvp", jax.jacrev, {}),
    ],
)
def test_second_derivatives_are_exact(mode, outer, options):
    K, u = problem(4, 1)

    def second(root):
        return jax.jit(outer(jax.grad(lambda p: jnp.sin(root(*p)).sum())))((K, u))

    actual = second(lambda K, u: solve(K, u, backward_mode=mode, **options).z)
    assert_close(actual, second(iterate_100_steps))


@pytest.mark.parametrize(
    "options",
    [
        {"backward_mode": "implicit_jvp"},
        {"backward_mode": "unrolled", "solver": "picard", "tol": 3e-7},
    ],
)
def test_forward_mode_jacobian_matches_explicit_loop(options):
    K, u = problem(4, 2)
    jacobian = jax.jit(jax.jacfwd(lambda K, u: solve(K, u, **options).z, (0, 1)))(K, u)
    assert_close(jacobian, jax.jit(jax.jacfwd(iterate_100_steps, (0, 1)))(K, u))


@pytest.mark.parametrize(
    ("solver", "steps"),
    [("auto", 12), ("picard", 20), ("anderson", 4), ("broyden", 4), ("newton", 2)],
)
def test_unrolled_gradient_matches_finite_difference_of_truncated_solve(solver, steps, x64):
    point = tuple(map(np.float64, problem(8, 2, 0.99, "symmetric", scale=0.05)))
    direction = tuple(map(np.float64, problem(8, 2, seed=1)))
    options = {"backward_mode": "unrolled", "max_iter": steps, "on_failure": "ignore"}
    run = jax.jit(
        jax.value_and_grad(lambda p: jnp.sin(solve(*p, solver=solver, **options).z).sum())
    )
    gradient = run(point)[1]
    slope = sum(np.vdot(*pair) for pair in zip(gradient, direction, strict=True))
    assert_close(slope, directional_difference(lambda p: run(p)[0], point, direction), 1e-6)
    with pytest.raises(AssertionError):
        assert_close(gradient, exact(*point)[1], 1e-5)


@pytest.mark.parametrize("solver", METHODS)
def test_unrolled_gradient_of_converged_solve_approximates_implicit_gradient(solver):
    """One sample is at its root from the start, and must not turn the gradient into NaN."""
    K, u = problem(norm=0.5)
    u[0] = 0
    options = {"backward_mode": "unrolled", "anderson_batch_dims": 1, "tol": 1e-6, "max_iter": 16}
    _, (dK, du) = root_and_gradients(K, u, solver=solver, **options)
    expected = exact(K, u)[1]
    assert_close((dK, du[1:]), (expected[0], expected[1][1:]), 5e-3)


@pytest.mark.parametrize(
    ("options", "steps", "damping"),
    [
        ({"backward_mode": "jfb"}, 1, 1),
        ({"backward_mode": "neumann", "neumann_terms": 3}, 3, 1),
        ({"backward_mode": "phantom", "phantom_steps": 4, "phantom_tau": 0.6}, 4, 0.6),
    ],
)
def test_approximate_modes_match_gradient_of_steps_from_root(options, steps, damping):
    K, u = problem()
    root = np.float32(exact(K, u)[0])

    def loss(K, u, z=root):
        for _ in range(steps):
            z += damping * (tanh_map(K, z, u) - z)
        return jnp.sin(z).sum()

    assert_close(root_and_gradients(K, u, **options)[1], jax.jit(jax.grad(loss, (0, 1)))(K, u))


def test_shine_is_exact_in_one_dimension_and_more_accurate_than_jfb():
    K, u = np.float32([[0.8]]), np.float32([[0.1]])
    result, gradients = root_and_gradients(K, u, backward_mode="shine", history=1)
    assert result.solver == "broyden"
    assert_close(gradients, exact(K, u)[1], 0.02)

    K, u = problem(4, 8, 0.9, "positive", scale=0.05)
    errors = [
        np.linalg.norm(
            root_and_gradients(K, u, anderson_batch_dims=1, **options)[1][1] - exact(K, u)[1][1]
        )
        for options in ({"backward_mode": "shine"}, {"backward_mode": "jfb", "solver": "picard"})
    ]
    assert errors[0] < 0.75 * errors[1]


@pytest.mark.parametrize("mode", ["implicit", "unrolled"])
def test_gradient_of_indexed_state_matches_explicit_steps(mode):
    K, u = problem()
    gradient = jax.grad(
        lambda K: solve(K, u, indexing=[2], backward_mode=mode, solver="picard").states[0].sum()
    )(K)
    assert_close(gradient, jax.grad(lambda K: tanh_map(K, jnp.tanh(u), u).sum())(K))


def test_backward_probe_accumulates_adjoint_solve_statistics():
    K, u = problem()

    def report(repeats, **options):
        def loss(probe):
            return sum(jnp.sin(solve(K, u, probe=probe, **options).z).sum() for _ in range(repeats))

        return jax.grad(loss)(sj.BackwardProbe())

    once, twice = report(1), report(2)
    assert once.converged and 0 < once.residual <= 1e-5 and 0 < once.iterations < once.evaluations
    assert twice.iterations == 2 * once.iterations and twice.residual == once.residual
    short = report(1, solver="picard", backward_max_iter=2, on_failure="ignore")
    assert (short.status, short.iterations) == (sj.Status.MAX_ITER, 2) and short.residual > 1e-3


def test_memory_does_not_grow_with_the_iteration_count():
    K, u = problem(128, 128)

    def temporary_bytes(steps):
        loss = jax.grad(lambda K: solve(K, u, max_iter=steps, backward_max_iter=steps).z.sum())
        return jax.jit(loss).lower(K).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1000) - temporary_bytes(10) < u.nbytes


def test_nested_solve_has_exact_value_and_gradient():
    def transition(a, z, _):
        return (
            0.25
            * sj.solve_equilibrium(
                lambda a, y, z: a * y + z, a, 0 * z, z, sj.SolverConfig(tol=1e-6, **PICARD_OPTIONS)
            ).z
            + 1
        )

    def root(a):
        return sj.solve_equilibrium(transition, a, 0.0, None, PICARD_CONFIG).z

    assert_close(jax.value_and_grad(root)(0.5), (2.0, 4.0))
