"""The report's tables as one workbook, with numbers unrounded."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.worksheet import Worksheet

from mmrnet.report.cells import Cell, Number, Table
from mmrnet.storage import atomic_write

_FORMATS = {"fixed": "0.000", "percent": "0.0%", "p": "General", "general": "General"}


def write_workbook(tables: Iterable[Table], footer: Sequence[str], target: Path) -> None:
    """Write a sheet for each table, with `footer` below it. An interval takes two columns."""
    book = Workbook()
    book.remove(book.worksheets[0])
    for table in tables:
        sheet = book.create_sheet(table.name)
        column = 1
        for header, *cells in zip(table.headers, *table.rows, strict=True):
            ranged = any(isinstance(cell, Number) and cell.interval for cell in cells)
            ends = {"low": f"{header}, low", "high": f"{header}, high"} if ranged else {}
            for part, title in {"value": header, **ends}.items():
                _write_column(sheet, column, [title, *cells], part)
                column += 1
        for row, text in enumerate([table.caption, table.note, *footer], len(table.rows) + 3):
            _write_text(sheet, row, 1, text)
        sheet.freeze_panes = "A2"
    with atomic_write(target) as draft:
        book.save(draft)


def _write_column(sheet: Worksheet, column: int, cells: Sequence[Cell], part: str) -> None:
    for row, cell in enumerate(cells, 1):
        if isinstance(cell, Number):
            sheet.cell(row, column, getattr(cell, part)).number_format = _FORMATS[cell.style]
        elif isinstance(cell, str) and (part == "value" or row == 1):
            _write_text(sheet, row, column, cell)
        elif part == "value":
            sheet.cell(row, column, cell)
    sheet.cell(1, column).font = Font(bold=True)
    longest = max(len(cell) for cell in cells if isinstance(cell, str))
    sheet.column_dimensions[get_column_letter(column)].width = min(60, max(10, longest + 2))


def _write_text(sheet: Worksheet, row: int, column: int, text: str) -> None:
    cell = sheet.cell(row, column, ILLEGAL_CHARACTERS_RE.sub("", text))
    cell.data_type = "s"  # Or text that starts with "=" would be stored as a formula.
