"""Every built-in branch, on a batch that holds each awkward case."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy.special import softmax

import silva_jax as sj
from silva_jax.graph.search import best_partners
from silva_jax.graph.weighted import weighted_sum
from silva_jax.layers import slots
from tests.oracles import assert_close, count_compilations

KEY, DIM = jax.random.key(0), 8
# One graph has one node, one has no edges, and all but one are smaller than k.
SIZES = [6, 1, 3, 2]
OPTIONS = {sj.GridLocal: {"width": 2}, sj.GraphAttentionLocal: {"edge_dim": 2}}
BRANCHES = {
    kind.__name__: (slot, name, OPTIONS.get(kind, {}))
    for slot, named in slots.BUILT_IN.items()
    for name, kind in named.items()
}
KWARGS = {"local": "local_kwargs", "global_term": "global_kwargs", "self_term": "self_kwargs"}


def awkward_batch(seed=0):
    """Unsorted ids, duplicate edges, a loop, and nodes that no edge reaches."""
    random = np.random.default_rng(seed)
    batch = random.permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    first, last = np.flatnonzero(batch == 0), np.flatnonzero(batch == 3)
    edges = np.hstack([random.choice(first[1:], (2, 9)), last[[[0, 0, 1], [1, 1, 1]]]])
    x, edge_attr = random.normal(size=(len(batch), DIM)), random.normal(size=(12, 2))
    return np.float32(x), edges, np.float32(edge_attr), batch


def part(graph, x, edges, edge_attr, batch):
    nodes, kept = np.flatnonzero(batch == graph), batch[edges[0]] == graph
    senders, receivers = np.searchsorted(nodes, edges[:, kept])
    sizes = np.array([len(nodes)]), np.array([kept.sum()])
    return jraph.GraphsTuple(x[nodes], edge_attr[kept], receivers, senders, None, *sizes)


def layer_with(name):
    slot, name, options = BRANCHES[name]
    parts = {"local": "none", "global_term": "none", slot: name, KWARGS[slot]: options}
    return sj.SILVALayer(DIM, DIM, **parts, key=KEY)


@jax.jit
def step(layer, graph):
    context = layer.context(graph)
    return layer.transition(jnp.sin(3 * graph.x), context)


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_is_equivariant_isolated_and_blind_to_padding(name):
    layer = layer_with(name)
    for seed in range(3):
        x, edges, edge_attr, batch = arrays = awkward_batch(seed)

        def run(*arrays):
            return np.asarray(step(layer, layer.context(*arrays).graph))

        together = run(*arrays)
        order = np.random.default_rng(seed).permutation(len(x))
        if name == "GridLocal":  # A pixel's place in its own image is its position.
            order = np.argsort(batch, kind="stable")
        moved = run(x[order], np.argsort(order)[edges][:, ::-1], edge_attr[::-1], batch[order])
        np.testing.assert_allclose(moved, together[order], atol=1e-5)

        spoiled = run(np.where(batch[:, None] == 2, np.nan, x), *arrays[1:])
        np.testing.assert_array_equal(spoiled[batch != 2], together[batch != 2])

        for graph, size in enumerate(SIZES):
            padded = jraph.pad_with_graphs(part(graph, *arrays), 20, 20, 3)
            alone = step(layer, layer.context(padded).graph)[:size]
            np.testing.assert_allclose(alone, together[batch == graph], atol=1e-5)


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_contracts_and_converges_for_large_weights(name):
    layer = jax.tree.map(lambda weight: 10 * weight, layer_with(name))
    x, *structure = awkward_batch()
    graph = sj.make_graph(x / 30, *structure)
    assert layer.lipschitz_constant() == 0.9
    assert layer(graph, return_result=True).converged.all()

    @jax.jit
    def linear_part(layer):
        context = layer.context(graph)
        context = context._replace(stimulus=context.stimulus / 100)
        return sj.full_jacobian(lambda z: layer.transition(z, context), 0 * x)

    assert np.abs(np.linalg.eigvals(linear_part(layer))).max() <= 0.9001


def affine(linear, rows):
    return rows @ np.float64(linear.weight).T + (0 if linear.bias is None else linear.bias)


def test_attention_with_edge_features_matches_a_loop_over_nodes():
    y, (senders, receivers), edge_attr, _ = arrays = awkward_batch()
    branch = sj.GraphAttentionLocal(DIM, heads=2, edge_dim=2, key=KEY)
    values = affine(branch.linear, y).reshape(-1, 2, DIM // 2)
    expected = np.zeros_like(values)
    for node in set(receivers):
        heard = values[senders[receivers == node]]
        scores = np.sum(heard * branch.sender + values[node] * branch.receiver, 2)
        scores += edge_attr[receivers == node] @ branch.edge.T
        weights = softmax(np.maximum(scores, 0.2 * scores), 0)
        expected[node] = np.sum(weights[..., None] * heard, 0)
    assert_close(branch(y, graph=sj.make_graph(*arrays)), expected.reshape(y.shape))
    assert not branch(y, graph=sj.make_graph(y, np.zeros((2, 0), int))).any()
    with pytest.raises(ValueError, match=r"edge_attr of shape \(edges, 2\), got None"):
        branch(y, graph=sj.make_graph(*arrays[:2]))


def test_top_k_branches_match_sorting_all_pairs():
    random = np.random.default_rng(0)
    batch = random.permutation(np.repeat([0, 1, 2], [700, 3, 200]))
    y = np.float32(random.normal(size=(len(batch), DIM)))
    graph, apart = sj.make_graph(y, batch=batch), batch[:, None] != batch

    def keep_best(scores):
        scores = np.where(apart, -np.inf, scores)
        return np.where(scores >= np.sort(scores)[:, -4, None], scores, -np.inf)

    local, attention = sj.TopKLocal(DIM, 4, key=KEY), sj.TopKGlobalAttention(DIM, 4, key=KEY)
    distances = np.sum((np.float64(y)[:, None] - y) ** 2, 2) + np.diag(np.full(len(y), np.inf))
    near = np.isfinite(keep_best(-distances))
    weights = softmax(
        keep_best(affine(attention.query, y) @ affine(attention.key, y).T / 8**0.5), 1
    )
    expected = (
        affine(local.linear, near @ y / near.sum(1, keepdims=True)),
        weights @ affine(attention.value, y),
    )
    assert_close(jax.jit(lambda y: (local(y, graph=graph), attention(y, graph=graph)))(y), expected)


def test_top_k_holds_no_matrix_of_all_pairs():
    x = jnp.zeros((20_000, DIM))
    search = jax.jit(lambda x: best_partners(x, x, sj.make_graph(x), 4, False))
    assert search.lower(x).compile().memory_analysis().temp_size_in_bytes < len(x) ** 2 / 20


def test_the_grid_branch_is_a_convolution():
    branch, images = sj.GridLocal(3, width=5, key=KEY), jax.random.normal(KEY, (2, 4, 5, 3))
    kernel = branch.linear.weight.reshape(3, 3, 3, 3)
    expected = jax.lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "OHWI", "NHWC")
    )
    y = images.reshape(-1, 3)
    found = branch(y, graph=sj.make_graph(y, batch=np.arange(40) // 20))
    assert_close(found, expected.reshape(-1, 3))


def test_the_weighted_sum_holds_under_every_transformation():
    y, edges, weights, _ = awkward_batch()
    graph = sj.make_graph(y, edges)

    def plain(y, weights):
        messages = y[edges[0]] * jnp.repeat(weights, DIM // 2, 1)
        return jax.ops.segment_sum(messages, edges[1], len(y))

    def results(total):
        def loss(y, weights):
            return jnp.sin(total(y, weights)).sum()

        slopes, devices = jax.grad(loss, (0, 1)), PartitionSpec("devices")
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), devices)
        mapped = jax.vmap(slopes, (0, None))
        spread = jax.shard_map(
            lambda ys: mapped(ys, weights)[0], mesh=mesh, in_specs=devices, out_specs=devices
        )
        pair = jnp.stack([y, 2 * y])
        return jax.hessian(loss, (0, 1))(y, weights), mapped(pair, weights), spread(pair)

    ours, expected = (
        jax.jit(results, static_argnums=0)(total)
        for total in (lambda y, weights: weighted_sum(graph, y, weights), plain)
    )
    assert_close(ours, expected)


def test_minibatches_of_varying_size_need_few_compilations():
    data = sj.make_rings(120, seed=0)
    arrays = data.x, data.edge_index, np.zeros((data.edge_index.shape[1], 1)), data.batch
    graphs = [part(graph, *arrays) for graph in range(118)]
    model = sj.SILVAGraphNetwork(2, 8, 2, task="graph", key=KEY)
    batches = [sj.pad_graphs(graphs[i : i + 8], num_graphs=8) for i in range(0, 118, 8)]
    with count_compilations() as compilations:
        outputs = [np.asarray(eqx.filter_jit(model)(batch)) for batch in batches]
    assert len(compilations) <= 3
    whole = model(data.x, data.edge_index, batch=data.batch)
    assert_close(np.vstack([output[:8] for output in outputs])[:118], whole[:118])
