"""Rewritten scatters equal JAX's own, forward and transposed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ops import segment_sum

import silva_jax as sj
from silva_jax.solvers.staging import mixed_precision, scatter, stage
from tests.oracles import assert_close
from tests.solvers.staging.programs import (
    apply_staged,
    apply_staged_transpose,
    list_primitives,
    sample_normal,
)

NODE_COUNT, EDGE_COUNT = 12, 36
Z, WEIGHTS = sample_normal(NODE_COUNT, 16), sample_normal(EDGE_COUNT, 1, seed=1)
# A multigraph with a hub and isolated nodes in each direction.
EDGES = (NODE_COUNT * np.random.default_rng(0).random((2, EDGE_COUNT)) ** 3).astype("int32")
INVALID_EDGES = EDGES.copy()
INVALID_EDGES[0, :4] = INVALID_EDGES[1, 3:7] = -1, NODE_COUNT, -NODE_COUNT - 1, 100


@pytest.fixture(autouse=True)
def rewrite_small_scatters(monkeypatch):
    monkeypatch.setattr(scatter, "_MIN_UPDATE_SIZE", 0)


def pass_messages(z, edges=EDGES):
    return segment_sum(z[edges[0]] * WEIGHTS, edges[1], NODE_COUNT)


def pass_with_mode(mode):
    def function(z, edges):
        messages = z.at[edges[0]].get(mode=mode, fill_value=2) * WEIGHTS
        return jnp.sin(z).at[edges[1]].add(messages, mode=mode)

    return function


def pass_attention(z, edges):
    scores = jnp.tanh(z[edges[0], :2] + z[edges[1], 2:4])
    heads = jnp.stack([z, z**2], 1)[edges[0]] * scores[..., None]
    return segment_sum(heads, edges[1], NODE_COUNT).prod(1)


def pass_differences(z, edges):
    differences = (jnp.take(z, edges[0], 0) - z[edges[1]]) / 2 + Z[0] + Z[EDGES[0]]
    return segment_sum(jnp.where(WEIGHTS > 0, differences, 0), edges[1], NODE_COUNT)


def pass_with_index_matrices(z, edges):
    senders, receivers = edges.reshape(2, NODE_COUNT, -1)
    return z.at[receivers].add(z[senders] * WEIGHTS.reshape(NODE_COUNT, -1, 1) + z[:, None])


def pass_batch(z, edges):
    return jax.vmap(pass_messages, (0, None))(jnp.stack([z, z**2]), edges).sum(0)


def is_rewritten(function, z=Z):
    """Whether the loop is left with no top-level scatter."""
    return "scatter-add" not in list_primitives(stage(function, z)[0].apply_rewrites(z))


def apply_rewritten(function, z, edges):
    def transition(z):
        return function(z, edges)

    assert is_rewritten(transition, z)
    return apply_staged(transition, z), apply_staged_transpose(transition, z)


def apply_as_written(function, z, edges):
    output, pull_back = jax.vjp(lambda z: function(z, edges), z)
    return output, pull_back(z)[0]


def compute_both(function, z, edges):
    return jax.jit(lambda *xs: [f(function, *xs) for f in (apply_rewritten, apply_as_written)])(
        z, edges
    )


CASES = {
    "segment_sum": (pass_messages, INVALID_EDGES),
    "clip": (pass_with_mode("clip"), INVALID_EDGES),
    "fill": (pass_with_mode("fill"), INVALID_EDGES),
    "uint8": (pass_with_mode("fill"), INVALID_EDGES.astype("uint8")),
    "attention": (pass_attention, EDGES),
    "differences": (pass_differences, EDGES),
    "index_matrices": (pass_with_index_matrices, INVALID_EDGES),
    "inner_vmap": (pass_batch, INVALID_EDGES),
}


@pytest.mark.parametrize(("function", "edges"), CASES.values(), ids=CASES)
def test_rewrite_preserves_the_value_and_the_transpose(function, edges):
    with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        assert_close(*compute_both(function, Z, edges), 1e-6)


def test_transposed_gather_is_rewritten():
    transpose = stage(pass_messages, Z)[0].jacobian_transpose(Z)
    assert "scatter-add" in list_primitives(transpose)
    primitives = set(list_primitives(transpose.apply_rewrites(Z)))
    # The table and the indices of its slots are computed outside the loop.
    assert primitives == {"add", "broadcast_in_dim", "jit", "optimization_barrier", "pad"}


def test_per_node_factors_are_not_stored_per_edge():
    def function(z):
        return jnp.tanh(z[EDGES[0].reshape(NODE_COUNT, -1)].sum(1))

    def check_constants():
        transpose = stage(function, Z)[0].jacobian_transpose(Z).apply_rewrites(Z)
        assert "scatter-add" not in list_primitives(transpose)
        assert max(x.size for x in transpose.constants) == Z.size

    jax.eval_shape(check_constants)


def test_non_finite_rows_reach_only_their_neighbours():
    z = Z.copy()
    z[EDGES[0, 0], 0], z[-1, 1], z[5, 2] = np.inf, np.nan, -np.inf
    for actual, expected in zip(*compute_both(pass_messages, z, EDGES), strict=True):
        assert np.isfinite(expected).any(0).all() and not np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_float64_with_indices_beyond_int32(x64):
    edges = EDGES.astype("int64")
    edges[:, 0] += 2**32
    with jax.numpy_rank_promotion("raise"):
        assert_close(*compute_both(pass_with_mode("fill"), Z.astype(float), edges), 1e-14)


def test_narrow_indices_into_more_nodes_than_their_dtype_counts():
    z, edges = sample_normal(130, 16), np.arange(2 * 390).reshape(2, -1, 1).astype("int8")

    def function(z, edges):
        rows = lax.gather(z, edges[0], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 16))
        dimensions = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        return lax.scatter_add(z, edges[1], rows, dimensions, mode="drop")

    assert_close(*compute_both(function, z, edges), 1e-6)


@pytest.mark.parametrize("edge_axis", [None, 0], ids=["shared", "batched"])
@pytest.mark.parametrize("transformation", ["vmap", "shard_map"])
def test_mapped_states_and_indices(transformation, edge_axis):
    z = np.stack([Z, Z[::-1]])
    edges = EDGES if edge_axis is None else np.stack([EDGES, INVALID_EDGES])

    def apply_mapped(apply):
        return jax.vmap(lambda *xs: apply(pass_messages, *xs), (0, edge_axis))

    def apply_to_shard(z, edges):
        outputs = apply_rewritten(pass_messages, z[0], edges if edge_axis is None else edges[0])
        return [x[None] for x in outputs]

    function = apply_mapped(apply_rewritten)
    if transformation == "shard_map":
        mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ("batch",)), jax.P("batch")
        in_specs = spec, jax.P() if edge_axis is None else spec
        function = jax.shard_map(apply_to_shard, mesh=mesh, in_specs=in_specs, out_specs=spec)
    assert_close(jax.jit(function)(z, edges), jax.jit(apply_mapped(apply_as_written))(z, edges))


def test_partitioned_indices_are_sorted():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("edges",))
    edges = jax.device_put(INVALID_EDGES, jax.NamedSharding(mesh, jax.P(None, "edges")))
    function = jax.jit(lambda edges: apply_staged(lambda z: pass_messages(z, edges), Z))
    assert "stablehlo.sort" in function.lower(edges).as_text()
    assert_close(function(edges), jax.jit(pass_messages)(Z, INVALID_EDGES))


def test_replicated_arrays_on_an_explicit_mesh():
    def function(z, edges):
        return z.at[edges[1]].add(z.astype("bfloat16")[edges[0]].astype("float32"))

    edges = EDGES.reshape(2, NODE_COUNT, -1)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=jax.devices()[:2])):
        actual = jax.jit(lambda z, edges: apply_staged(lambda z: function(z, edges), z))(
            *jax.device_put((Z, edges), jax.P())
        )
    assert_close(actual, jax.jit(function)(Z, edges))


def test_export_with_a_symbolic_edge_count():
    def sum_neighbours(edges):
        return apply_staged(lambda z: segment_sum(z[edges[0]], edges[1], NODE_COUNT), Z)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, edges"), "int32")
    expected = np.zeros_like(Z)
    np.add.at(expected, EDGES[1], Z[EDGES[0]])
    assert_close(jax.export.export(jax.jit(sum_neighbours))(shape).call(EDGES), expected)


UNCHANGED = {
    "dependent_indices": lambda z: pass_messages(z, (EDGES[0], z[EDGES[1]].argmax(1))),
    "stored_updates": lambda z: segment_sum(jnp.tanh(z[EDGES[0]]), EDGES[1], NODE_COUNT),
    "short_rows": lambda z: jnp.tile(pass_messages(z[:, :8]), 2),
    "few_edges": lambda z: z.at[EDGES[1, :20]].add(z[EDGES[0, :20]]),
    "partial_rows": lambda z: z.at[EDGES[1], :8].add(z[EDGES[0], :8]),
    "bfloat16": lambda z: segment_sum(z.astype("bfloat16")[EDGES[0]], EDGES[1], NODE_COUNT),
}


@pytest.mark.parametrize("function", UNCHANGED.values(), ids=UNCHANGED)
def test_other_scatters_are_unchanged(function):
    jax.eval_shape(lambda: np.testing.assert_(not is_rewritten(function)))


def test_selection_follows_the_size_the_platform_and_the_option(set_platform, monkeypatch):
    def check_selection():
        assert is_rewritten(pass_messages)
        with sj.disable_rewrites():
            assert not is_rewritten(pass_messages)
        set_platform("gpu")
        assert not is_rewritten(pass_messages)
        set_platform("cpu")
        monkeypatch.setattr(scatter, "_MIN_UPDATE_SIZE", EDGE_COUNT * 16 + 1)
        assert not is_rewritten(pass_messages)

    jax.eval_shape(check_selection)


def test_reduced_precision_steps_also_gather(set_platform, monkeypatch):
    set_platform("cpu", has_bfloat16=True)
    monkeypatch.setattr(mixed_precision, "MIN_CPU_MULTIPLICATIONS", 0)
    z, weights = sample_normal(NODE_COUNT, 128), sample_normal(128, 128)

    def approximate_transition(z):
        return stage(lambda z: pass_messages(z @ weights), z)[0].reduce_precision(z)(z)[1](z)

    traced = jax.jit(approximate_transition).trace(z)
    assert f"{EDGE_COUNT}x128" not in traced.lower().as_text()
    assert_close(traced.lower().compile()(z), jax.jit(pass_messages)(z @ weights))


def test_root_and_gradient_equal_those_of_the_dense_linear_system():
    def build_matrix(weights):
        return jnp.zeros((NODE_COUNT, NODE_COUNT)).at[EDGES[1], EDGES[0]].add(weights[:, 0])

    def solve_dense(weights):
        return jnp.linalg.solve(jnp.eye(NODE_COUNT) - build_matrix(weights), Z)

    def solve_sparse(weights):
        def transition(weights, z, x):
            return segment_sum(z[EDGES[0]] * weights, EDGES[1], NODE_COUNT) + x

        config = sj.SolverConfig(solver="picard", tol=1e-6)
        return sj.solve_equilibrium(transition, weights, jnp.zeros_like(Z), Z, config).z

    def differentiate(solve):
        return jax.jit(jax.value_and_grad(lambda w: jnp.square(solve(w)).sum()))(WEIGHTS / 10)

    assert_close(differentiate(solve_sparse), differentiate(solve_dense))
