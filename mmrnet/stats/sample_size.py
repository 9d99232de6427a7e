"""How many test patients it takes to estimate a figure with a wanted precision."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmrnet.stats.proportions import Z_95
from mmrnet.stats.roc import modelled_variance, score_interval

FINEST_PRECISION = 0.001
_MOST_PATIENTS = 10**12


def patients_for_auc(
    area: float, prevalence: float, precision: float, *, widening: float = 1
) -> int:
    """Return how many test patients make an AUC's 95% interval at most twice `precision` wide.

    `widening` is the ratio of the AUC's variance to the one that Newcombe's formula gives.

    Examples
    --------
    >>> patients_for_auc(0.8, 0.15, 0.05)
    590
    """

    def width(patients: int) -> float:
        sizes = patients * prevalence, patients * (1 - prevalence)
        interval = score_interval(area, widening * modelled_variance(area, *sizes), *sizes)
        return (interval.high or 0) - (interval.low or 0)

    return _fewest(width, area, prevalence, precision)


def patients_for_proportion(proportion: float, share: float, precision: float) -> int:
    """The same for Wilson's interval of a proportion among a `share` of the patients.

    For a sensitivity the share is the prevalence, and for a specificity it is 1 less that.
    """

    def width(patients: int) -> float:
        total = patients * share
        spread = math.sqrt(total * proportion * (1 - proportion) + Z_95**2 / 4)
        return 2 * Z_95 * spread / (total + Z_95**2)

    return _fewest(width, proportion, share, precision)


def check_precision(precision: float) -> None:
    """Raise `ValueError` unless this is half the width of a useful interval."""
    if not FINEST_PRECISION <= precision < 0.5:
        raise ValueError(
            f"a precision is half an interval's width, from {FINEST_PRECISION} to under 0.5, "
            f"such as 0.05; got {precision:g}"
        )


def sample_sizes(cohort: Mapping[str, Any], precisions: Sequence[float]) -> list[dict[str, Any]]:
    """Return the patients needed for each precision, if a cohort's figures were the true ones.

    A figure of exactly 0 or 1 comes from too few patients to plan with, and gets None.
    """
    area, prevalence = cohort["auc"], cohort["positives"] / cohort["n"]
    modelled = modelled_variance(area["value"], cohort["positives"], cohort["negatives"])
    widening = max(1, (area["variance"] or 0) / modelled) if modelled else 1
    rows = []
    for precision in precisions:
        row = {"precision": precision, "auc": None, "sensitivity": None, "specificity": None}
        if modelled:
            row["auc"] = patients_for_auc(area["value"], prevalence, precision, widening=widening)
        for name, share in ("sensitivity", prevalence), ("specificity", 1 - prevalence):
            if 0 < (value := cohort[name]["value"] or 0) < 1:
                row[name] = patients_for_proportion(value, share, precision)
        rows.append(row)
    return rows


def _fewest(width: Callable[[int], float], figure: float, share: float, precision: float) -> int:
    check_precision(precision)
    if not (0 < figure < 1 and 0 < share < 1):
        raise ValueError(f"need a figure and a share between 0 and 1, got {figure} and {share}")
    return bisect_left(range(_MOST_PATIENTS), True, 2, key=lambda n: width(n) <= 2 * precision)
