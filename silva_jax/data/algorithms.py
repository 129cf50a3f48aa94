"""Graph algorithms to learn, specified as in CLRS-30 (Velickovic et al., 2022)."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from scipy.sparse import csgraph

from silva_jax.arguments import check_choice
from silva_jax.data.datasets import Item, ItemDataset

Stage = Literal["input", "hint", "output"]
Location = Literal["node", "edge"]
Kind = Literal["scalar", "mask", "mask_one", "pointer"]
Spec = Mapping[str, tuple[Stage, Location, Kind]]


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """What an algorithm reads and writes, and how to run it.

    Attributes:
        spec: Each name's stage, location and type. An equilibrium has no steps, so a hint is the
            value that it ends with.
        run: From a symmetric matrix of edge lengths, zero where there is no edge, and a source
            node, to an array for each name. What is at edges is a matrix. So is a pointer: entry
            `[v, u]` is set if `v` may point to `u`, which is a neighbour or itself.
    """

    spec: Spec
    run: Callable[[np.ndarray, int], Item]

    def __post_init__(self) -> None:
        for name, probe in self.spec.items():
            for value, choices in zip(probe, (Stage, Location, Kind), strict=True):
                check_choice(f"entry of {name!r},", value, choices)
            if probe[2] == "pointer" and (probe[0], probe[1]) not in (
                ("hint", "node"),
                ("output", "node"),
            ):
                raise ValueError(f"{name!r}: only a node's hint or output can be a pointer.")
        if ("input", "node") not in [probe[:2] for probe in self.spec.values()]:
            raise ValueError("spec needs an input at the nodes.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmDataset(ItemDataset):
    """Runs of an algorithm. Each item also holds `edges`, its graph as a mask."""

    spec: Spec


def _paths(lengths: np.ndarray, source: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances, and every predecessor that lies on a shortest path."""
    distances = csgraph.dijkstra(lengths, indices=source)
    reached = np.isfinite(distances)
    distances = np.where(reached, distances, 0)
    tight = np.isclose(distances + lengths, distances[:, None], 0, 1e-9) & (lengths > 0)
    return distances, _or_self(tight & reached[:, None])


def _or_self(pointers: np.ndarray) -> np.ndarray:
    return pointers | np.diag(~pointers.any(1))


def _source(lengths: np.ndarray, source: int) -> np.ndarray:
    return np.arange(len(lengths)) == source


def _bfs(lengths: np.ndarray, source: int) -> Item:
    hops, pointers = _paths(1.0 * (lengths > 0), source)
    start = _source(lengths, source)
    return {"s": start, "reach_h": start | (hops > 0), "pi": pointers}


def _bellman_ford(lengths: np.ndarray, source: int) -> Item:
    distances, pointers = _paths(lengths, source)
    return {"s": _source(lengths, source), "A": lengths, "d": distances, "pi": pointers}


def _prim(lengths: np.ndarray, source: int) -> Item:
    tree = csgraph.minimum_spanning_tree(lengths).toarray()
    pointers = _paths(tree + tree.T, source)[1]
    key = (pointers * lengths).sum(1)
    return {"s": _source(lengths, source), "A": lengths, "key": key, "pi": pointers}


_SEARCH: Any = {"s": ("input", "node", "mask_one"), "pi": ("output", "node", "pointer")}
_WEIGHTED: Any = _SEARCH | {"A": ("input", "edge", "scalar")}
ALGORITHMS = {
    "bfs": Algorithm(_SEARCH | {"reach_h": ("hint", "node", "mask")}, _bfs),
    "bellman_ford": Algorithm(_WEIGHTED | {"d": ("hint", "node", "scalar")}, _bellman_ford),
    "mst_prim": Algorithm(_WEIGHTED | {"key": ("hint", "node", "scalar")}, _prim),
}


def make_algorithm_runs(
    algorithm: str | Algorithm,
    counts: Sequence[int] = (1000, 32, 32),
    nodes: Sequence[int] = (16, 16, 64),
    *,
    seed: int,
) -> AlgorithmDataset:
    """Training, validation and test runs on undirected random graphs.

    As in CLRS-30, an edge needs a coin of bias `p` to fall right in both directions, and its length
    is the geometric mean of two uniform draws. `p` is 0.5 in tests, and otherwise 0.1 to 0.9.
    """
    if isinstance(algorithm, str):
        check_choice("algorithm", algorithm, ALGORITHMS)
    chosen = ALGORITHMS[algorithm] if isinstance(algorithm, str) else algorithm
    random = np.random.default_rng(seed)

    def run(size: int, biases: Sequence[float]) -> Item:
        coins, draws = random.random((2, size, size))
        edges = (np.maximum(coins, coins.T) < random.choice(biases)) & ~np.eye(size, dtype=bool)
        item = chosen.run(edges * np.sqrt(draws * draws.T + 1e-3), int(random.integers(size)))
        for name, (_, location, kind) in chosen.spec.items():
            shape = (size,) * (1 + (location == "edge" or kind == "pointer"))
            if (found := np.shape(item.get(name))) != shape:  # type: ignore[arg-type]
                raise ValueError(f"run must give {name!r} of shape {shape}, got {found}.")
        return item | {"edges": edges}

    mixed = [tenths / 10 for tenths in range(1, 10)]
    splits = zip(counts, nodes, (mixed, mixed, [0.5]), strict=True)
    train, validation, test = (tuple(run(n, p) for _ in range(count)) for count, n, p in splits)
    return AlgorithmDataset(train=train, validation=validation, test=test, spec=chosen.spec)
