"""Wording shared by the errors about tables."""

from collections.abc import Hashable, Iterable

import pandas as pd

from mmrnet.errors import TableError

SOURCE = "source"
"""The key of the file's name in a table's `attrs`, which pandas hands on to its columns."""


def listed(values: Iterable[object], *, limit: int = 8) -> str:
    """Quote the first few values on one line, and count the rest.

    Examples
    --------
    >>> listed("abc", limit=2)
    "'a', 'b' and 1 more"
    """
    quoted = [repr(str(value)[:80]) for value in values]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def source_of(data: pd.DataFrame | pd.Series) -> str:
    """Name the file that a table or column came from."""
    return data.attrs.get(SOURCE, "The table")


def cell_error(column: pd.Series, row: Hashable, problem: str) -> TableError:
    """Make an error that opens with a cell's file, row, column and text."""
    header = "" if column.name is None else f", column {column.name!r}"
    return TableError(f"{source_of(column)}, row {row}{header}: {listed([column[row]])} {problem}")
