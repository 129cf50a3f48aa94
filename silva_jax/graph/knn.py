"""Build a graph from features."""

from typing import Literal

import numpy as np
from jaxtyping import ArrayLike, Int

from silva_jax.arguments import check_choice

Metric = Literal["euclidean", "cosine"]


def make_knn_edge_index(
    x: ArrayLike,
    k: int,
    batch: ArrayLike | None = None,
    metric: Metric = "euclidean",
    include_self: bool = False,
    undirected: bool = False,
) -> Int[np.ndarray, "2 edges"]:
    """An edge to each row of `x` from its `k` nearest in the same graph, or from all if fewer.

    This runs on the host, so call it outside `jit`.
    """
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    check_choice("metric", metric, Metric)
    x = np.asarray(x)
    ids = np.zeros(len(x), int) if batch is None else np.asarray(batch)
    if k < 1 or x.ndim != 2 or ids.shape != (len(x),):
        raise ValueError(
            f"Expected k of 1 or more, x of shape (nodes, features) and one batch id per node; "
            f"got {k=}, {x.shape} and {ids.shape}."
        )
    x = normalize(x) if metric == "cosine" else x
    order = np.argsort(ids, kind="stable")
    parts = [np.tile(order, (2, 1)) if include_self else np.zeros((2, 0), int)]
    for nodes in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
        if (count := min(k - include_self, len(nodes) - 1)) > 0:
            search = NearestNeighbors(n_neighbors=count).fit(x[nodes])
            senders = nodes[search.kneighbors(return_distance=False)]
            parts.append(np.stack([senders.ravel(), np.repeat(nodes, count)]))
    edges = np.hstack(parts, dtype=np.int32)
    return np.unique(np.hstack([edges, edges[::-1]]), axis=1) if undirected else edges
