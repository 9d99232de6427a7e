"""Several runs in one report: paired where they share patients, and pooled where they do not."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from mmrnet.errors import RunError
from mmrnet.report.runs import render_runs
from mmrnet.stats import pool_aucs
from mmrnet.stats.comparisons import paired
from mmrnet.stats.subgroups import add_holm
from mmrnet.tables.cohorts.labels import described_classes, same_classes
from mmrnet.workflows.reporting import refuse_run_folder
from mmrnet.workflows.run_folder import METRICS, Run
from mmrnet.workflows.shared_patients import MIN_AGREEMENT, Patients, overlap
from mmrnet.workflows.stored_cohorts import StoredCohort, read_cohorts

_FIGURES = ("n", "positives", "negatives", "refused", "note", "auc", "cross_validation", "cut_off")
_AT_CUT_OFF = ("sensitivity", "specificity")


def compare_runs(
    runs: Sequence[Run | str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    cohorts: Sequence[str] = (),
    patients: Patients | None = None,
    overwrite: bool = False,
) -> Run:
    """Write a report that sets the test cohorts of several runs side by side.

    Two cohorts that share patients are compared in those patients. If no two share any, their
    AUCs are pooled.

    Parameters
    ----------
    runs
        Each is a run's folder or, for pooling, only its `metrics.json` under any name.
    cohorts
        The names of the test cohorts to take. The default is all of them.
    patients
        Where the files do not show it, whether the runs have the "same" or "different" patients.
    overwrite
        Replace a run's own report, or files of these names that no earlier report wrote.

    Raises
    ------
    RunError
        If the runs predict different things, or it is open whether two of them share patients.
    """
    if isinstance(runs, str) or len(runs) < 2:
        raise ValueError("give a list of at least two runs")
    if patients not in (None, *get_args(Patients)):
        raise ValueError(f"patients must be 'same' or 'different', got {patients!r}")
    folder, paths = Path(out), [Path(one.folder if isinstance(one, Run) else one) for one in runs]
    if {folder.resolve(), (folder / METRICS).resolve()} & {path.resolve() for path in paths}:
        raise RunError(f"{folder} is one of the runs. Choose another --out.")
    refuse_run_folder(folder, overwrite=overwrite)
    stored = read_cohorts(paths, [cohorts] if isinstance(cohorts, str) else cohorts)
    for first, second in combinations(stored, 2):
        # Labels that were 0 and 1 suit any named classes, whichever run comes first.
        both = first.classes, second.classes
        if not (same_classes(*both) or same_classes(*both[::-1])):
            raise RunError(
                f"{first.run} predicts {described_classes(first.classes)}, and {second.run} "
                f"predicts {described_classes(second.classes)}. Give runs of one target, with the "
                "same positive class."
            )
    pairs = [_pair(first, second, patients) for first, second in combinations(stored, 2)]
    add_holm([pair["delong"] for pair in pairs if pair["delong"]])
    are_separate = not any(pair["shared"] for pair in pairs)
    if are_separate and patients == "same":
        raise RunError(
            "The runs have no image in common, and no patient with the same id and site. To "
            "compare them, give each patient the same id and site in every run's cohort table."
        )
    areas = {one.name: area for one in stored if (area := one.auc)}
    pooled = None
    if len(areas) > 1 and are_separate:
        pooled = asdict(pool_aucs([*areas.values()]))
        pooled["weights"] = dict(zip(areas, pooled["weights"], strict=True))
    named = max((one.classes for one in stored), key=lambda one: one.positive != "positive")
    metrics = {
        "runs": {one.name: _figures(one) for one in stored},
        "pairs": pairs,
        "pooled": pooled,
        "classes": asdict(named),
        "warnings": [
            *dict.fromkeys(
                f"{one.run}: {text}" for one in stored for text in one.metrics["warnings"]
            )
        ],
        "warning_codes": sorted({code for one in stored for code in one.metrics["warning_codes"]}),
        "audit": [
            finding | {"message": f"{run}: {finding['message']}"}
            for run, findings in {one.run: one.metrics["audit"] for one in stored}.items()
            for finding in findings
            if finding["flagged"]
        ],
    }
    scores = {
        one.name: one.rows[["label", "probability"]] for one in stored if one.rows is not None
    }
    render_runs(metrics, scores, folder, overwrite=overwrite)
    return Run(folder)


def _figures(stored: StoredCohort) -> dict[str, Any]:
    return {
        "cohort": stored.cohort,
        **{name: stored.figures.get(name) for name in (*_FIGURES, *_AT_CUT_OFF)},
        "warning_codes": stored.metrics["warning_codes"],
    }


def _pair(first: StoredCohort, second: StoredCohort, stated: Patients | None) -> dict[str, Any]:
    is_shared, grounds, pairs = overlap(first, second, stated)
    found = {"first": first.name, "second": second.name, "shared": is_shared, "grounds": grounds}
    if pairs is None or first.rows is None or second.rows is None:
        return found | {"n": None, "conflicting": None, "delong": None}
    one, other = (
        rows.loc[pairs[side]].reset_index(drop=True)
        for side, rows in (("first", first.rows), ("second", second.rows))
    )
    agree: pd.Series = one["label"] == other["label"]
    if (conflicting := int((~agree).sum())) > max(1, (1 - MIN_AGREEMENT) * len(pairs)):
        raise RunError(
            f"{first.name} and {second.name} give different labels to {conflicting} of their "
            f"{len(pairs)} shared patients. Give runs of one target, with the same positive class, "
            "in which an id means the same patient."
        )
    scores = [name for name in one if name in other and name.endswith("probability")]
    test = paired(
        one["label"][agree],
        *((one[name], other[name]) for name in scores),
        is_folded=any(own.figures.get("cross_validation") for own in (first, second)),
    )
    if test:
        test["first_auc"] = test["second_auc"] + test["value"]
    return found | {"n": len(pairs), "conflicting": conflicting, "delong": test}
