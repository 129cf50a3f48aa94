"""Turn a table's columns into features, with statistics from its training rows alone."""

import abc

import equinox as eqx
import numpy as np
from jaxtyping import Float

from silva_jax.data.tables.numbers import is_missing, read_numbers
from silva_jax.data.tables.reading import fold
from silva_jax.extras import pandas as pd

MOST_CATEGORIES = 32


class Column(eqx.Module):
    name: str = eqx.field(static=True)

    @abc.abstractmethod
    def encode(self, cells: pd.Series, decimal: str) -> Float[np.ndarray, "rows features"]: ...


class NumericColumn(Column):
    """Standardised. A missing value becomes the mean, with a flag if training rows had any."""

    mean: float = eqx.field(static=True)
    deviation: float = eqx.field(static=True)
    flags_missing: bool = eqx.field(static=True)

    def encode(self, cells: pd.Series, decimal: str) -> np.ndarray:
        values = (checked_numbers(cells, decimal) - self.mean) / self.deviation
        flags = [values.isna()] * self.flags_missing
        return np.stack([values.fillna(0), *flags], 1, dtype=np.float32)


class CategoricalColumn(Column):
    """One-hot, whatever the letter case. Any other value, or a missing one, is all zeros."""

    categories: tuple[str, ...] = eqx.field(static=True)

    def codes(self, cells: pd.Series) -> np.ndarray:
        """Each cell's category, or -1."""
        return pd.Index(map(fold, self.categories)).get_indexer(cells.map(fold))

    def encode(self, cells: pd.Series, decimal: str) -> np.ndarray:
        return (self.codes(cells)[:, None] == np.arange(len(self.categories))).astype(np.float32)


def is_numeric(cells: pd.Series, decimal: str) -> bool:
    """Whether most values are numbers. Any others are then taken for mistakes, not categories."""
    present = cells[~is_missing(cells)].iloc[:2000]
    return bool(read_numbers(present, decimal).notna().mean() > 0.5)


def checked_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    values = read_numbers(cells, decimal)
    unread = cells[values.isna()]
    if (wrong := unread[~is_missing(unread)]).size:
        raise ValueError(
            f"Column {cells.name!r} holds numbers, but row {wrong.index[0]} has {wrong.iloc[0]!r}. "
            "Correct or empty that cell, or name the column under --categorical."
        )
    return values


def fit_numeric(cells: pd.Series, decimal: str) -> NumericColumn:
    values = checked_numbers(cells, decimal)
    mean, deviation = np.nan_to_num([values.mean(), values.std(ddof=0)]).tolist()
    # A constant column keeps its units, or rounding error would be blown up into a feature.
    deviation = deviation if deviation > 1e-12 * abs(mean) else 1.0
    return NumericColumn(str(cells.name), mean, deviation, bool(values.isna().any()))


def fit_categorical(cells: pd.Series, most: int | None = None) -> CategoricalColumn:
    """The commonest values, each in its commonest spelling, in alphabetical order."""
    spellings = cells[~is_missing(cells)].value_counts()
    groups = spellings.groupby(spellings.index.map(fold))
    commonest = groups.sum().sort_values(ascending=False, kind="stable").index[:most]
    return CategoricalColumn(str(cells.name), tuple(groups.idxmax()[sorted(commonest)]))
