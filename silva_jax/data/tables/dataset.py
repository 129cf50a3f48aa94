"""A table as a graph of its rows."""

import dataclasses
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from silva_jax.arguments import check_choice
from silva_jax.data.datasets import NodeDataset
from silva_jax.data.receipt import DataReceipt
from silva_jax.data.tables import columns as encoding
from silva_jax.data.tables.columns import CategoricalColumn, Column, NumericColumn
from silva_jax.data.tables.numbers import decimal_mark, is_missing, read_numbers
from silva_jax.data.tables.reading import Source, fold, read_table
from silva_jax.extras import pandas as pd

TableTask = Literal["classification", "regression"]
Decimal = Literal[".", ","]

BUILT_IN = {
    "iris": "load_iris",
    "wine": "load_wine",
    "wdbc": "load_breast_cancer",
    "diabetes": "load_diabetes",
}
# Neighbours come from at most this many training rows, which keeps the search linear in the table.
MOST_ANCHORS = 10_000
_LEAST_ROWS = 10
_MOST_NUMERIC_CLASSES = 20
_MOST_CLASSES = 1000


class TableEncoder(eqx.Module):
    """How a table's text becomes features and targets."""

    features: tuple[Column, ...]
    target: NumericColumn | CategoricalColumn

    def __call__(self, table: pd.DataFrame, decimal: str) -> Float[np.ndarray, "rows features"]:
        table = table.rename(columns=fold)
        return np.hstack(
            [c.encode(table[fold(c.name)].rename(c.name), decimal) for c in self.features]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TabularDataset(NodeDataset):
    """Every row of a table is a node, with an edge from each of its nearest `anchors`.

    Attributes:
        y: Classes, or standardised values. A row with no target has -1 or NaN, and is in no split.
        anchors: The training rows that serve as neighbours. No other row affects another.
        notes: What a user should know of how the table was read.
    """

    encoder: TableEncoder
    anchors: Int[np.ndarray, " anchors"]
    notes: tuple[str, ...]

    @property
    def task(self) -> TableTask:
        return "regression" if isinstance(self.encoder.target, NumericColumn) else "classification"


def load_tabular_dataset(
    source: Source,
    target: str | None = None,
    *,
    task: TableTask | None = None,
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
    sheet: str | None = None,
    decimal: Decimal | None = None,
    k: int = 8,
    seed: int = 0,
) -> TabularDataset:
    """Read a CSV, TSV or xlsx file, a DataFrame, or `"iris"`, `"wine"`, `"wdbc"` or `"diabetes"`.

    Rows are split 60/20/20, by class if there are classes. Names and categories match in any case.

    Args:
        task: By default classification if the target is text or has up to 20 whole values.
        categorical: Columns of numbers that are codes.
        ignore: Columns to leave out, such as identifiers.
        decimal: The decimal mark, needed only if the file leaves it unclear.
    """
    check_choice("task", task or "regression", TableTask)
    check_choice("decimal", decimal or ".", Decimal)
    origin = {"source": "a DataFrame", "revision": "as given", "license": "the user's own"}
    if isinstance(source, str) and source.lower() in BUILT_IN:
        source, origin = _built_in(source.lower())
        target = target or "target"
    elif not isinstance(source, pd.DataFrame):
        origin["source"] = Path(source).name
    if target is None:
        raise ValueError(f"Name the target column. Only {', '.join(BUILT_IN)} have one built in.")
    table = read_table(source, [target, *categorical, *ignore], sheet)
    target = next(name for name in table if fold(name) == fold(target))  # type: ignore[arg-type]
    codes, left_out = set(map(fold, categorical)), {fold(target), *map(fold, ignore)}
    names = [name for name in table if fold(name) not in left_out]
    decimal_ = decimal or decimal_mark(
        table, (name for name in [target, *names] if fold(name) not in codes)
    )

    labelled = ~is_missing(table[target]).to_numpy(bool)
    if labelled.sum() < _LEAST_ROWS or not names:
        raise ValueError(
            f"A table needs a column of features and {_LEAST_ROWS} rows with a target; this has "
            f"{len(names)} and {labelled.sum()}."
        )
    classes = _classes(
        table[target], task or ("classification" if fold(target) in codes else None), decimal_
    )
    y = (
        np.zeros(len(table), int)
        if classes is None
        else classes.codes(_canonical(table[target], decimal_))
    )
    splits = _split(np.flatnonzero(labelled), y, seed)
    training = table.iloc[splits["train"]]
    features = tuple(
        encoding.fit_numeric(training[name], decimal_)
        if fold(name) not in codes and encoding.is_numeric(table[name], decimal_)
        else encoding.fit_categorical(training[name], encoding.MOST_CATEGORIES)
        for name in names
    )
    encoder = TableEncoder(features, classes or encoding.fit_numeric(training[target], decimal_))
    if classes is None:
        y = np.where(labelled, encoder.target.encode(table[target], decimal_)[:, 0], np.nan)
    x = encoder(table, decimal_)
    if not x.shape[1]:
        raise ValueError("Every column of features is empty.")

    anchors = np.sort(np.random.default_rng(seed).permutation(splits["train"])[:MOST_ANCHORS])
    others = np.setdiff1d(np.arange(len(x)), anchors)
    edges = np.concatenate([anchors, others])[anchor_edges(x[anchors], x[others], k)]
    dataset = TabularDataset(
        x=x,
        y=y.astype(np.float32 if classes is None else np.int32),
        edge_index=edges.astype(np.int32),
        **splits,  # type: ignore[arg-type]
        encoder=encoder,
        anchors=anchors,
        notes=_notes(table, labelled, encoder),
    )
    split = f"60% train, 20% validation and 20% test, at random with seed {seed}"
    receipt = DataReceipt(**origin, split=split, checksum=dataset.checksum())  # type: ignore[arg-type]
    return dataclasses.replace(dataset, receipt=receipt)


def anchor_edges(anchors: np.ndarray, others: np.ndarray, k: int) -> Int[np.ndarray, "2 edges"]:
    """Edges to every row from its `k` nearest anchors, with the anchors numbered first."""
    from sklearn.neighbors import NearestNeighbors

    k = min(k, len(anchors) - 1)
    search = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(anchors)
    senders = np.vstack([search.kneighbors(rows, return_distance=False) for rows in (None, others)])
    return np.stack([senders.ravel(), np.repeat(np.arange(len(senders)), k)])


def _canonical(cells: pd.Series, decimal: str) -> pd.Series:
    """So that the classes 1 and 1.0 are one."""
    numbers = read_numbers(cells, decimal)
    return cells if numbers.count() < (~is_missing(cells)).sum() else numbers.map("{:.15g}".format)


def _classes(cells: pd.Series, task: TableTask | None, decimal: str) -> CategoricalColumn | None:
    if task is None and encoding.is_numeric(cells, decimal):
        values = encoding.checked_numbers(cells, decimal).dropna()
        is_code = (values % 1 == 0).all() and values.nunique() <= min(
            _MOST_NUMERIC_CLASSES, len(values) / 2
        )
        task = "classification" if is_code else "regression"
    if task == "regression":
        return None
    classes = encoding.fit_categorical(_canonical(cells, decimal))
    if not 2 <= len(classes.categories) <= min(_MOST_CLASSES, len(cells) / 2):
        raise ValueError(
            f"The target {cells.name!r} has {len(classes.categories)} distinct values in "
            f"{len(cells)} rows. Expected 2 to {_MOST_CLASSES} classes, and twice as many rows."
        )
    return classes


def _split(rows: np.ndarray, classes: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Deal each class's rows out in turn, the first of each to training."""
    rows = np.random.default_rng(seed).permutation(rows)
    rows = rows[np.argsort(classes[rows], kind="stable")]
    hands = np.array(["train", "test", "train", "validation", "train"])[np.arange(len(rows)) % 5]
    return {name: np.sort(rows[hands == name]) for name in ("train", "validation", "test")}


def _notes(table: pd.DataFrame, labelled: np.ndarray, encoder: TableEncoder) -> tuple[str, ...]:
    categorical = [c for c in encoder.features if isinstance(c, CategoricalColumn)]
    numeric = len(encoder.features) - len(categorical)
    names = [column.name for column in categorical]
    notes = [f"{len(table)} rows; {numeric} numeric columns; categorical: {names}."]
    if (unlabelled := table.index[~labelled]).size:
        notes.append(
            f"{unlabelled.size} rows have no target, so they neither train nor score: rows "
            f"{', '.join(map(str, unlabelled[:10]))}{' and more' * (unlabelled.size > 10)}."
        )
    for column in categorical:
        cells = table[column.name]
        if rare := int(((column.codes(cells) < 0) & ~is_missing(cells)).sum()):
            notes.append(
                f"{rare} values of {column.name!r} are not among the {len(column.categories)} "
                "commonest in training rows, and count as unknown."
            )
    return tuple(notes)


def _built_in(name: str) -> tuple[pd.DataFrame, dict[str, str]]:
    import sklearn.datasets

    bunch = getattr(sklearn.datasets, BUILT_IN[name])()
    # Not as_frame=True, which raises scikit-learn's own error if pandas is missing.
    frame = pd.DataFrame(bunch.data, columns=bunch.feature_names).assign(target=bunch.target)
    return frame, {
        "source": f"sklearn.datasets.{BUILT_IN[name]}",
        "revision": f"scikit-learn {importlib.metadata.version('scikit-learn')}",
        "license": "as distributed with scikit-learn",
    }
