"""The figures of one group of patients: a cohort, or a level of a subgroup."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.stats.proportions import Confusion, Estimate, confusion, wilson
from mmrnet.stats.roc import auc

_NOBODY = Confusion(tp=0, fp=0, tn=0, fn=0)


def accuracy(patients: pd.DataFrame, *, min_class: int = 1) -> dict[str, Any]:
    """Return the AUC and the figures at the cut-off, with None for what is undefined.

    `patients` has `label`, `score` and `threshold`. `n` counts those with a score, and `refused`
    the others. Each who has a threshold is called at their own: `thresholds` lists the distinct
    ones, and `threshold` is None unless there is one. `note` says why there is no AUC.
    """
    scored = patients[patients["score"].notna()]
    labels, scores, cuts = (scored[name].to_numpy() for name in ("label", "score", "threshold"))
    positives = int(labels.sum())
    rarer = min(positives, len(labels) - positives)
    note = None
    if rarer < min_class:
        note = f"Too few for an AUC: under {min_class} patients of a class."
        if rarer == 0:
            note = "One class only, so there is no AUC." if len(labels) else "Nobody has a score."
    has = ~np.isnan(cuts)
    counts = confusion(labels[has], scores[has], cuts[has]) if has.any() or not has.size else None
    thresholds = np.unique(cuts[has]).tolist()
    return {
        "n": len(labels),
        "positives": positives,
        "negatives": len(labels) - positives,
        "refused": len(patients) - len(labels),
        "note": note,
        "auc": asdict(Estimate() if note else auc(labels, scores)),
        "threshold": thresholds[0] if len(thresholds) == 1 else None,
        "thresholds": thresholds,
        **{name: asdict(one) for name, one in (counts or _NOBODY).figures().items()},
        "confusion": asdict(counts) if counts else None,
    }


def calls(patients: pd.DataFrame) -> dict[str, dict[str, int]]:
    """Count, for each true class, those called positive, negative, indeterminate and failed.

    A patient for whom the table records a call gets that one, and any other the threshold's.
    """
    at_threshold = np.where(patients["score"] >= patients["threshold"], "positive", "negative")
    called = patients["call"].where(patients["call"] != "", at_threshold)
    called = called.mask((patients["call"] == "") & patients["threshold"].isna(), "indeterminate")
    called = called.mask(patients["score"].isna(), "failed")
    return {
        truth: {
            call: int((called[patients["label"] == label] == call).sum())
            for call in ("positive", "negative", "indeterminate", "failed")
        }
        for truth, label in (("positive", 1), ("negative", 0))
    }


def screening(patients: pd.DataFrame) -> dict[str, Any]:
    """Return the figures of a double threshold, from `band_low` and `band_high`.

    `decided` is the screening rate, and `sensitivity` to `npv` are among the decided, as in the
    EGFR paper. `positives_ruled_out` is the share of all positives below the band. A patient
    without a band is uncertain.
    """
    scored = patients[patients["score"].notna()]
    truth = scored["label"] == 1
    below, above = scored["score"] < scored["band_low"], scored["score"] >= scored["band_high"]
    cells = {"tp": truth & above, "fp": ~truth & above, "fn": truth & below, "tn": ~truth & below}
    counts = Confusion(**{name: int(cell.sum()) for name, cell in cells.items()})
    figures, decided = counts.figures(), int((below | above).sum())
    bands = scored[["band_low", "band_high"]].dropna().drop_duplicates().to_numpy().tolist()
    return {
        "n": len(scored),
        "bands": bands,
        "uncertain": len(scored) - decided,
        "decided": asdict(wilson(decided, len(scored))),
        **{name: asdict(figures[name]) for name in ("sensitivity", "specificity", "ppv", "npv")},
        "positives_ruled_out": asdict(wilson(counts.fn, int(truth.sum()))),
        "negatives_ruled_out": asdict(wilson(counts.tn, int((~truth).sum()))),
        "confusion": asdict(counts),
    }
