"""The rows of a cohort table as studies, for work that needs no labels."""

from dataclasses import replace
from typing import NamedTuple

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.cohort import CohortRow, cohort_row, unused_option_columns
from mmrnet.tables.cohorts.corrections import Corrections
from mmrnet.tables.cohorts.identifiers import whole_numbers
from mmrnet.tables.cohorts.patients import patient_columns
from mmrnet.tables.columns import find_column, optional_column, words
from mmrnet.tables.reading import TableSource, read_table, table_path
from mmrnet.tables.values import parse_ids


class ListedStudy(NamedTuple):
    """A row's patient id, and its images unless it has no path."""

    patient_id: str
    row: CohortRow | None


def read_studies(source: TableSource, *, corrected: bool = True) -> list[ListedStudy]:
    """Return the rows that have an id or a path, in the table's order, or raise `TableError`.

    Unless `corrected` is false, corrections are applied, and the studies they exclude are absent.
    """
    table, path = read_table(source, expect=["patient_id", "path"]), table_path(source)
    named = optional_column(table, "patient_id") or next(iter(patient_columns(table)), None)
    ids, paths = (
        parse_ids(table[named or find_column(table, "patient_id")]),
        find_column(table, "path"),
    )
    names = {"_".join(words(header)) or header: header for header in table}
    unused = unused_option_columns({name: table[header] for name, header in names.items()})
    studies = []
    records = table.to_dict("records")
    for patient_id, plain_id, record in zip(ids, whole_numbers(ids), records, strict=True):
        cells = {name: record[header] for name, header in names.items() if name not in unused}
        row = cohort_row(plain_id, cells.get("site", ""), record[paths], cells, path)
        if patient_id or row:
            studies.append(ListedStudy(patient_id, row))
    if not any(one.row for one in studies):
        raise TableError(f"{path.name} has no row with a path. Fill in the column 'path'.")
    return _corrected(studies, Corrections(path)) if corrected else studies


def _corrected(studies: list[ListedStudy], corrections: Corrections) -> list[ListedStudy]:
    names = [row.name for _, row in studies if row]
    corrections.warn_of_unmatched(names)
    reviews = dict(zip(names, corrections.of_each(names), strict=True))
    return [
        ListedStudy(id_, row and replace(row, cells=reviews[row.name].applied_to(row.cells)))
        for id_, row in studies
        if not (row and reviews[row.name].exclusion)
    ]
