import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import silva_jax as sj
from tests.experiments.toys import CONFIG, Toy, fit, flat, spirals
from tests.oracles import assert_close, count_compilations

KEY = jax.random.key(0)


def arrays(examples):
    batch = examples.take(examples.indices)
    return batch.inputs[0], batch.target


def mean_loss(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        (
            {"weight_decay": 0.1, "clip_norm": 0.05},
            optax.chain(
                optax.clip_by_global_norm(0.05), optax.add_decayed_weights(0.1), optax.adam(0.05)
            ),
        ),
        (
            {"optimizer": "adamw", "weight_decay": 0.1, "schedule": "cosine"},
            optax.adamw(optax.cosine_decay_schedule(0.05, 5), weight_decay=0.1),
        ),
    ],
)
def test_matches_a_loop_written_by_hand(settings, optimizer):
    model, (x, y) = Toy(KEY), arrays(spirals().train)
    result = fit(model, sj.TrainConfig(epochs=5, learning_rate=0.05, **settings), [(x, y), None])
    state, losses, step = optimizer.init(model), [], jax.jit(jax.value_and_grad(mean_loss))
    for _ in range(5):
        loss, gradient = step(model, x, y)
        updates, state = optimizer.update(gradient, state, model)
        model, losses = optax.apply_updates(model, updates), [*losses, loss]
    assert_close((flat(result.model), result.history["loss"]), (flat(model), np.array(losses)))
    assert_close(result.history["gradient_norm"][-1], optax.tree.norm(gradient))


def test_accumulated_halves_make_the_step_of_the_whole_batch():
    whole = sj.TrainConfig(epochs=3, optimizer="sgd", learning_rate=0.3)
    halves = whole.model_copy(update={"batch_size": 45, "accumulate": 2})
    assert_close(*(flat(fit(config=config).last_model) for config in (halves, whole)))


def test_keeps_the_best_epoch_and_reports_the_solves():
    splits = spirals()
    result = fit(splits=splits)
    history = result.history
    assert history["validation_accuracy"][result.best_epoch] == history["validation_accuracy"].max()
    scores = sj.evaluate(result.model, splits.validation, batch_size=7)
    assert_close(scores["loss"], mean_loss(result.model, *arrays(splits.validation)))
    assert scores["loss"] == pytest.approx(history["validation_loss"][result.best_epoch], 1e-4)
    assert result.converged and history["loss"][-1] < history["loss"][0]
    for side in ("", "backward_"):
        assert np.all((history[f"{side}residual"] <= 1e-5) & (history[f"{side}evaluations"] > 3))
    with count_compilations() as compilations:
        fit(splits=splits)
    assert not compilations


def test_validation_that_worsens_keeps_the_early_model():
    x, y = arrays(spirals().train)
    objective = sj.Objective(sj.CLASSIFICATION.loss)
    result = fit(splits=[(x, y), (x, (y + 1) % 3)], objective=objective)
    assert result.best_epoch == result.history["validation_loss"].argmin() < CONFIG.epochs - 1
    assert not np.allclose(flat(result.model), flat(result.last_model))


def test_the_jacobian_penalty_shrinks_the_feedback():
    penalized = fit(config=CONFIG.model_copy(update={"jacobian_penalty": 30.0}))
    assert penalized.history["evaluations"][-1] < 0.7 * fit().history["evaluations"][-1]


def test_mixed_precision_trains_and_keeps_float32_weights():
    mixed, plain = fit(config=CONFIG.model_copy(update={"mixed_precision": True})), fit()
    assert mixed.converged and mixed.model.feedback.dtype == jnp.float32
    assert mixed.history["residual"].max() > 1e-4
    assert mixed.history["loss"][-1] == pytest.approx(plain.history["loss"][-1], abs=0.05)


def test_regression_with_an_optimizer_of_ones_own():
    x = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
    y = np.stack([x[:, 0], x[:, 1], x.sum(1)], 1) / 3
    result = fit(None, sj.TrainConfig(epochs=60), [(x, y), None], optimizer=optax.lion(0.01))
    rmse = sj.evaluate(result.model, (x, y))["rmse"]
    assert rmse == pytest.approx(np.sqrt(np.mean((result.model(x) - y) ** 2)), 1e-4) and rmse < 0.15
    with pytest.raises(ValueError, match="learning_rate.* would be ignored"):
        fit(optimizer=optax.sgd(0.1))


def test_failures_follow_the_solves_own_settings():
    x, y = arrays(spirals().train)
    with pytest.raises(sj.ConvergenceError, match="epoch 0: a solve became non-finite"):
        fit(splits=[(x.at[3].set(np.nan), y), None])
    with pytest.raises(sj.ConvergenceError, match="did not converge .MAX_ITER"):
        fit(Toy(KEY, gain=-9.0))
    with pytest.warns(sj.ConvergenceWarning, match="last iterates"):
        assert not fit(Toy(KEY, max_iter=2)).converged
    with pytest.raises(sj.ConvergenceError, match="backward solve"):
        fit(Toy(KEY, backward_max_iter=1, on_failure="raise"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.zeros((4, 2)), np.zeros(5, int)), "same number of rows"),
        ((np.zeros((4, 2)), np.full(4, -1)), "label -1"),
        ((np.zeros((4, 2)), np.full(4, 3)), "label 3"),
        ((np.zeros((4, 2)), np.zeros((4, 2))), "does not fit a target"),
        ([(np.zeros((4, 2)), np.zeros(4, int))], "Expected a tuple"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(splits=[data, None])


@pytest.mark.parametrize("using", ["jit", "pmap"])
def test_data_parallel_training_matches_one_device(using):
    """Neither the batches of 30 nor the sets divide evenly among four devices."""
    config = CONFIG.model_copy(update={"batch_size": 35})
    parallel = sj.Parallel("data", using, jax.devices("cpu"))
    spread, alone = fit(config=config, parallel=parallel), fit(config=config)
    assert_close(flat(spread.last_model), flat(alone.last_model), 1e-3)
    assert_close(spread.history["validation_loss"], alone.history["validation_loss"], 1e-3)


def test_graphs_of_different_sizes_train_in_one_compiled_program():
    data = sj.make_rings(60, seed=0)
    graphs = sj.GraphExamples(sj.make_graph(data.x, data.edge_index, batch=data.batch), data.y)
    model = sj.SILVAGraphNetwork(2, 8, 2, task="graph", key=KEY)
    config = sj.TrainConfig(epochs=40, batch_size=16, learning_rate=0.03)
    result = fit(model, config, [graphs.subset(range(40)), graphs.subset(range(40, 60))])
    logits = result.model(data.x, data.edge_index, batch=data.batch)[40:]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, data.y[40:]).mean()
    assert loss == pytest.approx(result.history["validation_loss"][result.best_epoch], 1e-3)
    assert result.history["validation_accuracy"].max() >= 0.9


def test_a_regularizer_is_added_to_the_loss():
    def pull(model, batch, output):
        return 10 * jnp.sum(model.decoder.weight**2)

    objective = dataclasses.replace(sj.CLASSIFICATION, regularizer=pull)
    assert np.abs(fit(objective=objective).last_model.decoder.weight).max() < 0.1


def test_devices_by_name():
    assert sj.resolve_device() == jax.devices()[0]
    third = sj.resolve_device("CPU:2")
    moved = sj.move_to_device({"x": np.ones(2), "model": Toy(KEY), "name": np.array("a")}, "cpu:2")
    assert moved.pop("name") == "a"
    assert all(x.devices() == {third} for x in jax.tree.leaves(eqx.filter(moved, eqx.is_array)))
    for name in ("cpu:9", "cpu:-1", "mps", ""):
        with pytest.raises(ValueError, match="not available"):
            sj.resolve_device(name)
