"""The cohort table: each patient's images, label and clinical facts."""

import datetime
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.corrections import Corrections, Review, StudyName
from mmrnet.tables.cohorts.exclusions import Exclusion, Kind
from mmrnet.tables.cohorts.identifiers import id_key, whole_numbers
from mmrnet.tables.cohorts.ihc import ihc_columns
from mmrnet.tables.cohorts.label_columns import (
    named_label_columns,
    read_labels,
    usual_label_columns,
)
from mmrnet.tables.cohorts.labels import Classes
from mmrnet.tables.cohorts.patients import find_patients
from mmrnet.tables.cohorts.rows import (
    IMAGE_COLUMNS,
    LABEL_TARGET,
    OPTIONAL,
    REQUIRED,
    SELECTORS,
    CohortRow,
    cohort_headers,
    cohort_rows,
    other_columns,
    patient_sites,
)
from mmrnet.tables.cohorts.targets import same_target
from mmrnet.tables.columns import cells_of, key, optional_column
from mmrnet.tables.headers import holds_places
from mmrnet.tables.messages import cell_error, listed, source_of
from mmrnet.tables.reading import TableSource, read_table, table_path
from mmrnet.tables.values import parse_dates, parse_ids

TRAIN = "train"
_ACQUISITION = ("thickness", "scanner")
_TRAIN_SPELLINGS = {
    name + ending for name in (TRAIN, "training") for ending in ("", "set", "cohort")
}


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
    table, path = read_table(path, expect=[*REQUIRED, *label]), table_path(path)
    headers = cohort_headers(table)
    column = {name: cells_of(table, headers.get(name)) for name in OPTIONAL}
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
    others = other_columns(table, headers, sources)
    records = table.to_dict("records")
    rows = cohort_rows(records, whole_numbers(ids), sites, headers["path"], others, path)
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


def split_name(text: str) -> str:
    """Return a cohort's name in lower case, with any spelling of "train" as that."""
    return TRAIN if key(text) in _TRAIN_SPELLINGS else " ".join(text.lower().split())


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
        rows.setdefault((row.path, *map(row.cells.get, SELECTORS)), row)
    facts = {
        header: first.site
        if name == "site"
        else next(filter(None, (entry.cells[header] for entry in entries)), "")
        for header, name in others.items()
        if name not in ("split", "date", *IMAGE_COLUMNS)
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
