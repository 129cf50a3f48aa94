"""Certificates must hold for any weights, and when the solver stops early."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import silva_jax as sj
from tests.oracles import assert_close

KEY = jax.random.key(0)
X = np.float32(np.random.default_rng(0).normal(size=(40, 3)))
EARLY = sj.SolverConfig(solver="picard", max_iter=2, on_failure="ignore")


@pytest.mark.parametrize("name", ["lben", "orthogonal", "sandwich", "cpl"])
def test_weights_trained_to_break_the_lipschitz_bound_only_reach_it(name):
    options = {"parameterization": name, "lipschitz_bound": 2, "key": KEY}
    options |= {} if name == "lben" else {"recurrent_bound": 0.5}
    model, optimizer = sj.SILVALipschitzRobustEquilibrium(3, 4, 2, **options), optax.adam(0.05)

    def slope(model):
        return jnp.linalg.norm(jnp.diff(model(X[:2] / 20), axis=0)) / np.linalg.norm(
            (X[0] - X[1]) / 20
        )

    def climb(carry, _):
        value, gradient = jax.value_and_grad(lambda model: -slope(model))(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (eqx.apply_updates(carry[0], updates), state), -value

    (trained, _), slopes = jax.lax.scan(climb, (model, optimizer.init(model)), None, 200)
    assert 1.6 < slopes.max() <= 2.002

    for factor in (1, 100):
        model = jax.tree.map(lambda weight, factor=factor: factor * weight, trained)
        result = model(X, return_result=True)
        labels, radii = result.output.argmax(1), result.certified_radius
        assert result.converged.all() and np.any(radii > 0)
        attacked = sj.pgd_attack(model, X, labels, radii, key=KEY)
        assert np.all(np.linalg.norm(attacked - X, axis=1) <= radii * 1.0001 + 1e-6)
        assert np.all((model(attacked).argmax(1) == labels) | (radii == 0))

    hasty = sj.SILVALipschitzRobustEquilibrium(3, 4, 2, config=EARLY, **options)
    hasty = jax.tree.unflatten(jax.tree.structure(hasty), jax.tree.leaves(trained))
    early, right = hasty(X, return_result=True), trained(X, return_result=True)
    assert np.all(early.certified_radius <= right.certified_radius + 1e-3)


def test_lben_solves_its_equation_as_enumerating_active_sets_does():
    model = sj.SILVALipschitzRobustEquilibrium(3, 4, 2, key=KEY)
    model = eqx.tree_at(lambda model: model.core.square, model, 30 * model.core.square)
    context = model.context(X)
    _, operator, drives, _ = map(np.float64, context.matrices)
    U, Q = np.float64(model.core.injection), np.float64(model.core.head)
    assert np.linalg.eigvalsh(operator + operator.T - Q @ Q.T - U.T @ U).min() > 0
    assert np.abs(np.linalg.eigvals(np.eye(4) - operator)).max() > 1

    def root(drive):
        for active in map(np.array, itertools.product([False, True], repeat=4)):
            z = np.zeros(4)
            z[active] = np.linalg.solve(operator[np.ix_(active, active)].T, drive[active])
            if np.allclose(z, np.maximum(z - z @ operator + drive, 0)):
                return z

    assert_close(model(X), np.array([root(drive) for drive in drives]) @ Q, 1e-3)


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("infinity", 1)])
def test_the_attack_finds_a_linear_models_worst_case(norm, dual):
    weight = np.float32([[1, 0], [-2, 0], [0.5, 0]])
    attacked = sj.pgd_attack(lambda x: x @ weight, X, np.zeros(40, int), 0.3, norm=norm, key=KEY)
    assert_close(
        (X - attacked) @ weight[:, 0], np.full(40, 0.3 * np.linalg.norm(weight[:, 0], dual))
    )


def threshold_model(**options):
    """Class 1 where the first input is positive, reached through a slow recurrence."""
    model = sj.SILVASerializedSmoothingEquilibrium(
        3, 1, 2, sigma=0.5, contraction=0.9, key=KEY, **options
    )
    weights = [[[0.1, 0, 0]], [0], [[5]], [[-1], [1]], [0, 0]]
    return jax.tree.unflatten(jax.tree.structure(model), [jnp.float32(w) for w in weights])


@pytest.mark.parametrize("serialized", [True, False])
def test_smoothing_covers_the_true_radius_and_abstains_on_the_boundary(serialized):
    x = np.float32([[0.4, 0, 0]] * 1000 + [[0, 1, 1]] * 1000)
    found = threshold_model().certify(x, 300, alpha=0.05, serialized=serialized, seed=0)
    assert 0.01 < np.mean(found.radius[:1000] > 0.4) < 0.065
    assert found.radius[:1000].mean() > 0.3 and np.all(found.predicted_class[:1000] == 1)
    assert np.mean(found.predicted_class[1000:] >= 0) < 0.065
    assert np.all(found.radius[found.predicted_class < 0] == 0)


def test_unanimous_votes_give_the_closed_form():
    model = threshold_model()
    found = model.certify(np.float32([[-9, 0, 0]]), 1234, key=KEY)
    assert found.counts.tolist() == [[1234, 0]]
    assert found.radius[0] == pytest.approx(0.5 * scipy.stats.norm.ppf(0.001 ** (1 / 1234)))


@pytest.mark.parametrize("norm", ["infinity", "spectral"])
def test_early_stopping_never_counts_a_vote_that_the_exact_solve_would_not(norm):
    options = {"sigma": 1, "contraction": 0.9, "norm": norm, "key": KEY}
    model = sj.SILVASerializedSmoothingEquilibrium(3, 8, 4, **options)
    model = eqx.tree_at(lambda model: model.recurrent, model, jnp.eye(8)[::-1])
    warm, cold = (model.certify(X, 500, serialized=flag, seed=1) for flag in (True, False))
    assert np.all(warm.counts <= cold.counts) and warm.counts.sum() > 0.95 * cold.counts.sum()


def test_noise_drawn_in_the_states_space_has_the_law_of_noisy_inputs():
    model = sj.SILVASerializedSmoothingEquilibrium(3, 2, 4, sigma=2, key=KEY)
    noisy = model(np.repeat(X[:1], 20_000, 0), key=KEY).argmax(1)
    shares = model.certify(X[:1], 20_000, seed=2).counts[0] / 20_000
    np.testing.assert_allclose(shares, np.bincount(noisy, minlength=4) / 20_000, atol=0.015)


@pytest.mark.parametrize("config", [None, EARLY], ids=["converged", "stopped early"])
def test_no_sampled_or_attacked_point_leaves_its_interval(config):
    exact, model = (
        sj.SILVACertifiedEquilibrium(3, 6, 3, config=c, key=KEY) for c in (None, config)
    )
    exact, model = (
        eqx.tree_at(lambda m: m.recurrent, m, 9 * jnp.abs(m.recurrent)) for m in (exact, model)
    )
    labels = exact(X).argmax(1)
    certificate = model.certify(X, 0.05, labels)
    corners = [X + 0.05 * np.float32(signs) for signs in itertools.product([-1, 0, 1], repeat=3)]
    for x in [*corners, sj.pgd_attack(exact, X, labels, 0.05, norm="infinity", key=KEY)]:
        result, bounds = exact(x, return_result=True), certificate.bounds
        assert np.all((bounds.state_lower <= result.state) & (result.state <= bounds.state_upper))
        assert np.all(
            (bounds.output_lower <= result.output) & (result.output <= bounds.output_upper)
        )
        assert np.all(
            result.output[np.arange(40), labels, None] - result.output >= certificate.margins
        )
    if config is None:
        assert certificate.certified.any()
        assert_close(model.interval_bounds(X, X).output_upper, exact(X), 0.01)
        assert not model.certify(X, 0.05, labels + 3).certified.any()
