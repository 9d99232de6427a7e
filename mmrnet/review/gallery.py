"""Each study's present state, and the gallery's lists of them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mmrnet.review.doubts import KINDS, Doubt, Usual, doubts_about, unsettled, usual_ranges
from mmrnet.review.preparation import Preparation
from mmrnet.review.records import Card, Request, Setup, Work, request_for
from mmrnet.review.roster import Entry, Roster
from mmrnet.review.store import Stored
from mmrnet.tables.cohorts.corrections import Corrections, Review

_NO_DOUBT = len(KINDS)


@dataclass(frozen=True, kw_only=True, slots=True)
class State:
    """A study with its corrections. Until it `is_ready`, `card` is an earlier one, or empty."""

    number: int
    entry: Entry
    review: Review
    request: Request
    is_ready: bool
    stored: Stored | None
    card: Card
    doubts: Sequence[Doubt]

    @property
    def gravity(self) -> int:
        return KINDS.index(self.doubts[0].kind) if self.doubts else _NO_DOUBT

    @property
    def outcome(self) -> str:
        return self.entry.score.outcome if self.entry.score else ""

    def matches(self, search: str) -> bool:
        own = (self.entry.id, self.entry.site, self.card.source, *self.card.facts)
        doubts = (text for doubt in self.doubts for text in doubt)
        text = " ".join([*own, *doubts, self.review.exclusion]).casefold()
        return all(word in text for word in search.casefold().split())

    def to_dict(self) -> dict[str, Any]:
        """Return all that the browser is told for a card."""
        entry, review, card = self.entry, self.review, self.card
        clicked = "accepted" if review.is_proposal else "clicked"
        last = review.standing[-1] if review.standing else None
        return {
            "number": self.number,
            "id": entry.id,
            "site": entry.site,
            "part": entry.part,
            "isReady": self.is_ready,
            "picture": picture_address(self.stored, card.picture),
            "source": card.source,
            "facts": card.facts,
            "tumour": clicked if review.point else card.tumour,
            "doubts": self.doubts,
            "isChecked": review.is_checked,
            "isSeriesChosen": bool(review.series),
            "exclusion": review.exclusion,
            "last": last
            and {"action": last.action, "who": last.who, "time": last.time.isoformat()},
            "score": entry.score and asdict(entry.score),
            "levels": entry.levels,
        }


FILTERS: dict[str, Callable[[State], object]] = {
    "All": lambda one: True,
    "Not yet checked": lambda one: not one.review.is_checked,
    "Doubtful": lambda one: one.gravity < KINDS.index("Warning"),
    "Refused": lambda one: one.card.problem,
    "With warnings": lambda one: one.card.warnings,
    "Tumour not marked": lambda one: (
        one.card.tumour in ("proposal", "none") and not one.review.point
    ),
    "Checked": lambda one: one.review.is_checked,
    "Corrected": lambda one: one.review.series or one.review.point,
    "Excluded": lambda one: one.review.exclusion,
}
RUN_FILTERS: dict[str, Callable[[State], object]] = {
    "Wrong calls": lambda one: one.outcome.startswith("False"),
    "False negatives": lambda one: one.outcome == "False negative",
    "False positives": lambda one: one.outcome == "False positive",
    "No call": lambda one: one.outcome == "No call",
}


def _by_error(state: State) -> tuple[int, float]:
    score = state.entry.score
    if score is None or score.error is None:
        return 2 if state.outcome == "No call" else 3, 0
    return not state.outcome.startswith("False"), -score.error


ORDERS: dict[str, Callable[[State], Any]] = {
    "Doubtful first": lambda one: (one.review.is_checked, one.gravity),
    "By id": lambda one: one.number,
}
RUN_ORDERS: dict[str, Callable[[State], Any]] = {"Worst error first": _by_error}


def picture_address(stored: Stored | None, name: str) -> str:
    return f"pictures/{stored.key}/{name}" if stored and name else ""


class Gallery:
    """Puts together the roster, the corrections as they are on disk, and the prepared cards."""

    def __init__(self, roster: Roster, setup: Setup, preparation: Preparation) -> None:
        self.roster, self.setup, self.preparation = roster, setup, preparation
        self.corrections = Corrections(roster.table)
        self.filters = FILTERS | (RUN_FILTERS if roster.run else {})
        self.orders = (RUN_ORDERS if roster.run else {}) | ORDERS
        self._requests: dict[tuple[int, str, str], Request] = {}
        self._cards: dict[int, tuple[Stored | None, Card]] = {}
        self._usual: Usual = {}

    def states(self, numbers: Sequence[int] | None = None) -> list[State]:
        """Return the states of some studies, or of all."""
        entries = self.roster.entries
        chosen = range(len(entries)) if numbers is None else numbers
        reviews = self.corrections.of_each(entries[number].row.name for number in chosen)
        requests = [self._request(*pair) for pair in zip(chosen, reviews, strict=True)]
        ready = list(map(self.preparation.card, requests))
        self._cards |= {number: one for number, one in zip(chosen, ready, strict=True) if one}
        if numbers is None:
            self._usual = usual_ranges(card for _, card in list(self._cards.values()))
        states, empty = [], (None, Card())
        for number, review, request, own in zip(chosen, reviews, requests, ready, strict=True):
            stored, card = self._cards.get(number, empty)
            doubts = unsettled(doubts_about(card, self._usual), review, is_ready=bool(own))
            states.append(
                State(
                    number=number,
                    entry=entries[number],
                    review=review,
                    request=request,
                    is_ready=bool(own),
                    stored=stored,
                    card=card,
                    doubts=doubts,
                )
            )
        return states

    def listing(self, show: str, order: str, search: str, level: Sequence[str]) -> dict[str, Any]:
        """Return the numbers of the studies to show, in order, and counts of the whole cohort.

        `level` is a subgroup's name and value, or empty.
        """
        states = self.states()
        chosen = [
            one
            for one in filter(self.filters[show], states)
            if (not search or one.matches(search))
            and (not level or one.entry.levels.get(level[0]) == level[1])
        ]
        return {
            "numbers": [one.number for one in sorted(chosen, key=self.orders[order])],
            "counts": {name: len(list(filter(own, states))) for name, own in self.filters.items()},
            "ready": sum(one.is_ready for one in states),
        }

    def cards(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """Return the cards that are on the screen, and have any missing ones prepared first."""
        states = self.states(numbers)
        self.preparation.want("shown", [Work("card", one.request) for one in states])
        return [one.to_dict() for one in states]

    def _request(self, number: int, review: Review) -> Request:
        slot = number, review.series, review.point
        if slot not in self._requests:
            row = self.roster.entries[number].row
            self._requests[slot] = request_for(
                row.path, review.applied_to(row.cells), self.setup.key
            )
        return self._requests[slot]
