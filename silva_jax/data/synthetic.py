"""Seeded data sets that need no download."""

import numpy as np

from silva_jax.data.datasets import (
    ArrayDataset,
    GraphDataset,
    NodeDataset,
    SequenceDataset,
    StateDataset,
    random_split,
)


def make_communities(nodes: int = 400, classes: int = 4, *, seed: int) -> NodeDataset:
    """A graph whose noisy features are a weak guide, and whose edges mostly stay in a class."""
    random = np.random.default_rng(seed)
    y = np.arange(nodes, dtype=np.int32) % classes
    x = 0.4 * random.normal(size=(classes, 16))[y] + random.normal(size=(nodes, 16))
    senders = np.repeat(np.arange(nodes), 3)
    alike = random.integers(nodes // classes, size=len(senders)) * classes + y[senders]
    anyone = random.integers(nodes, size=len(senders))
    edges = np.stack([senders, np.where(random.random(len(senders)) < 0.85, alike, anyone)])
    edge_index = np.hstack([edges, edges[::-1]], dtype=np.int32)
    return NodeDataset(
        x=x.astype(np.float32), y=y, edge_index=edge_index, **random_split(nodes, seed, 0.35)
    )


def make_rings(graphs: int = 200, *, seed: int) -> GraphDataset:
    """Rings of two-coloured nodes: class 0 alternates, and class 1 keeps each colour together.

    Both classes have equal counts of each colour, so only the edges tell them apart.
    """
    random = np.random.default_rng(seed)
    y, sizes = np.arange(graphs, dtype=np.int32) % 2, 2 * random.integers(3, 9, graphs)
    batch = np.repeat(np.arange(graphs, dtype=np.int32), sizes)
    first, size = (np.cumsum(sizes) - sizes)[batch], sizes[batch]
    place = np.arange(len(batch)) - first
    colour = np.where(y[batch], 2 * place // size, place % 2)
    x = np.eye(2)[colour] + 0.2 * random.normal(size=(len(batch), 2))
    edges = np.stack([first + place, first + (place + 1) % size])
    edge_index = np.hstack([edges, edges[::-1]], dtype=np.int32)
    return GraphDataset(x=x.astype(np.float32), y=y, edge_index=edge_index, batch=batch)


def make_spirals(rows: int = 600, classes: int = 3, *, seed: int) -> ArrayDataset:
    """Interleaved spirals in the plane, which no linear model separates."""
    random = np.random.default_rng(seed)
    y, radius = np.arange(rows, dtype=np.int32) % classes, random.uniform(0.2, 2, rows)
    angle = 2 * np.pi * y / classes + 2 * radius + 0.15 * random.normal(size=rows)
    x = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return ArrayDataset(x=x.astype(np.float32), y=y, **random_split(rows, seed))


def make_oscillator(steps: int = 6000, *, seed: int) -> SequenceDataset:
    """A damped spring that stiffens as it stretches, driven by noise."""
    force, position = np.random.default_rng(seed).normal(size=steps), np.zeros(steps + 2)
    for step in range(steps):
        before, now = position[step : step + 2]
        position[step + 2] = (
            1.5 * now - 0.7 * before - 0.4 * now**3 / (1 + now**2) + 0.4 * force[step]
        )
    train, validation, test = np.split(np.arange(steps), [steps * 6 // 10, steps * 8 // 10])
    x, y = (values[:, None].astype(np.float32) for values in (force, position[1:-1]))
    return SequenceDataset(x=x, y=y, train=train, validation=validation, test=test)


def make_growth_states(capital: float, rows: int = 5120, *, seed: int) -> StateDataset:
    """Capital within about 40% of `capital`, and log productivity within 0.15 of zero."""
    k, z = np.random.default_rng(seed).uniform(-1, 1, (2, rows))
    x = np.stack([capital * np.exp(0.4 * k), 0.15 * z], 1, dtype=np.float32)
    return StateDataset(x=x, y=np.zeros(rows, np.float32), **random_split(rows, seed, 0.1))
