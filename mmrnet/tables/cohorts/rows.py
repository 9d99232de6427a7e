"""The columns of a cohort table, and each row's site, images and marks."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.corrections import StudyName, name_study
from mmrnet.tables.cohorts.patients import patient_columns
from mmrnet.tables.columns import find_column, optional_column, words

LABEL_TARGET = "label_target"
"""The column that names what `label` is the status of."""

REQUIRED = ("patient_id", "path", "label")
OPTIONAL = ("site", "split", "date", LABEL_TARGET)
SELECTORS = ("study", "series")
MARK_COLUMNS = ("mask", "outlines", "point")
"""The columns that say where the tumour is in one study or slide."""
IMAGE_COLUMNS = (*SELECTORS, *MARK_COLUMNS, "mpp", "segment")
RESERVED = (*REQUIRED, *OPTIONAL, *IMAGE_COLUMNS)
"""The columns that mean something to the reader of a cohort table."""


@dataclass(frozen=True, kw_only=True)
class CohortRow:
    """An absolute path to images, and the row's other cells under names such as `series`.

    `name` is what the row's corrections are stored under.
    """

    path: Path
    cells: Mapping[str, str] = field(default_factory=dict)
    name: StudyName = field(default=StudyName(), compare=False)


def cohort_headers(table: pd.DataFrame) -> dict[str, str]:
    """Return the table's own headers of the id, the path, and the optional columns that it has."""
    try:
        named = optional_column(table, "patient_id") or next(iter(patient_columns(table)), None)
        headers = {
            "patient_id": named or find_column(table, "patient_id"),
            "path": find_column(table, "path"),
        }
    except TableError as error:
        raise TableError(f"{error} 'mmrnet cohort' makes this table from a spreadsheet.") from None
    return headers | {name: found for name in OPTIONAL if (found := optional_column(table, name))}


def other_columns(
    table: pd.DataFrame, headers: Mapping[str, str], sources: Sequence[str] = ()
) -> dict[str, str]:
    """Return the name under which a row keeps each further column. `sources` hold the labels."""
    used = (headers["patient_id"], headers["path"], headers.get(LABEL_TARGET), *sources)
    others = {header: "_".join(words(header)) or header for header in table if header not in used}
    unused = unused_option_columns({name: table[header] for header, name in others.items()})
    return others | {header: f"table_{name}" for header, name in others.items() if name in unused}


def cohort_rows(
    records: Sequence[Mapping],
    ids: pd.Series,
    sites: pd.Series,
    path_header: str,
    others: Mapping[str, str],
    table: Path,
) -> list[CohortRow | None]:
    """Return the `cohort_row` of each record, with the cells that `others` names."""
    return [
        cohort_row(id_, site, own[path_header], {n: own[h] for h, n in others.items()}, table)
        for id_, site, own in zip(ids, sites, records, strict=True)
    ]


def cohort_row(
    patient_id: str, site: str, images: str, cells: Mapping[str, str], table: Path
) -> CohortRow | None:
    """Return a row of a table with its paths made absolute, or None if it names no images."""
    if not (path := image_path(images, table.parent)):
        return None
    cells = {
        name: str(image_path(text, table.parent)) if names_file(name, text) else text
        for name, text in cells.items()
    }
    return CohortRow(path=path, cells=cells, name=name_study(patient_id, site, path, cells))


def unused_option_columns(columns: Mapping[str, pd.Series]) -> set[str]:
    """Return the columns that are clinical facts, because the one that they refine is absent."""
    # Without a mask or a list of points, a segment is one of the colon or the liver.
    has_lists = any(names_file("point", text) for text in columns.get("point", ()))
    return set() if "mask" in columns or has_lists else {"segment"}


def names_file(column: str, text: str) -> bool:
    """Tell whether a cell holds a path, which is then relative to the folder of its table."""
    if column == "point":
        return text.strip('"').lower().endswith((".json", ".fcsv"))
    return column in MARK_COLUMNS and bool(text)


def patient_sites(column: pd.Series, ids: pd.Series) -> pd.Series:
    """Give each site one spelling, and a blank cell the one site of the patient's other rows."""
    spelling = {site_key(text): text for text in sorted(set(column), reverse=True)}
    sites = [spelling[site_key(text)] for text in column]
    named = defaultdict(set)
    for id_, site in zip(ids.tolist(), sites, strict=True):
        if id_ and site:
            named[id_].add(site)
    only = {id_: min(own) for id_, own in named.items() if len(own) == 1}
    filled = [site or only.get(id_, "") for id_, site in zip(ids, sites, strict=True)]
    return pd.Series(filled, column.index, dtype=str)


def site_key(site: str) -> str:
    """Reduce a site's name to what its spellings share."""
    return " ".join(words(site)) or site


def image_path(text: str, folder: Path) -> Path | None:
    """Return the absolute path that a cell of a table in `folder` names."""
    if not text:
        return None
    # Unlike the methods of Path, these two never raise for a link loop or an unknown user.
    expanded = os.path.expanduser(text.strip('"').replace("\\", "/"))  # noqa: PTH111
    return Path(os.path.realpath(folder / expanded))
