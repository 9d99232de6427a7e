"""A hospital's spreadsheet, read for what it says about each patient."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables import headers
from mmrnet.tables.cohorts.exclusions import Kind, Rejection
from mmrnet.tables.cohorts.identifiers import IdIndex, StudyIds
from mmrnet.tables.cohorts.ihc import PROTEINS
from mmrnet.tables.cohorts.inclusion_criteria import Condition
from mmrnet.tables.cohorts.label_columns import read_labels
from mmrnet.tables.cohorts.labels import Classes, map_labels, yes_or_no
from mmrnet.tables.cohorts.patients import names_images
from mmrnet.tables.columns import find_column
from mmrnet.tables.reading import TableSource, read_table, table_path
from mmrnet.tables.values import parse_dates

_USUAL_IDS = ("patient id", "id", "mrn", "accession number")
_USUAL_LABELS = ("label", "mmr", "mmr status", "msi", "msi status", *PROTEINS)
_USUAL_HEADERS = (*_USUAL_IDS, *_USUAL_LABELS, "sex", "age")


def read_spreadsheet(source: TableSource, *named: str | None) -> pd.DataFrame:
    """Read a hospital's table, given the headers that the user has named."""
    table = read_table(source, expect=[*filter(None, named), *_USUAL_HEADERS])
    if table.empty:
        name = table_path(source).name
        raise TableError(f"{name} has only a header. Add a row for each patient.")
    return table


@dataclass(frozen=True, kw_only=True)
class Record:
    """What a patient's rows say together.

    `rows` are the numbers of those that name these images and meet the conditions. `events` are the
    dates that images must precede. `scan_date` serves where images have none.
    """

    rows: tuple[int, ...]
    label: int
    cells: Mapping[str, str]
    events: tuple[datetime.date, ...]
    scan_date: datetime.date | None


class Spreadsheet:
    """The rows of a table, with their labels and dates read and the conditions applied.

    Only the rows that meet the conditions are interpreted, so one can set odd labels aside.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        label: Sequence[str],
        positive: str | None,
        conditions: Sequence[Condition],
        before: str | None,
    ) -> None:
        self._failed: dict[int, Rejection] = {}
        for condition in conditions:
            failed = condition.rejections(table[find_column(table, condition.column)])
            if len(failed) == len(table):
                example = next(iter(failed.values())).reason
                raise TableError(f"No row is left: for one, {example}. Change --where.")
            self._failed |= failed
            table = table.drop(index=list(failed))
        mapped = read_labels(table[list(label)], positive)
        self.classes, self.notes = mapped.classes, mapped.notes
        self.labels = mapped.labels
        self._labels = mapped.labels.to_dict()
        self._cells = table.to_dict("index")
        self._events = parse_dates(table[before]).to_dict() if before else {}
        self._scan_dates = {}
        for header in headers.matching(table.columns, headers.SCAN_DATE):
            if header != before:
                try:
                    self._scan_dates = parse_dates(table[header]).to_dict()
                except TableError as error:
                    self.notes += (f"Not used for images without a date: {error}",)

    def record(self, rows: Sequence[int], others: Sequence[int] = ()) -> Record | Rejection:
        """Join the rows of some images, taking each fact from the first that has it.

        `others` are the rows of the same patient's other images, which share their label.
        """
        kept = [row for row in rows if row not in self._failed]
        if not kept:
            return self._failed[rows[0]]
        everyone = [*kept, *(row for row in others if row in self._cells and row not in kept)]
        labels = {self._labels[row] for row in everyone} - {None}
        numbers = ", ".join(map(str, sorted(everyone)))
        if not labels:
            return Rejection(Kind.NO_LABEL, f"no label in row {numbers}")
        if len(labels) > 1:
            return Rejection(Kind.CONFLICTING, f"rows {numbers} have conflicting labels")
        scan_dates = set(filter(None, map(self._scan_dates.get, kept)))
        events = tuple(filter(None, map(self._events.get, kept)))
        return Record(
            rows=tuple(kept),
            label=labels.pop(),
            cells={
                header: next(filter(None, (self._cells[row][header] for row in everyone)), "")
                for header in self._cells[kept[0]]
            },
            events=events or tuple(filter(None, map(self._events.get, everyone))),
            scan_date=scan_dates.pop() if len(scan_dates) == 1 else None,
        )

    def rows_about(
        self, study: StudyIds, date: datetime.date | None, rows: Sequence[int]
    ) -> list[int]:
        """Narrow a patient's rows to those that give a study's date, accession number or name."""
        varied = [
            header
            for header in self._cells[rows[0]]
            if names_images(header) or headers.matches(header, headers.ID)
            if len({self._cells[row][header] for row in rows}) > 1
        ]
        for header in varied:
            named = IdIndex(self._cells[row][header] for row in rows).named_by(study).values()
            if found := [row for row in rows if self._cells[row][header] in named]:
                return found
        return [row for row in rows if date and self._scan_dates.get(row) == date]


def label_texts(classes: Classes) -> tuple[tuple[str, str], str]:
    """Return what to write for label 0 and 1, and the target's name if those do not show it.

    They read back without `--positive`.

    Examples
    --------
    >>> label_texts(Classes("pMMR", "dMMR", "MMR"))
    (('pMMR', 'dMMR'), '')
    >>> label_texts(Classes("mutant", "wild-type", "KRAS"))
    (('0', '1'), 'KRAS wild-type')
    """
    names = (classes.negative, classes.positive)
    try:
        again = map_labels(names, header="label")
    except TableError:
        return ("0", "1"), classes.target
    if again.labels.tolist() == [0, 1]:
        return names, "" if again.classes.target == classes.target else classes.target
    # With the usual classes the other way round, "KRAS: 1" would be taken for a mutation.
    is_named = classes.target and yes_or_no(classes.positive) is None
    return ("0", "1"), f"{classes.target} {classes.positive}" if is_named else classes.target
