"""Fill a square hole in small images, beside the harmonic fill."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Array, PRNGKeyArray

from silva_jax.data.datasets import ArrayDataset
from silva_jax.data.examples import Batch
from silva_jax.experiments.objectives import RESTORATION, Objective, squared_error
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery, simulated_splits
from silva_jax.experiments.tasks.task import Task, accept_only
from silva_jax.experiments.training import Splits

_MOST_VALIDATED = 32


@dataclasses.dataclass(frozen=True)
class DenoisingObjective(Objective):
    """Trains a diffusion model's denoiser on the targets, and judges the whole chain."""

    def training_output(self, model: Any, batch: Batch, key: PRNGKeyArray) -> Array:
        keys, clean = jax.random.split(key), batch.target
        levels = jax.random.choice(keys[0], jnp.array(model.signal_levels[:-1]), (len(clean),))
        level, noise = levels[:, None, None, None], jax.random.normal(keys[1], clean.shape)
        return model.denoise(jnp.sqrt(level) * clean + jnp.sqrt(1 - level) * noise, levels)


def diffusion_task(data: ArrayDataset, options: TaskOptions) -> Task:
    def inputs(image: Array, known: Array, key: PRNGKeyArray) -> tuple:
        return image * known, known, jax.random.normal(key, image.shape)

    gallery, splits = _holes(data, options, inputs, lambda image: image, "through_root")
    # A chain costs hundreds of denoiser calls, so few are run after each epoch.
    few = [x.subset(np.arange(min(len(x.indices), _MOST_VALIDATED))) for x in splits[1:] if x]
    kind = Objective if options.through_root else DenoisingObjective
    objective = kind(squared_error, RESTORATION.metrics)
    return gallery.task({"channels": data.x.shape[1]}, objective, Splits(splits.train, *few))


def inversion_task(data: ArrayDataset, options: TaskOptions) -> Task:
    def inputs(image: Array, known: Array, _: PRNGKeyArray) -> tuple:
        return (image * known).ravel(), jnp.broadcast_to(known, image.shape).ravel()

    gallery, splits = _holes(data, options, inputs, jnp.ravel)
    sizes = dict.fromkeys(("observation_dim", "output_dim"), data.x[0].size)
    return gallery.task(sizes, Objective(squared_error, RESTORATION.metrics), splits)


def _holes(
    data: ArrayDataset, options: TaskOptions, inputs: Callable, target: Callable, *used: str
) -> tuple[Gallery, Splits]:
    """Each image loses a square of side `patch`, placed at random in its middle."""
    accept_only(options, "patch", "crops", "assessed", *used)
    shape = data.x.shape[1:]
    if len(shape) != 3 or options.patch >= min(shape[1:]):
        raise ValueError(f"Expected images larger than patch={options.patch}, got shape {shape}.")
    room = np.subtract(shape[1:], options.patch)

    def hide(image: Array, key: PRNGKeyArray) -> tuple[tuple, Array]:
        keys = jax.random.split(key)
        corner = jax.random.randint(
            keys[0], (2, 1, 1), room[:, None, None] // 4, 1 + room[:, None, None] * 3 // 4
        )
        offsets = jnp.indices(shape[1:]) - corner
        known = ((offsets < 0) | (offsets >= options.patch)).any(0, keepdims=True)
        return inputs(image, known, keys[1]), target(image)

    def simulate(images: Array, key: PRNGKeyArray) -> tuple[tuple, Array]:
        keys = jax.random.split(key)
        return hide(images[jax.random.randint(keys[0], (), 0, len(images))], keys[1])

    def cases() -> list[Case]:
        images = data.x[data.test[: options.assessed]]
        keys = jax.random.split(jax.random.key(0), len(images))
        hidden, _ = jax.device_get(jax.jit(jax.vmap(hide))(images, keys))
        return [
            Case(
                tuple(x[None] for x in parts),
                image,
                np.where(parts[1], parts[0], 0.5).reshape(shape)[0],
            )
            for image, *parts in zip(images, *hidden, strict=True)
        ]

    def fill(case: Case) -> np.ndarray:
        degraded, known = (x.reshape(-1, *shape[1:]) for x in case.inputs[:2])
        return harmonic_fill(degraded, known[0])

    def score(result: np.ndarray, case: Case) -> dict[str, float]:
        """Over the hole alone. The floor keeps a blank hole from scoring infinity."""
        hole = ~np.broadcast_to(case.inputs[1].reshape(-1, *shape[1:]), shape)
        error = np.mean((np.clip(result, 0, 1).reshape(shape) - case.truth)[hole] ** 2)
        return {"psnr": float(-10 * np.log10(error + 1e-4)), "mse": float(error)}

    gallery = Gallery(cases, {"harmonic fill": fill}, score, lambda x, _: x.reshape(shape)[0])
    return gallery, simulated_splits(
        simulate, [data.x[data.train], data.x[data.validation]], options
    )


def harmonic_fill(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each unknown pixel of a `(channels, height, width)` image becomes its neighbours' mean."""
    grid = scipy.sparse.linalg.LaplacianNd(known.shape, boundary_conditions="neumann", dtype=float)
    rows, known = grid.tosparse().tocsr()[~known.ravel()], known.ravel()
    pixels = image.reshape(len(image), -1).T.copy()
    solved = scipy.sparse.linalg.spsolve(rows[:, ~known], -rows[:, known] @ pixels[known])
    pixels[~known] = solved.reshape(-1, len(image))
    return pixels.T.reshape(image.shape)
