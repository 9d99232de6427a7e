"""The rows of a cohort table as studies, for work that needs no labels."""

from typing import NamedTuple

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.cohort import CohortRow, image_path, names_file, unused_option_columns
from mmrnet.tables.cohorts.corrections import name_study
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
    """Return the rows that have an id or a path, in the table's order, or raise `TableError`."""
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
        for name, text in cells.items():
            if names_file(name, text):
                cells[name] = str(image_path(text, path.parent))
        images = image_path(record[paths], path.parent)
        if images:
            study = name_study(plain_id, cells.get("site", ""), images, cells)
            studies.append(ListedStudy(patient_id, CohortRow(path=images, cells=cells, name=study)))
        elif patient_id:
            studies.append(ListedStudy(patient_id, None))
    if not any(one.row for one in studies):
        raise TableError(f"{path.name} has no row with a path. Fill in the column 'path'.")
    return studies
