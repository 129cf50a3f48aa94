"""The text format of the TU Dortmund graph collection (Morris et al., 2020)."""

import os
from pathlib import Path

import numpy as np

from silva_jax.data.datasets import GraphDataset


def read_tu(folder: str | os.PathLike[str], name: str) -> GraphDataset:
    """Read `<name>_*.txt` from `folder`.

    Node and edge features are the attributes followed by the one-hot labels; nodes with neither
    get a single 1. Graph labels are numbered in ascending order. Without them, the target is the
    graph attributes.
    """
    stem = Path(folder) / name
    batch = _table(stem, "graph_indicator", int, columns=1)[:, 0] - 1
    edge_index = _table(stem, "A", int, columns=2).T - 1
    graphs = len(np.unique(batch))
    if batch.min() != 0 or batch.max() != graphs - 1:
        raise ValueError(f"{stem}_graph_indicator.txt must number its graphs from 1, with no gaps.")
    if edge_index.min() < 0 or edge_index.max() >= len(batch):
        raise ValueError(f"{stem}_A.txt names a node outside 1 to {len(batch)}.")
    if (crossing := np.flatnonzero(batch[edge_index[0]] != batch[edge_index[1]])).size:
        raise ValueError(f"Edge {crossing[0] + 1} of {stem}_A.txt joins two different graphs.")

    if _path(stem, "graph_attributes").exists() and not _path(stem, "graph_labels").exists():
        y = _table(stem, "graph_attributes", np.float32, rows=graphs)
    else:
        labels = _table(stem, "graph_labels", int, rows=graphs, columns=1)[:, 0]
        y = np.unique(labels, return_inverse=True)[1].astype(np.int32)
    x = _features(stem, "node", len(batch))
    return GraphDataset(
        x=np.ones((len(batch), 1), np.float32) if x is None else x,
        y=y,
        edge_index=edge_index.astype(np.int32),
        edge_attr=_features(stem, "edge", edge_index.shape[1]),
        batch=batch.astype(np.int32),
    )


def _path(stem: Path, part: str) -> Path:
    return Path(f"{stem}_{part}.txt")


def _table(stem: Path, part: str, dtype: type, rows: int = 0, columns: int = 0) -> np.ndarray:
    path = _path(stem, part)
    try:
        lines = path.read_text("utf-8-sig").replace(",", " ").splitlines()
        table: np.ndarray = np.loadtxt(lines, dtype, ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path} must hold comma-separated numbers: {error}") from None
    expected = (rows or max(len(table), 1), columns or table.shape[1])
    if table.shape != expected:
        raise ValueError(f"{path} should have shape {expected}, but has {table.shape}.")
    return table


def _features(stem: Path, kind: str, rows: int) -> np.ndarray | None:
    parts = []
    if _path(stem, f"{kind}_attributes").exists():
        parts.append(_table(stem, f"{kind}_attributes", np.float32, rows))
    if _path(stem, f"{kind}_labels").exists():
        labels = _table(stem, f"{kind}_labels", int, rows)
        parts += [column[:, None] == np.unique(column) for column in labels.T]
    return np.hstack(parts, dtype=np.float32) if parts else None
