"""The cells of an xlsx workbook, as text."""

import datetime
import re
import warnings
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from mmrnet.errors import TableError

MAX_UNPACKED_BYTES = 256 * 2**20
EXCEL_DIGITS = 15

Rows = dict[int, list[str]]
"""Rows of cells under the numbers that a spreadsheet shows beside them."""

_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|([- ])|(0+)')


def read_sheets(path: Path) -> dict[str, Rows]:
    """Return the visible sheets by name. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked <= MAX_UNPACKED_BYTES:
            # It warns about styles and extensions that it would lose on saving, which we never do.
            with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(stream, data_only=True, keep_links=False)
    except Exception as error:  # A damaged workbook raises whatever its zip or XML parser does.
        raise TableError(
            f"{path.name} is damaged or is not an xlsx workbook. Save it as xlsx or UTF-8 CSV."
        ) from error
    if unpacked > MAX_UNPACKED_BYTES:
        raise TableError(
            f"{path.name} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MB. "
            "Save only the rows and columns that are needed."
        )
    return {one.title: _rows(one) for one in book.worksheets if one.sheet_state == "visible"}


def _rows(sheet: Any) -> Rows:
    texts: dict[int, dict[int, str]] = defaultdict(dict)
    # `iter_rows` would make every cell up to the last formatted one, often a million rows down.
    for (row, column), cell in sheet._cells.items():
        if cell.value is not None:
            texts[row][column] = _text(cell.value, cell.number_format)
    # A value merged down several rows belongs to each of them.
    for merged in sheet.merged_cells.ranges:
        if text := texts.get(merged.min_row, {}).get(merged.min_col):
            for row in range(merged.min_row, merged.max_row + 1):
                if row in texts:
                    texts[row][merged.min_col] = text
    columns = sorted({column for cells in texts.values() for column in cells})
    return {row: [texts[row].get(column, "") for column in columns] for row in sorted(texts)}


def _text(value: object, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float) or value % 1:
        return str(value)
    digits = str(int(value))
    lost = isinstance(value, float) or len(digits.rstrip("0")) <= EXCEL_DIGITS
    if abs(value) >= 10**EXCEL_DIGITS and lost:
        # The last digits are invented. Written so, the cell is a number but never passes as an id.
        return f"{value:.{EXCEL_DIGITS - 1}E}"
    return _formatted(digits, number_format) if value >= 0 else digits


def _formatted(digits: str, number_format: str) -> str:
    """Apply a format made of zeros and fixed text, such as `000` or `"P"-0000`."""
    if "00" not in number_format or _FORMAT_PART.sub("", number_format):
        return digits
    parts = _FORMAT_PART.findall(number_format)
    places = sum(len(zeros) for *_, zeros in parts)
    digits = digits.zfill(places)
    spare = len(digits) - places
    text = ""
    for *fixed, zeros in parts:
        if zeros:
            taken, spare = len(zeros) + spare, 0
            text, digits = text + digits[:taken], digits[taken:]
        text += "".join(fixed)
    return text
