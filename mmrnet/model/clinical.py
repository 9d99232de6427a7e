"""Clinical facts as a view: from a patient's cells to a row of numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from pydantic import BaseModel

from mmrnet.errors import TableError
from mmrnet.stats import levels_of, measurements
from mmrnet.tables import level_key, parse_numbers

CLINICAL = "clinical"
# A category with fewer development patients is not stored, and counts as missing.
MIN_OF_A_CATEGORY = 3


class Fact(BaseModel, frozen=True, extra="forbid"):
    """A measurement, or with `levels` a category, of which the first is the reference."""

    name: str
    levels: tuple[str, ...] = ()

    def cells(self, column: pd.Series) -> list[str]:
        """Return a table's cells, with each number as the whole column shows it to be meant."""
        if self.levels:
            return column.tolist()
        return [
            "" if np.isnan(number) else repr(number) for number in parse_numbers(column).tolist()
        ]

    def values(self, text: str) -> list[float] | None:
        """Return the number, or a 0 or 1 for each further level.

        `text` is one of `cells`. The answer is None if it is blank or of an unknown category.
        """
        if self.levels:
            is_known = level_key(text) in self.levels
            return [float(level_key(text) == one) for one in self.levels[1:]] if is_known else None
        try:
            return [float(text)] if np.isfinite(float(text)) else None
        except ValueError:
            return None


def learn_fact(name: str, column: pd.Series) -> Fact:
    """Describe a fact from its cells in the development patients, or raise `TableError`."""
    if measurements(column) is not None:
        return Fact(name=name)
    levels_of(column)  # Refuses a column of free text.
    counts = Counter(level_key(text) for text in sorted(column) if text)
    levels = tuple(level for level, count in counts.most_common() if count >= MIN_OF_A_CATEGORY)
    if len(levels) < 2:
        raise TableError(
            f"The clinical fact {name!r} hardly differs between the development patients. "
            "Fill in its column, or take it out of the recipe's 'clinical'."
        )
    return Fact(name=name, levels=levels)


def missing_facts(facts: Sequence[Fact], cells: Mapping[str, str]) -> list[str]:
    """Return the names of the facts that a patient's cells, by those names, do not give."""
    return [fact.name for fact in facts if fact.values(cells.get(fact.name, "")) is None]


def clinical_row(facts: Sequence[Fact], cells: Mapping[str, str]) -> list[float] | None:
    """Return a patient's row, or None if any fact is missing or there are none."""
    values = [fact.values(cells.get(fact.name, "")) for fact in facts]
    return [one for own in values for one in own or ()] if facts and all(values) else None
