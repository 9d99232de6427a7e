"""Write tables that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pandas as pd

from mmrnet.storage import atomic_write

# Text that already starts with apostrophes gets one more, so that removing one always undoes it.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_table(frame: pd.DataFrame, path: Path | str) -> None:
    """Write a UTF-8 CSV without the index, whole or not at all.

    Floats keep every digit and missing values are blank. Text that a spreadsheet would run as a
    formula gets a leading apostrophe, which `read_table` removes.
    """
    write_rows(frame.columns, frame.itertuples(index=False, name=None), Path(path))


def write_rows(headers: Iterable[object], rows: Iterable[Iterable[object]], path: Path) -> None:
    """Write as `write_table` does, holding only one row at a time."""
    with (
        atomic_write(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerows(map(escape, row) for row in chain([headers], rows))


def escape(value: object) -> str:
    """Return a value as the text of a cell that no spreadsheet runs as a formula."""
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float):
        return str(value)
    # The csv module does not quote a lone carriage return, which would start a new row.
    text = re.sub(r"\r\n?", "\n", str(value))
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    """Remove the apostrophe that keeps text from being a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
