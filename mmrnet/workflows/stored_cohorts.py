"""The test cohorts of finished runs, read from a run's folder or from its `metrics.json` alone."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from pydantic import BaseModel, Field

from mmrnet.errors import RunError
from mmrnet.migration import with_warning_codes
from mmrnet.stats import CohortAuc
from mmrnet.stats.cross_validation import REPEAT, over_repeats
from mmrnet.stats.subgroups import MISSING
from mmrnet.stats.summary import IMAGE_HASHES
from mmrnet.tables import Classes, parse_numbers, read_table
from mmrnet.tables.cohorts.rows import site_key
from mmrnet.tables.messages import listed
from mmrnet.workflows.run_folder import METRICS, PREDICTIONS, RECORD, read_record

_COLUMNS = ["patient_id", "site", "path", "label", "probability", IMAGE_HASHES]


class _Auc(BaseModel, allow_inf_nan=False, strict=True):
    value: float | None = Field(ge=0, le=1)
    variance: float | None = Field(default=None, ge=0)


class _Cohort(BaseModel, strict=True):
    n: int = Field(ge=0)
    refused: int = Field(ge=0)
    positives: int = Field(ge=0)
    negatives: int = Field(ge=0)
    auc: _Auc
    cross_validation: _Auc | None = None
    apparent: bool
    note: str | None
    cut_off: dict[str, Any]
    comparison: dict[str, Any]
    sensitivity: dict[str, float | None]
    specificity: dict[str, float | None]
    images_checksum: str = Field(default="", pattern="^[0-9a-f]{64}$")


class _Metrics(BaseModel):
    """What a comparison relies on, in a file that may have come from anywhere."""

    cohorts: dict[str, _Cohort]
    classes: Classes
    characteristics: dict[str, dict[str, Any]]
    exclusions: dict[str, int]
    warnings: list[str]
    audit: list[dict[str, Any]]


class Group(NamedTuple):
    """How many patients each class has, a checksum of ids and labels, and how many are left out."""

    sizes: list[int]
    checksum: str | None
    excluded: int = 0

    def may_be(self, other: "Group") -> bool:
        """Tell whether both could be of one table, apart from the patients who were left out."""
        if self.sizes == other.sizes:
            return len({self.checksum, other.checksum} - {None}) < 2
        more = [own - others for own, others in zip(self.sizes, other.sizes, strict=True)]
        return more[0] * more[1] >= 0 and sum(more) == other.excluded - self.excluded


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredCohort:
    """One test cohort of a run. `rows` has its patients with a score, where they are at hand."""

    run: str
    cohort: str
    metrics: dict[str, Any]
    rows: pd.DataFrame | None

    @property
    def name(self) -> str:
        return f"{self.run}: {self.cohort}" if len(self.metrics["cohorts"]) > 1 else self.run

    @property
    def figures(self) -> dict[str, Any]:
        return self.metrics["cohorts"][self.cohort]

    @property
    def classes(self) -> Classes:
        return Classes(**self.metrics["classes"])

    @property
    def auc(self) -> CohortAuc | None:
        figures = self.figures
        area = figures.get("cross_validation") or figures["auc"]
        sizes = figures["positives"], figures["negatives"]
        has_one = area["value"] is not None and all(sizes)
        return CohortAuc(area["value"], area.get("variance"), *sizes) if has_one else None

    @property
    def patients(self) -> Group:
        """Its patients, with or without a score."""
        sizes = self.metrics["characteristics"][self.cohort]["n"]
        return Group(sizes, self.figures.get("patients_checksum"))

    @property
    def patients_of_run(self) -> Group:
        """The patients of all the run's cohorts, those of training included."""
        cohorts = (one["n"] for one in self.metrics["characteristics"].values())
        sizes = [sum(one) for one in zip(*cohorts, strict=True)]
        excluded = sum(self.metrics["exclusions"].values())
        return Group(sizes, self.metrics.get("patients_checksum"), excluded)

    @property
    def images_checksum(self) -> str:
        return self.figures.get("images_checksum", "")

    @property
    def sites(self) -> set[str]:
        """The hospitals that its patients come from, or nothing if that is not known of all."""
        columns = self.metrics["characteristics"][self.cohort]["columns"]
        levels = columns.get("site", {}).get("levels", {})
        return set() if MISSING in levels else set(map(site_key, levels))


def read_cohorts(runs: Sequence[Path], wanted: Sequence[str]) -> list[StoredCohort]:
    """Return the test cohorts of each run, or only those with a `wanted` name."""
    files = [(run / METRICS if run.is_dir() else run).resolve() for run in runs]
    every = list(map(_read_metrics, files))
    found = []
    for number, (name, file, metrics) in enumerate(zip(_names(files), files, every, strict=True)):
        if files.index(file) < number:
            raise RunError(f"{runs[number]} is given twice. Give each run once.")
        tests = [cohort for cohort, one in metrics["cohorts"].items() if not one["apparent"]]
        if not tests:
            raise RunError(f"{runs[number]} has no test cohort, only training patients. Omit it.")
        if wanted and not {*tests} & {*wanted}:
            raise RunError(
                f"{runs[number]} has no cohort {listed(wanted)}, only {listed(tests)}. "
                "Add --cohort for one of those."
            )
        has_rows = file.name == METRICS and (file.parent / PREDICTIONS).is_file()
        table = read_table(file.parent / PREDICTIONS) if has_rows else None
        table = table if has_rows and read_record(file.parent / RECORD) else None
        found += [
            StoredCohort(run=name, cohort=one, metrics=metrics, rows=_rows(table, one, metrics))
            for one in tests
            if one in (wanted or tests)
        ]
    if unknown := sorted({*wanted} - {one.cohort for one in found}):
        raise RunError(f"No run has a test cohort {listed(unknown)}. Correct --cohort.")
    return found


def _read_metrics(file: Path) -> dict[str, Any]:
    try:
        metrics = json.loads(file.read_bytes())
        _Metrics.model_validate(metrics)
    except (OSError, ValueError):
        problem = "is not the report of one run" if file.exists() else "does not exist"
        raise RunError(
            f"{file} {problem}. Give a folder that 'train', 'evaluate' or 'report TABLE' wrote, or "
            f"its {METRICS}."
        ) from None
    for one in metrics["cohorts"].values():
        if one["comparison"].get("folds") and not one.get("cross_validation"):  # As in format 1.
            area = one["auc"]["value"], one["auc"]["variance"]
            one["cross_validation"] = asdict(
                over_repeats([area], one["positives"], one["negatives"])
            )
    return with_warning_codes(metrics)


def _names(files: Sequence[Path]) -> list[str]:
    """Name each run by as few of the last parts of its path as tell all of them apart."""
    paths = [file.parent if file.name == METRICS else file for file in files]
    for depth in count(1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len({*names}) == len({*paths}):
            break
    return [name.removesuffix(".json") for name in names]


def _rows(table: pd.DataFrame | None, cohort: str, metrics: dict[str, Any]) -> pd.DataFrame | None:
    if table is None:
        return None
    own = table[table["split"] == cohort]
    rows = own.reindex(columns=_COLUMNS, fill_value="")
    rows = rows.assign(
        site=rows["site"].map(site_key),
        label=parse_numbers(rows["label"]),
        probability=parse_numbers(rows["probability"]),
    ).dropna()
    later = [name for name in own if REPEAT.fullmatch(name) and own[name].ne("").any()]
    rows = rows.join(own[later].apply(parse_numbers)) if later else rows
    is_the_reports = len(rows) == metrics["cohorts"][cohort]["n"]
    return rows if is_the_reports and metrics["score"] == "probability" else None
