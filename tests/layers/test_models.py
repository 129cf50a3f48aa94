"""The preset, reductions, blocks, cortex layers, and parts written in Flax."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import silva_jax as sj
from silva_jax.nn.point import ARCHITECTURES
from tests.layers.test_layer import KEY, random_graph
from tests.oracles import PICARD_CONFIG, assert_close, directional_difference, exact

X, EDGES = random_graph()
budgeted = pytest.mark.filterwarnings("ignore::silva_jax.ConvergenceWarning")


def gradient(model, *inputs):
    return eqx.filter_jit(eqx.filter_grad(lambda model: jnp.sin(model(*inputs) + 1).sum()))(model)


def moves(tree):
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(np.isfinite(x).all() and np.any(x) for x in leaves)


@budgeted
@pytest.mark.parametrize(
    ("options", "local", "global_term"),
    [
        ({}, "GraphAttentionLocal", "GatedMeanFieldGlobal"),
        ({"graph_mode": "mean", "attention_mode": "static"}, "GraphLocal", "MeanFieldGlobal"),
        ({"local_depth": 2, "attention_mode": "none"}, "Repeated", "NoneType"),
        ({"graph_mode": "none", "attention_mode": "topk"}, "NoneType", "TopKGlobalAttention"),
    ],
)
def test_the_preset_takes_its_damped_steps_and_reports_the_truth(options, local, global_term):
    model = sj.SILVAGraphPresetNetwork(3, 8, 2, stack_alphas=[0.3], max_iter=4, key=KEY, **options)
    (layer,) = model.stack.layers
    assert (type(layer.local).__name__, type(layer.global_term).__name__) == (local, global_term)
    context, z = layer.context(X, EDGES), jnp.zeros((len(X), 8))
    transition = jax.jit(sj.SILVALayer.transition)
    for _ in range(4):
        z = 0.7 * z + 0.3 * transition(layer, z, context)
    result, image = model(X, EDGES, return_result=True), transition(layer, z, context)
    (solve,) = result.solver_results
    assert_close((solve.z, result.output), (z, model.head(jnp.tanh(z))))
    assert not solve.converged
    assert solve.residual == pytest.approx(np.linalg.norm(image - z) / np.linalg.norm(image), 1e-3)


@budgeted
def test_the_presets_gradient_is_that_of_its_steps_and_its_dropout_works(x64):
    model = sj.SILVAGraphPresetNetwork(3, 8, 2, max_iter=3, dropout=0.5, key=KEY)
    run = jax.jit(jax.value_and_grad(lambda x, key: jnp.sin(model(x, EDGES, key=key)).sum()))
    x, direction = np.float64(X), np.float64(random_graph(seed=1)[0])
    expected = directional_difference(lambda x: run(x, KEY)[0], x, direction)
    assert np.sum(run(x, KEY)[1] * direction) == pytest.approx(float(expected), 1e-5)
    assert run(x, KEY)[0] != run(x, jax.random.key(1))[0]


@pytest.mark.parametrize(
    "options", [{"k_neighbors": 3}, {"graph_mode": "mean", "num_heads": 2}, {"graph_mode": "GCN"}]
)
def test_the_preset_refuses_what_it_would_ignore(options):
    with pytest.raises(ValueError, match="would ignore|Unknown graph_mode"):
        sj.SILVAGraphPresetNetwork(3, 8, 2, key=KEY, **options)


def test_every_dense_form_solves_the_classical_equation():
    layer = sj.silva_deq_reduction_layer(3, 8, contraction=None, key=KEY)
    layer = jax.tree.map(lambda weight: 0.7 * weight, layer)
    K, u = layer.self_term.linear.weight.T, layer.stimulus(X)
    expected = exact(K, u)[0]
    assert_close(layer(X), expected)
    pair = sj.silva_deq(lambda z, u: (jnp.tanh(z[1] @ K + u), z[0]), (0 * u, 0 * u), u)
    assert_close(pair, (expected, expected))

    block = sj.SILVAMultiscaleDEQBlock(3, 3, 5, key=KEY)
    context = block.context(X)
    assert np.linalg.norm(context.recurrent, 2) <= 0.850001
    root = exact(context.recurrent, context.stimulus)[0]
    assert_close(block.split_state(block(X)), (root[:, :3], root[:, 3:]))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_point_architecture_fits_in_a_cortex_layer(name):
    shape = [(4,), (5, 4), (4, 7, 6)][ARCHITECTURES[name][1] - 1]
    layer = sj.SILVACortexLayer(
        state_dim=4,
        input_encoder="identity",
        state_network=name,
        state_network_kwargs={"tokens": 5} if name == "mlp_mixer" else None,
        config=sj.SolverConfig(solver="picard"),
        key=KEY,
    )
    x, network = jax.random.normal(KEY, (2, *shape)), layer.state_network[0].module
    z = layer(x)
    assert_close(z[1], jnp.tanh(x[1] + jax.jit(lambda z: network(jnp.tanh(z)))(z[1])))
    with pytest.raises(ValueError, match="Expected one example of shape"):
        network(jnp.zeros((3, 3)))


def test_every_slot_and_link_of_a_cortex_network_trains():
    keys = jax.random.split(KEY, 5)
    full = sj.SILVACortexLayer(
        3,
        8,
        state_network="mlp",
        self_terms="linear",
        local_terms=["graph", "topk"],
        global_terms="mean",
        interaction_terms=lambda y, stimulus: 0.05 * y * stimulus,
        output_network=jax.tree.map(lambda w: w / 2, eqx.nn.Linear(8, 8, key=keys[0])),
        config=PICARD_CONFIG,
        key=keys[1],
    )
    network = sj.SILVACortexNetwork(
        [full, sj.SILVACortexLayer(6, 4, self_terms="linear", key=keys[2])],
        links=eqx.nn.Linear(8, 6, key=keys[3]),
        head=eqx.nn.Linear(4, 2, key=keys[4]),
    )
    assert moves(gradient(network, X, EDGES))
    assert full.lipschitz_constant() is None and network.layers[1].lipschitz_constant() == 0.9


def linen_dense(inputs, outputs):
    return sj.FlaxModule(flax.linen.Dense(outputs), jnp.zeros(inputs), key=KEY)


def nnx_dense(inputs, outputs):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("dense", [linen_dense, nnx_dense])
def test_flax_modules_train_as_branch_readout_and_transition(dense, tmp_path):
    model = sj.SILVAGraphNetwork(
        3,
        4,
        2,
        local=dense(4, 4),
        readout=dense(4, 2),
        activation=lambda z: z / 4,
        config=PICARD_CONFIG,
        key=KEY,
    )
    nodes = sj.NodeExamples(sj.make_graph(X, EDGES), np.int32(X[:, 0] > 0))
    config = sj.TrainConfig(epochs=30, learning_rate=0.03)
    fit = sj.fit_supervised(model, nodes, config=config, key=KEY, progress=False)
    assert fit.history["loss"][-1] < fit.history["loss"][0] / 2
    assert moves(jax.tree.map(jnp.subtract, fit.model, model))
    sj.save_model(tmp_path, fit.model)
    assert eqx.tree_equal(sj.load_model(tmp_path, like=model), fit.model)

    whole = dense(3, 3)
    whole = whole if isinstance(whole, sj.FlaxModule) else sj.FlaxModule(whole)
    whole = jax.tree.map(lambda weight: weight / 3 + 0.1, whole)
    bias, kernel = whole.parameters
    assert_close(sj.silva_deq(whole, jnp.zeros(3)), np.linalg.solve(np.eye(3) - kernel.T, bias))
    assert moves(jax.grad(lambda whole: sj.silva_deq(whole, jnp.zeros(3)).sum())(whole))
