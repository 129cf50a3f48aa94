import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import silva_jax as sj
from silva_jax.solvers.staging import call_with_rewrites, stage
from tests.oracles import assert_close
from tests.solvers.staging.programs import (
    apply_staged,
    apply_staged_transpose,
    convolve,
    sample_normal,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def shard_rows(function, axis_name="rows"):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], (axis_name,)), jax.P(axis_name)
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)


def swap_shards(z):
    return lax.ppermute(z, "rows", [(0, 1), (1, 0)])


def find_axes(function, transform):
    results = []

    def record_axes(z):
        results.append(stage(function, z)[0].get_collective_axes())
        return z

    jax.eval_shape(transform(record_axes), jnp.ones((2, 2, 2)))
    return results[0]


TRANSFORMS = {
    "shard_map": lambda f: shard_rows(lambda z: f(z[0])[None]),
    "pmap": lambda f: jax.pmap(f, "rows"),
    "vmap": lambda f: jax.vmap(f, axis_name="rows"),
}
COLLECTIVES = {
    "psum": lambda z: z + lax.psum(z, "rows"),
    "pmax": lambda z: z + lax.pmax(z, "rows"),
    "ppermute": swap_shards,
    "all_gather": lambda z: lax.all_gather(z, "rows")[0],
    "all_to_all": lambda z: lax.all_to_all(z, "rows", 0, 0, tiled=True),
    "psum_scatter": lambda z: z + lax.psum_scatter(z, "rows", tiled=True),
    "scan": lambda z: lax.fori_loop(0, 2, lambda _, z: jax.checkpoint(swap_shards)(z), z),
    "cond": lambda z: lax.cond(z[0, 0] > 0, swap_shards, jnp.sin, z),
    "custom_jvp": jax.custom_jvp(swap_shards),
    "linear_solve": lambda z: lax.custom_linear_solve(swap_shards, z, lambda f, b: f(b)),
}
COLLECTIVES["custom_jvp"].defjvps(lambda tangent, _, z: swap_shards(tangent))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_collective_reports_its_axis(transform):
    for name, collective in COLLECTIVES.items():
        assert find_axes(collective, TRANSFORMS[transform]) == ("rows",), name


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "function",
    [
        lambda z: z * lax.axis_index("rows"),
        lambda z: z / lax.psum(1.0 + lax.axis_index("rows"), "rows"),
    ],
    ids=["axis_index", "invariant_psum"],
)
def test_step_without_communication_reports_no_axis(function, transform):
    assert find_axes(function, TRANSFORMS[transform]) == ()


def test_axis_bound_inside_the_transition_is_not_reported():
    assert find_axes(shard_rows(swap_shards), jax.jit) == ()
    assert find_axes(TRANSFORMS["vmap"](COLLECTIVES["psum"]), TRANSFORMS["vmap"]) == ()
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (jax.sharding.AxisType.Auto,) * 2)

    def shard_axis(function, name, spec):
        return jax.shard_map(function, in_specs=spec, out_specs=spec, axis_names={name})

    def swap_both_axes(z):
        return lax.ppermute(swap_shards(z), "columns", [(0, 1), (1, 0)])

    with jax.set_mesh(mesh):
        inner = shard_axis(swap_both_axes, "columns", jax.P(None, "columns"))
        assert find_axes(inner, lambda f: shard_axis(f, "rows", jax.P("rows"))) == ("rows",)


@pytest.mark.parametrize("transform", ["shard_map", "pmap"])
def test_solve_with_ppermute_finds_the_root_of_the_global_state(transform):
    def transition(rate, z, x):
        return rate * swap_shards(z) + x

    def find_root(rate):
        config = sj.SolverConfig(solver="picard")
        return sj.solve_equilibrium(transition, rate, 0 * rate, 1.0, config).z

    # The first shard is constant after one step, and the second after two.
    actual = TRANSFORMS[transform](find_root)(np.float32([[0.0], [0.25]]))
    assert_close(actual, np.array([[1.0], [1.25]]))


@pytest.mark.parametrize("apply", [apply_staged, apply_staged_transpose, call_with_rewrites])
@pytest.mark.parametrize("location", ["inside", "outside"])
def test_convolution_under_shard_map_is_unchanged(apply, location):
    z, kernel = sample_normal(2, 6, 4, 4), sample_normal(6, 6, 3, 3)

    def apply_layer(z):
        return swap_shards(jax.nn.relu(convolve(z, kernel)))

    def compute_output(z):
        if location == "inside":
            return apply(shard_rows(apply_layer), z)
        return shard_rows(lambda z: apply(apply_layer, z))(z)

    expected, pull_back = jax.vjp(lambda z: jnp.maximum(convolve(z, kernel), 0)[::-1], z)
    expected = pull_back(z)[0] if apply is apply_staged_transpose else expected
    assert_close(jax.jit(compute_output)(z), expected)
