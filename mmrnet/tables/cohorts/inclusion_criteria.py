"""Inclusion criteria: conditions on a column, and a window of days before a date."""

import datetime
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.exclusions import Kind, Rejection
from mmrnet.tables.cohorts.labels import value_key
from mmrnet.tables.values import parse_dates, parse_numbers, parse_ranges

_CONDITION = re.compile(r"(.+?)(<=|>=|!=|==?|<|>)(.*)")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    """A test of one column.

    Examples
    --------
    >>> Condition.parse("age >= 18").holds(pd.Series(["17", "18", ""]))
    [False, True, False]
    >>> Condition.parse("stage=II|III").holds(pd.Series(["ii", "IV", ""]))
    [True, False, False]
    >>> Condition.parse("CEA>100").holds(pd.Series(["<0.5", "100", ">100"]))
    [False, False, True]
    """

    column: str
    relation: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read COLUMN=VALUE, or the same with !=, <, <=, > or >=; else raise `ValueError`."""
        found = _CONDITION.fullmatch(text.strip())
        if not found:
            raise ValueError(f"{text!r} is not COLUMN=VALUE, or the same with !=, <, <=, > or >=.")
        column, relation, value = (part.strip().strip("'\"") for part in found.groups())
        condition = cls(column, relation.replace("==", "="), value)
        if relation in _ORDERS:
            condition._bound()
        return condition

    def __str__(self) -> str:
        return f"{self.column}{self.relation}{self.value}"

    def holds(self, cells: pd.Series) -> list[bool]:
        """Test each cell. A blank one is neither less nor greater, and differs from any value."""
        return list(map(all, self._at_each_end(cells)))

    def rejections(self, cells: pd.Series) -> dict[int, Rejection]:
        """Return a rejection under the index of each cell that fails."""
        found = {}
        for (row, cell), ends in zip(cells.items(), self._at_each_end(cells), strict=True):
            if not all(ends):
                verb = "may or may" if any(ends) else "does"
                reason = f"{cell or 'a blank'!r} {verb} not meet {self}"
                found[row] = Rejection(Kind.FILTERED, reason)
        return found

    def _at_each_end(self, cells: pd.Series) -> list[list[bool]]:
        """Compare the least and the most that each cell, such as `>100`, can mean."""
        if self.relation not in _ORDERS:
            wanted = set(map(value_key, self.value.split("|")))
            return [[(value_key(cell) in wanted) == (self.relation == "=")] for cell in cells]
        bound, compare = self._bound(), _ORDERS[self.relation]
        ends = parse_ranges(cells) if isinstance(bound, float) else [parse_dates(cells)]
        return [
            [pd.notna(one) and compare(one, bound) for one in own]
            for own in zip(*(end.tolist() for end in ends), strict=True)
        ]

    def _bound(self) -> float | datetime.date:
        for parse in (parse_dates, parse_numbers):
            try:
                (bound,) = parse([self.value]).tolist()
            except TableError:
                continue
            if pd.notna(bound):
                return bound
        raise ValueError(f"{str(self)!r} needs a number or a date (YYYY-MM-DD) to compare with.")


def window_rejection(
    date: datetime.date | None, events: Sequence[datetime.date], name: str, days: int | None
) -> Rejection | None:
    """Reject `date` unless it is on the day of one of the events, or at most `days` before it."""
    if not date or not events:
        lacking = f"{name!r} is blank" if date else "the images have no date"
        return Rejection(Kind.NO_DATE, f"{lacking}, so the date window cannot be checked")
    gaps = [(event - date).days for event in events]
    if any(gap >= 0 and (days is None or gap <= days) for gap in gaps):
        return None
    gap = min(gaps, key=abs)
    side = "before" if gap > 0 else "after"
    return Rejection(Kind.OUTSIDE_WINDOW, f"taken on {date}, {abs(gap)} day(s) {side} {name!r}")
