"""Magnetic particle imaging of simulated phantoms, beside nonnegative Tikhonov."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, PRNGKeyArray

from silva_jax.data.datasets import ItemDataset
from silva_jax.data.examples import SimulatedExamples
from silva_jax.experiments.image_metrics import image_scores
from silva_jax.experiments.objectives import RESTORATION
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery, simulated_splits, tuned
from silva_jax.experiments.tasks.task import Task, accept_only

_STROKES = 3
_WEIGHTS = np.geomspace(0.3, 100, 16)


def particle_task(data: ItemDataset, options: TaskOptions) -> Task:
    """The matrix is scaled to norm 1, and `noise` is in those units."""
    accept_only(options, "noise", "crops", "assessed")
    if "matrix" not in data.shared:
        raise ValueError("This task needs a data set with a system matrix.")
    size = np.linalg.norm(data.shared["matrix"], 2)
    matrix = (data.shared["matrix"] / size).astype(np.complex64)
    side, stacked = math.isqrt(matrix.shape[1]), np.concatenate([matrix.real, matrix.imag])

    def simulate(matrix: Array, key: PRNGKeyArray) -> tuple[tuple, Array]:
        keys = jax.random.split(key)
        image = _phantom(side, keys[0]).ravel()
        noise = options.noise * jax.random.normal(keys[1], (len(matrix),), matrix.dtype)
        return (matrix @ image + noise,), image

    def cases(seed: int) -> list[Case]:
        examples = SimulatedExamples(simulate, matrix, options.assessed, seed)
        (scans,), images, *_ = jax.device_get(examples.take(examples.indices))
        return [case(*example) for example in zip(scans, images, strict=True)]

    def case(scan: np.ndarray, image: np.ndarray) -> Case:
        back = (scan @ matrix.conj()).real.reshape(side, side)
        return Case((scan[None], matrix), image, back / back.max())

    def tikhonov(case: Case, weight: float) -> np.ndarray:
        scan, ridge = case.inputs[0][0], weight * options.noise * np.eye(side**2)
        goal = np.concatenate([scan.real, scan.imag, np.zeros(side**2)])
        return scipy.optimize.nnls(np.concatenate([stacked, ridge]), goal)[0]

    def pictures(model: Any) -> list[dict[str, np.ndarray]]:
        """Below the phantoms come the measured scans, each scaled to its peak."""
        rows: list[dict[str, np.ndarray]] = [{}, {}]
        for number, scan in enumerate(data.shared.get("scans", ()), 1):
            measured = case((scan / size).astype(matrix.dtype), np.zeros(0))
            images = {"Tikhonov": classical(measured), "result": model(*measured.inputs)[0]}
            for row, (name, image) in zip(rows, images.items(), strict=True):
                row[f"scan {number}, {name}"] = np.reshape(image / image.max(), (side, side))
        return gallery.pictures(model) + [row for row in rows if row]

    classical = tuned(tikhonov, _WEIGHTS, functools.cache(lambda: cases(3)))
    gallery = Gallery(
        lambda: cases(4),
        {"nonnegative Tikhonov": classical},
        lambda x, case: image_scores(*(v.reshape(1, side, side) for v in (x, case.truth))),
        lambda x, case: x.reshape(side, side),
    )
    sizes = {"image_dim": side**2, "measurement_dim": len(matrix)}
    splits = simulated_splits(simulate, [matrix] * 2, options, (matrix,))
    return dataclasses.replace(gallery.task(sizes, RESTORATION, splits), pictures=pictures)


def _phantom(side: int, key: PRNGKeyArray) -> Array:
    """One to three vessels and spots, with concentrations from 0.5 to 1."""
    grid = jnp.indices((side, side)).reshape(2, -1).T

    def stroke(draws: Array) -> Array:
        start, span = draws[:2] * (side - 1), (draws[2:4] - 0.5) * side
        along = jnp.clip((grid - start) @ span / (span @ span + 1e-6), 0, 1)
        distance = jnp.linalg.norm(grid - start - along[:, None] * span, axis=1)
        return (1 + draws[4]) / 2 * jnp.clip(1 + side / 12 * draws[5] - distance, 0, 1)

    draws = jax.random.uniform(key, (_STROKES, 7))
    present = (draws[:, 6] < 0.5).at[0].set(True)
    return (jax.vmap(stroke)(draws) * present[:, None]).max(0).reshape(side, side)
