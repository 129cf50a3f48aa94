"""Predict one column of a table from the others."""

import functools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error

from silva_jax.data.examples import NodeExamples
from silva_jax.data.tables.columns import NumericColumn
from silva_jax.data.tables.dataset import TabularDataset
from silva_jax.experiments import objectives
from silva_jax.experiments.objectives import InUnits, Metric, Objective
from silva_jax.experiments.tasks.classification import draw_confusion
from silva_jax.experiments.tasks.logistic import tuned_logistic
from silva_jax.experiments.tasks.task import Task, held_out_outputs
from silva_jax.experiments.training import Splits
from silva_jax.graph.structure import make_graph


def table_task(data: TabularDataset) -> Task:
    rows, target = (data.train, data.validation, data.test), data.encoder.target
    splits = Splits(*map(NodeExamples(make_graph(data.x, data.edge_index), data.y).subset, rows))
    if not isinstance(target, NumericColumn):
        score = functools.cache(
            lambda: {"logistic regression": tuned_logistic([data.x], data.y, rows)}
        )
        sizes = {"in_dim": data.x.shape[1], "out_dim": len(target.categories)}
        figure = functools.partial(draw_confusion, labels=target.categories)
        return Task(sizes, objectives.CLASSIFICATION, lambda _: splits, lambda *_: score(), figure)

    metrics = (
        Metric("rmse", objectives.squared_error, finish=InUnits(target.deviation, 0.5)),
        Metric("mae", objectives.absolute_error, finish=InUnits(target.deviation, 1)),
    )
    error = functools.cache(lambda: {"ridge regression": target.deviation * _tuned_ridge(data)})
    return Task(
        sizes={"in_dim": data.x.shape[1], "out_dim": 1},
        objective=Objective(objectives.squared_error, metrics),
        splits=lambda _: splits,
        baselines=lambda *_: error(),
        figure=functools.partial(_draw_predictions, target),
    )


def _tuned_ridge(data: TabularDataset) -> float:
    def error(model: Ridge, rows: np.ndarray) -> float:
        return root_mean_squared_error(data.y[rows], model.predict(data.x[rows]))

    x, y = data.x[data.train].astype(float), data.y[data.train]
    models = (Ridge(penalty).fit(x, y) for penalty in np.geomspace(1e-3, 1e3, 7))
    return error(min(models, key=lambda model: error(model, data.validation)), data.test)


def _draw_predictions(target: NumericColumn, axes: Axes, model: Any, splits: Splits) -> None:
    truth, output = (
        target.mean + target.deviation * x.astype(float) for x in held_out_outputs(model, splits)
    )
    axes.plot(truth, output[:, 0], ".", alpha=0.5)
    axes.axline((target.mean, target.mean), slope=1, color="k", lw=0.8)
    axes.set(title="Test rows, first seed", xlabel="true", ylabel="predicted")
