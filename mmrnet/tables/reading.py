"""The one reader of tables: CSV, TSV and xlsx files, and DataFrames."""

import csv
import io
import logging
import os
import re
import statistics
import zipfile
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables.columns import distinct_headers, key
from mmrnet.tables.layout import is_total, two_row_header
from mmrnet.tables.messages import SOURCE, listed
from mmrnet.tables.values import LIMIT, without_missing_markers
from mmrnet.tables.workbook import Rows, read_sheets
from mmrnet.tables.writing import unescape

MAX_TABLE_BYTES = 256 * 2**20

TableSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_SAMPLE_ROWS = 100
_DELIMITERS = "\t;,|"
_DECIMAL_COMMA = re.compile(rf"(({LIMIT})?[+\-−]?\d+(,\d+)?([eE][+-]?\d+)?)?")
_FORCED_TEXT = re.compile(r'="([^"]*)"')
_BLANK = " \t\r\n\xa0\u200b\u202f\u3000\ufeff"

logger = logging.getLogger(__name__)


def table_path(table: TableSource) -> Path:
    """Return a table's file. A DataFrame counts as a file in the current folder."""
    return Path("<DataFrame>" if isinstance(table, pd.DataFrame) else table)


def read_table(path: TableSource, *, expect: Collection[str] = ()) -> pd.DataFrame:
    """Read a CSV, TSV or xlsx file of at most 256 MB, or a DataFrame, as text.

    Parameters
    ----------
    path
        Text files must be UTF-8. Of a workbook, the first visible sheet with a table is read.
        A DataFrame is read as the CSV file that it would make, with its index if that has a name.
    expect
        Headers that the caller will look for. They settle which sheet and row hold the header.

    Returns
    -------
    pandas.DataFrame
        Text without surrounding spaces, in which missing cells are "". The index is the row
        number that a spreadsheet shows. Titles, empty rows, repeated headers and a closing
        "Total" row are left out, the last with a warning. A header over two rows becomes one.

    Raises
    ------
    TableError
        If the file is absent, too large, unreadable or empty.
    """
    source, path = path, table_path(path)
    wanted = {key(name) for name in expect}
    try:
        if isinstance(source, pd.DataFrame):
            table = _read_frame(source, wanted)
        elif path.stat().st_size > MAX_TABLE_BYTES:
            raise TableError(
                f"{path.name} is larger than {MAX_TABLE_BYTES >> 20} MB. "
                "Save only the rows and columns that are needed."
            )
        elif path.suffix.lower() == ".xlsx" or zipfile.is_zipfile(path):
            table = _frame(_chosen_sheet(path, wanted), wanted, path)
        else:
            table = parse_table(path.read_bytes(), path, expect=expect)
    except OSError as error:
        raise TableError(
            f"{path} cannot be read: {error.strerror}. Give the path of a CSV, TSV or xlsx file."
        ) from error
    table.attrs[SOURCE] = path.name
    return table


def _read_frame(frame: pd.DataFrame, wanted: set[str]) -> pd.DataFrame:
    path = table_path(frame)
    if frame.columns.nlevels > 1:
        raise TableError(f"{path} has several levels of headers. Give each column one name.")
    frame = frame.reset_index([n for n in frame.index.names if n and n not in frame.columns])
    text = frame.to_csv(index=False, quoting=csv.QUOTE_ALL)
    return _frame(_filled(_records(text, ",", path, strict=True)), wanted, path)


def _chosen_sheet(path: Path, wanted: set[str]) -> Rows:
    sheets = {name: _filled(rows.items()) for name, rows in read_sheets(path).items()}
    sheets = {name: rows for name, rows in sheets.items() if rows}
    if not sheets:
        return {}

    def fitness(name: str) -> tuple[int, bool]:
        header = sheets[name][_header_row(sheets[name], wanted)]
        return _matches(header, wanted), len(header) > 1 and len(sheets[name]) > 1

    chosen = max(sheets, key=fitness)
    if others := [name for name in sheets if name != chosen]:
        logger.warning("%s: read the sheet %r, not %s.", path.name, chosen, listed(others))
    return sheets[chosen]


def parse_table(data: bytes, path: Path, *, expect: Collection[str]) -> pd.DataFrame:
    """Read the content of the text file `path` as `read_table` does."""
    wanted = {key(name) for name in expect}
    not_text = TableError(f"{path.name} is not UTF-8 text. Save it as UTF-8 CSV or as xlsx.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    delimiter = max(_DELIMITERS, key=lambda one: _delimiter_fitness(text, one, path))
    table = _frame(_filled(_records(text, delimiter, path, strict=True)), wanted, path)
    if delimiter == ";":
        for header in table:
            if all(map(_DECIMAL_COMMA.fullmatch, table[header].tolist())):
                table[header] = table[header].str.replace(",", ".")
    return table


def _records(
    text: str, delimiter: str, path: Path, *, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            yield number, cells
    except csv.Error as error:
        if strict:
            raise TableError(
                f"{path.name}, row {number + 1}: a quotation mark is misplaced or never closed "
                f"({str(error)!r}). Remove it, or save the table as xlsx."
            ) from error


def _delimiter_fitness(text: str, delimiter: str, path: Path) -> tuple[bool, int]:
    """Rank a delimiter by how many of the first rows it cuts to fit under their header."""
    rows = _filled(islice(_records(text, delimiter, path, strict=False), _SAMPLE_ROWS))
    if 3 * sum(len(cells) > 1 for cells in rows.values()) <= len(rows):
        return False, delimiter == ","
    top = _header_row(rows, set())
    widths = [len(cells) for number, cells in rows.items() if number >= top]
    return True, sum(1 if 1 < width <= widths[0] else -1 for width in widths)


def _filled(rows: Iterable[tuple[int, list[str]]]) -> Rows:
    tidy = ((number, [_cell_text(cell) for cell in cells]) for number, cells in rows)
    return {number: cells for number, cells in tidy if any(cells)}


def _cell_text(cell: str) -> str:
    cell = cell.strip(_BLANK)
    # Exports write ="007" to stop a spreadsheet from making a number of it.
    if cell.startswith("=") and (forced := _FORCED_TEXT.fullmatch(cell)):
        return forced[1]
    return unescape(cell)


def _matches(cells: list[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(key, cells)))


def _header_row(rows: Rows, wanted: set[str]) -> int:
    """Find the row with the most expected headers, or else the first about as full as the data."""
    sample = dict(islice(rows.items(), _SAMPLE_ROWS))
    best = max(sample, key=lambda number: _matches(sample[number], wanted))
    if _matches(sample[best], wanted) > 1:
        return best
    filled = {number: sum(map(bool, cells)) for number, cells in sample.items()}
    usual = statistics.median_high([count for count in filled.values() if count > 1] or [1])
    first_is_used = any(cells[0] for cells in list(sample.values())[-2:])
    for number, cells in sample.items():
        # R and pandas leave the header of the row names blank.
        count = filled[number] + (first_is_used and not cells[0] and all(cells[1:2]))
        is_caption = cells[0].endswith(":") and not cells[-1].endswith(":")
        if count >= 0.75 * usual and not is_caption and not _is_title(number, sample):
            return number
    return next(iter(sample))


def _is_title(number: int, sample: Rows) -> bool:
    """A title that commas cut into cells stands apart, above a full row with no digit in it."""
    below = [cells for other, cells in sample.items() if other > number]
    if number + 1 in sample or len(below) < 2 or not all(below[0]):
        return False
    has_digits = [any(map(str.isdigit, "".join(cells))) for cells in below]
    return not has_digits[0] and all(has_digits[1:])


def _frame(rows: Rows, wanted: set[str], path: Path) -> pd.DataFrame:
    if not rows:
        raise TableError(f"{path.name} is empty. Give a table with a header and rows below it.")
    top = _header_row(rows, wanted)
    headers, repeats = rows[top], [rows[top]]
    if joined := two_row_header(rows, top):
        top, headers = joined
        repeats = [rows[top - 1], rows[top]]
        logger.warning(
            "%s: the header is merged over two rows (%d and %d), and is read as %s.",
            *(path.name, top - 1, top, listed(filter(None, headers), limit=20)),
        )
    width = len(headers)
    body = {row: cells for row, cells in rows.items() if row > top and cells not in repeats}
    if body and is_total(headers, list(body.values())):
        number, cells = body.popitem()
        name = next(filter(None, cells))
        logger.warning("%s: row %d (%r) is left out as a row of totals.", path.name, number, name)
    for number, cells in body.items():
        if any(cells[width:]):
            raise TableError(
                f"{path.name}, row {number} has {len(cells)} cells but the header in row {top} "
                f"has {width}. Put quotation marks round cells that hold the separator, "
                "or add the missing header."
            )
        cells[:] = cells[:width] + [""] * (width - len(cells))
    columns = {
        name: without_missing_markers(cells)
        for name, (header, *cells) in zip(
            distinct_headers(headers), zip(headers, *body.values(), strict=True), strict=True
        )
        if header or any(cells)
    }
    return pd.DataFrame(columns, index=pd.Index(list(body), dtype=int, name="row"), dtype=str)
