"""How a model fares with less to go on: without a person's mark, or without some of its views.

A run's table has the columns `NAME_status`, `NAME_probability` and `NAME_call` for each such
situation. They are blank for a patient to whom it does not apply.
"""

import re
from dataclasses import asdict
from functools import partial
from typing import Any

import pandas as pd

from mmrnet.codes import Reason
from mmrnet.stats.comparisons import area_of, paired
from mmrnet.stats.cross_validation import has_folds
from mmrnet.stats.proportions import Estimate, wilson
from mmrnet.tables import Classes, parse_numbers

UNAIDED = "unaided"
_SITUATION = re.compile(rf"({UNAIDED}|(?:{UNAIDED}_)?without_\w+)_status")
_BY_A_PERSON = ("mask", "point")


def situations(patients: pd.DataFrame, cells: pd.DataFrame, classes: Classes) -> dict[str, Any]:
    """Compare each situation with the answer as given, on the patients to whom it applies.

    `patients` has `label`, `score` and `fold`, and `cells` their rows of the table as text.
    """
    found = {}
    for name in [match[1] for header in cells if (match := _SITUATION.fullmatch(header))]:
        if not {f"{name}_probability", f"{name}_call", "tumour_mark"} <= {*cells}:
            continue
        applies = (cells[f"{name}_status"] != "") & patients["score"].notna()
        if name == UNAIDED:
            applies &= cells["tumour_mark"].isin(_BY_A_PERSON)
        if not applies.any():
            continue
        labels, given = patients["label"][applies], patients["score"][applies]
        scores = parse_numbers(cells[f"{name}_probability"], limits=False)
        answers = _answers(labels, scores, cells[f"{name}_call"], classes)
        test = partial(paired, labels, is_folded=has_folds(patients["fold"]))
        found[name] = answers | {
            "paired": test((scores[applies], given)),
            "paired_with_median": test((scores.fillna(scores.median())[applies], given)),
        }
    return found


def locator(patients: pd.DataFrame, cells: pd.DataFrame, classes: Classes) -> dict[str, Any] | None:
    """Return how often the locator found the tumour unaided, and the accuracy that followed."""
    names = ("status", "probability", "call", "reason_code", "hit", "dice")
    if not {"tumour_mark", *(f"{UNAIDED}_{name}" for name in names)} <= {*cells}:
        return None
    cells = cells[cells[f"{UNAIDED}_status"] != ""]
    if cells.empty:
        return None
    scores, hits, dice = (
        parse_numbers(cells[f"{UNAIDED}_{name}"], limits=False)
        for name in ("probability", "hit", "dice")
    )
    marked = cells["tumour_mark"].isin(_BY_A_PERSON) | hits.notna()
    masked = (cells["tumour_mark"] == "mask") | dice.notna()
    codes, labels = cells[f"{UNAIDED}_reason_code"], patients["label"][cells.index]
    return _answers(labels, scores, cells[f"{UNAIDED}_call"], classes) | {
        "none_found": _share(codes == Reason.NO_TUMOUR),
        "several_found": _share(codes == Reason.SEVERAL_TUMOURS),
        "hit_rate": _share(hits[marked] == 1),
        "hit_rate_of_single_findings": _share(hits.dropna() == 1),
        "dice": _mean(dice[masked].fillna(0)),
        "dice_of_single_findings": _mean(dice.dropna()),
    }


def without_signal(cells: pd.DataFrame) -> pd.Series:
    """Tell whom a variant without signal answered, in a model whose other variants have some."""
    own = cells.reindex(columns=["reason_code", "warning_codes", "threshold"], fill_value="")
    code = Reason.NO_SIGNAL.value
    told = (own["reason_code"] == code) & ~own["warning_codes"].str.contains(code)
    # A case that is out of domain gives that as its reason. Its cut-off still shows its variant.
    return own["threshold"].isin(own["threshold"][told])


def _answers(
    labels: pd.Series, scores: pd.Series, calls: pd.Series, classes: Classes
) -> dict[str, Any]:
    """Sum up the answers for the patients in `labels`. The median is that of all `scores`."""
    own, calls = scores[labels.index], calls[labels.index]
    called = calls.isin([classes.positive, classes.negative])
    return {
        "n": len(labels),
        "no_score": int(own.isna().sum()),
        "no_call": int((~called).sum()),
        "auc": area_of(labels, own)["auc"],
        "auc_with_median": area_of(labels, own.fillna(scores.median()))["auc"],
        "sensitivity": _share(calls[called & (labels == 1)] == classes.positive),
        "specificity": _share(calls[called & (labels == 0)] == classes.negative),
    }


def _share(is_so: pd.Series) -> dict[str, Any]:
    count = int(is_so.sum())
    return asdict(wilson(count, len(is_so))) | {"count": count, "n": len(is_so)}


def _mean(shares: pd.Series) -> dict[str, Any]:
    """Return the mean of values from 0 to 1, with Student's interval."""
    from scipy.stats import t

    mean = Estimate(value=None if shares.empty else float(shares.mean()))
    if len(shares) > 1:
        value, reach = float(shares.mean()), float(t.ppf(0.975, len(shares) - 1) * shares.sem())
        mean = Estimate(value=value, low=max(0.0, value - reach), high=min(1.0, value + reach))
    return asdict(mean) | {"n": len(shares)}
