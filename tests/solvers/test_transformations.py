import functools

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import silva_jax as sj
from tests.oracles import (
    METHODS,
    PICARD_OPTIONS,
    RUNTIME_ERRORS,
    assert_close,
    count_compilations,
    exact,
    problem,
    solve,
    tanh_map,
)

OPTIONS = [
    *({"solver": name, "backward_solver": name} for name in METHODS),
    {"solver": "picard", "backward_solver": sj.GMRES()},
    {"solver": optx.FixedPointIteration(1e-5, 1e-5), "backward_solver": lx.LU()},
    {"solver": "picard", "backward_mode": "implicit_jvp", "backward_solver": "gmres"},
    {"solver": "anderson", "backward_mode": "unrolled", "tol": 3e-7, "max_iter": 16},
    {"solver": "picard", "backward_mode": "neumann", "neumann_terms": 30},
]


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4,), ("devices",), (axis_type,), devices=jax.devices("cpu"))


def map_with_scan(function):
    return lambda K, u: jax.lax.map(lambda row: function(K, row), u)


def map_over_shards(function):
    def run(K, u):
        return jax.shard_map(
            function, mesh=make_mesh(), in_specs=(P(), P("devices")), out_specs=P("devices")
        )(K, u)

    return run


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_gradients_through_shard_map(options):
    """`z0` is replicated, whereas the root varies over the mesh axis."""
    K, u = problem(batch=4, norm=0.4)
    root = map_over_shards(lambda K, u: solve(K, u, z0=jnp.zeros(u.shape), **options).z)
    gradients = jax.jit(jax.grad(lambda K, u: jnp.sin(root(K, u)).sum(), (0, 1)))(K, u)
    assert_close(gradients, exact(K, u)[1], 3e-4)


MAPS = {
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "pmap": lambda f: jax.pmap(f, in_axes=(None, 0), backend="cpu"),
    "scan": map_with_scan,
}


@pytest.mark.parametrize(
    ("map_name", "options"),
    [
        *((name, {}) for name in MAPS),
        ("vmap", OPTIONS[4]),
        ("scan", OPTIONS[4]),
        ("vmap", OPTIONS[6]),
        ("pmap", OPTIONS[6]),
    ],
    ids=str,
)
def test_gradients_inside_mapped_functions(map_name, options):
    K, u = problem(batch=4)

    def loss(K, u):
        result = solve(K, u, **options)
        return jnp.sin(result.z).sum(), result

    (dK, du), result = MAPS[map_name](jax.grad(loss, (0, 1), has_aux=True))(K, u)
    assert_close((result.z, (dK.sum(0), du)), exact(K, u))
    assert result.converged.shape == (4,)


def test_vmap_preserves_iteration_count_of_each_batch_element():
    cases = [
        problem(32, 2, 0.3),
        problem(32, 2, 0.99, "symmetric", 0.01),
        problem(32, 2, -3, "positive"),
    ]
    # At the default tolerance the slow map stops at its rounding error, which batching changes.
    solve_case = functools.partial(solve, tol=1e-4)
    batched = jax.vmap(solve_case)(*map(np.stack, zip(*cases, strict=True)))
    for index, case in enumerate(cases):
        unbatched = solve_case(*case)
        assert abs(batched.iterations[index] - unbatched.iterations) <= 2
        assert_close(batched.z[index], unbatched.z, 1e-5)


@pytest.mark.parametrize(
    ("axis_type", "options"), [(AxisType.Auto, PICARD_OPTIONS), (AxisType.Explicit, {})]
)
def test_jit_over_sharded_inputs(axis_type, options):
    K, u = problem(batch=4)
    sharded = jax.device_put(u, NamedSharding(make_mesh(axis_type), P("devices")))
    with jax.set_mesh(make_mesh(axis_type)):
        gradient = jax.jit(jax.grad(lambda u: jnp.sin(solve(K, u, **options).z).sum()))(sharded)
    assert_close(gradient, exact(K, u)[1][1])


def test_sharded_state_with_collective_matches_unsharded_solve():
    K, u = problem(batch=4)
    u[0] *= 1e-3

    def coupled(mean):
        return lambda K, z, u: tanh_map(K, (z + mean(z)) / 2, u)

    root = map_over_shards(
        lambda K, u: solve(K, u, coupled(lambda z: jax.lax.pmean(z, "devices"))).z
    )

    def with_gradient(root):
        return jax.jit(jax.value_and_grad(lambda K: jnp.sin(root(K, u)).sum()))(K)

    assert_close(
        with_gradient(root),
        with_gradient(lambda K, u: solve(K, u, coupled(lambda z: z.mean(0)), **PICARD_OPTIONS).z),
    )


def test_failure_on_one_device_raises():
    K, u = problem(batch=4)
    u[2, 0] = np.nan
    with pytest.raises(RUNTIME_ERRORS, match="non-finite"):
        jax.pmap(lambda u: solve(K, u, solver="picard").z, backend="cpu")(u).block_until_ready()


@pytest.mark.parametrize(
    ("transform", "options"),
    [(lambda f: f, {}), (jax.jit, PICARD_OPTIONS), (jax.grad, {}), (jax.vmap, PICARD_OPTIONS)],
)
def test_second_call_retraces_the_transition_without_compiling(transform, options):
    K, u = problem()
    traces = []

    def transition(K, z, u):
        traces.append(z)
        return tanh_map(K, z, u)

    run = transform(lambda u: solve(K, u, transition, **options).z.sum())
    run(u)
    with count_compilations() as compilations:
        run(u + 1)
    assert len(traces) == (1 if transform is jax.jit else 2) and not compilations


def test_every_dot_general_uses_highest_precision():
    """On accelerators the default is TF32, in which the tolerance cannot be reached."""
    K, u = problem()
    inner = jax.jit(lambda K: solve(K, u, backward_solver="gmres").z.sum())
    lines = jax.jit(jax.grad(inner)).lower(K).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
