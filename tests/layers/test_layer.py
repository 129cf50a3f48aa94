import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import silva_jax as sj
from tests.graph.test_structure import dense_adjacency
from tests.oracles import PICARD_CONFIG, assert_close, count_compilations

KEY = jax.random.key(0)


def random_graph(nodes=7, edges=15, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(nodes, 3)).astype("float32"), random.integers(nodes, size=(2, edges))


def graphs_tuple(x, edge_index):
    sizes = np.array([len(x)]), np.array([edge_index.shape[1]])
    return jraph.GraphsTuple(x, None, edge_index[1], edge_index[0], None, *sizes)


def scaled(model, factor):
    return jax.tree.map(lambda weight: factor * weight, model)


@pytest.mark.parametrize(
    ("normalization", "normalize"), [("mean", False), ("symmetric", False), ("mean", True)]
)
def test_root_and_gradients_match_the_equation_written_densely(normalization, normalize):
    x, edge_index = random_graph()
    options = {"local_kwargs": {"normalization": normalization}, "normalize": normalize}
    options["config"] = None if normalize else PICARD_CONFIG
    layer = sj.SILVALayer(3, 8, self_term="linear", contraction=None, key=KEY, **options)
    layer = eqx.tree_at(lambda m: m.stimulus, scaled(layer, 0.3), scaled(layer.stimulus, 3))
    A = dense_adjacency(edge_index, len(x), normalization, normalization == "symmetric")

    def dense(layer, x):
        def step(_, z):
            y, mean_field = jnp.tanh(z), layer.global_term.linear
            field = jax.vmap(layer.stimulus)(x) + y @ layer.self_term.linear.weight.T
            z = jnp.tanh(field + A @ y @ layer.local.linear.weight.T + mean_field(y.mean(0)))
            standard = (z - z.mean(1, keepdims=True)) / jnp.sqrt(z.var(1, keepdims=True) + 1e-5)
            return layer.norm.weight * standard + layer.norm.bias if normalize else z

        return jax.lax.fori_loop(0, 100, step, jnp.zeros((len(x), 8)))

    def with_gradients(run):
        return jax.jit(
            jax.value_and_grad(lambda *inputs: jnp.sin(3 * run(*inputs) + 1).sum(), (0, 1))
        )

    ours = with_gradients(lambda layer, x: layer(x, edge_index))(layer, x)
    with jax.enable_x64():
        assert_close(ours, with_gradients(dense)(*jax.tree.map(np.float64, (layer, x))))


@pytest.mark.parametrize("normalization", ["mean", "symmetric"])
def test_the_default_layer_contracts_for_any_weights(normalization):
    """Equal weights in every branch and a star of edges bring the bound within reach."""
    x, star = (
        np.zeros((6, 3), "float32"),
        np.array([[0] * 5 + [1, 2, 3, 4, 5], [1, 2, 3, 4, 5] + [0] * 5]),
    )
    layer = sj.SILVALayer(
        3, 4, self_term="linear", local_kwargs={"normalization": normalization}, key=KEY
    )
    layer = jax.tree.map(lambda w: jnp.full_like(w, 1e4 if w.ndim == 2 else 0), layer)
    jacobian = jax.jit(jax.jacobian(layer.transition))(jnp.zeros((6, 4)), layer.context(x, star))
    assert 0.85 < np.abs(np.linalg.eigvals(jacobian.reshape(24, 24))).max() <= 0.9 + 1e-5

    layer = sj.SILVALayer(
        3, 4, self_term="linear", local_kwargs={"normalization": normalization}, key=KEY
    )
    for factor in (0, 1, 10, 1000):
        x, edge_index = random_graph(seed=factor)
        roots = [
            scaled(layer, factor)(x, edge_index, z0=jnp.full((7, 4), start))
            for start in (-5.0, 5.0)
        ]
        assert_close(*roots)


def test_the_spectral_bound_is_an_upper_bound_and_a_close_one():
    random = np.random.default_rng(0)
    for matrix in [
        np.eye(64),
        1e15 * random.normal(size=(64, 64)),
        1e-15 * random.normal(size=(3, 40)),
    ]:
        assert (
            1 - 1e-6
            <= sj.spectral_norm_bound(jnp.asarray(matrix)) / np.linalg.norm(matrix, 2)
            < 1.04
        )
    value, gradient = jax.value_and_grad(sj.spectral_norm_bound)(jnp.zeros((3, 3)))
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("task", ["node", "graph"])
def test_every_form_of_a_batch_gives_each_graph_its_lone_answer(task):
    parts = [random_graph(7, 15), random_graph(1, 0, seed=1), random_graph(7, 15, seed=2)]
    model = sj.SILVAGraphNetwork(3, 8, 2, task=task, head_hidden_dims=[4], key=KEY)
    alone = np.concatenate([model(*part) for part in parts])
    packed = jraph.batch_np([graphs_tuple(*part) for part in parts])
    padded = jraph.pad_with_graphs(packed, 20, 64, 5)
    assert_close(model(packed), alone)
    assert_close(jax.jit(lambda graphs: model(graphs))(padded)[: len(alone)], alone)

    order = np.random.default_rng(0).permutation(15)
    edge_index = np.argsort(order)[np.stack([packed.senders, packed.receivers])]
    shuffled = model(
        packed.nodes[order], edge_index=edge_index, batch=np.repeat([0, 1, 2], [7, 1, 7])[order]
    )
    assert_close(shuffled, alone[order] if task == "node" else alone)


def test_padding_cannot_upset_a_users_branch():
    def summed(y, edge_index):
        return jnp.zeros_like(y).at[edge_index[1]].add(0.1 * y[edge_index[0]])

    linear = {"activation": jax.nn.identity, "output_activation": jax.nn.identity}
    layer = sj.SILVALayer(3, 4, local=summed, global_term="none", key=KEY, **linear)
    graphs = graphs_tuple(*random_graph())
    # Ten loops of weight 0.1 leave the padding node without a fixed point.
    assert_close(layer(jraph.pad_with_graphs(graphs, 9, 25))[:7], layer(graphs))


def test_nan_in_one_graph_spares_the_others():
    x, edge_index = random_graph()
    layer = sj.SILVALayer(3, 4, config=sj.SolverConfig(on_failure="ignore"), key=KEY)
    result = layer(
        jraph.batch_np([graphs_tuple(x * np.nan, edge_index), graphs_tuple(x, edge_index)]),
        return_result=True,
    )
    assert result.converged.tolist() == [False, True]
    assert_close(result.state[7:], layer(x, edge_index))


def test_dropout_draws_one_mask_per_solve():
    x, edge_index = random_graph(40, 90)
    layer = sj.SILVALayer(3, 16, dropout=0.5, key=KEY)
    first, same, other = (layer(x, edge_index, key=jax.random.key(seed)) for seed in (1, 1, 2))
    assert (first == same).all() and not np.allclose(first, other, atol=0.1)
    context = layer.context(x, edge_index, key=jax.random.key(1))
    assert_close(layer.transition(first, context), first)
    ratios = np.asarray(context.stimulus / layer.context(x, edge_index).stimulus)
    assert set(ratios.round(4).flat) == {0, 2} and 0.9 < ratios.mean() < 1.1
    assert_close(layer(x, edge_index), sj.SILVALayer(3, 16, key=KEY)(x, edge_index), 0)


def test_sparse_features_give_the_dense_answer_and_take_dropout():
    x, edge_index = random_graph()
    sparse = BCOO.fromdense(np.maximum(x, 0))
    layer = sj.SILVALayer(3, 4, input_dropout=0.5, key=KEY)
    assert_close(layer(sparse, edge_index), layer(sparse.todense(), edge_index))
    assert not np.allclose(layer(sparse, edge_index, key=KEY), layer(sparse, edge_index), atol=0.01)


class EdgeWeighted(eqx.Module):
    gain: jax.Array

    def __call__(self, y, edge_index, edge_attr, batch=None):
        return jnp.zeros_like(y).at[edge_index[1]].add(self.gain * edge_attr * y[edge_index[0]])


def test_stacks_take_a_branch_and_a_solver_per_layer_and_all_of_it_trains():
    x, edge_index = random_graph()
    model = sj.SILVAGraphNetwork(
        3,
        [6, 5],
        2,
        local=lambda dim, index: EdgeWeighted(jnp.full(dim, 0.1)) if index else "graph",
        config=[
            PICARD_CONFIG,
            sj.SolverConfig(solver="broyden", backward_solver="picard"),
        ],
        key=KEY,
    )

    def loss(model):
        result = model(x, edge_index=edge_index, edge_attr=np.ones((15, 1)), return_result=True)
        return (result.output**2).sum(), result

    gradients, result = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert [solve.solver for solve in result.solver_results] == ["picard", "broyden"]
    assert result.state.shape == (7, 5) and all(leaf.any() for leaf in jax.tree.leaves(gradients))


def test_seeds_under_vmap_and_pmap_match_lone_runs():
    x, edge_index = random_graph()

    def gradient(key):
        return jax.grad(lambda model: (model(x, edge_index) ** 2).sum())(
            sj.SILVAGraphNetwork(3, 8, 2, key=key)
        )

    keys = jax.random.split(KEY, 4)
    alone = jax.jit(gradient)(keys[3])
    for together in (jax.jit(jax.vmap(gradient))(keys), jax.pmap(gradient, backend="cpu")(keys)):
        assert_close(jax.tree.map(lambda leaf: leaf[3], together), alone)


def test_a_plain_call_compiles_once_for_all_graphs_of_a_size():
    model = sj.SILVAGraphNetwork(3, 8, 2, key=KEY)
    model(*random_graph())
    with count_compilations() as compilations:
        model(*random_graph(seed=1))
    assert not compilations


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local": "grpah"}, "Unknown local 'grpah'.*'graph'"),
        ({"local": None}, "Unknown local None"),
        ({"local": "none", "local_kwargs": {"normalization": "mean"}}, "would ignore"),
        ({"local_kwargs": {"normalization": "sum"}}, "Unknown normalization"),
        ({"local": lambda y, positions: y}, "needs \\['positions'\\]"),
        ({"local": lambda y: y[:, :1]}, r"local branch must return shape \(7, 8\), got \(7, 1\)"),
        ({"local": ["graph", "graph"]}, "2 entries for 1 layers"),
        ({"contraction": 1.0}, "contraction must"),
        ({"dropout": 1.0}, "dropout must"),
        ({"pooling": "max"}, "would ignore pooling"),
        ({"task": "edge"}, "Unknown task"),
        ({"in_dim": 4}, r"\(nodes, 4\), got \(7, 3\)"),
        ({"drop_out": 0.1}, "drop_out"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sj.SILVAGraphNetwork(**{"in_dim": 3, "hidden_dims": 8, "out_dim": 2} | options, key=KEY)(
            *random_graph()
        )


def test_the_spectral_bounds_derivatives_are_those_of_the_schatten_norm(x64):
    def by_singular_values(matrix):
        return jnp.sum(jnp.linalg.svd(matrix, compute_uv=False) ** 128) ** (1 / 128)

    matrix = np.eye(4, 3) + 0.01 * np.random.default_rng(0).normal(size=(4, 3))
    found, expected = (
        jax.jit(lambda x, f=f: (f(x), jax.grad(f)(x), jax.hessian(f)(x)))(matrix)
        for f in (sj.spectral_norm_bound, by_singular_values)
    )
    assert_close(found, expected, 1e-7)
