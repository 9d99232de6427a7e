"""Ids, numbers and dates from columns of text."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pandas as pd

from mmrnet.tables.messages import cell_error
from mmrnet.tables.workbook import EXCEL_DIGITS

# "None" and "unknown" are absent on purpose: in a clinical table they can be findings.
_MISSING = re.compile(
    r"n/?a|n\.a\.?|nan|(?-i:NaT)|null|<na>|-{2,}|[.?–—]|not (available|applicable)"
    r"|\[(not \w+|unknown|discrepancy)\]|#(n/a|null!|value!|ref!|div/0!|num!|name\?)",
    re.IGNORECASE,
)
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)

LIMIT = r"(?:[<>]=?|[≤≥\uff1c\uff1e]) ?"
"""What a laboratory writes before a value that lies beyond the range of its assay."""
NUMBER_LIKE = rf"(?:{LIMIT})?[+\-−]?[\d.,]*\d(?:[eE][+-]?\d+)?%?"

_LIMIT = re.compile(f"^{LIMIT}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.'’])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")

_TIME = re.compile(
    r"[ T,]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([AP]M)? ?(Z|UTC|[+-]\d\d:?\d\d)?$", re.I
)
_YEAR_FIRST = re.compile(r"(\d{4}) (\d\d?) (\d\d?)|((?:19|20)\d\d)(\d\d)(\d\d)(?:\d{6})?(?: 0+)?")
_YEAR_LAST = re.compile(r"(\d\d?) (\d\d?) (\d\d|\d{4})")
_NAMED_MONTH_ORDERS = ("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")


def without_missing_markers(cells: Sequence[str]) -> list[str]:
    """Blank a column's markers for missing values. A dash is one unless the column has a plus."""
    distinct = set(cells)
    missing = set(filter(_MISSING.fullmatch, distinct)) | (set() if "+" in distinct else {"-"})
    return ["" if cell in missing else cell for cell in cells]


def text_column(values: Iterable[object]) -> pd.Series:
    """Return the values as text, with the index, name and source of a column that has them."""
    column = values if isinstance(values, pd.Series) else pd.Series(list(values), dtype=object)
    if not column.index.is_unique or not isinstance(values, pd.Series):
        column = column.set_axis(range(1, len(column) + 1))
    cells = ["" if pd.isna(cell) else str(cell).strip() for cell in column.tolist()]
    text = pd.Series(without_missing_markers(cells), column.index, dtype=str, name=column.name)
    text.attrs = column.attrs
    return text


def parse_ids(values: Iterable[object]) -> pd.Series:
    """Return a column of ids as text, or raise `TableError` if a spreadsheet has rounded them."""
    column = text_column(values)
    rounded = [row for row, text in column.items() if _ROUNDED_ID.fullmatch(text)]
    long = column[column.str.fullmatch(rf"[1-9]\d{{{EXCEL_DIGITS},}}")].drop_duplicates()
    tails = "".join(text[EXCEL_DIGITS:] for text in long)
    # A few zeros can be chance; nothing but zeros past the fifteenth digit is not.
    if len(long) > 1 and len(tails) > 3 and not tails.strip("0"):
        rounded.append(long.index[0])
    if rounded:
        raise cell_error(
            column,
            rounded[0],
            "is an id that a spreadsheet has turned into a number, losing its last digits. "
            "Format the column as text and enter the ids again from their source.",
        )
    return column


def parse_numbers(values: Iterable[object], *, limits: bool = True) -> pd.Series:
    """Return a column as floats, with NaN for missing cells.

    Decimal commas, grouped thousands and percentages are understood. `1,234` is read as the
    column's other cells show; where they do not, it is a `TableError`, as is any other text.
    `<0.5` is the nearest float below 0.5 and `>100` the nearest above 100, so that each keeps its
    side of the limit. Without `limits` they are errors too.

    Examples
    --------
    >>> parse_numbers(["0,5", "1,250", "NA", "45%"]).tolist()
    [0.5, 1.25, nan, 0.45]
    """
    column = text_column(values)
    cells = {
        row: unicodedata.normalize("NFKC", text).replace("−", "-").removesuffix("%").strip()
        for row, text in column.items()
    }
    if limits:
        cells = {row: _LIMIT.sub("", text) for row, text in cells.items()}
    marks = {_decimal_mark(text) for text in cells.values() if not _EITHER_MARK.fullmatch(text)}
    marks.discard("")
    numbers = []
    for (row, text), original in zip(cells.items(), column.tolist(), strict=True):
        if not _EITHER_MARK.fullmatch(text):
            mark = _decimal_mark(text)
        elif "." in text and "," not in marks:
            mark = "."
        elif len(marks) == 1:
            (mark,) = marks
        else:
            raise cell_error(
                column,
                row,
                "is ambiguous: the mark could be a decimal or a thousands separator. "
                "Write the column with decimal points and no thousands separators.",
            )
        if grouped := _GROUPED.fullmatch(text):
            text = text if grouped[1] == mark else text.replace(grouped[1], "")
        text = text.replace(",", ".")
        if original and not (_NUMBER.fullmatch(text) and math.isfinite(float(text))):
            raise cell_error(column, row, "is not a number. Correct it or leave the cell blank.")
        number = float(text or "nan") / (100 if original.endswith("%") else 1)
        is_beyond = _side(original) and original[0] not in "≤≥" and original[1] != "="
        numbers.append(math.nextafter(number, _side(original) * math.inf) if is_beyond else number)
    return pd.Series(numbers, column.index, dtype=float, name=column.name)


def parse_ranges(values: Iterable[object]) -> tuple[pd.Series, pd.Series]:
    """Return the least and the most that each cell can mean. An amount below a limit is over 0.

    Examples
    --------
    >>> [end.round(3).tolist() for end in parse_ranges(["<0.5", "3", ">100"])]
    [[0.0, 3.0, 100.0], [0.5, 3.0, inf]]
    """
    column = text_column(values)
    numbers, sides = parse_numbers(column), column.map(_side).astype(int)
    least = numbers.mask(sides < 0, -math.inf).mask((sides < 0) & (numbers > 0), math.ulp(0))
    return least, numbers.mask(sides > 0, math.inf)


def _side(text: str) -> int:
    """Return -1 for a value below a limit, 1 for one above it, and 0 for a plain number."""
    return text.startswith((">", "≥", "\uff1e")) - text.startswith(("<", "≤", "\uff1c"))


def _decimal_mark(text: str) -> str:
    """Return the decimal mark that a number shows or that its grouping implies, or ""."""
    if grouped := _GROUPED.fullmatch(text):
        return grouped[3][0] if grouped[3] else {",": ".", ".": ","}.get(grouped[1], "")
    return "," if "," in text else "." if "." in text else ""


def parse_dates(values: Iterable[object]) -> pd.Series:
    """Return a column as `datetime.date`, with None for missing cells. Times are dropped.

    `03/04/2021` is read as the column's other cells show; where they do not, it is a
    `TableError`, as is anything that is not a date.

    Examples
    --------
    >>> [str(date) for date in parse_dates(["03/04/2021", "25/12/2020", "1 May 2019", "20180102"])]
    ['2021-04-03', '2020-12-25', '2019-05-01', '2018-01-02']
    """
    column = text_column(values)
    first_rows = {text: row for row, text in column.drop_duplicates().items() if text}
    readings = {text: date_readings(text) for text in first_rows}
    orders = {"day", "month"}
    for text, found in readings.items():
        if not found:
            raise cell_error(column, first_rows[text], "is not a date. Write it as YYYY-MM-DD.")
        orders &= set(found)
        if not orders:
            raise cell_error(
                column,
                first_rows[text],
                "has day and month in the opposite order to an earlier row, which makes the "
                "column ambiguous. Write the dates as YYYY-MM-DD.",
            )
    dates = {}
    for text, found in readings.items():
        dates[text], *others = {found[order] for order in orders}
        if others:
            raise cell_error(
                column,
                first_rows[text],
                "is ambiguous: no date in the column shows whether the day or the month comes "
                "first. Write the dates as YYYY-MM-DD.",
            )
    return pd.Series(map(dates.get, column.tolist()), column.index, dtype=object, name=column.name)


def date_readings(text: str) -> dict[str, datetime.date]:
    """Read a date as from someone who puts the "day" first, and the "month", where possible."""
    text = _TIME.sub("", unicodedata.normalize("NFKC", text)).lower()
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "", text)
    parts = re.findall(r"\d+|[a-z]+", text)
    text = " ".join(part if part.isdigit() else part[:3] for part in parts)
    formats: dict[str, tuple[str, ...]]
    if match := _YEAR_FIRST.fullmatch(text):
        text = " ".join(filter(None, match.groups()))
        formats = dict.fromkeys(("day", "month"), ("%Y %m %d",))
    elif match := _YEAR_LAST.fullmatch(text):
        year = "%Y" if len(match[3]) == 4 else "%y"
        formats = {"day": (f"%d %m {year}",), "month": (f"%m %d {year}",)}
    else:
        formats = dict.fromkeys(("day", "month"), _NAMED_MONTH_ORDERS)
    readings: dict[str, datetime.date] = {}
    for order, patterns in formats.items():
        for pattern in patterns:
            with suppress(ValueError):
                readings.setdefault(order, datetime.datetime.strptime(text, pattern).date())
    return readings
