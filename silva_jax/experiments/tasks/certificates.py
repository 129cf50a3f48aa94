"""Classification that is judged by its certificates, and by attacks on them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from silva_jax.data.datasets import ArrayDataset
from silva_jax.diagnostics.attack import pgd_attack
from silva_jax.experiments.objectives import MarginLoss
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.regularizers import Consistency, IntervalPenalty
from silva_jax.experiments.tasks import logistic
from silva_jax.experiments.tasks.classification import array_rows, array_task
from silva_jax.experiments.tasks.task import Task, held_out_arrays
from silva_jax.experiments.training import Splits

_COMPARED = 20


def robustness_task(data: ArrayDataset, options: TaskOptions) -> Task:
    def assess(model: Any, splits: Splits, key: PRNGKeyArray) -> dict:
        x, y = held_out_arrays(splits)
        result, few = model(x, return_result=True), slice(options.assessed)
        predicted, radii = np.asarray(result.output).argmax(1), np.asarray(result.certified_radius)
        inside = pgd_attack(model, x[few], predicted[few], radii[few], key=key)
        broken = (np.asarray(model(inside)).argmax(1) != predicted[few]) & (radii[few] > 0)
        attacked = pgd_attack(model, x[few], y[few], options.radius, key=key)
        metrics = {
            "certified_accuracy": np.mean((predicted == y) & (radii >= options.radius)),
            "attacked_accuracy": np.mean(np.asarray(model(attacked)).argmax(1) == y[few]),
            "broken_certificates": broken.sum(),
        }
        return {"metrics": metrics}

    task = _certifying(data, options, assess, 2, "margin", "temperature")
    return task.trained_with(loss=MarginLoss(options.margin, options.temperature))


def smoothing_task(data: ArrayDataset, options: TaskOptions) -> Task:
    def assess(model: Any, splits: Splits, key: PRNGKeyArray) -> dict:
        x, y = (values[: options.assessed] for values in held_out_arrays(splits))
        found = model.certify(x, options.draws, key=key)
        cold = model.certify(x[:_COMPARED], options.draws, serialized=False, key=key)
        metrics = {
            "certified_accuracy": np.mean(
                (found.predicted_class == y) & (found.radius >= options.radius)
            ),
            "abstained": np.mean(found.predicted_class < 0),
            "evaluations_saved": cold.evaluations.mean() / found.evaluations.mean(),
        }
        return {"metrics": metrics}

    task = _certifying(data, options, assess, 2, "draws", "consistency")
    return task.trained_with(
        regularizer=Consistency(options.consistency) if options.consistency else None
    )


def interval_task(data: ArrayDataset, options: TaskOptions) -> Task:
    domain = float(data.x[data.train].min()), float(data.x[data.train].max())

    def assess(model: Any, splits: Splits, key: PRNGKeyArray) -> dict:
        x, y = held_out_arrays(splits)
        certified, *_, bounds = model.certify(x, options.radius, y, domain)
        x, y, lower, upper = (
            values[: options.assessed]
            for values in (x, y, bounds.output_lower, bounds.output_upper)
        )
        attacked = pgd_attack(model, x, y, options.radius, norm="infinity", domain=domain, key=key)
        output = np.asarray(model(attacked))
        outside = (output < lower) | (output > upper)
        metrics = {
            "certified_accuracy": np.mean(certified),
            "attacked_accuracy": np.mean(output.argmax(1) == y),
            "broken_certificates": outside.any(1).sum(),
        }
        return {"metrics": metrics}

    task = _certifying(data, options, assess, 1, "penalty")
    # Training at a slightly larger radius certifies more (Gowal et al., 2018).
    penalty = IntervalPenalty(1.1 * options.radius, options.penalty, domain)
    # Accuracy on validation data would choose an early epoch, when the radius was still small.
    splits = task.splits(0)._replace(validation=None)
    return dataclasses.replace(task.trained_with(regularizer=penalty), splits=lambda seed: splits)


def _certifying(
    data: ArrayDataset, options: TaskOptions, assess: Callable, dual: float, *used: str
) -> Task:
    """`dual` is the order of the norm dual to the threat's. The linear model's radii are exact."""
    x, rows = data.x.reshape(len(data.x), -1), array_rows(data, options)

    @functools.cache
    def baselines() -> dict[str, float]:
        train, penalties = rows[0], logistic.PIXEL_PENALTIES
        path = logistic.logistic_path(x[train], data.y[train], data.num_classes, penalties)
        score = functools.partial(logistic.best_on_validation, [(m, x) for m in path], data.y, rows)
        return {
            "logistic regression": score(),
            "logistic regression: certified_accuracy": score(options.radius, dual),
        }

    task = array_task(data, options, "radius", "assessed", *used)
    return dataclasses.replace(task, baselines=lambda *_: baselines(), assess=assess)
