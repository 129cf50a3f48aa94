"""Small seeded imaging data sets."""

from collections.abc import Callable

import numpy as np
import scipy.ndimage

from silva_jax.data.datasets import Item, ItemDataset
from silva_jax.data.imaging import split_cube

_DISCS = 24


def _leaves(random: np.random.Generator, side: int, channels: int = 1) -> np.ndarray:
    """Overlapping discs, whose edges and flat areas are much like a photograph's."""
    image, grid = np.full((channels, side, side), 0.5), np.indices((side, side))
    for radius in np.geomspace(side / 2, 2, _DISCS):
        inside = np.hypot(*(grid - random.uniform(0, side, (2, 1, 1)))) < radius
        image = np.where(inside, random.uniform(0, 1, (channels, 1, 1)), image)
    return scipy.ndimage.gaussian_filter(image, (0, 0.6, 0.6)).astype(np.float32)


def _items(make: Callable[[], Item]) -> ItemDataset:
    train, validation, test = (tuple(make() for _ in range(count)) for count in (12, 2, 2))
    return ItemDataset(train=train, validation=validation, test=test)


def make_leaves(*, seed: int) -> ItemDataset:
    """Grey 32 x 32 images of the dead-leaves model."""
    random = np.random.default_rng(seed)
    return _items(lambda: {"image": _leaves(random, 32)})


def make_mixtures(*, seed: int) -> ItemDataset:
    """A cube of 16 bands, mixed from three spectra."""
    random = np.random.default_rng(seed)
    spectra = scipy.ndimage.gaussian_filter1d(random.uniform(size=(16, 3)), 1, axis=0)
    return split_cube(np.tensordot(spectra, _leaves(random, 56, 3), 1))


def make_composites(*, seed: int) -> ItemDataset:
    """Soft-edged foregrounds over backgrounds, with their alphas and trimaps."""
    random = np.random.default_rng(seed)

    def make() -> Item:
        field = scipy.ndimage.gaussian_filter(random.normal(size=(32, 32)), 5)
        alpha = np.clip(0.5 + 2 * (field - np.median(field)) / field.std(), 0, 1)
        front, back = (
            0.4 * _leaves(random, 32, 3) + random.uniform(0, 0.6, (3, 1, 1)) for _ in "fb"
        )
        unknown = scipy.ndimage.binary_dilation((alpha > 0) & (alpha < 1), iterations=3)
        planes = {"trimap": np.where(unknown, 0.5, alpha)[None], "alpha": alpha[None]}
        planes["image"] = alpha * front + (1 - alpha) * back
        return {name: x.astype(np.float32) for name, x in planes.items()}

    return _items(make)


def make_coils(*, seed: int) -> ItemDataset:
    """A complex system matrix: twelve coils' sensitivities over a 4 x 4 grid."""
    random = np.random.default_rng(seed)
    offsets = np.indices((4, 4)).reshape(2, 1, -1) - random.uniform(-1, 4, (2, 12, 1))
    distances = np.hypot(*offsets)
    return ItemDataset(shared={"matrix": np.exp(0.3j * distances) / (4 + distances**2)})
