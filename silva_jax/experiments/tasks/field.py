"""Learn a PDE's solution operator, beside ridge regression on principal components."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline

from silva_jax.data.datasets import Item, ItemDataset
from silva_jax.data.examples import ArrayExamples, Batch
from silva_jax.data.simulation import stack_items
from silva_jax.experiments.objectives import Metric, Objective
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery
from silva_jax.experiments.tasks.task import Task, accept_only, require_items
from silva_jax.experiments.training import Splits


def relative_error(output: Array, target: Any) -> Array:
    errors, sizes = (jnp.sum(x**2, (1, 2, 3)) for x in (output - target, target))
    return jnp.sqrt(errors / sizes + 1e-12)


def swap_axes(model: Any, batch: Batch, key: PRNGKeyArray) -> Batch:
    """An augmentation, for equations that treat the two directions alike."""
    swapped = jax.random.bernoulli(key, shape=(len(batch.target), 1, 1, 1))
    inputs, target = jax.tree.map(lambda x: jnp.where(swapped, x.mT, x), batch[:2])
    return batch._replace(inputs=inputs, target=target)


def field_task(data: ItemDataset, options: TaskOptions) -> Task:
    accept_only(options, "isotropic")
    require_items(data, "input", "output")
    x, y = (stack_items(data.train, name) for name in ("input", "output"))

    def scaled(items: Sequence[Item], prefix: str = "") -> tuple[np.ndarray, np.ndarray]:
        inputs, outputs = (stack_items(items, prefix + name) for name in ("input", "output"))
        return (inputs - x.mean()) / x.std(), outputs / y.std()

    @functools.cache
    def regression() -> Any:
        ridge = make_pipeline(PCA(0.99), RidgeCV(np.geomspace(1e-3, 1e4, 15)))
        return ridge.fit(*(v.reshape(len(v), -1) for v in scaled(data.train)))

    def assess(model: Any, *arguments: Any) -> dict[str, Any]:
        if "fine_input" not in data.test[0]:
            return {}
        inputs, truth = scaled(data.test, "fine_")
        return {"metrics": {"fine_error": float(relative_error(model(inputs), truth).mean())}}

    gallery = Gallery(
        lambda: [
            Case((a[None],), b, _spread(a, a)) for a, b in zip(*scaled(data.test), strict=True)
        ],
        {
            "PCA and ridge": lambda case: (
                regression().predict(case.inputs[0].reshape(1, -1)).reshape(y.shape[1:])
            )
        },
        lambda field, case: {
            "error": float(np.linalg.norm(field - case.truth) / np.linalg.norm(case.truth))
        },
        lambda field, case: _spread(field, case.truth),
    )
    splits = Splits(
        *(ArrayExamples(*scaled(part)) for part in (data.train, data.validation, data.test))
    )
    augment = swap_axes if options.isotropic else None
    objective = Objective(relative_error, (Metric("error", relative_error),), augment=augment)
    task = gallery.task({"in_channels": x.shape[1], "out_channels": y.shape[1]}, objective, splits)
    return dataclasses.replace(task, assess=assess)


def _spread(field: np.ndarray, like: np.ndarray) -> np.ndarray:
    return (field[0] - like[0].min()) / np.ptp(like[0])
