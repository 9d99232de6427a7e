"""The rows of a cohort table as studies, for work that needs no labels."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.corrections import Corrections
from mmrnet.tables.cohorts.identifiers import id_key, whole_numbers
from mmrnet.tables.cohorts.patients import patient_columns
from mmrnet.tables.cohorts.rows import (
    IMAGE_COLUMNS,
    REQUIRED,
    CohortRow,
    cohort_headers,
    cohort_row,
    cohort_rows,
    other_columns,
    patient_sites,
    unused_option_columns,
)
from mmrnet.tables.columns import cells_of, find_column, optional_column, words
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


def distinct_studies(path: Path) -> list[CohortRow]:
    """Return a cohort table's rows that have an id and a path, without labels or corrections.

    A row keeps only the cells that say how its images are read.
    """
    table = read_table(path, expect=REQUIRED)
    headers = cohort_headers(table)
    ids = parse_ids(table[headers["patient_id"]])
    sites = patient_sites(cells_of(table, headers.get("site")), ids.map(id_key))
    others = {h: name for h, name in other_columns(table, headers).items() if name in IMAGE_COLUMNS}
    records = table[[headers["path"], *others]].to_dict("records")
    rows: dict[tuple[object, ...], CohortRow] = {}
    for row in cohort_rows(records, whole_numbers(ids), sites, headers["path"], others, path):
        if row and row.name.patient_id:
            rows.setdefault((row.name.key, row.name.site, row.path), row)
    if not rows:
        raise TableError(f"{path.name} has no row with both a patient id and a path.")
    return list(rows.values())


def _corrected(studies: list[ListedStudy], corrections: Corrections) -> list[ListedStudy]:
    names = [row.name for _, row in studies if row]
    corrections.warn_of_unmatched(names)
    reviews = dict(zip(names, corrections.of_each(names), strict=True))
    return [
        ListedStudy(id_, row and replace(row, cells=reviews[row.name].applied_to(row.cells)))
        for id_, row in studies
        if not (row and reviews[row.name].exclusion)
    ]
