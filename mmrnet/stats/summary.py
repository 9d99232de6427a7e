"""Every figure of a report, from a table of predictions: the content of `metrics.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.stats.accuracy import accuracy, calls, screening
from mmrnet.stats.characteristics import across_cohorts, characteristic
from mmrnet.stats.checksums import images_checksum
from mmrnet.stats.comparisons import against_combined, compare, grouped_scores
from mmrnet.stats.cross_validation import cross_validation
from mmrnet.stats.cut_offs import (
    Band,
    CutOffSource,
    Targets,
    bands_by_level,
    double_threshold,
    youden_threshold,
)
from mmrnet.stats.guarantee import CONFIDENCE, patients_needed, rule_out_cut_off
from mmrnet.stats.proportions import Confusion, predictive_values, wilson
from mmrnet.stats.reliability import reliability
from mmrnet.stats.roc import average_precision
from mmrnet.stats.sample_size import check_precision, sample_sizes
from mmrnet.stats.situations import locator, situations, without_signal
from mmrnet.stats.subgroups import (
    add_holm,
    by_level,
    heterogeneity,
    levels_of,
    measurements,
    require_categories,
)
from mmrnet.tables import TRAIN, Predictions, level_key

WORST_ERRORS = 5
IMAGE_HASHES = "image_hashes"


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """What to compute beyond the defaults. Column names are those of `Predictions.facts`.

    `subgroups` gives each column's cut points, if any. `threshold` and `band` override the
    table's own cut-offs. Without `cut_offs`, nothing is judged at any cut-off. `view_groups` names
    sets of views, each of which is compared with the main score as a model of its own.
    `precisions` are the half-widths of intervals for which to give the patients needed.
    """

    subgroups: Mapping[str, Sequence[float]] = field(default_factory=dict)
    threshold: float | None = None
    band: Band | None = None
    cut_offs: bool = True
    targets: Targets = field(default_factory=Targets)
    prevalences: Sequence[float] = (0.05, 0.15, 0.3)
    precisions: Sequence[float] = (0.1, 0.05, 0.025)
    view_groups: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not np.isfinite(self.threshold or 0):
            raise ValueError(f"the threshold must be finite, got {self.threshold}")
        if not all(0 < prevalence < 1 for prevalence in self.prevalences):
            raise ValueError(f"a prevalence must lie between 0 and 1, got {self.prevalences}")
        for precision in self.precisions:
            check_precision(precision)


def summarise(
    predictions: Predictions, analysis: Analysis | None = None, cells: pd.DataFrame | None = None
) -> dict[str, Any]:
    """Return JSON values, with None for what is undefined. The manual describes each key.

    `cells` is the table as text, if it may have the further columns that a run writes.
    """
    analysis = analysis or Analysis()
    facts, scores = predictions.facts, predictions.scores
    patients = predictions.patients.assign(score=scores.iloc[:, 0])
    by = facts[analysis.targets.by] if analysis.targets.by else None
    if by is not None:
        require_categories(by)
    patients, sources = _with_cut_offs(patients, by, analysis)
    cells = (pd.DataFrame() if cells is None else cells).reindex(patients.index)
    is_uncalled = without_signal(cells) & (sources["threshold"] == CutOffSource.TABLE)
    patients.loc[is_uncalled, "threshold"] = np.nan
    if sources["band"] == CutOffSource.TABLE:
        patients.loc[is_uncalled, ["band_low", "band_high"]] = np.nan
    if not analysis.cut_offs:
        patients[["threshold", "band_low", "band_high"]] = np.nan
    hashes = cells.get(IMAGE_HASHES, pd.Series("", cells.index))
    levels = {name: levels_of(facts[name], cuts) for name, cuts in analysis.subgroups.items()}
    numbers = {name: measurements(facts[name]) for name in facts}
    described = {n: levels_of(facts[n]) if v is None else v for n, v in numbers.items()}
    views = predictions.with_views()
    models = grouped_scores(predictions, analysis.view_groups)
    are_probabilities = patients["score"].dropna().between(0, 1).all()

    cohorts, characteristics = {}, {}
    for name, own in patients.groupby("split", sort=False):
        characteristics[name] = {
            "n": np.bincount(own["label"], minlength=2).tolist(),
            "columns": {
                column: characteristic(own["label"], values[own.index])
                for column, values in described.items()
            },
        }
        if name == predictions.unscored_split:
            continue
        cohort = cohorts[name] = accuracy(own)
        scored = own[own["score"].notna()]
        labels, values = scored["label"].to_numpy(), scored["score"].to_numpy()
        has_auc, outside = not cohort["note"], own["out_of_domain"]
        compared = partial(compare, own["label"], folds=own["fold"])
        subgroups = {column: by_level(own, level) for column, level in levels.items()}
        tests = {column: heterogeneity(figures) for column, figures in subgroups.items()}
        add_holm([*tests.values()])
        groups = () if by is None else own.groupby(levels_of(by)[own.index], observed=True)
        has_both = None not in (cohort["sensitivity"]["value"], cohort["specificity"]["value"])
        counts = Confusion(**cohort["confusion"]) if has_both else None
        cohort |= {
            "apparent": name == TRAIN,
            "cut_off": _source(sources["threshold"], str(name)),
            "calls": calls(own),
            "out_of_domain": int(outside.sum()),
            "in_domain": accuracy(own[~outside]) if outside.any() else None,
            "rule_out": _rule_out(scored, analysis.targets) if name != TRAIN else None,
            "average_precision": asdict(average_precision(labels, values)) if has_auc else None,
            "at_prevalence": [
                {"prevalence": prevalence, "ppv": asdict(ppv), "npv": asdict(npv)}
                for prevalence in analysis.prevalences
                if counts
                for ppv, npv in [predictive_values(counts, prevalence)]
            ],
            "double_threshold": {
                **screening(own),
                **_source(sources["band"], str(name)),
                "levels": {str(level): screening(members) for level, members in groups},
            },
            "calibration": reliability(labels, values) if has_auc and are_probabilities else None,
            "subgroups": subgroups,
            "heterogeneity": tests,
            "comparison": compared(scores.loc[own.index]),
            "views": compared(views.loc[own.index]) if views.shape[1] else None,
            "worst_errors": _worst_errors(scored),
        }
        parts = {
            "models": analysis.view_groups and against_combined(own, models.loc[own.index]),
            "locator": locator(own, cells.loc[own.index], predictions.classes),
            "situations": situations(own, cells.loc[own.index], predictions.classes),
            "without_signal": int(is_uncalled[own.index].sum()),
            "cross_validation": has_auc and cross_validation(own, cells.loc[own.index]),
            "sample_size": has_auc and name != TRAIN and sample_sizes(cohort, analysis.precisions),
            "images_checksum": images_checksum(" ".join(hashes[scored.index]).split()),
            "patients_checksum": predictions.checksums.get(str(name)),
        }
        cohort |= {key: part for key, part in parts.items() if part}
    return {
        "cohorts": cohorts,
        "score": scores.columns[0],
        "classes": asdict(predictions.classes),
        "scores_are_probabilities": bool(are_probabilities),
        "targets": analysis.targets.model_dump(),
        "characteristics": characteristics,
        "patients": across_cohorts(patients, described),
        "patients_checksum": predictions.checksums.get(None),
    }


def _with_cut_offs(
    patients: pd.DataFrame, by: pd.Series | None, analysis: Analysis
) -> tuple[pd.DataFrame, dict[str, CutOffSource]]:
    """Fill in each patient's threshold and band, and say where each came from."""
    patients = patients.copy()
    scored = patients[patients["score"].notna()]
    development = scored[scored["split"] == TRAIN]
    has_development = development["label"].nunique() == 2
    fitted = CutOffSource.DEVELOPMENT if has_development else CutOffSource.SAME_PATIENTS
    sources = {
        "threshold": CutOffSource.TABLE if scored["threshold"].notna().any() else fitted,
        "band": CutOffSource.TABLE if scored["band_low"].notna().any() else fitted,
    }
    if analysis.threshold is not None:
        sources["threshold"] = CutOffSource.GIVEN
        patients["threshold"], patients["call"] = analysis.threshold, ""
    if analysis.band:
        sources["band"] = CutOffSource.GIVEN
        patients["band_low"], patients["band_high"] = analysis.band.low, analysis.band.high

    pairs = [(development, patients.index)]
    if not has_development:
        pairs = [(own, own.index) for _, own in scored.groupby("split")]
    for fit, rows in pairs:
        if fit["label"].nunique() < 2:
            continue
        if sources["threshold"] == fitted:
            patients.loc[rows, "threshold"] = youden_threshold(fit["label"], fit["score"])
        if sources["band"] != fitted:
            continue
        if by is None:
            members = [(rows, double_threshold(fit["label"], fit["score"], analysis.targets))]
        else:
            bands = bands_by_level(fit["label"], fit["score"], by[fit.index], analysis.targets)
            keys = by[rows].map(level_key)
            members = [(rows[keys == key], band) for key, band in bands.items()]
        for own, band in members:
            patients.loc[own, ["band_low", "band_high"]] = band.low, band.high
    return patients, sources


def _source(source: CutOffSource, cohort: str) -> dict[str, Any]:
    same = source == CutOffSource.SAME_PATIENTS or (
        cohort == TRAIN and source != CutOffSource.GIVEN
    )
    return {"source": source.value, "optimistic": same}


def _rule_out(scored: pd.DataFrame, targets: Targets) -> dict[str, Any] | None:
    """Return the cut-off that a cohort guarantees, unless its scores come from several models."""
    if scored["fold"].nunique() > 1:
        return None
    positives, negatives = (scored["score"][scored["label"] == label] for label in (1, 0))
    # No number of patients can vouch for every positive.
    sensitivity = min(targets.sensitivity, 0.99)
    cut_off = rule_out_cut_off(positives, sensitivity)
    spared = cut_off is not None and wilson(int((negatives < cut_off).sum()), len(negatives))
    return {
        "sensitivity": sensitivity,
        "confidence": CONFIDENCE,
        "positives_needed": patients_needed(sensitivity),
        "cut_off": cut_off,
        "negatives_ruled_out": asdict(spared) if spared else None,
    }


def _worst_errors(scored: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the positives furthest below the cut-off, and the negatives furthest above it."""
    margin = scored["score"] - scored["threshold"]
    missed = margin[(scored["label"] == 1) & (margin < 0)].nsmallest(WORST_ERRORS)
    alarms = margin[(scored["label"] == 0) & (margin >= 0)].nlargest(WORST_ERRORS)
    worst = scored.loc[[*missed.index, *alarms.index], ["label", "score", "threshold"]]
    return worst.reset_index(names="row").to_dict("records")
