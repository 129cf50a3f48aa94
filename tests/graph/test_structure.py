import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

import silva_jax as sj
from silva_jax.experiments.records import fingerprint_arrays
from tests.oracles import RUNTIME_ERRORS, assert_close


def dense_adjacency(edge_index, nodes, normalization, self_loops):
    A = self_loops * np.eye(nodes)
    np.add.at(A, tuple(edge_index[::-1]), 1)
    received, sent = np.maximum(A.sum(1, keepdims=True), 1), np.maximum(A.sum(0), 1)
    return {"sum": A, "mean": A / received, "symmetric": A / np.sqrt(received * sent)}[
        normalization
    ]


@pytest.mark.parametrize(("nodes", "edges"), [(1, 0), (1, 3), (9, 0), (9, 4), (20, 70), (6, 200)])
@pytest.mark.parametrize(
    ("normalization", "self_loops"), [("sum", False), ("mean", False), ("symmetric", True)]
)
def test_aggregation_and_its_derivatives_equal_the_dense_matrix(
    nodes, edges, normalization, self_loops
):
    """The edges are directed, repeated and crowded on a few nodes."""
    random = np.random.default_rng(edges)
    edge_index = (nodes * random.random((2, edges)) ** 3).astype(int)
    x = random.normal(size=(nodes, 3)).astype("float32")
    A = dense_adjacency(edge_index, nodes, normalization, self_loops)

    def products(graph):
        def aggregate(x):
            return graph.aggregate(x, normalization, self_loops)

        return *jax.jvp(aggregate, (x,), (2 * x,)), jax.vjp(aggregate, x)[1](x)[0]

    expected = A @ x, 2 * A @ x, A.T @ x
    assert_close(jax.jit(products)(sj.make_graph(x, edge_index)), expected, 1e-5)
    assert_close(jax.jit(lambda e: products(sj.make_graph(x, e)))(edge_index), expected, 1e-5)


@pytest.mark.parametrize("is_traced", [False, True])
def test_infinite_value_reaches_only_its_neighbours(is_traced):
    """Node 3 sends only to node 0 and receives nothing, so its slots in the table are empty."""
    edge_index = np.array([[3, 1, 1, 2, 2, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 2]])
    x = np.float32([[1], [2], [4], [np.inf]])

    def aggregate(edge_index):
        return sj.make_graph(x, edge_index).aggregate(x, "sum")

    actual = (jax.jit(aggregate) if is_traced else aggregate)(edge_index)
    np.testing.assert_array_equal(actual[:, 0], [np.inf, 6, 1, 0])


def test_graph_arrays_keep_the_fingerprint_that_checkpoints_store():
    edge_index = np.stack([np.arange(30) % 7, np.arange(30) ** 2 % 9])
    assert fingerprint_arrays(sj.make_graph(np.ones((9, 1), "float32"), edge_index)) == (
        "9b56f760e2e2139e10b4bf27ae89ee2566cad1420c5a13a02c69a37dad47ea3c"
    )


def test_pooling_with_unsorted_ids_and_an_empty_graph():
    x = np.float32([[-1], [5], [-3]])
    graph = sj.make_graph(x, batch=[2, 0, 2])
    pooled = [graph.pool(x, name)[:, 0].tolist() for name in ("mean", "sum", "max")]
    assert pooled == [[5, 0, -2], [5, 0, -4], [5, 0, -1]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"edge_index": [[0], [3]]}, "3 nodes, numbered 0 to 2, but it holds 3"),
        ({"edge_index": [[-1], [0]]}, "holds -1"),
        ({"edge_index": np.array([[2**32], [0]])}, "holds 4294967296"),
        ({"edge_index": [[0, 1], [1, 2], [2, 0]]}, r"\(2, edges\), got \(3, 2\)"),
        ({"edge_index": [[0.5], [1.0]]}, "must hold integers"),
        ({"edge_index": [[0], [1]], "edge_attr": np.ones((2, 1))}, "1 rows"),
        ({"batch": [0, 1]}, r"shape \(3,\)"),
        ({"batch": [0, 1, 2], "num_graphs": 2}, "batch is out of range"),
        ({"num_graphs": 2}, "needs batch"),
    ],
)
def test_bad_structure_is_refused(inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sj.make_graph(np.ones((3, 2)), **inputs)


def test_traced_structure_is_checked_when_it_runs():
    x, bad = jnp.ones((3, 2)), jnp.array([[0], [3]])
    layer = sj.SILVALayer(2, 4, key=jax.random.key(0))
    with pytest.raises(RUNTIME_ERRORS, match="edge_index is out of range"):
        jax.jit(lambda edges: layer(x, edges))(bad).block_until_ready()
    with pytest.raises(ValueError, match="pass num_graphs"):
        jax.jit(lambda batch: layer(x, batch=batch))(jnp.zeros(3, int))

    quiet = sj.SILVALayer(2, 4, config=sj.SolverConfig(on_failure="ignore"), key=jax.random.key(0))
    run = jax.jit(lambda edges: quiet(x, edges, return_result=True))
    assert run(bad).status == sj.Status.NONFINITE
    assert "callback" not in run.lower(bad).as_text()


def test_a_graphs_tuple_must_add_up():
    graphs = jraph.GraphsTuple(
        np.ones((3, 2)), None, None, None, None, np.array([1, 1]), np.array([0, 0])
    )
    with pytest.raises(ValueError, match="adds up to 2, but there are 3"):
        sj.make_graph(graphs)
