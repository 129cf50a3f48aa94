"""The recurrent network and the growth model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import silva_jax as sj
from silva_jax.experiments.tasks.economy import time_iteration
from tests.oracles import assert_close

KEY = jax.random.key(0)
U = np.float32(np.random.default_rng(0).normal(size=(2, 40, 2)))


def network(seed=0, size=None, **options):
    model = sj.SILVARecurrentEquilibriumNetwork(2, 3, 5, 2, key=KEY, **options)
    random = np.random.default_rng(seed)
    return (
        jax.tree.map(lambda w: np.float32(size * random.normal(size=w.shape)), model)
        if size
        else model
    )


@pytest.mark.parametrize("form", ["bounded", "direct"])
def test_a_linear_network_matches_a_dense_simulation_and_can_be_continued(form):
    model = network(size=0.5, parameterization=form, activation="identity")
    D11, C1, drive, A, B1, push = map(np.float64, model.dynamics())
    x, expected = np.tile(model.start, (2, 1)), []
    for u in U.swapaxes(0, 1):
        affine = np.hstack([u, np.ones((2, 1))])
        w = np.linalg.solve(np.eye(5) - D11, C1 @ x.T + drive @ affine.T).T
        expected.append(np.hstack([x, w, u]) @ model.head.weight.T + model.head.bias)
        x = x @ A.T + w @ B1.T + affine @ push.T
    first = model(U[:, :20], return_result=True)
    second = model(U[:, 20:], initial_state=first.final_state)
    assert_close(np.hstack([first.output, second]), np.stack(expected, 1))
    assert len(first.solver_results) == 20 and first.solver_results[7].converged.all()


@pytest.mark.parametrize("form", ["bounded", "direct"])
def test_trajectories_contract_for_any_weights(form):
    options = {"contraction": 0.9} if form == "direct" else {}
    for seed, size in enumerate([0.1, 1, 10] * 5):
        model = network(seed, size, parameterization=form, **options)
        model = eqx.tree_at(
            lambda m: (m.form.drive, m.form.push), model, replace_fn=lambda w: 0 * w
        )
        starts = np.float32([[1e-3, 0, -1e-3], [-1e-3, 2e-3, 0]])
        gaps = np.diff(
            model(U[[0, 0], :8], initial_state=starts, return_result=True).state, axis=0
        )[0]
        metric, rate = np.eye(3), 0.8 + 0.2 * 0.95
        if form == "direct":
            H, E = map(np.float64, model.form.blocks(model.head))
            metric, rate = E.T @ np.linalg.solve(H[-3:, -3:], E), 0.9
        distances = np.sqrt(np.einsum("ti,ij,tj->t", gaps, metric, gaps))
        assert np.all(distances[1:] <= rate * distances[:-1] * 1.001)


def test_the_gain_bound_holds_at_every_frequency():
    gains = []
    for seed in range(40):
        model = network(seed, 1, parameterization="direct", gain_bound=0.5)
        model = eqx.tree_at(lambda model: model.form.X, model, model.form.X / 30)
        D11, C1, drive, A, B1, push = map(np.float64, model.dynamics())
        slopes = np.diag(np.random.default_rng(seed).integers(2, size=5))
        neurons = np.linalg.solve(np.eye(5) - slopes @ D11, slopes)
        A, B = A + B1 @ neurons @ C1, push[:, :2] + B1 @ neurons @ drive[:, :2]
        x = np.linalg.solve(
            np.exp(1j * np.linspace(0, np.pi, 200))[:, None, None] * np.eye(3) - A, B
        )
        response = np.asarray(model.head.weight) @ np.hstack([x, neurons @ (C1 @ x + drive[:, :2])])
        gains.append(np.linalg.norm(response, 2, (1, 2)).max())
    assert 0.4 < max(gains) <= 0.5


def test_a_hundred_thousand_steps_simulate():
    result = network()(np.ones((1, 100_000, 2), "float32"), return_result=True)
    assert result.solver_result.converged.all()
    assert sum(x.nbytes for x in jax.tree.leaves(result)) < 2e7


STATES = np.float32([[4, -0.1], [5.5, 0], [7, 0.1]])


def test_the_closed_form_policy_of_brock_and_mirman_has_no_euler_error():
    saved = 0.36 * 0.96
    economy = {
        "depreciation": 1,
        "utility": jnp.log,
        "production": lambda k, z: jnp.exp(z[0]) * k**0.36,
    }
    model = sj.SILVADynamicEconomicEquilibrium(
        policy=lambda state: jnp.log(jnp.array([1 - saved, saved])), **economy, key=KEY
    )
    result = model(STATES)
    assert (
        np.abs(result.euler_residual).max() < 1e-6 and np.abs(result.resource_residual).max() < 1e-6
    )
    assert model.steady_capital() == pytest.approx(saved ** (1 / 0.64), 1e-4)


def test_the_expectation_is_taken_before_the_error():
    shocks = sj.GaussianShocks(0.8, 0.2)
    points, weights = shocks(jnp.array([0.3]))
    assert weights @ np.exp(points[:, 0]) == pytest.approx(np.exp(0.24 + 0.02), 1e-6)
    model = sj.SILVADynamicEconomicEquilibrium(shocks=shocks, key=KEY)
    draws = 0.8 * STATES[:, 1:] + 0.2 * np.random.default_rng(0).normal(size=200_000)
    np.testing.assert_allclose(
        model(STATES, draws).euler_residual, model(STATES).euler_residual, atol=3e-4
    )
    z = model.simulate(STATES[:1], 20_000, key=KEY)[0, :, 1]
    assert np.std(z[1:] - 0.8 * z[:-1]) == pytest.approx(0.2, 0.03)


def test_training_agrees_with_time_iteration():
    data, model = sj.load_dataset("growth"), sj.SILVADynamicEconomicEquilibrium(2, 16, key=KEY)
    config = sj.TrainConfig(epochs=60, batch_size=64, learning_rate=0.01, schedule="cosine")
    fit = sj.fit_supervised(model, (data.x, data.y), None, config, key=KEY, objective=sj.EULER)
    expected = time_iteration(model)(*STATES.T)
    np.testing.assert_allclose(fit.model(STATES).consumption, expected, 3e-3)
    assert not np.allclose(model(STATES).consumption, expected, 3e-3)
