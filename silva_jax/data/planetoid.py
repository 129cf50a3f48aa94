"""The Planetoid citation graphs (Yang, Cohen and Salakhutdinov, 2016).

The files are pickles, and loading a pickle can run any code. So no class that they name is ever
imported: each is replaced by an inert record, from whose plain bytes the arrays are rebuilt.
"""

import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from silva_jax.data.datasets import NodeDataset

_VALIDATION_NODES = 500
_MOST_ENTRIES = 2**31


def read_planetoid(folder: str | os.PathLike[str], name: str) -> NodeDataset:
    """Read `ind.<name>.*` from `folder`, with the public split.

    Edges are made symmetric, without duplicates or self-loops. Nodes that the files give no row
    (15 in Citeseer) get zero features and the label -1, and belong to no split.
    """
    stem = Path(folder) / f"ind.{name.lower()}"
    try:
        return _assemble(stem)
    except FileNotFoundError as error:
        found = sorted(path.name.split(".")[1] for path in Path(folder).glob("ind.*.graph"))
        raise FileNotFoundError(
            f"{error.filename} is missing. Graphs in that folder: {', '.join(found) or 'none'}."
        ) from None


def _assemble(stem: Path) -> NodeDataset:
    train_y, known_x, known_y, test_x, test_y = (
        _load(stem, part, _matrix) for part in ("y", "allx", "ally", "tx", "ty")
    )
    edges = _load(stem, "graph", _edges)
    try:
        test = np.array(Path(f"{stem}.test.index").read_text("utf-8-sig").split(), np.int64)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{stem}.test.index must hold one node number a line: {error}") from None

    known, training = len(known_x), len(train_y)
    if not (len(known_y) == known >= training and len(test_x) == len(test_y) == len(test) > 0):
        raise ValueError(
            f"The files {stem}.* disagree: allx has {known} rows and ally {len(known_y)}; tx has "
            f"{len(test_x)}, ty {len(test_y)} and test.index {len(test)}."
        )
    if test.min() < known or test.max() >= 2 * (known + len(test)) or len(set(test)) < len(test):
        raise ValueError(
            f"{stem}.test.index must list distinct nodes that follow the first {known}."
        )
    nodes = int(test.max()) + 1
    if edges.size and not 0 <= edges.min() <= edges.max() < nodes:
        raise ValueError(f"{stem}.graph names a node outside 0 to {nodes - 1}.")

    x, y = np.zeros((nodes, known_x.shape[1]), np.float32), np.full(nodes, -1, np.int32)
    for rows, features, one_hot in ((slice(known), known_x, known_y), (test, test_x, test_y)):
        x[rows], y[rows] = features, np.where(one_hot.any(1), one_hot.argmax(1), -1)
    edges = np.unique(np.hstack([edges, edges[::-1]]), axis=1)
    return NodeDataset(
        x=x,
        edge_index=edges[:, edges[0] != edges[1]].astype(np.int32),
        y=y,
        train=np.arange(training),
        validation=np.arange(training, min(training + _VALIDATION_NODES, known)),
        test=np.sort(test),
    )


class _Record:
    """Stands in for a NumPy or SciPy object, and only remembers what it was given."""

    def __init__(self, *arguments: Any):
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case ("numpy", "ndarray" | "dtype" | "_reconstruct") | ("scipy", "csr_matrix"):
                return _Record
            case ("__builtin__" | "builtins", "list"):
                return None
            case ("collections", "defaultdict"):
                return lambda factory: {}
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not data")


def _load(stem: Path, part: str, convert: Any) -> np.ndarray:
    with open(f"{stem}.{part}", "rb") as file:
        try:
            return convert(_InertUnpickler(file, encoding="latin1").load())
        except Exception as error:  # A damaged pickle can fail in any way at all.
            raise ValueError(f"{file.name} is not a Planetoid file: {error}") from error


def _array(record: _Record) -> np.ndarray:
    _, shape, kind, fortran, data = record.state
    dtype = np.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds an array of {dtype}, not of numbers")
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def _matrix(record: _Record) -> np.ndarray:
    if not isinstance(record.state, dict):
        return _array(record)
    rows, columns = record.state["_shape"]
    if rows * columns > _MOST_ENTRIES:
        raise ValueError(f"its {rows} x {columns} matrix is past the limit of 2^31 entries")
    parts = tuple(_array(record.state[name]) for name in ("data", "indices", "indptr"))
    matrix = scipy.sparse.csr_array(parts, shape=(rows, columns))
    matrix.check_format(full_check=True)
    return matrix.toarray()


def _edges(neighbours: dict[int, list[int]]) -> np.ndarray:
    pairs = [(node, other) for node, others in neighbours.items() for other in others]
    return np.array(pairs, np.int64).reshape(-1, 2).T
