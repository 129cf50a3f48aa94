"""Classification that is judged by how well it knows what it does not know."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy.ndimage
from jaxtyping import PRNGKeyArray
from scipy.optimize import minimize_scalar
from scipy.special import entr, softmax

from silva_jax.data.datasets import ArrayDataset
from silva_jax.experiments.objectives import CLASSIFICATION
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.regularizers import KLPenalty
from silva_jax.experiments.settings import TrainConfig
from silva_jax.experiments.tasks.classification import array_task
from silva_jax.experiments.tasks.task import Task, held_out_arrays
from silva_jax.experiments.training import Splits, fit_supervised

_BINS = 15
_ROTATION = 60
_ROWS_AT_ONCE = 1000
_PRIOR_STD = 0.1


def uncertainty_task(data: ArrayDataset, options: TaskOptions, config: TrainConfig) -> Task:
    """`penalty` tempers the KL term: at 1 the loss is the negative ELBO."""
    task = array_task(data, options, "penalty", "draws")
    splits = task.splits(0)
    kl = KLPenalty(options.penalty / len(splits.train.indices), _PRIOR_STD)

    def predict(model: Any, x: np.ndarray, key: PRNGKeyArray) -> np.ndarray:
        parts = np.array_split(x, -(-len(x) // _ROWS_AT_ONCE))
        named = {"key": key, "posterior_samples": options.draws, "return_result": True}
        return np.concatenate([model(part, **named).probabilities for part in parts])

    def assess(model: Any, splits: Splits, key: PRNGKeyArray) -> dict:
        x, y = held_out_arrays(splits)
        metrics = scores(predict(model, x, key), y)
        if data.x.ndim == 4:
            images = x[:_ROWS_AT_ONCE].reshape(-1, *data.x.shape[1:])
            turned = scipy.ndimage.rotate(images, _ROTATION, (2, 3), reshape=False, order=1)
            probabilities = predict(model, turned.reshape(len(turned), -1), key)
            metrics["rotated_entropy"] = entr(probabilities).sum(1).mean()
        return {"metrics": metrics}

    def baselines(seed: int, model: Any) -> dict[str, float]:
        """The same network, trained afresh in the same way with no posterior."""
        keys, mean = jax.random.split(jax.random.key(seed)), model.mean
        sizes = mean.input_dim, len(mean.recurrent), mean.output_dim
        settings = {
            name: getattr(mean, name) for name in ("contraction", "norm", "activation", "config")
        }
        objective = dataclasses.replace(CLASSIFICATION, augment=task.objective.augment)
        point = type(mean)(*sizes, **settings, key=keys[0])
        point = fit_supervised(point, *splits[:2], config, key=keys[1], objective=objective).model
        known, unknown = (np.float64(point(data.x[rows])) for rows in (data.validation, data.test))

        def misfit(temperature: float) -> float:
            return -scores(softmax(known / temperature, 1), data.y[data.validation])[
                "log_likelihood"
            ]

        temperature = minimize_scalar(misfit, bounds=(0.1, 10)).x
        found, name = (
            scores(softmax(unknown / temperature, 1), data.y[data.test]),
            "temperature-scaled point estimate",
        )
        return {name: found.pop("accuracy")} | {f"{name}: {k}": v for k, v in found.items()}

    return dataclasses.replace(
        task.trained_with(regularizer=kl), assess=assess, baselines=baselines
    )


def scores(probabilities: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """`calibration_error` is the mean gap between confidence and accuracy, over equal bins."""
    confidence, right = probabilities.max(1), probabilities.argmax(1) == y
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return {
        "accuracy": right.mean(),
        "log_likelihood": np.log(probabilities[np.arange(len(y)), y] + 1e-30).mean(),
        "calibration_error": np.abs(np.bincount(bins, confidence - right)).sum() / len(y),
        "entropy": entr(probabilities).sum(1).mean(),
    }
