"""What the user says of a patient besides the images: a subtype, and clinical facts."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.model.clinical import CONFLICT, Fact, demographic
from mmrnet.tables import (
    TableSource,
    find_column,
    level_key,
    optional_column,
    read_table,
    table_path,
)
from mmrnet.tables.cohorts.predictions import cells_by_id
from mmrnet.tables.columns import key
from mmrnet.tables.messages import SOURCE, listed
from mmrnet.tables.values import text_column

Given = str | Mapping[str, str]
"""One value for all cases, or one for each id. An id whose rows disagree has ""."""

_SETTLE_S = 1
_log = logging.getLogger(__name__)


def looked_up(names: Iterable[str], given: Given) -> str | None:
    """Return the value of the case with these names: None if it has none, "" if they disagree."""
    if isinstance(given, str):
        return given or None
    found = {level_key(given[name]) for name in names if name in given}
    return "" if len(found) > 1 else next(iter(found), None)


def cells_for(names: Sequence[str], facts: Mapping[str, Given]) -> dict[str, str]:
    """Return the facts that are given for the case with these names."""
    found = {fact: looked_up(names, given) for fact, given in facts.items()}
    return {fact: cell or CONFLICT for fact, cell in found.items() if cell is not None}


def one_patients(facts: Sequence[Fact], values: Mapping[str, object]) -> dict[str, str]:
    """Return the cells of facts that are given by name, or raise `ValueError`."""
    known, cells = {key(fact.name): fact for fact in facts}, dict[str, str]()
    for name, value in values.items():
        if not (fact := known.get(key(name))):
            uses = listed(fact.name for fact in facts) or "none"
            raise ValueError(f"{name!r} is not among this model's clinical facts. It uses {uses}.")
        if fact.name in cells:
            raise ValueError(f"{fact.name} is given twice.")
        column = text_column([value]).rename(name)
        column.attrs[SOURCE] = "The facts given"
        (cells[fact.name],) = fact.cells(column)
    return cells


class FactTable:
    """A table of a model's clinical facts. `columns` has each fact's cells by id."""

    def __init__(self, table: TableSource, facts: Sequence[Fact]) -> None:
        if not facts:
            raise TableError("This model uses no clinical facts. Leave out the table of them.")
        self._path, self._facts = table_path(table).absolute(), facts
        self._stamp = self._stat()
        self.columns = self._read(table)

    def refresh(self) -> bool:
        """Read the file again if it has been saved, and tell whether any fact has changed."""
        stamp, before = self._stat(), self.columns
        if stamp == self._stamp or abs(time.time() - stamp[0]) < _SETTLE_S:
            return False
        self._stamp = stamp
        try:
            self.columns = self._read(self._path)
        except TableError:  # It may quote a patient's cell, so it stays out of the log.
            _log.warning(
                "%s can no longer be read, so its earlier rows still count. To see why, give it "
                "to 'mmrnet predict --facts'.",
                self._path,
            )
        return self.columns != before

    def _stat(self) -> tuple[float, ...]:
        try:
            status = self._path.stat()
        except OSError:
            return (0,)
        return status.st_ctime, status.st_mtime, status.st_size

    def _read(self, source: TableSource) -> dict[str, dict[str, str]]:
        table = read_table(source, expect=["patient_id", *(one.name for one in self._facts)])
        headers = {fact: header_of(table, fact) for fact in self._facts}
        for fact, header in headers.items():
            if not (header or (fact.in_headers and any(headers.values()))):
                find_column(table, fact.name)  # Says that it is absent.
        return {
            fact.name: cells_by_id(table, fact.cells(table[header]))
            for fact, header in headers.items()
            if header
        }


def header_of(table: pd.DataFrame, fact: Fact) -> str | None:
    """Return a fact's column. That of sex or age may have another usual name, such as `Gender`."""
    meaning = demographic(fact.name)
    alike = [header for header in table if meaning and demographic(header) == meaning]
    if not (header := optional_column(table, fact.name)) and len(alike) > 1:
        find_column(table, fact.name)  # Asks for one of them to be renamed.
    return header or next(iter(alike), None)
