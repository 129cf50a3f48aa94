"""Numbers as people write them: either decimal mark, grouped digits, currencies and percents."""

from collections.abc import Iterable

import numpy as np

from silva_jax.extras import pandas as pd

_MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "nan", "null", "?", "-", "\N{EN DASH}", "\N{EM DASH}"}
)
_DECORATION = "[$€£¥%\\s'\N{RIGHT SINGLE QUOTATION MARK}]"
_MARKS = {".": ",", ",": "."}


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.casefold().isin(_MISSING)


def read_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """The finite numbers that the cells hold, and NaN for the rest."""
    if decimal == ".":
        values = pd.to_numeric(cells, errors="coerce").astype(float)
    else:
        values = pd.Series(np.nan, cells.index)
    text = cells[values.isna() & (cells != "")].str.normalize("NFKC")
    text = text.str.replace(_DECORATION, "", regex=True).str.replace(r"^(.+)-$", r"-\1", regex=True)
    text = text.str.replace("\N{MINUS SIGN}", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{_MARKS[decimal]}]\d{{3}})+)"
    text = text[
        text.str.fullmatch(rf"[+-]?{whole}(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?").astype(bool)
    ]
    text = text.str.replace(_MARKS[decimal], "").str.replace(decimal, ".")
    values[text.index] = pd.to_numeric(text, errors="coerce").astype(float)
    return values.where(np.isfinite(values))


def decimal_mark(table: pd.DataFrame, columns: Iterable[str]) -> str:
    """The one mark under which the table's numbers make sense."""
    proven: dict[str, str] = {}
    doubtful = None
    for name in columns:
        cells = table[name][[("," in cell or "." in cell) for cell in table[name]]].iloc[:1000]
        point, comma = (read_numbers(cells, mark) for mark in _MARKS)
        for mark, values, others in ((".", point, comma), (",", comma, point)):
            if values.notna().mean() > 0.5 and (only := cells[values.notna() & others.isna()]).size:
                proven.setdefault(mark, f"{only.iloc[0]!r} in {name!r}")
        if (either := cells[point.notna() & comma.notna() & cells.str.contains(",")]).size:
            doubtful = (
                f"{either.iloc[0]!r} in row {either.index[0]} of {name!r} can be read two ways"
            )
    if len(proven) == 1 or (not proven and doubtful is None):
        return next(iter(proven), ".")
    cause = f"it holds both {' and '.join(proven.values())}" if proven else doubtful
    raise ValueError(
        f"The table's decimal mark is unclear: {cause}. Give --decimal . or --decimal ,"
    )
