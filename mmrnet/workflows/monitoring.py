"""A report on the results in a batch's or a node's folder, from its ledger alone."""

import datetime
import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.codes import Caution
from mmrnet.errors import TableError
from mmrnet.pacs.ledger.baseline import Baseline, views_key
from mmrnet.pacs.ledger.rows import Entry
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.report.facts import model_warnings
from mmrnet.report.monitoring import render_monitoring
from mmrnet.stats import Analysis, summarise
from mmrnet.stats.cut_offs import CutOffSource
from mmrnet.stats.drift import ACQUISITION, drift
from mmrnet.storage import digest
from mmrnet.tables import Classes, Predictions, TableSource, map_labels
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.tables.cohorts.identifiers import StudyIds
from mmrnet.tables.cohorts.pathology import Pathology
from mmrnet.workflows.run_folder import Run

_COHORT = "prospective"
_FIGURES = ["probability", "threshold", "band_low", "band_high"]
_UNCHECKED = (
    "Some results are from a format 1 ledger, so their patients may be among those that the model "
    "was made from. Leave any such patient out of the table."
)
_UNKNOWN = Classes("negative", "positive")
_log = logging.getLogger(__name__)


def monitor(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    labels: TableSource | None = None,
    id_column: str | None = None,
    label_column: str | Sequence[str] = (),
    positive: str | None = None,
    overwrite: bool = False,
) -> Run:
    """Write a report on each model's volume, refusals and drift by month, and on its accuracy.

    The folder is only read, and its node may be running. The report holds no patient's id.

    Parameters
    ----------
    folder
        The `out` of a batch, or the `spool` of a node.
    labels
        A spreadsheet of pathology results, with patient ids or accession numbers.
    id_column, label_column, positive
        As for `build_cohort`: needed only where the spreadsheet leaves them in doubt.
    overwrite
        Replace files of the report's names that no earlier such report wrote.

    Raises
    ------
    RunError
        If the folder has no usable ledger.
    TableError
        If the spreadsheet cannot be read, or serves none of the folder's models.
    """
    label = [label_column] if isinstance(label_column, str) else label_column
    pathology = None
    if labels is not None:
        pathology = Pathology(labels, id_column=id_column, label=label, positive=positive)
    with closing(Ledger(Path(folder), create=False)) as ledger:
        rows = [_row(entry) for entry in ledger.entries(every_model=True) if entry.state != "held"]
        baselines = ledger.baselines()

    models, predictions, faults = {}, {}, {}
    for id_ in dict.fromkeys(row["model"] for row in sorted(rows, key=lambda row: -row["at"])):
        results = pd.DataFrame([row for row in rows if row["model"] == id_])
        results = results.astype(dict.fromkeys(_FIGURES, float))
        stored = baselines.get(id_)
        baseline = Baseline.model_validate_json(stored) if stored else _baseline_from_calls(results)
        models[id_] = model = _by_month(results, baseline)
        if not pathology:
            continue
        if not stored and baseline.classes is _UNKNOWN:
            model["no_accuracy"] = "Its calls do not show what its classes are."
            continue
        try:
            patients = _patients(results, baseline, pathology)
        except TableError as error:
            faults[id_] = error
            # The error may quote a patient's id, so it stays off the page.
            model["no_accuracy"] = "The table has no labels of its target for its studies."
            continue
        model["exclusions"] = dict(patients.excluded)
        if patients.patients.empty:
            model["no_accuracy"] = "No patient has both a score and a pathology result."
        else:
            predictions[id_] = patients
            model["accuracy"] = _accuracy(patients, model["warning_codes"])
    if faults and len(faults) == len(models):
        raise next(iter(faults.values()))
    for id_, fault in faults.items():
        _log.warning("Model %s gets no accuracy: %s", id_, fault)
    render_monitoring(models, predictions, Path(out), overwrite=overwrite)
    return Run(Path(out))


def _row(entry: Entry) -> dict[str, Any]:
    result = entry.result
    ids = {name: result["identifiers"].get(name, "") for name in ("patient_id", "accession")}
    names = () if any(ids.values()) else (Path(result["path"]).name,)
    date = entry.study_date or datetime.date.fromtimestamp(entry.made_at).isoformat()
    return {
        **{name: result[name] for name in ("model", "status", "call", "rule", *_FIGURES)},
        **{name: str(entry.facts.get(name, "")) for name in (*ACQUISITION, "fingerprint")},
        "target": result.get("target", ""),
        "warning_codes": result["warning_codes"],
        "views": views_key(result.get("views", ())),
        "key": entry.key,
        "at": entry.made_at,
        "date": date,
        "month": date[:7],
        "is_dated": bool(entry.study_date),
        "uid": digest(result["identifiers"].get("study_uid", ""))[:20],
        "study_ids": StudyIds(**ids, names=names),
    }


def _call_classes(results: pd.DataFrame) -> np.ndarray:
    """Return each result's call as positive, negative or indeterminate."""
    cut_off = results["band_high"].where(results["rule"] == "double", results["threshold"])
    sides = np.where(results["probability"] >= cut_off, "positive", "negative")
    return np.where(results["call"] == "indeterminate", "indeterminate", sides)


def _baseline_from_calls(results: pd.DataFrame) -> Baseline:
    """Read a model's classes off its calls, since a format 1 ledger kept nothing else of it."""
    names = dict(zip(_call_classes(results), results["call"], strict=True))
    negative, positive = names.get("negative"), names.get("positive")
    target = results["target"].max()
    if negative and positive:
        return Baseline(classes=Classes(negative, positive, target))
    with suppress(TableError):  # One well-known name, such as pMMR, gives the other.
        usual = map_labels([negative or positive], header="label").classes
        if negative == usual.negative or positive == usual.positive:
            return Baseline(classes=replace(usual, target=target or usual.target))
    return Baseline(classes=_UNKNOWN)


def _by_month(results: pd.DataFrame, baseline: Baseline) -> dict[str, Any]:
    results = results.assign(call=_call_classes(results))
    quantiles, held_out = baseline.held_out_quantiles, baseline.held_out
    # Each variant's probabilities have a spread of their own, so drift follows the commonest.
    for usual in results["views"][results["views"].isin(baseline.by_views)].mode()[:1]:
        quantiles, held_out = baseline.by_views[usual]
        results["probability"] = results["probability"].where(results["views"] == usual)
    return {
        "target": baseline.classes.target,
        "positive": baseline.classes.positive,
        **model_warnings(set().union(*results["warning_codes"])),
        "undated": int((~results["is_dated"]).sum()),
        **drift(
            results,
            quantiles=quantiles,
            held_out=held_out,
            acquisition=baseline.acquisition,
        ),
        "accuracy": None,
        "exclusions": {},
        "no_accuracy": "",
    }


def _patients(results: pd.DataFrame, baseline: Baseline, pathology: Pathology) -> Predictions:
    """Return each labelled patient's earliest score, and how many patients have none, and why."""
    references, notes = pathology.references(results["study_ids"].tolist(), baseline.classes)
    studies = results.assign(
        patient=[one.patient or key for one, key in zip(references, results["key"], strict=True)],
        label=[one.label for one in references],
        lacking=[one.lacking for one in references],
        call=_call_classes(results),
    )
    is_seen = studies["uid"].isin(baseline.uids)
    is_seen |= studies["fingerprint"].isin(baseline.fingerprints)
    is_scored = studies["status"] == "ok"
    studies["lacking"] = (
        studies["lacking"]
        .replace({Kind.NO_ROW: "not in the table"})
        .mask(studies["label"].notna() & ~is_scored, studies["status"].str.replace("-", " "))
        .mask(studies["patient"].isin(studies["patient"][is_seen]), "used to make the model")
    )
    studies = studies.assign(is_unusable=studies["lacking"] != "", is_open=studies["label"].isna())
    first = studies.sort_values(["is_unusable", "is_open", "date", "at"]).drop_duplicates("patient")
    used = first[~first["is_unusable"]]
    if (used["fingerprint"] == "").any():
        notes += (_UNCHECKED,)
    return Predictions(
        patients=used[["call", *_FIGURES[1:]]].assign(
            label=used["label"].astype(int),
            split=_COHORT,
            out_of_domain=False,
            fold="",
            **{end: used[end].where(used["rule"] == "double") for end in _FIGURES[2:]},
        ),
        scores=used[["probability"]],
        views=used[[]],
        facts=used[[]],
        classes=baseline.classes,
        notes=notes,
        excluded=Counter(filter(None, first["lacking"])),
    )


def _accuracy(patients: Predictions, codes: Sequence[str]) -> dict[str, Any]:
    metrics = summarise(patients, Analysis(cut_offs=Caution.NO_SIGNAL not in codes))
    band = metrics["cohorts"][_COHORT]["double_threshold"]
    if band["source"] != CutOffSource.TABLE:  # It was fitted just now, and never made a call.
        metrics["cohorts"][_COHORT]["double_threshold"] = {"bands": []}
    return metrics | model_warnings(codes) | {"notes": list(patients.notes)}
