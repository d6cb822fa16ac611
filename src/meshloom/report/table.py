"""Rows as a DataFrame, or as CSV with a record on each line, in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import msgspec

from meshloom.errors import BadInput, printable

_RISKY = re.compile(r"\s*[=+\-@']")


def dataframe(rows: Sequence[msgspec.Struct]) -> Any:
    """A field of a nested record is a column such as `gemm.tile_m`."""
    try:
        pandas = import_module("pandas")
    except ImportError:
        raise BadInput("a DataFrame needs pandas: pip install pandas") from None
    return pandas.json_normalize(list(msgspec.to_builtins(rows)))


def csv_line(cells: Iterable[object]) -> str:
    """Text is quoted, and gets an apostrophe in front if it would start a formula. None is an empty cell."""
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(map(_cell, cells))
    return line.getvalue()


def csv_cells(line: str) -> list[str | None]:
    """The reverse of `csv_line`, with numbers left as text. Raises ValueError for a line that is not CSV."""
    try:
        return [cell.removeprefix("'") or None for cell in next(csv.reader([line], strict=True))]
    except csv.Error as error:
        raise ValueError(error) from None


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _RISKY.match(text) else text
