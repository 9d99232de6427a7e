"""The cohort table: each patient's images, label and clinical facts."""

import datetime
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.corrections import Corrections, Review, StudyName, name_study
from mmrnet.tables.cohorts.exclusions import Exclusion, Kind
from mmrnet.tables.cohorts.identifiers import id_key, whole_numbers
from mmrnet.tables.cohorts.ihc import ihc_columns
from mmrnet.tables.cohorts.label_columns import (
    named_label_columns,
    read_labels,
    usual_label_columns,
)
from mmrnet.tables.cohorts.labels import Classes
from mmrnet.tables.cohorts.patients import find_patients, patient_columns
from mmrnet.tables.cohorts.targets import same_target
from mmrnet.tables.columns import cells_of, find_column, key, optional_column, words
from mmrnet.tables.headers import holds_places
from mmrnet.tables.messages import cell_error, listed, source_of
from mmrnet.tables.reading import TableSource, read_table, table_path
from mmrnet.tables.values import parse_dates, parse_ids

TRAIN = "train"
LABEL_TARGET = "label_target"
"""The column that names what `label` is the status of."""

_REQUIRED = ("patient_id", "path", "label")
_OPTIONAL = ("site", "split", "date", LABEL_TARGET)
_SELECTORS = ("study", "series")
MARK_COLUMNS = ("mask", "outlines", "point")
"""The columns that say where the tumour is in one study or slide."""
_ACQUISITION = ("thickness", "scanner")
_IMAGE_COLUMNS = (*_SELECTORS, *MARK_COLUMNS, "mpp", "segment")
RESERVED = (*_REQUIRED, *_OPTIONAL, *_IMAGE_COLUMNS)
"""The columns that mean something to the reader of a cohort table."""
_TRAIN_SPELLINGS = {
    name + ending for name in (TRAIN, "training") for ending in ("", "set", "cohort")
}


@dataclass(frozen=True, kw_only=True)
class CohortRow:
    """An absolute path to images, and the row's other cells under names such as `series`.

    `name` is what the row's corrections are stored under.
    """

    path: Path
    cells: Mapping[str, str] = field(default_factory=dict)
    name: StudyName = field(default=StudyName(), compare=False)


@dataclass(frozen=True, kw_only=True)
class Patient:
    """One id at one site.

    `split` is "train", the name of a test cohort, or None where the table does not say. `date`
    is the earliest of the patient's rows. `facts` has every clinical column under the table's own
    header, `site` included, with "" where no row fills it.
    """

    id: str
    label: int
    site: str = ""
    split: str | None = None
    date: datetime.date | None = None
    rows: tuple[CohortRow, ...] = ()
    facts: Mapping[str, str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str]:
        """The site and the id, which together tell patients apart."""
        return self.site, self.id


class Source(NamedTuple):
    """A cohort table, and the arguments that say how to read its labels."""

    path: Path
    label: tuple[str, ...]
    positive: str | None


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The usable patients in the table's order, and sentences on how the table was read.

    `reviews` has the patient's key, the name and the review of each study that has corrections.
    """

    patients: tuple[Patient, ...]
    classes: Classes
    notes: tuple[str, ...]
    excluded: tuple[Exclusion, ...]
    source: Source = field(compare=False)
    reviews: tuple[tuple[tuple[str, str], StudyName, Review], ...] = ()
    unmatched_corrections: int = 0

    @property
    def excluded_for_key(self) -> list[Exclusion]:
        """The exclusions for a run's key, where those of a review do not depend on the folder."""
        return [
            replace(one, path=None) if one.kind.startswith(Kind.REVIEW) else one
            for one in self.excluded
        ]


class _Entry(NamedTuple):
    """One row of the table, parsed."""

    number: int
    id: str
    site: str
    label: int | None
    split: str
    date: datetime.date | None
    cells: dict[str, str]
    row: CohortRow | None

    def excluded(self, reason: str, kind: str) -> Exclusion:
        path = self.row.path if self.row else None
        return Exclusion(self.id, self.site, path, reason, str(kind))


def read_cohort(
    path: TableSource,
    *,
    positive: str | None = None,
    classes: Classes | None = None,
    exclude: Sequence[str] = (),
    label: Sequence[str] = (),
    corrected: bool = True,
) -> Cohort:
    """Read a table with `patient_id`, `path`, `label` and optionally `split`, `date` and `site`.

    `positive` and `classes` are those of `map_labels`. Patients with a label in `exclude` are
    left out. `label` names another column to take the labels from, or the four columns of the
    stains for MLH1, PMS2, MSH2 and MSH6. The paths are not opened. The corrections beside the
    table are applied, unless `corrected` is false.

    Raises
    ------
    TableError
        If a column is missing or unreadable, no patient is usable, the labels are of another
        target than `classes`, or the table could put one patient on both sides of a split.
    """
    label = [label] if isinstance(label, str) else label
    table, path = read_table(path, expect=[*_REQUIRED, *label]), table_path(path)
    headers = _headers(table)
    column = {name: cells_of(table, headers.get(name)) for name in _OPTIONAL}
    ids = parse_ids(table[headers["patient_id"]])
    # A footnote or a total under the table has no id, and what stands in its cells is no label.
    sources = named_label_columns(table, label) or _label_columns(table)
    cells = table[sources].where(ids != "", "", axis=0)
    target = _stated_target(column[LABEL_TARGET]) if key(sources[0]) == "label" else ""
    mapped = read_labels(cells, positive, classes, exclude=exclude, target=target)
    sites = patient_sites(column["site"], ids.map(id_key))
    people = find_patients(
        table, headers["patient_id"], sites=sites, labels=mapped.labels, skip=sources
    )
    _require_sites(sites, ids)
    others = _other_columns(table, headers, sources)
    records = table.to_dict("records")
    rows = _rows(records, whole_numbers(ids), sites, headers["path"], others, path)
    parsed = zip(
        table.index.tolist(),
        people.ids.where(ids != "", "").tolist(),
        sites.tolist(),
        mapped.labels.tolist(),
        map(split_name, column["split"].tolist()),
        parse_dates(column["date"].where(ids != "", "")).tolist(),
        records,
        rows,
        strict=True,
    )
    by_patient = defaultdict(list)
    for entry in map(_Entry._make, parsed):
        by_patient[entry.id, entry.site].append(entry)

    corrections, names = Corrections(path), [row.name for row in rows if row]
    reviews = dict(zip(names, corrections.of_each(names), strict=True)) if corrected else {}
    patients, excluded, reviewed = [], [], []
    for entries in by_patient.values():
        left_out = _exclusions(entries)
        if any(entry.number in mapped.excluded for entry in entries):
            why = "the recipe leaves this label out"
            left_out = [entry.excluded(why, "label not in the task") for entry in entries]
        excluded += left_out
        if len(left_out) == len(entries):
            continue
        patient = _patient(entries, others, path)
        if own := {row.name: reviews[row.name] for row in patient.rows if corrected}:
            reviewed += [(patient.key, name, one) for name, one in own.items() if one.history]
            patient, left_out = _corrected(patient, own, others)
            excluded += left_out
        patients += [patient] if patient.rows else []
    if not patients:
        raise TableError(
            f"{path.name} has no usable patient; for one, {excluded[0].reason}. "
            "Each needs an id, a path and one label."
        )
    notes = (*mapped.notes, *_check_splits(patients, "split" in headers, path))
    if merged := people.ids[(people.ids != whole_numbers(ids)) & (ids != "")].nunique():
        notes += (f"{merged} patient(s) stand under several ids, and each counts as one patient.",)
    if repeated := sum(count > 1 for count in Counter(one.id for one in patients).values()):
        if not holds_places(column["site"].tolist()):
            raise TableError(
                f"{path.name}: 'site' seems to hold organs, but mmrnet reads it as the hospital. "
                "One id at two sites would count as two patients. Rename the column to 'location'."
            )
        notes += (f"{repeated} id(s) occur at several sites and count as separate patients.",)
    return Cohort(
        patients=tuple(patients),
        classes=mapped.classes,
        notes=notes,
        excluded=tuple(excluded),
        source=Source(path, tuple(label), positive),
        reviews=tuple(reviewed),
        unmatched_corrections=corrections.warn_of_unmatched(names) if corrected else 0,
    )


def read_studies(path: Path) -> list[CohortRow]:
    """Return a cohort table's rows that have an id and a path, without labels or corrections.

    A row keeps only the cells that say how its images are read.
    """
    table = read_table(path, expect=_REQUIRED)
    headers = _headers(table)
    ids = parse_ids(table[headers["patient_id"]])
    sites = patient_sites(cells_of(table, headers.get("site")), ids.map(id_key))
    others = {
        h: name for h, name in _other_columns(table, headers).items() if name in _IMAGE_COLUMNS
    }
    records = table[[headers["path"], *others]].to_dict("records")
    rows: dict[tuple[object, ...], CohortRow] = {}
    for row in _rows(records, whole_numbers(ids), sites, headers["path"], others, path):
        if row and row.name.patient_id:
            rows.setdefault((row.name.key, row.name.site, row.path), row)
    if not rows:
        raise TableError(f"{path.name} has no row with both a patient id and a path.")
    return list(rows.values())


def _headers(table: pd.DataFrame) -> dict[str, str]:
    """Return the table's own headers of the id, the path, and the optional columns that it has."""
    try:
        named = optional_column(table, "patient_id") or next(iter(patient_columns(table)), None)
        headers = {
            "patient_id": named or find_column(table, "patient_id"),
            "path": find_column(table, "path"),
        }
    except TableError as error:
        raise TableError(f"{error} 'mmrnet cohort' makes this table from a spreadsheet.") from None
    return headers | {name: found for name in _OPTIONAL if (found := optional_column(table, name))}


def _other_columns(
    table: pd.DataFrame, headers: Mapping[str, str], sources: Sequence[str] = ()
) -> dict[str, str]:
    """Return the name under which a row keeps each further column. `sources` hold the labels."""
    used = (headers["patient_id"], headers["path"], headers.get(LABEL_TARGET), *sources)
    others = {header: "_".join(words(header)) or header for header in table if header not in used}
    unused = unused_option_columns({name: table[header] for header, name in others.items()})
    return others | {header: f"table_{name}" for header, name in others.items() if name in unused}


def _rows(
    records: Sequence[Mapping],
    ids: pd.Series,
    sites: pd.Series,
    path_header: str,
    others: Mapping[str, str],
    table: Path,
) -> list[CohortRow | None]:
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


def _label_columns(table: pd.DataFrame) -> list[str]:
    if header := optional_column(table, "label"):
        return [header]
    stains = ihc_columns(table.columns)
    if stains and usual_label_columns(table) == stains:
        return stains
    raise TableError(
        f"{source_of(table)} has no column 'label'. Name the column of the labels with "
        f"--label COLUMN; the headers are {listed(table.columns, limit=20)}."
    )


def _stated_target(column: pd.Series) -> str:
    names = list(filter(None, column.unique()))
    if not all(same_target(name, names[0]) for name in names):
        raise TableError(
            f"{source_of(column)} holds labels of several targets: {listed(names)}. "
            "Make one table for each."
        )
    return names[0] if names else ""


def _require_sites(sites: pd.Series, ids: pd.Series) -> None:
    keys = ids.map(id_key)
    for row in ids.index[(sites == "") & (keys != "") & keys.isin(keys[sites != ""])]:
        where = listed(sorted(set(sites[keys == keys[row]]) - {""}))
        raise cell_error(ids, row, f"has no site here but is at {where}. Fill in the site.")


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


def split_name(text: str) -> str:
    """Return a cohort's name in lower case, with any spelling of "train" as that."""
    return TRAIN if key(text) in _TRAIN_SPELLINGS else " ".join(text.lower().split())


def image_path(text: str, folder: Path) -> Path | None:
    """Return the absolute path that a cell of a table in `folder` names."""
    if not text:
        return None
    # Unlike the methods of Path, these two never raise for a link loop or an unknown user.
    expanded = os.path.expanduser(text.strip('"').replace("\\", "/"))  # noqa: PTH111
    return Path(os.path.realpath(folder / expanded))


def _exclusions(entries: list[_Entry]) -> list[Exclusion]:
    """Return an exclusion for each of one patient's rows that cannot be used."""
    labels = {entry.label for entry in entries} - {None}
    if not entries[0].id:
        kind, problem = Kind.NO_ID, "patient id"
    elif not labels:
        kind, problem = Kind.NO_LABEL, "label"
    elif len(labels) > 1:
        rows = ", ".join(str(entry.number) for entry in entries if entry.label is not None)
        reason = f"rows {rows} have conflicting labels"
        return [entry.excluded(reason, Kind.CONFLICTING) for entry in entries]
    else:
        kind, problem = Kind.NO_IMAGES, "path"
        entries = [entry for entry in entries if not entry.row]
    return [entry.excluded(f"row {entry.number} has no {problem}", kind) for entry in entries]


def _patient(entries: list[_Entry], others: Mapping[str, str], table: Path) -> Patient:
    first = entries[0]
    splits = sorted({entry.split for entry in entries} - {""})
    if len(splits) > 1:
        raise TableError(
            f"{table.name}: patient {first.id!r} is in the splits {listed(splits)} (rows "
            f"{', '.join(str(entry.number) for entry in entries)}). Give all their rows one split."
        )
    rows: dict[tuple[object, ...], CohortRow] = {}
    for row in filter(None, (entry.row for entry in entries)):
        rows.setdefault((row.path, *map(row.cells.get, _SELECTORS)), row)
    facts = {
        header: first.site
        if name == "site"
        else next(filter(None, (entry.cells[header] for entry in entries)), "")
        for header, name in others.items()
        if name not in ("split", "date", *_IMAGE_COLUMNS)
    }
    return Patient(
        id=first.id,
        site=first.site,
        label=next(entry.label for entry in entries if entry.label is not None),
        split=splits[0] if splits else None,
        date=min((entry.date for entry in entries if entry.date), default=None),
        rows=tuple(rows.values()),
        facts=facts,
    )


def _corrected(
    patient: Patient, reviews: Mapping[StudyName, Review], others: Mapping[str, str]
) -> tuple[Patient, list[Exclusion]]:
    """Apply the reviews of a patient's studies. The date stays, and with it the side of a split."""
    rows, excluded = [], []
    for row in patient.rows:
        if (review := reviews[row.name]).exclusion:
            why = review.rejection
            excluded.append(Exclusion(patient.id, patient.site, row.path, why.reason, why.kind))
        else:
            rows.append(replace(row, cells=review.applied_to(row.cells)))
    if rows == list(patient.rows):
        return patient, []
    facts = {
        header: next(filter(None, (row.cells[name] for row in rows)), "")
        for header, name in others.items()
        if name in _ACQUISITION
    }
    return replace(patient, rows=tuple(rows), facts={**patient.facts, **facts}), excluded


def _check_splits(patients: list[Patient], has_column: bool, table: Path) -> tuple[str, ...]:
    blank = [patient.id for patient in patients if patient.split is None]
    if has_column and len(blank) == len(patients):
        return ("The 'split' column is empty and is ignored.",)
    if has_column and blank:
        raise TableError(
            f"{table.name}: 'split' is blank for {listed(blank)}. "
            "Write 'train' or a test cohort's name for every patient, or remove the column."
        )
    return ()
