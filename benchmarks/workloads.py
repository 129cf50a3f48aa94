"""The solver's workloads by name: trained models, and `z = tanh(K z + U x)` for random `K`."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.models import Adjacency, RandomConvolution, RandomDense, RandomGraph, Workload
from benchmarks.trained import (
    make_classifier,
    make_denoiser,
    make_node_classifier,
    make_transformer,
)
from silva_jax import load_dataset


def _make_random_workload(model, K, x, scale=0.3) -> Workload:
    random, width = np.random.default_rng(1), x.shape[1]
    U = scale * random.normal(size=(width, width)) / np.sqrt(width)
    target = scale * random.normal(size=x.shape)
    K, U, x, target = (array.astype(np.float32) for array in (K, U, x, target))
    return Workload(model, {"K": K, "U": U}, {"x": x, "target": target})


def make_dense(batch_size: int, width: int) -> Workload:
    random = np.random.default_rng(0)
    K, x = random.normal(size=(width, width)), random.normal(size=(batch_size, width))
    return _make_random_workload(RandomDense(), 0.9 * K / np.linalg.norm(K, 2), x)


def make_slow_symmetric(batch_size: int, width: int) -> Workload:
    """A weak input keeps tanh near its linear range, so Picard iteration needs about 600 steps."""
    random = np.random.default_rng(0)
    K, x = random.normal(size=(width, width)), random.normal(size=(batch_size, width))
    K = 0.99 * (K + K.T) / np.linalg.norm(K + K.T, 2)
    return _make_random_workload(RandomDense(), K, x, scale=0.03)


def make_message_passing(width: int) -> Workload:
    cora = load_dataset("cora")
    model = RandomGraph(Adjacency.from_edges(cora.edge_index))
    return dataclasses.replace(make_dense(len(cora.x), width), model=model)


def make_convolution(batch_size: int, channels: int, side: int) -> Workload:
    random = np.random.default_rng(0)
    K = random.normal(size=(channels, channels, 3, 3))
    norm = np.linalg.norm(np.fft.fft2(K, (side + 2, side + 2)), 2, axis=(0, 1)).max()
    x = random.normal(size=(batch_size, channels, side, side))
    return _make_random_workload(RandomConvolution(), 0.9 * K / norm, x)


def make_with_spectrum(batch_size: int, eigenvalues: np.ndarray, coupling: float = 0.0) -> Workload:
    """`K` is orthogonally similar to a diagonal matrix, with `coupling` noise above it."""
    random, width = np.random.default_rng(2), len(eigenvalues)
    upper = coupling * np.triu(random.normal(size=(width, width)), 1) / np.sqrt(width)
    basis = np.linalg.qr(random.normal(size=(width, width)))[0]
    K, x = basis @ (np.diag(eigenvalues) + upper) @ basis.T, random.normal(size=(batch_size, width))
    return _make_random_workload(RandomDense(), K, x, scale=0.05)


def make_rotation(batch_size: int, width: int) -> Workload:
    random = np.random.default_rng(2)
    K = 0.9 * np.linalg.qr(random.normal(size=(width, width)))[0]
    x = random.normal(size=(batch_size, width))
    return _make_random_workload(RandomDense(), K, x, scale=0.05)


# No constant of the solver is tuned on these.
HELD_OUT: dict[str, Callable[[], Workload]] = {
    "trained dense 32x64": partial(make_classifier, 32, 64),
    "trained denoiser 8x32x32x32": partial(make_denoiser, 8, 32, 32),
    "trained graph Cora x96": partial(make_node_classifier, 1, 96),
    "rotating 48x192": partial(make_rotation, 48, 192),
    "bimodal 56x144": partial(
        make_with_spectrum, 56, np.r_[np.linspace(-0.8, -0.3, 72), np.linspace(0.5, 0.9, 72)]
    ),
    "non-normal 20x300": partial(make_with_spectrum, 20, np.linspace(0, 0.85, 300), coupling=0.3),
}
# Run only on an accelerator. They are sized for about 1 ms per evaluation on an H100.
ACCELERATOR_ONLY: dict[str, Callable[[], Workload]] = {
    "accelerator dense 8192x2048": partial(make_classifier, 8192, 2048),
    "accelerator transformer 32x256x512": partial(make_transformer, 32, 256, 512),
    "accelerator denoiser 32x128x128x64": partial(make_denoiser, 32, 128, 64),
    "accelerator graph 32 Cora x384": partial(make_node_classifier, 32, 384),
}
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "trained dense 256x256": partial(make_classifier, 256, 256),
    "trained transformer 4x32x64": partial(make_transformer, 4, 32, 64),
    "trained transformer 8x64x128": partial(make_transformer, 8, 64, 128),
    "trained denoiser 4x24x24x16": partial(make_denoiser, 4, 24, 16),
    "trained graph Cora x16": partial(make_node_classifier, 1, 16),
    "small 32x64": partial(make_dense, 32, 64),
    "wide 256x512": partial(make_dense, 256, 512),
    "slow 64x256": partial(make_slow_symmetric, 64, 256),
    "graph Cora x64": partial(make_message_passing, 64),
    "conv 8x32x32x32": partial(make_convolution, 8, 32, 32),
    "oscillating 40x160": partial(make_with_spectrum, 40, np.linspace(-0.97, -0.2, 160)),
    "clustered 24x224": partial(make_with_spectrum, 24, np.repeat([-0.6, 0.1, 0.7, 0.94], 56)),
    **HELD_OUT,
    **ACCELERATOR_ONLY,
}
