"""What a run made of each patient. Only the review of a run sends any of this to the browser."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mmrnet.errors import RunError, TableError
from mmrnet.stats import levels_of
from mmrnet.tables import TRAIN, Classes, Cohort, parse_numbers, read_table
from mmrnet.workflows.run_folder import PREDICTIONS, SPLITS, Run

_INTERVAL = re.compile(r"[≤>] (-?\d[\d.e+-]*)(?: to (-?\d[\d.e+-]*))?")


@dataclass(frozen=True, kw_only=True)
class Score:
    """A patient's label and result. `error` is how far the probability lies from the label.

    A development patient has only the view scores that they got while held out.
    """

    label: str
    split: str
    outcome: str
    probability: float | None = None
    threshold: float | None = None
    error: float | None = None
    views: Mapping[str, float]
    reason_code: str = ""
    model: str = ""


def read_scores(run: Path, cohort: Cohort) -> tuple[list[Score], dict[str, pd.Series]]:
    """Return each of the cohort's patients' score, and their levels of the run's subgroups."""
    rows: dict[tuple[str, str], dict] = {}
    columns: dict[str, None] = {}
    for name in filter(lambda one: (run / one).is_file(), (SPLITS, PREDICTIONS)):
        table = read_table(run / name)
        columns |= dict.fromkeys(table.columns)
        for column in table:
            if column in ("probability", "threshold") or column.startswith("view_"):
                table[column] = parse_numbers(table[column])
        rows |= {(row["site"], row["patient_id"]): row for row in table.to_dict("records")}
    if not any(one.key in rows for one in cohort.patients):
        raise RunError(
            f"{cohort.source.path} has none of the patients of {run}. Give the table that the run "
            "was made from as --cohort."
        )
    scores = [_score(rows.get(one.key, {}), one.label, cohort.classes) for one in cohort.patients]
    # The run chose these columns, and has refused any that could identify a patient.
    cells: dict[str, Sequence[str]] = {
        "split": [one.split for one in scores],
        "label": [one.label for one in scores],
        "site": [one.site for one in cohort.patients],
    }
    for name in filter(columns.__contains__, cohort.patients[0].facts):
        cells[name] = [one.facts[name] for one in cohort.patients]
    subgroups, cuts = {}, _reported_cuts(run)
    for name, own in cells.items():
        with suppress(TableError):  # It has too many values to choose from.
            if len(set(own)) > 1:
                subgroups[name] = levels_of(
                    pd.Series(own, name=name, dtype=str), cuts.get(name, ())
                )
    return scores, subgroups


def _reported_cuts(run: Path) -> dict[str, list[float]]:
    """Return where the run's report divides each column of numbers, from its levels' names."""
    cuts: dict[str, list[float]] = {}
    for figures in Run(run).metrics["cohorts"].values():
        for name, levels in figures["subgroups"].items():
            for found in filter(None, map(_INTERVAL.fullmatch, levels)):
                cuts.setdefault(name, []).extend(float(end) for end in found.groups() if end)
    return cuts


def _score(row: Mapping, label: int, classes: Classes) -> Score:
    label = int(row.get("label", label))  # The table's may have been changed since the run.
    names = (classes.negative, classes.positive)
    numbers = {k: v for k, v in row.items() if isinstance(v, float) and math.isfinite(v)}
    probability = numbers.get("probability") if row.get("status") == "ok" else None
    if "call" not in row:
        outcome = "Used for training" if row.get("split") == TRAIN else "Not scored"
    elif row["call"] not in names:
        outcome = "No call"
    elif row["call"] == names[label]:
        outcome = "True positive" if label else "True negative"
    else:
        outcome = "False negative" if label else "False positive"
    return Score(
        label=names[label],
        split=row.get("split", "left out"),
        outcome=outcome,
        probability=probability,
        threshold=numbers.get("threshold"),
        error=None if probability is None else abs(label - probability),
        views={k.removeprefix("view_"): v for k, v in numbers.items() if k.startswith("view_")},
        reason_code=row.get("reason_code", ""),
        model=row.get("model", ""),
    )
