"""5000 CIFAR-10 images (Krizhevsky, Nair and Hinton), from the ConvNetJS demo's sheets."""

from pathlib import Path

import numpy as np
from PIL import Image

from silva_jax.data.datasets import ArrayDataset

_SHEETS = (0, 1, 2, 3, 50)


def read_cifar_subset(folder: Path) -> ArrayDataset:
    """Each row of a sheet is an image. The last 500 of the 4000 training images validate."""
    stems = [f"{folder}/cifar10_batch_{sheet}" for sheet in _SHEETS]
    images = [Image.open(f"{stem}.png").convert("RGB") for stem in stems]
    pixels = np.concatenate([np.asarray(image) for image in images])
    x = pixels.reshape(-1, 32, 32, 3).transpose(0, 3, 1, 2) / np.float32(255)
    y = np.concatenate([np.loadtxt(f"{stem}_labels.txt", np.int32) for stem in stems])
    train, validation, test = np.split(np.arange(len(y)), [3500, 4000])
    return ArrayDataset(x=x, y=y, train=train, validation=validation, test=test)
