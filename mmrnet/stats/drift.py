"""One model's results month by month, set against its development cohort."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import kstwo

from mmrnet.stats.proportions import wilson
from mmrnet.stats.subgroups import add_holm

ACQUISITION = ("scanner", "kernel", "phase")
# The networks of all folds together score a little unlike each on its held-out patients, and with
# enough studies any such difference is significant.
MIN_DISTANCE = 0.2
SIGNIFICANT = 0.05
_LONGEST_GAP_MONTHS = 12


def quantile_distance(scores: ArrayLike, quantiles: Sequence[float]) -> float:
    """Return the Kolmogorov-Smirnov distance from a sample known by evenly spaced quantiles.

    It is the least distance that the quantiles allow, so ties never count as a difference.

    Examples
    --------
    >>> quantile_distance([0.6, 0.7, 0.8, 0.9], [0, 0.25, 0.5, 0.75, 1])
    0.5
    """
    ordered, levels = np.sort(scores), np.linspace(0, 1, len(quantiles))
    below = np.searchsorted(ordered, quantiles, "left") / len(ordered)
    up_to = np.searchsorted(ordered, quantiles, "right") / len(ordered)
    return float(max((below - levels).max(), (levels - up_to).max(), 0))


def drift(
    results: pd.DataFrame,
    *,
    quantiles: Sequence[float],
    held_out: int,
    acquisition: Mapping[str, Mapping[str, int]],
) -> dict[str, Any]:
    """Return the figures of each month, of all months, and of the development cohort.

    Parameters
    ----------
    results
        A row for each study, with `month` (YYYY-MM), `status`, `probability`, `call` (positive,
        negative or indeterminate) and each of `ACQUISITION`, which is "" where it is not known.
    quantiles, held_out
        Evenly spaced quantiles of the held-out patients' probabilities, if any, and their number.
    acquisition
        For each fact, how many development cases had each value.
    """
    known = {
        name: {value: count for value, count in acquisition.get(name, {}).items() if value}
        for name in ACQUISITION
    }
    months = {
        month: _period(results[results["month"] == month], quantiles, held_out, known)
        for month in _calendar(set(results["month"]))
    }
    tests = [month["scores"] for month in months.values()]
    add_holm(tests)
    for test in tests:
        is_large = test["distance"] is not None and test["distance"] >= MIN_DISTANCE
        test["drifted"] = is_large and test["p_holm"] < SIGNIFICANT
    return {
        "development": {"scores": _quartiles(quantiles) | {"n": held_out}, "acquisition": known},
        "months": months,
        "all": _period(results, quantiles, held_out, known),
    }


def _calendar(months: set[str]) -> list[str]:
    """Add the months without a study, but not the years after an anonymiser's date."""
    ends = np.array(sorted(months), "datetime64[M]")
    gaps = (np.arange(first, last) for first, last in pairwise(ends))
    return sorted(months.union(*(map(str, gap) for gap in gaps if len(gap) <= _LONGEST_GAP_MONTHS)))


def _period(
    results: pd.DataFrame,
    quantiles: Sequence[float],
    held_out: int,
    known: Mapping[str, Mapping[str, int]],
) -> dict[str, Any]:
    states, calls = Counter(results["status"]), Counter(results["call"])
    scores = results["probability"][results["status"] == "ok"].dropna().to_numpy(float)
    distance = p = None
    if len(scores) and len(quantiles):
        distance = quantile_distance(scores, quantiles)
        p = float(kstwo.sf(distance, max(1, round(1 / (1 / len(scores) + 1 / held_out)))))
        # That formula fails for a few studies, which may all lie beyond the others by chance.
        p = max(p, 2 / math.comb(len(scores) + held_out, held_out))
    counts = {name: dict(Counter(filter(None, results[name])).most_common()) for name in known}
    return {
        "studies": len(results),
        "refused": _share(states["refused"], len(results)),
        "out_of_domain": _share(states["out-of-domain"], len(results) - states["refused"]),
        "called_positive": _share(calls["positive"], calls["positive"] + calls["negative"]),
        "scores": _quartiles(scores) | {"n": len(scores), "distance": distance, "p": p},
        "acquisition": {name: _mix(counts[name], known[name]) for name in known},
    }


def _share(count: int, total: int) -> dict[str, Any]:
    return {"count": count, **asdict(wilson(count, total))}


def _quartiles(values: Sequence[float] | np.ndarray) -> dict[str, Any]:
    found = np.quantile(values, [0.25, 0.5, 0.75]).tolist() if len(values) else [None] * 3
    return dict(zip(("q1", "median", "q3"), found, strict=True))


def _mix(counts: Mapping[str, int], known: Mapping[str, int]) -> dict[str, Any]:
    """`shift` is the total variation distance: the share that would have to change its value."""
    total, known_total = sum(counts.values()), sum(known.values())
    if not (total and known_total):
        return {"counts": counts, "new": None, "shift": None}
    new = sum(count for value, count in counts.items() if value not in known)
    shift = sum(max(0, n / total - known.get(v, 0) / known_total) for v, n in counts.items())
    return {"counts": counts, "new": _share(new, total), "shift": float(shift)}
