"""Denoise a hyperspectral scene, beside truncation to its principal components."""

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from sklearn.decomposition import PCA

from silva_jax.data.datasets import ItemDataset
from silva_jax.data.simulation import random_crop, stack_items
from silva_jax.experiments.image_metrics import image_scores, spectral_angle
from silva_jax.experiments.objectives import RESTORATION
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery, simulated_splits
from silva_jax.experiments.tasks.task import Task, accept_only, require_items

_MOST_COMPONENTS = 16


def hyperspectral_task(data: ItemDataset, options: TaskOptions) -> Task:
    accept_only(options, "noise", "patch", "crops")
    require_items(data, "cube")

    def simulate(cubes: Array, key: PRNGKeyArray) -> tuple[tuple, Array]:
        keys = jax.random.split(key)
        cube = random_crop(cubes, options.patch, keys[0])
        return (cube + options.noise * jax.random.normal(keys[1], cube.shape),), cube

    def case(cube: np.ndarray) -> Case:
        noisy = np.random.default_rng(0).normal(cube, options.noise).astype("float32")
        return Case((noisy[None],), cube, _false_colour(noisy, cube))

    def truncate(case: Case) -> np.ndarray:
        """It is given the rank, and the basis (clean or noisy), that suit this very cube best."""
        bands, noisy = len(case.truth), case.inputs[0][0]
        spectra, results = noisy.reshape(bands, -1).T, []
        for known in (data.train[0]["cube"].reshape(bands, -1).T, spectra):
            pca = PCA(min(_MOST_COMPONENTS, bands), svd_solver="covariance_eigh").fit(known)
            codes = pca.transform(spectra)
            kept = (codes * keep for keep in np.tri(codes.shape[1], dtype=np.float32))
            results += [pca.inverse_transform(x).T.reshape(noisy.shape) for x in kept]
        return min(results, key=lambda x: np.log(((x - case.truth) ** 2).mean((1, 2))).mean())

    gallery = Gallery(
        lambda: [case(item["cube"]) for item in data.test],
        {"best PCA truncation": truncate},
        lambda x, case: image_scores(x, case.truth) | {"angle": spectral_angle(x, case.truth)},
        lambda x, case: _false_colour(x, case.truth),
    )
    sources = [stack_items(items, "cube") for items in (data.train, data.validation)]
    splits = simulated_splits(simulate, sources, options)
    return gallery.task({"channels": sources[0].shape[1]}, RESTORATION, splits)


def _false_colour(cube: np.ndarray, truth: np.ndarray) -> np.ndarray:
    bands = [len(cube) // part for part in (2, 5, 12)]
    return np.moveaxis(cube[bands], 0, -1) / truth[bands].max((1, 2))
