"""Apply the selection rules to a study, and refuse or warn about the series that they choose."""

from dataclasses import dataclass

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.reading.image_kind import why_not_routine
from mmrnet.dicom.reading.phase_tags import UNDECIDED_PHASES
from mmrnet.dicom.reading.pixels import EXPORT_AGAIN
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.selection.completeness import missing_part
from mmrnet.dicom.selection.region import cuts_off_trunk, named_regions
from mmrnet.dicom.selection.rules import (
    DEFAULT_RULES,
    SHORT_STRETCH_MM,
    Candidates,
    SelectionRules,
    drop_unusable,
    rank,
)
from mmrnet.errors import ImageError, IncompleteError

CROPPED = "cropped"


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The chosen series and the reasons for it.

    Attributes
    ----------
    passed_over
        For the id of every other series, why it was not taken.
    assessed
        Every series of the study, with any evidence of its phase that was found while choosing.
    """

    series: Series
    reasons: tuple[str, ...]
    warnings: tuple[Message, ...]
    passed_over: dict[str, str]
    assessed: tuple[Series, ...]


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
    candidates = Candidates(study)
    if series is not None:
        _keep_named(candidates, study, str(series))
    asked = candidates.left
    drop_unusable(candidates, rules, is_named=series is not None)
    if not candidates.left:
        raise _nothing_usable(study, asked, candidates.passed_over)
    partial = {
        one.id: why
        for one in candidates.left
        if (why := missing_part(one, study.series, rules.region))
    }
    if not is_cropped:
        candidates.left = [
            one.with_damage(Message(Reason.INCOMPLETE, partial[one.id]))
            if one.id in partial
            else one
            for one in candidates.left
        ]
    usable = candidates.left
    rank(candidates, rules)
    best = candidates.left[0]
    if series is None and (wanted := _incomplete_wanted_phase(best, usable, candidates, rules)):
        best = wanted
    missing = f"Series {best.id} is incomplete: {best.problem}."
    if best.id in partial and not is_cropped:
        raise IncompleteError(
            f"Series {best.id} of {study} is incomplete: {best.problem}. Export or send the whole "
            f"study again. If it was cropped on purpose, say so with --series {best.id}:{CROPPED}.",
            missing,
        )
    if best.id in partial:
        candidates.warn(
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
    _warn_if_unusual(candidates, best, rules.phase if series is None else "any")
    return Choice(
        series=best,
        reasons=tuple(candidates.reasons) or ("it is the only usable CT series",),
        warnings=(*candidates.warnings, *best.notes),
        passed_over=candidates.passed_over,
        assessed=tuple(candidates.assessed.values()),
    )


def _warn_if_unusual(candidates: Candidates, best: Series, wanted: str) -> None:
    if rejection_reason := why_not_routine(best.kind, best.kev):
        candidates.warn(
            Caution.PIXEL_VALUES, f"Series {best.id} is read as asked, though {rejection_reason}."
        )
    elif best.kev:
        candidates.warn(
            Caution.PIXEL_VALUES,
            f"Series {best.id} is monoenergetic, at {best.kev:g} keV, and stands in for "
            "conventional slices.",
        )
    if best.plane != "axial":
        candidates.warn(Caution.SERIES_CHOICE, f"Series {best.id} is {best.plane}, not axial.")
    if not best.original:
        candidates.warn(
            Caution.SERIES_CHOICE, f"Series {best.id} is derived from other images, not original."
        )
    if wanted != "any" and best.phase not in (wanted, *UNDECIDED_PHASES):
        text = f"No {wanted} series was found; this one is {best.phase}."
        candidates.warn(Caution.SERIES_CHOICE, text)


def _incomplete_wanted_phase(
    best: Series, usable: list[Series], candidates: Candidates, rules: SelectionRules
) -> Series | None:
    """Return an incomplete series in the wanted phase, if another phase was preferred to it."""
    if rules.phase == "any" or best.phase == rules.phase:
        return None
    is_substitute = best.phase not in UNDECIDED_PHASES
    for one in usable:
        phase = candidates.assessed[one.id].phase
        if one.plane != "axial" or one.id == best.id:
            continue
        if rules.region not in (named_regions(one) or {rules.region}) | {"any"}:
            continue
        may_be_wanted = phase == rules.phase or (phase in UNDECIDED_PHASES and one.slices > 2)
        if one.incomplete and is_substitute and may_be_wanted:
            return one
        is_short = one.coverage_mm < min(best.coverage_mm / 4, SHORT_STRETCH_MM)
        if is_short and is_substitute and phase == rules.phase:
            problem = f"it is {phase}, and covers only {one.coverage_mm:.0f} mm"
            return one.with_damage(Message(Reason.INCOMPLETE, problem))
    return None


def _keep_named(candidates: Candidates, study: Study, name: str) -> None:
    named = {one.id for one in study.series if name in (one.id, one.uid, one.id.split(".")[0])}
    if not name or not named:
        listed = ", ".join(one.id for one in study.series)
        raise ImageError(
            f"There is no series {name!r} in {study}. Choose one of {listed}.", Reason.NOT_FOUND
        )
    candidates.require(lambda one: None if one.id in named else "another series was asked for")
    candidates.reasons.append("it was asked for")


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
    if any(why_not_routine(one.kind, one.kev) and not one.problem for one in shown):
        remedy = "Give the conventional slices, or name a series with --series to read it anyway."
    codes = {one.problem.code if one.problem else Reason.NO_USABLE_SERIES for one in shown}
    code = Reason(codes.pop()) if len(codes) == 1 else Reason.NO_USABLE_SERIES
    return ImageError(f"No series of {study} can be read ({found}{more}). {remedy}", code)
