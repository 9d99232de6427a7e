"""Anyone's table of predictions, reduced to one row for each patient of each cohort."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd

from mmrnet.errors import TableError
from mmrnet.storage import digest
from mmrnet.tables.cohorts.cohort import TRAIN, split_name
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.tables.cohorts.identifiers import id_key, read_ids
from mmrnet.tables.cohorts.labels import Classes, map_labels
from mmrnet.tables.cohorts.privacy import REASONS, Identifier, identifying_columns
from mmrnet.tables.columns import (
    cells_of,
    default_subgroups,
    find_column,
    key,
    level_key,
    optional_column,
)
from mmrnet.tables.headers import AGE, ID, PATIENT, PRIVATE, SITE, holds_places, matching
from mmrnet.tables.messages import cell_error, listed, source_of
from mmrnet.tables.reading import TableSource, read_table
from mmrnet.tables.values import parse_ids, parse_numbers

_CASE = re.compile(r"case( ?id)?")
_LABELS = ("label", "y_true", "true_label", "truth", "ground_truth", "target", "outcome")
_SCORES = ("probability", "score", "prob", "y_score", "y_prob", "prediction", "pred", "y_pred")
_CUT_OFFS = ("threshold", "band_low", "band_high")
_DEVELOPMENT = ("development", "dev")
_VIEW = "view_"
MAX_COHORTS = 30


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """Frames that share one index: the number of each patient's first row in the table.

    Attributes
    ----------
    patients
        `split`, `label` (0 or 1), `out_of_domain`, `fold` and `call` ("" if absent), and
        `threshold`, `band_low` and `band_high` (NaN if absent). No identifier is kept.
    scores
        One column for each score, with NaN where there is none. The first is the main one.
    views
        The scores that the main one was fused from, if any.
    facts
        Clinical columns, as text.
    excluded
        How many patients were left out, by reason.
    unscored_split
        A cohort that is there only to be described, such as a run's development patients.
    checksums
        Of the ids and labels of each cohort, and under None of all patients, if there are ids.
        They are too short to give an id or a label away.
    """

    patients: pd.DataFrame
    scores: pd.DataFrame
    views: pd.DataFrame
    facts: pd.DataFrame
    classes: Classes
    notes: tuple[str, ...] = ()
    excluded: Counter[str] = field(default_factory=Counter)
    unscored_split: str | None = None
    checksums: dict[str | None, str] = field(default_factory=dict)

    def with_views(self) -> pd.DataFrame:
        """Return the fused score, the plain mean and each view; no columns without two views."""
        if self.views.shape[1] < 2:
            return self.views[[]]
        mean = self.views.mean(axis=1, skipna=False).rename("mean of the views")
        return pd.concat([self.scores.iloc[:, 0].rename("fusion"), mean, self.views], axis=1)


def id_column(table: pd.DataFrame) -> str | None:
    """Return the header that looks most like that of the patient ids.

    Of several, such as a slide's and a case's, it is the one with the fewest values. One that
    repeats more than a patient's id could, such as a fold's, is passed over.
    """
    sizes = {header: table[header].nunique() for header in matching(table.columns, ID)}
    named = matching(sizes, PATIENT) + matching(sizes, _CASE)
    others = [header for header in sizes if sizes[header] > max(10, len(table) / 10)]
    return (
        named[0] if named else min(others, key=sizes.__getitem__, default=next(iter(sizes), None))
    )


def read_subtypes(path: TableSource, column: str) -> dict[str, str]:
    """Return `column` for each id of a table, as `cells_by_id` does."""
    table = read_table(path, expect=["patient_id", column])
    return cells_by_id(table, table[find_column(table, column)].tolist())


def cells_by_id(table: pd.DataFrame, cells: Sequence[str]) -> dict[str, str]:
    """Return the filled cell of each id, given one for each row, or "" if its rows disagree."""
    ids = read_ids(table[id_column(table) or find_column(table, "patient_id")])
    by_id: dict[str, str] = {}
    for who, cell in zip(ids, map(level_key, cells), strict=True):
        if who and cell and by_id.setdefault(who, cell) != cell:
            by_id[who] = ""
    return by_id


def default_facts(columns: Iterable[str]) -> list[str]:
    """Pick the columns that a report describes unasked: the default subgroups, and age."""
    headers = list(columns)
    return [*matching(headers, AGE), *default_subgroups(headers)]


def refuse_identifiers(facts: pd.DataFrame, id_header: str | None = None) -> None:
    """Raise `TableError` if a column that a report would show could identify patients."""
    for header in facts:
        if header == id_header or (matching([header], PRIVATE) and not matching([header], SITE)):
            raise TableError(
                f"{header!r} seems to hold ids or names, and a report must hold none. "
                "If it does not, rename it."
            )
    for header, why in identifying_columns(facts).items():
        if why in (Identifier.TEXT, Identifier.BIRTH_DATE) and not default_facts([header]):
            raise TableError(
                f"{header!r} cannot be shown in a report, because {REASONS[why]}. "
                "Group its values in a new column."
            )


def as_predictions(
    table: pd.DataFrame,
    *,
    label: str | None = None,
    scores: Sequence[str] = (),
    patient_id: str | None = None,
    facts: Sequence[str] = (),
    positive: str | None = None,
    classes: Classes | None = None,
) -> Predictions:
    """Read the columns of a `read_table` frame. Those not named are found by their headers.

    Rows that share an id, a site and a cohort are one patient, whose score is their mean.
    `classes` names the labels, where a run knows more than the table's 0 and 1.

    Raises
    ------
    TableError
        If a column cannot be found or read, or no row has a label.
    """
    label = find_column(table, label) if label else _usual(table, _LABELS, "--label")
    id_header = find_column(table, patient_id) if patient_id else id_column(table)
    notes = []
    chosen = list(dict.fromkeys(find_column(table, name) for name in scores))
    if not chosen:
        chosen = _likely_scores(table, [label, id_header, *facts])
        if key(chosen[0]) not in map(key, _SCORES):
            notes.append(f"Taken as scores: {listed(chosen, limit=20)}. The first is the main one.")

    def text(name: str) -> pd.Series:
        return cells_of(table, optional_column(table, name))

    # A run's table writes its labels as 0 and 1, and says beside them what they are the status of.
    targets = set(text("target")) - {""} if key(label) == "label" else set()
    target = targets.pop() if len(targets) == 1 else ""
    mapped = map_labels(table[label], header=label, positive=positive, target=target)
    classes = classes or mapped.classes
    views = [header for header in table.columns if header.startswith(_VIEW) and not scores[1:]]
    has_own_score = key(chosen[0]) in map(key, _SCORES)
    numbers = pd.DataFrame(
        {header: parse_numbers(table[header], limits=False) for header in [*chosen, *views]}
    )
    rows = pd.DataFrame(
        {
            "split": _each(text("split"), _cohort_name),
            "site": _each(text("site"), level_key) if holds_places(text("site").unique()) else "",
            "id": _each(parse_ids(table[id_header]), id_key) if id_header else "",
            "label": mapped.labels.astype(float),
            "fold": text("fold"),
            "out_of_domain": text("status") == "out-of-domain",
            # A table's cut-offs and calls belong to its own score, and to no other column.
            "call": _calls(text("call"), classes) if has_own_score else "",
            **{n: parse_numbers(text(n)) if has_own_score else np.nan for n in _CUT_OFFS},
        }
    )
    lacking = rows["threshold"].isna() & numbers[chosen[0]].notna()
    if lacking.any() and rows["threshold"].notna().any():
        raise cell_error(
            text("threshold"), lacking.idxmax(), "is blank. Give every row its cut-off."
        )
    if rows["threshold"].isna().all():  # The calls were made at some cut-off other than ours.
        rows["call"] = rows["call"].where(rows["call"] == "indeterminate", "")
    if text("split").ne("").any():
        rows["split"] = rows["split"].mask(text("split") == "", "unassigned")
    if rows["split"].nunique() > MAX_COHORTS:
        raise TableError(
            f"{source_of(table)}: 'split' names over {MAX_COHORTS} cohorts. Rename it."
        )
    if not id_header:
        notes.append("There is no column of patient ids, so each row is taken as one patient.")
    nameless = rows["id"] == ""
    if id_header and nameless.any():
        notes.append(f"{nameless.sum()} row(s) have no id, and each is taken as one patient.")

    # Each row gets the number of its patient's first row.
    own = rows.index.to_series()
    first = own.groupby([rows["split"], rows["site"], rows["id"]]).transform("first")
    first = first.mask(nameless, own)
    if repeats := len(rows) - first.nunique():
        notes.append(f"{repeats} row(s) repeat a {id_header!r}; a patient's score is their mean.")
    labels = rows["label"].groupby(first).nunique()
    counts = {Kind.NO_LABEL: (labels == 0).sum(), Kind.CONFLICTING: (labels > 1).sum()}
    kept = labels.index[labels == 1]
    if kept.empty:
        raise TableError(f"{source_of(table)}: no patient has a single label in {label!r}.")

    merged = rows.groupby(first).first().loc[kept]
    repeated = first.value_counts()[kept] > 1
    merged["call"] = merged["call"].mask(repeated, "")
    merged["threshold"] = (
        rows["threshold"].groupby(first).mean().where(repeated, merged["threshold"])
    )
    named = merged[merged["id"] != ""]
    if shared := named.duplicated(["site", "id"]).sum():
        notes.append(
            f"{shared} id(s) occur in more than one cohort. If they are the same patients, those "
            "cohorts are not independent, and a cut-off carried from one to another is optimistic."
        )
    means = numbers.groupby(first).mean().loc[kept]
    clinical = table[list(facts)].replace("", None).groupby(first).first().reindex(kept).fillna("")
    clinical.attrs = table.attrs
    refuse_identifiers(clinical, id_header)
    return Predictions(
        patients=merged.drop(columns=["site", "id"]).astype({"label": int}),
        scores=means[chosen],
        views=means[views if has_own_score else []].rename(columns=lambda h: h.removeprefix(_VIEW)),
        facts=clinical,
        classes=classes,
        notes=(*mapped.notes, *notes),
        excluded=Counter({str(kind): int(count) for kind, count in counts.items() if count}),
        checksums={
            name: digest(sorted(zip(own["id"], own["label"], strict=True)))[:3]
            for name, own in [(None, named), *named.groupby(named["split"].map(str))]
            if not own.empty
        },
    )


def _usual(table: pd.DataFrame, names: Sequence[str], option: str) -> str:
    for name in names:
        if header := optional_column(table, name):
            return header
    raise TableError(
        f"{source_of(table)} has no column {names[0]!r}; its headers are "
        f"{listed(table.columns, limit=20)}. Name the column with {option} COLUMN."
    )


def _likely_scores(table: pd.DataFrame, taken: Sequence[str | None]) -> list[str]:
    """Return the column with a score's usual name, or else all that hold fractions of 1."""
    others = table.drop(columns=[header for header in taken if header])
    fractions = {}
    for header in others:
        cells = others[header].head(1000).str.replace(",", ".")
        values = pd.to_numeric(cells, errors="coerce")
        is_fraction = values[cells != ""].between(0, 1).all() and values.nunique() > 2
        if is_fraction and key(header) not in map(key, _CUT_OFFS):
            fractions[header] = values
    for header in filter(None, (optional_column(others, name) for name in _SCORES)):
        # A column of two values beside a column of fractions is a call, and not a score.
        if header == "probability" or others[header].nunique() > 2 or not fractions:
            return [header]
    for first, second in pairwise(fractions):
        if ((fractions[first] + fractions[second]).dropna() - 1).abs().max() < 0.02:
            raise TableError(
                f"{source_of(table)}: {first!r} and {second!r} add up to 1. Name the one of the "
                "positive class with --score COLUMN."
            )
    return list(fractions) or [_usual(others, _SCORES, "--score")]


def _cohort_name(text: str) -> str:
    name = split_name(text)
    return TRAIN if name in _DEVELOPMENT else name or "all"


def _calls(calls: pd.Series, classes: Classes) -> pd.Series:
    """Return `positive`, `negative` or `indeterminate`, and "" for a call that is none of them."""
    sides = {level_key(classes.negative): "negative", level_key(classes.positive): "positive"}
    sides["indeterminate"] = "indeterminate"
    return _each(calls, lambda call: sides.get(level_key(call), ""))


def _each(column: pd.Series, function: Callable[[str], str]) -> pd.Series:
    return column.map({text: function(text) for text in column.unique()})
