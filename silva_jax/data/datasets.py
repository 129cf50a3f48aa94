"""The forms in which data sets are returned."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from silva_jax.data.receipt import DataReceipt

Item = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    """Arrays with a known origin.

    Attributes:
        receipt: Where the data came from. `load_dataset` fills it in.
    """

    receipt: DataReceipt | None = None

    def arrays(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def checksum(self) -> str:
        """The SHA-256 of the arrays, which does not depend on how the files were packed."""
        digest = hashlib.sha256()
        for name, value in sorted(self.arrays().items()):
            dtype = {"f": "<f4", "c": "<c8"}.get(value.dtype.kind, "<i8")
            digest.update(f"{name}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value, dtype).data)
        return f"sha256:{digest.hexdigest()}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemDataset(Dataset):
    """Items that may differ in size, such as whole images. Each maps names to arrays.

    Attributes:
        shared: What belongs to no one item, such as a sampling mask.
    """

    train: tuple[Item, ...] = ()
    validation: tuple[Item, ...] = ()
    test: tuple[Item, ...] = ()
    shared: Item = dataclasses.field(default_factory=dict)

    def arrays(self) -> dict[str, Any]:
        return self.shared | {
            f"{split}/{index}/{name}": value
            for split in ("train", "validation", "test")
            for index, item in enumerate(getattr(self, split))
            for name, value in item.items()
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowDataset(Dataset):
    """Features `x` and targets `y`. Integer targets are classes, and -1 marks a missing one."""

    x: Float[np.ndarray, "rows ..."]
    y: np.ndarray

    @property
    def num_classes(self) -> int:
        return int(self.y.max()) + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayDataset(RowDataset):
    """Independent examples, such as images. The splits are arrays of row numbers."""

    train: Int[np.ndarray, " train"]
    validation: Int[np.ndarray, " validation"]
    test: Int[np.ndarray, " test"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NodeDataset(ArrayDataset):
    """One graph, with a target per node."""

    edge_index: Int[np.ndarray, "2 edges"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceDataset(ArrayDataset):
    """A system's inputs and outputs, one row per time step. Each split is a run of steps."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateDataset(ArrayDataset):
    """States from which to simulate an economy. They have no targets, so `y` is zero."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphDataset(RowDataset):
    """Many graphs packed as one, with a target per graph. `batch` is each node's graph."""

    edge_index: Int[np.ndarray, "2 edges"]
    batch: Int[np.ndarray, " nodes"]
    edge_attr: Float[np.ndarray, "edges features"] | None = None


def random_split(rows: int, seed: int = 0, held_out: float = 0.2) -> dict[str, Any]:
    """`train`, `validation` and `test` row numbers; the last two each get the share `held_out`."""
    order, size = np.random.default_rng(seed).permutation(rows), max(round(held_out * rows), 1)
    parts = map(np.sort, np.split(order, [size, 2 * size]))
    return dict(zip(("test", "validation", "train"), parts, strict=True))
