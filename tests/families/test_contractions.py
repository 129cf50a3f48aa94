"""The multiscale, subhomogeneous and Bayesian families, with weights chosen to break them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import silva_jax as sj
from silva_jax.nn.images import convolve
from tests.oracles import assert_close, exact

KEY = jax.random.key(0)
X = np.float32(np.random.default_rng(0).normal(size=(3, 5)))
IMAGES = np.float32(np.random.default_rng(0).normal(size=(2, 1, 7, 5)))


def aligned(model, size=10):
    """All weights large and of one sign, which is the worst case for a norm."""
    return jax.tree.map(lambda weight: size * jnp.abs(weight), model)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (1, 1)])
def test_the_convolution_bound_holds_and_is_tight_for_a_flat_kernel(size, stride):
    def ratio(kernel):
        dense = convolve(np.eye(264, dtype="float32").reshape(-1, 12, 11, 2), kernel, stride)
        return np.linalg.norm(dense.reshape(264, -1), 2) / sj.convolution_norm_bound(kernel, stride)

    assert ratio(jax.random.normal(KEY, (size, size, 2, 3))) <= 1.00001
    assert 0.9 < ratio(jnp.ones((size, size, 2, 3))) <= 1.00001


@pytest.mark.parametrize("form", ["vectors", "images"])
def test_multiscale_bounds_hold(form):
    if form == "vectors":
        x, order, shapes = X, np.inf, [(3, 4), (3, 2)]
        model = sj.SILVALipschitzMultiscaleEquilibrium(5, (4, 2), 2, contraction=0.7, key=KEY)
    else:
        x, order, shapes = IMAGES, 2, [(2, 2, 7, 5), (2, 3, 4, 3), (2, 2, 2, 2)]
        options = {"stride": 1, "contraction": 0.7, "key": KEY}
        model = sj.SILVALipschitzImageEquilibrium(1, (7, 5), (2, 3, 2), 2, **options)
    model = eqx.tree_at(
        lambda model: model.injection, aligned(model), aligned(model.injection, 0.1)
    )
    context, root = model.context(x), model(x, return_result=True).state
    assert [scale.shape for scale in model.split_state(root)] == shapes

    z, step = model.initial_state(context), jax.jit(lambda z: model.transition(z, context))
    norm = np.linalg.norm(sj.full_jacobian(step, z), order)
    assert 0.2 < norm <= model.lipschitz_bound() <= 0.70001
    for steps in range(4):
        error = model.state_norm(jax.tree.map(jnp.subtract, z, root))
        assert np.all(error <= model.error_bound(x, z))
        assert np.all(error <= model.error_bound(x, steps=steps))
        z = step(z)


def test_multiscale_parts_are_replaceable():
    parts = {"injection": lambda x: jnp.tile(x[0, :3], 2), "readout": lambda z: z[:2], "key": KEY}
    model = sj.SILVALipschitzMultiscaleEquilibrium(5, (4, 2), 2, **parts)
    root = exact(model.recurrent_weight().T, np.tile(X[:, :3], 2))[0]
    assert_close(model(X[:, None]), root[:, :2])
    with pytest.raises(ValueError, match=r"readout must return shape \(3,\), got \(2,\)"):
        sj.SILVALipschitzMultiscaleEquilibrium(5, (4, 2), 3, **parts)(X[:, None])

    parts |= {"injection": jnp.sin, "readout": lambda scales: scales[1].mean((1, 2))}
    model = sj.SILVALipschitzImageEquilibrium(1, (7, 5), (1, 3), 3, **parts)
    result = model(IMAGES, return_result=True)
    assert_close(result.output, result.state[1].mean((1, 2)))


@pytest.mark.parametrize(
    ("signed", "p"), [(False, np.inf), (True, np.inf), (False, 1), (True, 300)]
)
def test_the_subhomogeneous_counterexample_has_one_root(signed, p):
    """Used as they are, these weights have the roots (1, 0.2321) and (0.2321, 1)."""
    model = sj.SILVASubhomogeneousEquilibrium(
        2, 2, 1, norm_p=p, signed=signed, input_map=jnp.zeros_like, key=KEY
    )
    model = eqx.tree_at(lambda model: model.weight, model, 5 * jnp.array([[1.0, -1], [-1, 1]]))
    starts = jnp.array([[1, 0.2321], [0.2321, 1]])
    assert_close(model(starts, z0=starts, return_result=True).state, np.full((2, 2), 2 ** (-1 / p)))


@pytest.mark.parametrize("form", ["vectors", "images", "graph"])
def test_every_subhomogeneous_form_solves_its_equation_from_any_start(form):
    options, edges = {"norm_p": 3, "power": 0.7, "key": KEY}, np.array([[0, 1], [1, 2]])
    model, inputs = {
        "vectors": lambda: (sj.SILVASubhomogeneousEquilibrium(5, 4, 2, **options), [X]),
        "images": lambda: (
            sj.SILVASubhomogeneousImageEquilibrium(1, (7, 5), 4, 2, **options),
            [IMAGES],
        ),
        "graph": lambda: (sj.SILVASubhomogeneousGraphEquilibrium(5, 4, 2, **options), [X, edges]),
    }[form]()
    z = np.asarray(model(*inputs, return_result=True).state)
    start = jax.random.uniform(KEY, z.shape) ** 8
    assert_close(model(*inputs, z0=start, return_result=True).state, z)

    weight, drive = (
        np.abs(2 * model.weight / model.weight.shape[1]),
        jax.vmap(model.input_map)(inputs[0]),
    )
    if form == "images":
        padded, drive = np.pad(z, [(0, 0), (1, 1), (1, 1), (0, 0)]), np.moveaxis(drive, 1, -1)
        heard = np.concatenate([padded[:, i : i + 4, j : j + 3] for i, j in np.ndindex(3, 3)], -1)
    else:
        heard = z if form == "vectors" else np.array([[2, 0, 0], [1, 1, 0], [0, 1, 1]]) / 2 @ z
    u = (np.tanh(heard @ weight.T) + np.maximum(drive, 0) + 1.603) ** 0.7
    assert_close(z, u / np.linalg.norm(u, 3, -1, keepdims=True))


def test_bayesian_draws_contract_and_warm_starts_change_nothing():
    def run(sequential):
        model = sj.SILVABayesianDEQ(5, 6, 2, posterior_std=3, sequential=sequential, key=KEY)

        def loss(model):
            result = model(X, key=KEY, return_result=True)
            return jnp.sin(result.output).sum(), result

        return model, *jax.jit(jax.grad(loss, has_aux=True))(model)

    (model, gradient, result), (_, warm_gradient, warm) = run(False), run(True)
    assert_close(warm.sample_outputs, result.sample_outputs)
    assert_close(jax.tree.leaves(warm_gradient), jax.tree.leaves(gradient), 1e-3)
    for key, z in zip(jax.random.split(KEY, 4), result.state, strict=True):
        context = model.draw(key).context(X)
        assert np.abs(context.recurrent).sum(0).max() <= 0.50001
        assert_close(z, exact(context.recurrent, context.stimulus, z)[0])
    assert_close(result.probabilities, scipy.special.softmax(result.sample_outputs, 2).mean(0))
    assert_close(result.entropy, scipy.stats.entropy(result.probabilities, axis=1))


def test_the_kl_term_and_the_predictive_variance_match_sampling():
    model = sj.SILVABayesianDEQ(
        5,
        2,
        2,
        posterior_std=0.2,
        contraction=1e-6,
        activation="identity",
        readout="identity",
        key=KEY,
    )
    result = model(X, key=KEY, posterior_samples=20_000, return_result=True)
    variance = 0.2**2 * (1 + np.sum(X**2, 1, keepdims=True))
    np.testing.assert_allclose(result.predictive_variance / variance, 1, 0.05)

    means = np.concatenate([np.ravel(x) for x in jax.tree.leaves(model.mean)])
    draws = np.random.default_rng(0).normal(means, 0.2, (50_000, len(means)))
    density = scipy.stats.norm.logpdf
    sampled = (density(draws, means, 0.2) - density(draws, 0, 0.5)).sum(1).mean()
    assert float(model.kl_divergence(0.5)) == pytest.approx(sampled, 0.01)
