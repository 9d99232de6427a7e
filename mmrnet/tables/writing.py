"""Write tables that are safe to open in a spreadsheet."""

import re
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
    safe = frame.rename(columns=_escape)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, frame.iloc[:, position].map(_escape, na_action="ignore"))
    with atomic_write(Path(path)) as draft:
        safe.to_csv(draft, index=False, lineterminator="\n", errors="backslashreplace")


def _escape(value: object) -> str:
    # The csv module does not quote a lone carriage return, which would start a new row.
    text = re.sub(r"\r\n?", "\n", str(value))
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    """Remove the apostrophe that keeps text from being a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
