"""Tables whose cells keep their numbers, so that the page and the workbook show the same ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

UNDEFINED = "–"


@dataclass(frozen=True)
class Number:
    """A figure, perhaps with its 95% interval. `style` says how a page rounds it."""

    value: float | None
    low: float | None = None
    high: float | None = None
    style: Literal["fixed", "percent", "p", "general"] = "fixed"

    def __str__(self) -> str:
        return f"{self.main} ({self.interval})" if self.interval else self.main

    @property
    def main(self) -> str:
        if self.value is None:
            return UNDEFINED
        return self._rounded(self.value) + "%" * (self.style == "percent")

    @property
    def interval(self) -> str:
        if self.low is None or self.high is None:
            return ""
        return f"{self._rounded(self.low)} to {self._rounded(self.high)}"

    def _rounded(self, value: float) -> str:
        if self.style == "p" and value < 0.001:
            return "< 0.001"
        if self.style == "general":
            whole_digits = math.floor(math.log10(abs(value))) + 1 if value else 0
            text = f"{value:.{max(4, min(whole_digits, 9))}g}"
        else:
            text = f"{100 * value:z.1f}" if self.style == "percent" else f"{value:z.3f}"
        return text.replace("-", "−")


Cell = str | int | Number | None


@dataclass(frozen=True)
class Table:
    """`name` is short and unique: it names the table's sheet in the workbook."""

    name: str
    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows)


def estimate(figure: Mapping[str, Any] | None, style: Any = "fixed") -> Number:
    """Return a `{value, low, high}` of the metrics as a cell."""
    if not figure:
        return Number(None)
    return Number(figure["value"], figure["low"], figure["high"], style)


def percent(figure: Mapping[str, Any] | None) -> Number:
    """Return a proportion of the metrics as a cell."""
    return estimate(figure, "percent")


def p_value(p: float | None) -> Number:
    """Return a p value as a cell."""
    return Number(p, style="p")


def leading_auc(auc: Mapping[str, Any]) -> Number:
    """Return an AUC of the metrics with the interval that should be quoted."""
    return estimate(auc["safe"] if auc.get("lead") == "safe" else auc)


def quoted_auc(cohort: Mapping[str, Any]) -> Number:
    """Return the AUC to quote for a cohort: that over all repeats, if it was cross-validated."""
    folded = cohort.get("cross_validation")
    return estimate(folded) if folded else leading_auc(cohort["auc"])


def cut_off(values: Sequence[float]) -> Cell:
    """Return one cut-off, or the range of several."""
    if len(set(values)) < 2:
        return Number(values[0] if values else None, style="general")
    low, high = (Number(value, style="general") for value in (min(values), max(values)))
    return f"{low} to {high}"
