"""Choose the one series of a study to read, and say why."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, field_validator

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.reading.hounsfield import is_plainly_hu
from mmrnet.dicom.reading.image_kind import ROUTINE_KEV, image_kind, unsuitable
from mmrnet.dicom.reading.pixels import EXPORT_AGAIN
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.selection.completeness import shortfall
from mmrnet.dicom.selection.phase_choice import (
    by_order,
    choose_phase,
    same_acquisition,
    sampled_slices,
)
from mmrnet.dicom.selection.region import (
    SMALL_FIELD_MM,
    Region,
    cuts_off_trunk,
    elsewhere,
    named_regions,
)
from mmrnet.errors import ImageError, IncompleteError

# GE and generic names; Siemens; Canon; Philips; United Imaging.
_SHARP_KERNEL = re.compile(
    r"lung|bone|edge|sharp|^[BHUI][a-z]?[5-9]\d|^FC(3[01]|5\d|8\d)|^(Y[A-F]|[DEL])$", re.IGNORECASE
)
CROPPED = "cropped"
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


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The chosen series and the reasons for it.

    Attributes
    ----------
    passed_over
        For the id of every other series, why it was not taken.
    assessed
        Every series of the study, with any evidence of phase that choosing brought to light.
    """

    series: Series
    reasons: tuple[str, ...]
    warnings: tuple[Message, ...]
    passed_over: dict[str, str]
    assessed: tuple[Series, ...]


class _Contest:
    """The series still in the running, and the record of why the others left."""

    def __init__(self, study: Study) -> None:
        self.left = list(study.series)
        self.assessed = {series.id: series for series in study.series}
        self.passed_over: dict[str, str] = {}
        self.reasons: list[str] = []
        self.warnings = list(study.warnings)

    def warn(self, code: Caution, text: str) -> None:
        self.warnings.append(Message(code, text))

    def require(self, objection: Callable[[Series], str | None]) -> None:
        self.passed_over |= {one.id: why for one in self.left if (why := objection(one))}
        self.left = [one for one in self.left if one.id not in self.passed_over]

    def prefer(self, test: Callable[[Series], bool], reason: str, otherwise: str) -> None:
        """Drop those that fail the test, unless all do."""
        if 0 < sum(map(test, self.left)) < len(self.left):
            self.reasons.append(reason)
            self.require(lambda one: None if test(one) else otherwise.format(one))


def choose_series(
    study: Study, rules: SelectionRules = DEFAULT_RULES, *, series: str | None = None
) -> Choice:
    """Choose by the rules: routine slices, axial, region, phase, kernel, original, coverage.

    Parameters
    ----------
    series
        The id or UID of a series to take instead. One that names several passes leaves the
        rules to choose among them. "cropped", or "4:cropped", says that the series was cut
        short on purpose.

    Raises
    ------
    ImageError
        If the study holds no readable CT, or if the best series is damaged.
    IncompleteError
        If only a part of the best series is there.
    """
    name, _, mark = str(series).rpartition(":")
    is_cropped = mark.strip().lower() == CROPPED
    series = (name.strip() or None) if is_cropped else series
    contest = _Contest(study)
    if series is not None:
        _keep_named(contest, study, str(series))
    asked = contest.left
    contest.require(lambda one: None if one.damaged else one.problem)
    if series is None:
        contest.require(lambda one: _excluded(one, rules) if one.frames else None)
    wholes = {part.id: one.id for one in contest.left for part in one.parts}
    contest.require(lambda one: f"it is part of {wholes[one.id]}" if one.id in wholes else None)
    if series is None or not all(_other_kind(one, rules) for one in contest.left):
        contest.require(lambda one: _other_kind(one, rules))
    contest.require(_other_units)
    if not contest.left:
        raise _nothing_usable(study, asked, contest.passed_over)
    partial = {
        one.id: why for one in contest.left if (why := shortfall(one, study.series, rules.region))
    }
    if not is_cropped:
        contest.left = [
            one.with_damage(Message(Reason.INCOMPLETE, partial[one.id]))
            if one.id in partial
            else one
            for one in contest.left
        ]
    candidates = contest.left
    _rank(contest, rules)
    best = contest.left[0]
    if series is None and (stub := _stub_of_wanted_phase(best, candidates, contest, rules)):
        best = stub
    missing = f"Series {best.id} is incomplete: {best.problem}."
    if best.id in partial and not is_cropped:
        raise IncompleteError(
            f"Series {best.id} of {study} is incomplete: {best.problem}. Export or send the whole "
            f"study again. If it was cropped on purpose, say so with --series {best.id}:{CROPPED}.",
            missing,
        )
    if best.id in partial:
        contest.warn(
            Caution.MAY_BE_INCOMPLETE,
            f"Series {best.id} is cropped on purpose: {partial[best.id]}.",
        )
    if best.problem:
        intact = [one.id for one in study.series if not one.problem and one.slices > 2]
        other = f", or choose another with --series ({', '.join(intact[:8])})" if intact else ""
        message = f"Series {best.id} of {study} is refused: {best.problem}. {EXPORT_AGAIN}{other}."
        if best.incomplete:
            raise IncompleteError(message, missing)
        raise ImageError(message, Reason(best.problem.code))
    if series is None and rules.region == "abdomen" and cuts_off_trunk(best):
        raise ImageError(
            f"Series {best.id} of {study} is a small field of {best.field_mm:.0f} mm that cuts off "
            f"both sides of the body. Give the full field, or read it with --series {best.id}.",
            Reason.NO_USABLE_SERIES,
        )
    if objection := unsuitable(best.kind, best.kev):
        contest.warn(
            Caution.PIXEL_VALUES, f"Series {best.id} is read as asked, though {objection}."
        )
    elif best.kev:
        contest.warn(
            Caution.PIXEL_VALUES,
            f"Series {best.id} is monoenergetic, at {best.kev:g} keV, and stands in for "
            "conventional slices.",
        )
    if best.plane != "axial":
        contest.warn(Caution.SERIES_CHOICE, f"Series {best.id} is {best.plane}, not axial.")
    if not best.original:
        contest.warn(
            Caution.SERIES_CHOICE, f"Series {best.id} is derived from other images, not original."
        )
    is_other_phase = best.phase not in (rules.phase, "enhanced", "unknown")
    if series is None and is_other_phase and rules.phase != "any":
        contest.warn(
            Caution.SERIES_CHOICE, f"No {rules.phase} series was found; this one is {best.phase}."
        )
    return Choice(
        series=best,
        reasons=tuple(contest.reasons) or ("it is the only usable CT series",),
        warnings=(*contest.warnings, *best.notes),
        passed_over=contest.passed_over,
        assessed=tuple(contest.assessed.values()),
    )


def _stub_of_wanted_phase(
    best: Series, candidates: list[Series], contest: _Contest, rules: SelectionRules
) -> Series | None:
    """Return the beginnings of a series in the wanted phase, if another phase won over it."""
    if rules.phase == "any" or best.phase == rules.phase:
        return None
    is_stand_in = best.phase not in ("enhanced", "unknown")
    for one in candidates:
        phase = contest.assessed[one.id].phase
        if one.plane != "axial" or one.id == best.id:
            continue
        if rules.region not in (named_regions(one) or {rules.region}) | {"any"}:
            continue
        may_be_wanted = phase == rules.phase or (
            phase in ("enhanced", "unknown") and one.slices > 2
        )
        if one.incomplete and is_stand_in and may_be_wanted:
            return one
        is_stub = one.coverage_mm < min(best.coverage_mm / 4, SHORT_STRETCH_MM)
        if is_stub and is_stand_in and phase == rules.phase:
            problem = f"it is {phase}, and covers only {one.coverage_mm:.0f} mm"
            return one.with_damage(Message(Reason.INCOMPLETE, problem))
    return None


def _keep_named(contest: _Contest, study: Study, name: str) -> None:
    named = {one.id for one in study.series if name in (one.id, one.uid, one.id.split(".")[0])}
    if not name or not named:
        listed = ", ".join(one.id for one in study.series)
        raise ImageError(
            f"There is no series {name!r} in {study}. Choose one of {listed}.", Reason.NOT_FOUND
        )
    contest.require(lambda one: None if one.id in named else "another series was asked for")
    contest.reasons.append("it was asked for")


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
    """Object to spectral results and projections, unless the rules ask for that very kind."""
    asked = (series.kind, series.kev) in map(image_kind, rules.description_include)
    return None if asked else unsuitable(series.kind, series.kev)


def _other_units(series: Series) -> str | None:
    if series.damaged or not any(frame.units_in_doubt for frame in series.frames):
        return None
    middle = sampled_slices(series, np.arange(series.slices) == series.slices // 2)
    if all(map(is_plainly_hu, middle)):
        return None
    return "its units are unspecified (rescale type 'US'), and its values are not HU"


def _nothing_usable(study: Study, asked: list[Series], passed_over: dict[str, str]) -> ImageError:
    if not any(one.modality == "CT" for one in study.series):
        kinds = ", ".join(sorted({one.modality or "unnamed" for one in study.series}))
        kinds = kinds.replace("PT", "PET (PT)") if "PT" in kinds.split(", ") else kinds
        return ImageError(
            f"There is no CT in {study}, only {kinds}. Give a CT study.", Reason.NOT_CT
        )
    ct = [one for one in study.series if one.modality == "CT"]
    shown = ct if len(asked) == len(study.series) else asked
    shown.sort(key=lambda one: not one.frames)
    found = "; ".join(f"series {one.id}: {passed_over[one.id]}" for one in shown[:4])
    more = f"; and {len(shown) - 4} more" if len(shown) > 4 else ""
    remedy = "Give a stack of CT slices in HU."
    if any(unsuitable(one.kind, one.kev) and not one.problem for one in shown):
        remedy = "Give the conventional slices, or name a series with --series to read it anyway."
    codes = {one.problem.code if one.problem else Reason.NO_USABLE_SERIES for one in shown}
    code = Reason(codes.pop()) if len(codes) == 1 else Reason.NO_USABLE_SERIES
    return ImageError(f"No series of {study} can be read ({found}{more}). {remedy}", code)


def _prefer_full_field(contest: _Contest, enough_mm: float) -> None:
    widest = max(one.field_mm for one in contest.left)
    contest.prefer(
        lambda s: s.field_mm >= min(enough_mm, 0.8 * widest),
        "it has a full field of view",
        f"its field of view is only {{.field_mm:.0f}} mm, against {widest:.0f} mm",
    )


def _rank(contest: _Contest, rules: SelectionRules) -> None:
    """Narrow the contest down to one series."""
    contest.prefer(
        lambda s: s.damaged or s.slices > 2, "it is a stack of slices", "it has {.slices} slice(s)"
    )
    contest.prefer(lambda s: s.plane == "axial", "it is axial", "it is {.plane}")
    longest = max(one.coverage_mm for one in contest.left)
    contest.prefer(
        lambda s: s.damaged or s.coverage_mm >= min(longest / 4, SHORT_STRETCH_MM),
        "it is more than a short stretch",
        "it covers only {.coverage_mm:.0f} mm",
    )
    if rules.region != "any" and len(contest.left) > 1:
        others = elsewhere(contest.left, rules.region)
        contest.prefer(
            lambda s: s.id not in others,
            f"it is the likeliest to show the {rules.region}",
            f"it shows another part of the body than the {rules.region}",
        )
    _prefer_full_field(contest, SMALL_FIELD_MM)
    undecided = False
    if rules.phase != "any" and len(contest.left) > 1:
        found = choose_phase(contest.left, rules.phase)
        contest.left = found.assessed
        contest.assessed |= {one.id: one for one in found.assessed}
        leader = next(one for one in found.assessed if one.id in found.kept)
        contest.prefer(
            lambda s: s.id in found.kept,
            f"its phase is {leader.phase} ({leader.phase_evidence})",
            f"another is nearer to {rules.phase}; its phase is {{0.phase}} ({{0.phase_evidence}})",
        )
        undecided = found.undecided
    contest.prefer(
        lambda s: not _SHARP_KERNEL.search(s.kernel),
        "it has a soft-tissue kernel",
        "its kernel, {.kernel}, is for lung or bone",
    )
    _prefer_full_field(contest, _WHOLE_TRUNK_MM)
    contest.prefer(
        lambda s: s.kind != "one_energy", "it uses both energies", "it has one of two energies"
    )
    contest.prefer(
        lambda s: s.kind == "conventional", "it is conventional", "it is not conventional"
    )
    nearest = min(abs((one.kev or 0) - ROUTINE_KEV) for one in contest.left)
    contest.prefer(
        lambda s: abs((s.kev or 0) - ROUTINE_KEV) == nearest,
        f"its energy is the nearest to {ROUTINE_KEV:g} keV",
        f"another's energy is nearer to {ROUTINE_KEV:g} keV",
    )
    contest.prefer(lambda s: s.original, "it is original", "it is a derived image")
    toss_up = undecided and not all(same_acquisition(contest.left[0], one) for one in contest.left)
    rivals = [one.id for one in contest.left] if toss_up else []
    widest = max(one.coverage_mm for one in contest.left)
    slack = max(0.05 * widest, *(1.01 * (one.step_mm or 0) for one in contest.left))
    contest.prefer(
        lambda s: s.coverage_mm >= widest - slack,
        f"it has the widest coverage ({widest:.0f} mm)",
        f"it covers {{.coverage_mm:.0f}} mm, against {widest:.0f} mm",
    )
    if rivals and rules.phase != "any":
        likely = by_order(contest.left, rules.phase)
        contest.prefer(
            lambda s: any(s is one for one in likely),
            f"it comes where the {rules.phase} phase usually does",
            f"by its order it is less likely to be {rules.phase}",
        )
        contest.warn(
            Caution.SERIES_CHOICE,
            f"The phase is a toss-up: neither tags nor images tell which of series "
            f"{', '.join(rivals)} is {rules.phase}. Check, and choose with --series.",
        )

    def misfit(one: Series) -> float:
        return abs(math.log((one.thickness_mm or one.step_mm or 1) / rules.thickness_mm))

    least = min(map(misfit, contest.left))
    contest.prefer(
        lambda s: misfit(s) <= least + 0.01,
        f"its thickness is the nearest to {rules.thickness_mm:g} mm",
        f"another's thickness is nearer to {rules.thickness_mm:g} mm",
    )
    contest.prefer(lambda s: not s.problem, "it is intact", "{.problem}")
    contest.prefer(
        lambda s: not any(f.layout.lossy or f.image_type[0] == "DERIVED" for f in s.frames),
        "it is as the scanner made it",
        "it is derived or stored with lossy compression",
    )
    first = contest.left[0]
    contest.prefer(lambda s: s is first, "it is the first of equals", "an equal series comes first")
