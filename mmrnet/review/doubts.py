"""Why a study deserves a look before the others."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from mmrnet.codes import Caution
from mmrnet.review.records import Card, Measured
from mmrnet.tables.cohorts.corrections import Review

KINDS = ("Refused", "Mark", "Choice", "Tumour", "Outlier", "Warning")
"""From the gravest down. All but the last make a study doubtful."""

MIN_STUDIES = 8
TUKEY_FENCE = 1.5

Usual = Mapping[str, tuple[float, float, float]]
"""For each measure by name: the lowest usual value, the median, and the highest usual value."""


class Doubt(NamedTuple):
    kind: str
    text: str


def usual_ranges(cards: Iterable[Card]) -> Usual:
    """Return the ranges beyond which a study is an outlier among these.

    A range ends at Tukey's fences, and spans at least half of what the domain gate allows.
    """
    by_name: dict[str, list[Measured]] = defaultdict(list)
    for card in cards:
        for one in card.measures:
            by_name[one.name].append(one)
    ranges = {}
    for name, own in by_name.items():
        if len(own) >= MIN_STUDIES:
            is_ratio, values = own[0].is_ratio, np.array([one.value for one in own])
            scaled = np.log(values.clip(min=1e-9)) if is_ratio else values
            least = (math.log(own[0].reach) if is_ratio else own[0].reach) / 2
            low, middle, high = np.quantile(scaled, [0.25, 0.5, 0.75])
            fence = TUKEY_FENCE * (high - low)
            ends = np.array(
                [min(low - fence, middle - least), middle, max(high + fence, middle + least)]
            )
            ranges[name] = tuple((np.exp(ends) if is_ratio else ends).tolist())
    return ranges


def doubts_about(card: Card, usual: Usual) -> list[Doubt]:
    """Return a study's doubts and warnings, the gravest first."""
    problems = (("Refused", card.problem), ("Mark", card.mark_problem))
    doubts = [Doubt(kind, note.text) for kind, note in problems if note]
    for code, text in card.warnings:
        doubts.append(Doubt("Choice" if code == Caution.SERIES_CHOICE else "Warning", text))
    if card.tumour_doubt:
        doubts.append(Doubt("Tumour", card.tumour_doubt))
    for value, name, unit, *_ in card.measures:
        if name in usual and not usual[name][0] <= value <= usual[name][2]:
            text = f"is {value:.0f}{unit}; the cohort's median is {usual[name][1]:.0f}{unit}."
            doubts.append(Doubt("Outlier", f"{name[0].upper()}{name[1:]} {text}"))
    return sorted(doubts, key=lambda one: KINDS.index(one.kind))


def unsettled(doubts: list[Doubt], review: Review, *, is_ready: bool) -> list[Doubt]:
    """Return the doubts that a person's corrections leave. A card that `is_ready` follows them."""
    if review.point:
        settled = ("Tumour",) if is_ready else ("Tumour", "Mark")
        doubts = [one for one in doubts if one.kind not in settled]
    if review.series:
        doubts = [Doubt("Warning", one.text) if one.kind == "Choice" else one for one in doubts]
    if review.is_outdated:
        text = "A click was set aside, because the table has had another mark since."
        doubts = [*doubts, Doubt("Warning", text)]
    return sorted(doubts, key=lambda one: KINDS.index(one.kind))
