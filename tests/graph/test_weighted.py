import jax
import jax.numpy as jnp
import numpy as np
import pytest

import silva_jax as sj
from silva_jax.graph.weighted import weighted_sum
from tests.oracles import assert_close


def make_inputs(node_count, edge_count, head_count):
    """A multigraph with self-loops, isolated nodes and a few nodes of high in-degree."""
    rng = np.random.default_rng(edge_count)
    senders = rng.integers(node_count, size=edge_count)
    receivers = (node_count * rng.random(edge_count) ** 3).astype(int)
    values = rng.normal(size=(node_count, 2 * head_count)).astype("float32")
    weights = rng.normal(size=(edge_count, head_count)).astype("float32")
    return sj.make_graph(values, np.stack([senders, receivers])), values, weights


@pytest.mark.parametrize("sizes", [(1, 3, 1), (5, 0, 2), (12, 7, 2), (9, 100, 3)])
def test_primitive_preserves_values_and_derivatives(sizes):
    graph, *arguments = make_inputs(*sizes)

    @jax.jit
    def compute_derivatives(*arguments):
        gradient = jax.grad(lambda *xs: jnp.sin(weighted_sum(graph, *xs)).sum(), (0, 1))
        return weighted_sum(graph, *arguments), jax.jvp(gradient, arguments, arguments)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = compute_derivatives(*arguments)
        with sj.disable_rewrites():
            assert_close(actual, compute_derivatives(*arguments))


def test_disable_rewrites_removes_the_primitive():
    function, inputs = jax.jit(weighted_sum), make_inputs(12, 7, 2)
    traced = function.trace(*inputs)
    assert "weighted_sum[" in str(traced.jaxpr)
    assert "gather" in traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    with sj.disable_rewrites():
        assert "weighted_sum[" not in str(function.trace(*inputs).jaxpr)
