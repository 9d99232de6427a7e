"""The contents of `metrics.json`."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from mmrnet.stats.proportions import Estimate, confusion
from mmrnet.stats.roc import auc

_PROPORTIONS = ("sensitivity", "specificity", "ppv", "npv", "accuracy")


def summarise(predictions: pd.DataFrame) -> dict[str, Any]:
    """Return each cohort's figures as JSON values, with None for what is undefined.

    Parameters
    ----------
    predictions
        One row for each patient: `label` (0 or 1), `probability` (NaN if the case was refused),
        `threshold` and optionally `split`. Rows without a split are the cohort `all`.

    Notes
    -----
    `n` counts the scored patients and `refused` the others. Each row is called at its own
    threshold. `thresholds` lists the distinct ones, and `threshold` is None if there are several.
    """
    splits = predictions.get("split", pd.Series("", predictions.index)).astype(object)
    names = splits.where(splits.notna() & (splits != ""), "all").to_numpy()
    cohorts = {str(name): _cohort(rows) for name, rows in predictions.groupby(names, sort=False)}
    return {"cohorts": cohorts, "audit": []}


def _cohort(rows: pd.DataFrame) -> dict[str, Any]:
    scored = rows[rows["probability"].notna()]
    labels, scores, cuts = (
        scored[name].to_numpy(dtype=float) for name in ("label", "probability", "threshold")
    )
    counts = confusion(labels, scores, cuts)
    positives, negatives = counts.tp + counts.fn, counts.tn + counts.fp
    area = auc(labels, scores) if positives and negatives else Estimate()
    thresholds = sorted(set(cuts.tolist()))
    return {
        "n": len(scored),
        "positives": positives,
        "negatives": negatives,
        "refused": len(rows) - len(scored),
        "auc": {"value": area.value, "low": area.low, "high": area.high},
        "threshold": thresholds[0] if len(thresholds) == 1 else None,
        "thresholds": thresholds,
        **{name: asdict(getattr(counts, name)) for name in _PROPORTIONS},
        "confusion": asdict(counts),
        "subgroups": {},
    }
