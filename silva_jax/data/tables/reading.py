"""A user's file as a grid of text, and the table within that grid."""

import csv
import io
import os
import unicodedata
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from silva_jax.extras import charset_normalizer, clevercsv, pandas as pd, python_calamine

MOST_BYTES = 2**30
MOST_COLUMNS = 5000
MOST_CELLS = 50_000_000

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50

type Source = str | os.PathLike[str] | pd.DataFrame


def fold(name: str) -> str:
    """The form in which names and categories are compared."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def read_table(source: Source, needed: Sequence[str], sheet: str | None = None) -> pd.DataFrame:
    """The stripped text of every cell under the header, which is the row that names `needed`.

    The index is each row's number in the file. Only rows with no content are left out.
    """
    rows = {number: row for number, row in _grid(source, sheet) if any(row)}
    if not rows:
        raise ValueError("The table is empty.")
    wanted = set(map(fold, needed))
    top = max(
        list(rows)[:_HEADER_WITHIN],
        key=lambda n: (
            sum(map(bool, rows[n])) > 1 and len(wanted & set(map(fold, rows[n]))),
            _is_wide(rows, n),
        ),
    )
    header = rows[top]
    if absent := [name for name in needed if fold(name) not in map(fold, header)]:
        raise ValueError(
            f"The table has no column {', '.join(map(repr, absent))}. Its columns are "
            f"{', '.join(repr(name) for name in header if name)}."
        )
    body = {number: row for number, row in rows.items() if number > top}
    _check_size(len(body), len(header))
    for number, row in body.items():
        if any(row[len(header) :]):
            raise ValueError(
                f"Row {number} has more cells than the header's {len(header)}. A cell that holds "
                "the separator must be in quotes."
            )
    cells = [(row + [""] * len(header))[: len(header)] for row in body.values()]
    names = [name or f"column {index + 1}" for index, name in enumerate(header)]
    if twice := [
        name
        for name, seen in zip(names, pd.Index(map(fold, names)).duplicated(), strict=True)
        if seen
    ]:
        raise ValueError(f"The header names {twice[0]!r} twice.")
    table = pd.DataFrame(cells, list(body), names, dtype=object)
    used = [bool(name) or any(table.iloc[:, index]) for index, name in enumerate(header)]
    return table.loc[:, used]


def _is_wide(rows: dict[int, list[str]], number: int) -> bool:
    """Whether a row fills most of the cells that the next one has, which a title does not."""
    following = next((rows[n] for n in range(number + 1, number + 5) if n in rows), [])
    return sum(map(bool, rows[number])) > max(len(following) / 2, 1)


def _grid(source: Source, sheet: str | None) -> list[tuple[int, list[str]]]:
    is_workbook = not isinstance(source, pd.DataFrame) and Path(source).suffix.lower() in _WORKBOOKS
    if sheet is not None and not is_workbook:
        raise ValueError("Only a workbook has sheets.")
    if isinstance(source, pd.DataFrame):
        cells = source.astype(object).where(source.notna(), "nan").values.tolist()
        return [
            (number, list(map(_text, row))) for number, row in enumerate([source.columns, *cells])
        ]
    path = Path(source)
    unpacked = 0
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
    if max(path.stat().st_size, unpacked) > MOST_BYTES:
        raise ValueError(f"{path} is past the limit of 1 GiB.")
    return _workbook(path, sheet) if is_workbook else _delimited(path)


def _delimited(path: Path) -> list[tuple[int, list[str]]]:
    decoded = charset_normalizer.from_path(path).best()
    if decoded is None or "\0" in str(decoded):
        raise ValueError(
            f"{path} is not plain text, or holds NUL bytes. Give a CSV, TSV or xlsx file."
        )
    text = str(decoded)
    # The last rows, because a title or a note above the header would mislead the sniffer.
    sample = "\n".join([line for line in text[-50_000:].splitlines() if line.strip()][-40:])
    dialect = clevercsv.Sniffer().sniff(sample, list(_SEPARATORS))
    separator = (dialect and dialect.delimiter) or ","
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _workbook(path: Path, sheet: str | None) -> list[tuple[int, list[str]]]:
    try:
        book = python_calamine.CalamineWorkbook.from_path(path)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    filled = [name for name, found in sheets.items() if found.height]
    chosen = [name for name in filled if sheet is None or fold(name) == fold(sheet)]
    if len(chosen) != 1:
        raise ValueError(f"Choose a sheet of {path} with --sheet; those with content are {filled}.")
    found = sheets[chosen[0]]
    _check_size(found.total_height, found.total_width)
    return [
        (n, list(map(_text, row)))
        for n, row in enumerate(found.to_python(skip_empty_area=False), 1)
    ]


def _text(cell: Any) -> str:
    """A stored number gets an exponent, so that it is never taken for one with separators."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return str(int(cell))
    text = str(cell).strip()
    return f"{text}e0" if isinstance(cell, float) and "." in text and "e" not in text else text


def _check_size(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise ValueError(
            f"The table has {rows} rows and {columns} columns; the limits are {MOST_COLUMNS} "
            f"columns and {MOST_CELLS:,} cells."
        )
