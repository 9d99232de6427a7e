"""The rules by which one series of a study is chosen.

A rule that makes a series unusable goes in `drop_unusable`. A rule that prefers one usable series
to another goes in `rank`, at its place in the order. A setting for it goes in `SelectionRules`.
"""

import math
import re
from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, field_validator

from mmrnet.codes import Caution, Message
from mmrnet.dicom.reading.hounsfield import looks_like_hu
from mmrnet.dicom.reading.image_kind import ROUTINE_KEV, image_kind, why_not_routine
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.selection.phase_choice import (
    by_acquisition_order,
    choose_phase,
    same_acquisition,
    sampled_slices,
)
from mmrnet.dicom.selection.region import SMALL_FIELD_MM, Region, outside_region

# GE and generic names; Siemens; Canon; Philips; United Imaging.
_SHARP_KERNEL = re.compile(
    r"lung|bone|edge|sharp|^[BHUI][a-z]?[5-9]\d|^FC(3[01]|5\d|8\d)|^(Y[A-F]|[DEL])$", re.IGNORECASE
)
_WHOLE_TRUNK_MM = 320
SHORT_STRETCH_MM = 80


class SelectionRules(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """How one series is chosen from a study.

    Attributes
    ----------
    region
        The part of the body to prefer, where a study has a series for each.
    phase
        The contrast phase to prefer. With "any", the phase plays no part.
    thickness_mm
        Among reconstructions of one scan, the one nearest to this thickness is taken.
    description_include, description_exclude
        A series is considered only if its description holds one of the first texts, where any
        are given, and none of the second. Case is ignored.
    """

    region: Literal[Region, "any"] = "abdomen"
    phase: Literal["portal venous", "arterial", "delayed", "unenhanced", "any"] = "portal venous"
    thickness_mm: PositiveFloat = 1.5
    description_include: tuple[str, ...] = ()
    description_exclude: tuple[str, ...] = ()

    @field_validator("description_include", "description_exclude", mode="before")
    @classmethod
    def _one_or_many(cls, texts: object) -> object:
        return (texts,) if isinstance(texts, str | int | float) else texts


DEFAULT_RULES = SelectionRules()


class Candidates:
    """The series that may still be chosen, and the reason why each of the others was dropped."""

    def __init__(self, study: Study) -> None:
        self.left = list(study.series)
        self.assessed = {series.id: series for series in study.series}
        self.passed_over: dict[str, str] = {}
        self.reasons: list[str] = []
        self.warnings = list(study.warnings)

    def warn(self, code: Caution, text: str) -> None:
        self.warnings.append(Message(code, text))

    def require(self, rejection_reason: Callable[[Series], str | None]) -> None:
        """Drop each series for which `rejection_reason` returns a reason."""
        self.passed_over |= {one.id: why for one in self.left if (why := rejection_reason(one))}
        self.left = [one for one in self.left if one.id not in self.passed_over]

    def prefer(self, test: Callable[[Series], bool], reason: str, otherwise: str) -> None:
        """Drop the series that fail the test, unless all do.

        `reason` is said of the series that stay, and `otherwise` is formatted with each other one.
        """
        if 0 < sum(map(test, self.left)) < len(self.left):
            self.reasons.append(reason)
            self.require(lambda one: None if test(one) else otherwise.format(one))


def drop_unusable(candidates: Candidates, rules: SelectionRules, *, is_named: bool) -> None:
    """Drop the series that cannot be read. `is_named` says that the user asked for one by name.

    A damaged series stays, so that the study is refused if that series turns out to be the best.
    """
    candidates.require(lambda one: None if one.damaged else one.problem)
    if not is_named:
        candidates.require(lambda one: _excluded(one, rules) if one.frames else None)
    wholes = {part.id: one.id for one in candidates.left for part in one.parts}
    candidates.require(lambda one: f"it is part of {wholes[one.id]}" if one.id in wholes else None)
    if not is_named or not all(_other_kind(one, rules) for one in candidates.left):
        candidates.require(lambda one: _other_kind(one, rules))
    candidates.require(_other_units)


def rank(candidates: Candidates, rules: SelectionRules) -> None:
    """Apply the preferences in order, until one series is left."""
    candidates.prefer(
        lambda s: s.damaged or s.slices > 2, "it is a stack of slices", "it has {.slices} slice(s)"
    )
    candidates.prefer(lambda s: s.plane == "axial", "it is axial", "it is {.plane}")
    longest = max(one.coverage_mm for one in candidates.left)
    candidates.prefer(
        lambda s: s.damaged or s.coverage_mm >= min(longest / 4, SHORT_STRETCH_MM),
        "it is more than a short stretch",
        "it covers only {.coverage_mm:.0f} mm",
    )
    if rules.region != "any" and len(candidates.left) > 1:
        others = outside_region(candidates.left, rules.region)
        candidates.prefer(
            lambda s: s.id not in others,
            f"it is the likeliest to show the {rules.region}",
            f"it shows another part of the body than the {rules.region}",
        )
    _prefer_full_field(candidates, SMALL_FIELD_MM)
    undecided = False
    if rules.phase != "any" and len(candidates.left) > 1:
        found = choose_phase(candidates.left, rules.phase)
        candidates.left = found.assessed
        candidates.assessed |= {one.id: one for one in found.assessed}
        leader = next(one for one in found.assessed if one.id in found.kept)
        candidates.prefer(
            lambda s: s.id in found.kept,
            f"its phase is {leader.phase} ({leader.phase_evidence})",
            f"another is nearer to {rules.phase}; its phase is {{0.phase}} ({{0.phase_evidence}})",
        )
        undecided = found.undecided
    candidates.prefer(
        lambda s: not _SHARP_KERNEL.search(s.kernel),
        "it has a soft-tissue kernel",
        "its kernel, {.kernel}, is for lung or bone",
    )
    _prefer_full_field(candidates, _WHOLE_TRUNK_MM)
    candidates.prefer(
        lambda s: s.kind != "one_energy", "it uses both energies", "it has one of two energies"
    )
    candidates.prefer(
        lambda s: s.kind == "conventional", "it is conventional", "it is not conventional"
    )
    nearest = min(abs((one.kev or 0) - ROUTINE_KEV) for one in candidates.left)
    candidates.prefer(
        lambda s: abs((s.kev or 0) - ROUTINE_KEV) == nearest,
        f"its energy is the nearest to {ROUTINE_KEV:g} keV",
        f"another's energy is nearer to {ROUTINE_KEV:g} keV",
    )
    candidates.prefer(lambda s: s.original, "it is original", "it is a derived image")
    is_uncertain = undecided and not all(
        same_acquisition(candidates.left[0], one) for one in candidates.left
    )
    rivals = [one.id for one in candidates.left] if is_uncertain else []
    widest = max(one.coverage_mm for one in candidates.left)
    slack = max(0.05 * widest, *(1.01 * (one.step_mm or 0) for one in candidates.left))
    candidates.prefer(
        lambda s: s.coverage_mm >= widest - slack,
        f"it has the widest coverage ({widest:.0f} mm)",
        f"it covers {{.coverage_mm:.0f}} mm, against {widest:.0f} mm",
    )
    if rivals and rules.phase != "any":
        likely = by_acquisition_order(candidates.left, rules.phase)
        candidates.prefer(
            lambda s: any(s is one for one in likely),
            f"it comes where the {rules.phase} phase usually does",
            f"by its order it is less likely to be {rules.phase}",
        )
        candidates.warn(
            Caution.SERIES_CHOICE,
            f"The phase is uncertain: neither the tags nor the images show which of series "
            f"{', '.join(rivals)} is {rules.phase}. Look at them, and choose one with --series.",
        )

    def thickness_error(one: Series) -> float:
        return abs(math.log((one.thickness_mm or one.step_mm or 1) / rules.thickness_mm))

    least = min(map(thickness_error, candidates.left))
    candidates.prefer(
        lambda s: thickness_error(s) <= least + 0.01,
        f"its thickness is the nearest to {rules.thickness_mm:g} mm",
        f"another's thickness is nearer to {rules.thickness_mm:g} mm",
    )
    candidates.prefer(lambda s: not s.problem, "it is intact", "{.problem}")
    candidates.prefer(
        lambda s: not any(f.layout.lossy or f.image_type[0] == "DERIVED" for f in s.frames),
        "it is as the scanner made it",
        "it is derived or stored with lossy compression",
    )
    first = candidates.left[0]
    candidates.prefer(
        lambda s: s is first,
        "it comes first among equally good series",
        "an equally good series comes first",
    )


def _excluded(series: Series, rules: SelectionRules) -> str | None:
    description = series.description.casefold()
    for text in rules.description_exclude:
        if text.casefold() in description:
            return f"the rules exclude descriptions with {text!r}"
    include = rules.description_include
    if include and not any(text.casefold() in description for text in include):
        return f"the rules ask for a description with {' or '.join(map(repr, include))}"
    return None


def _other_kind(series: Series, rules: SelectionRules) -> str | None:
    """Reject spectral results and projections, unless the rules ask for that kind of image."""
    asked = (series.kind, series.kev) in map(image_kind, rules.description_include)
    return None if asked else why_not_routine(series.kind, series.kev)


def _other_units(series: Series) -> str | None:
    if series.damaged or not any(frame.units_unspecified for frame in series.frames):
        return None
    middle = sampled_slices(series, np.arange(series.slices) == series.slices // 2)
    if all(map(looks_like_hu, middle)):
        return None
    return "its units are unspecified (rescale type 'US'), and its values are not HU"


def _prefer_full_field(candidates: Candidates, enough_mm: float) -> None:
    widest = max(one.field_mm for one in candidates.left)
    candidates.prefer(
        lambda s: s.field_mm >= min(enough_mm, 0.8 * widest),
        "it has a full field of view",
        f"its field of view is only {{.field_mm:.0f}} mm, against {widest:.0f} mm",
    )
