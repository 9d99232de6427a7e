"""Clinical facts as a view: from a patient's cells to a row of numbers."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from pydantic import BaseModel

from mmrnet.errors import TableError
from mmrnet.stats import levels_of, measurements
from mmrnet.tables import headers, level_key, parse_numbers
from mmrnet.tables.cohorts.clinical import usual_sex
from mmrnet.tables.cohorts.ihc import ihc_columns
from mmrnet.tables.columns import words
from mmrnet.tables.values import NUMBER_LIKE

CLINICAL = "clinical"
# A category with fewer development patients is not stored, and counts as missing.
MIN_OF_A_CATEGORY = 3
# Stand-ins for a cell, which say why it cannot be used.
CONFLICT = "has different values in the table"
_OTHER_UNIT = "seems to have another unit or coding in this table than in training"
_MIN_TO_JUDGE_A_COLUMN = 5
_MAX_ODD_SHARE = 1 / 3
_MAX_RATIO = 100
_SEXES = {"f", "m"}


class Fact(BaseModel, frozen=True, extra="forbid"):
    """A measurement, or with `levels` a category, of which the first is the reference.

    A measurement outside its `limits` is unlike any that the model knows, and counts as missing.
    """

    name: str
    levels: tuple[str, ...] = ()
    limits: tuple[float, float] | None = None

    @property
    def in_headers(self) -> str | None:
        """Which of a case's `demographics` gives this fact in the model's own terms, if any."""
        meaning = demographic(self.name)
        fits = {*self.levels} >= _SEXES if meaning == "sex" else not self.levels
        return meaning if fits else None

    def cells(self, column: pd.Series) -> list[str]:
        """Return a table's cells, with each number as the whole column shows it to be meant."""
        is_number = column.str.fullmatch(NUMBER_LIKE)
        if self.levels:
            cells = list(map(self._level, column))
        else:
            is_text = column.str.contains(r"[^\W\d_]") & ~is_number
            numbers = parse_numbers(column.mask(is_text, "")).tolist()
            cells = [t if np.isnan(n) else repr(n) for t, n in zip(column, numbers, strict=True)]
        # In the wrong unit, a few values would still pass for ordinary ones.
        are_odd = [bool(self.fault(cells[row])) for row in np.flatnonzero(is_number)]
        if len(are_odd) >= _MIN_TO_JUDGE_A_COLUMN and np.mean(are_odd) > _MAX_ODD_SHARE:
            return [cell and _OTHER_UNIT for cell in cells]
        return cells

    def fault(self, text: str) -> str:
        """Say why one of `cells` cannot be used, as the rest of a sentence, or return ""."""
        if text in ("", CONFLICT, _OTHER_UNIT):
            return text or "is not given"
        if self.levels:
            is_known = self._level(text) in self.levels
            return "" if is_known else f"is none of {', '.join(map(repr, sorted(self.levels)))}"
        if not re.fullmatch(r"-?\d+(\.\d+)?(e[+-]?\d+)?", text):
            return "is not a plain number"
        low, high = self.limits or (-math.inf, math.inf)
        is_known = low <= float(text) <= high
        return "" if is_known else f"is {float(text):g}, and the model takes {low:g} to {high:g}"

    def values(self, text: str) -> list[float] | None:
        """Return the number, or a 0 or 1 for each further level, or None if there is a `fault`."""
        if self.fault(text):
            return None
        return [float(self._level(text) == one) for one in self.levels[1:]] or [float(text)]

    def _level(self, text: str) -> str:
        return _level(text, is_sex=self.in_headers == "sex")


def demographic(header: str) -> str | None:
    """Tell whether a header means the patient's `sex`, or their `age` in years at the study.

    Examples
    --------
    >>> [demographic(header) for header in ("Gender", "Age (years)", "age at CT", "age at death")]
    ['sex', 'age', 'age', None]
    """
    if headers.matches(header, headers.SEX):
        return "sex"
    event = " ".join(words(header)).partition(" at ")[2]
    is_age = headers.matches(header, headers.AGE) and event in ("", "ct", "scan", "study")
    return "age" if is_age else None


def learn_fact(name: str, column: pd.Series) -> Fact:
    """Describe a fact from its cells in the development patients, or raise `TableError`."""
    if (numbers := measurements(column)) is not None:
        return Fact(name=name, limits=_limits(numbers.dropna().to_numpy(float)))
    levels_of(column)  # Refuses a column of free text.
    # Beside H (hombre) or a code, M need not mean male.
    is_sex = demographic(name) == "sex" and {_level(one, is_sex=True) for one in column} >= _SEXES
    counts = Counter(sorted(_level(text, is_sex=is_sex) for text in column if text))
    levels = tuple(level for level, count in counts.most_common() if count >= MIN_OF_A_CATEGORY)
    if len(levels) < 2:
        raise TableError(
            f"The clinical fact {name!r} hardly differs between the development patients. "
            "Fill in its column, or take it out of the recipe's 'clinical'."
        )
    return Fact(name=name, levels=levels)


def refuse_label(table: pd.DataFrame, header: str, labels: Sequence[int]) -> None:
    """Raise `TableError` if a column is the label in other words, or one of the MMR stains."""
    pairs = [(level_key(a), b) for a, b in zip(table[header], labels, strict=True) if a]
    levels = Counter(level for level, _ in pairs)
    decides = len({*pairs}) == len(levels) and len({label for _, label in pairs}) == 2
    # Where few patients share each value, any column would seem to decide the label.
    is_copy = decides and len(pairs) >= _MIN_TO_JUDGE_A_COLUMN * len(levels)
    if is_copy or header in ihc_columns(table.columns):
        raise TableError(
            f"{header!r} is a result of the tissue test, or tells every patient's label, so it "
            "cannot be a clinical fact. Take it out of the recipe's 'clinical'."
        )


def missing_facts(facts: Sequence[Fact], cells: Mapping[str, str]) -> list[str]:
    """Say what is wrong with each fact that a patient's cells, by name, do not give."""
    return [f"{one.name} {why}" for one in facts if (why := one.fault(cells.get(one.name, "")))]


def clinical_row(facts: Sequence[Fact], cells: Mapping[str, str]) -> list[float] | None:
    """Return a patient's row, or None if any fact is missing or there are none."""
    values = [fact.values(cells.get(fact.name, "")) for fact in facts]
    return [one for own in values for one in own or ()] if facts and all(values) else None


def _level(text: str, *, is_sex: bool) -> str:
    return re.sub(r"^(\d+)[.,]0+$", r"\1", level_key(usual_sex(text) if is_sex else text))


def _limits(values: np.ndarray) -> tuple[float, float]:
    """Widen the central 98% by half its width each way, on a log scale unless it has negatives.

    Examples
    --------
    >>> _limits(np.array([-1, 40, 60, 90, 999]))
    (26.7, 135.0)
    """
    low, high = (
        np.quantile(values, 0.01, method="higher"),
        np.quantile(values, 0.99, method="lower"),
    )
    if low == high:
        low, high = values.min(), values.max()
    if low < 0:
        low, high = low - (high - low) / 2, high + (high - low) / 2
    elif high >= _MAX_RATIO * low:
        low, high = 0, high * math.sqrt(_MAX_RATIO)
    else:
        low, high = low / math.sqrt(high / low), high * math.sqrt(high / low)
    digits = 3 + max(0, math.ceil(math.log10(abs(high) / (high - low) + 1e-9)) - 1)
    return float(f"{low:.{digits}g}"), float(f"{high:.{digits}g}")
