"""MNIST (LeCun, Cortes and Burges), in its four gzipped IDX files."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from silva_jax.data.datasets import ArrayDataset

_MOST_BYTES = 2**31


def read_mnist(folder: str | os.PathLike[str]) -> ArrayDataset:
    """Images of shape `(1, height, width)` in [0, 1]. The training file's last sixth validates."""
    images, labels = [], []
    for part in ("train", "t10k"):
        images.append(_read_idx(Path(folder) / f"{part}-images-idx3-ubyte.gz", rank=3))
        labels.append(_read_idx(Path(folder) / f"{part}-labels-idx1-ubyte.gz", rank=1))
        if len(images[-1]) != len(labels[-1]):
            raise ValueError(
                f"{folder} has {len(images[-1])} {part} images but {len(labels[-1])} labels."
            )
    y, known = np.concatenate(labels).astype(np.int32), len(labels[0])
    train, validation, test = np.split(np.arange(len(y)), [known - known // 6, known])
    x = np.concatenate(images)[:, None] / np.float32(255)
    return ArrayDataset(x=x, y=y, train=train, validation=validation, test=test)


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        with gzip.open(path) as file:
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * (rank + 1)))
            if magic != 0x800 + rank:
                raise ValueError(f"it does not hold a {rank}-dimensional array of bytes")
            if math.prod(shape) > _MOST_BYTES:
                raise ValueError(f"its shape {shape} is past the limit of 2^31 entries")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise ValueError(f"{path} is not a gzipped IDX file: {error}.") from None
