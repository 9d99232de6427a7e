"""Reading a CT study for review: its series, its marks, and the locator's proposals."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmrnet.codes import Caution, Reason
from mmrnet.ct.preprocessor import CtPreprocessor, OpenedStudy
from mmrnet.ct.steps import Scan, orient_lps
from mmrnet.ct.tumour import grids
from mmrnet.ct.tumour.preprocessor import TumourPreprocessor
from mmrnet.ct.tumour.survey import Survey, one_tumour
from mmrnet.dicom import Series, Study, read_ct
from mmrnet.dicom.annotations import read_annotation
from mmrnet.dicom.selection.choice import CROPPED
from mmrnet.errors import ImageError, IncompleteError
from mmrnet.model.cases import Case
from mmrnet.review.planes import Layer, layer_on
from mmrnet.review.records import Point, Proposal, Reading, SeriesEntry
from mmrnet.review.redaction import Redactor, technical_words

MAX_PROPOSALS = 3


class Viewable(NamedTuple):
    """The series to show, if any can be read, and why training would refuse it, if it would."""

    study: OpenedStudy | None
    error: ImageError | None


def open_for_viewing(preprocessor: CtPreprocessor, case: Case[Study]) -> Viewable:
    """Read the series without its marks. One that is refused is still shown if it can be read."""
    series = case.options.get("series")
    try:
        unmarked = replace(case, options={"series": series} if series else {})
        return Viewable(preprocessor.open(unmarked), None)
    except ImageError as error:
        if error.code in (Reason.INCOMPLETE, Reason.NO_CONTRAST):
            with suppress(ImageError):
                accepted = f"{(series or '').removesuffix(f':{CROPPED}')}:{CROPPED}"
                volume = read_ct(case.content, rules=preprocessor.config.selection, series=accepted)
                scan = Scan(voxels=volume.hu.T, affine=volume.affine, name=str(case.path))
                return Viewable(OpenedStudy(volume, orient_lps(scan), None), error)
        return Viewable(None, error)


def describe_scan(
    preprocessor: CtPreprocessor,
    case: Case[Study],
    viewable: Viewable,
    options: Mapping[str, str],
    redactor: Redactor,
) -> tuple[Reading, dict[str, Layer]]:
    """Return what a study holds, and its mask and proposals as layers."""
    study, error = viewable
    choice = study.volume.choice if study else None
    assessed = {one.id: one for one in choice.assessed} if choice else {}
    if study and choice and (phase := study.volume.facts.get("phase")):
        assessed[choice.series.id] = replace(choice.series, phase=phase)  # type: ignore[arg-type]
    passed_over = choice.passed_over if choice else {}
    first_s = min(
        (one.time_s for one in case.content.series if one.frames and one.time_s), default=0
    )
    series = tuple(
        _entry(assessed.get(one.id, one), passed_over, first_s, redactor)
        for one in case.content.series
        if one.frames or one.sources
    )
    known: dict[str, Any] = {"problem": error and redactor.note(error.reason), "series": series}
    if not study:
        return Reading(**known), {}
    volume, scan = study.volume, study.upright
    chosen = choice.series if choice else case.content.series[0]
    phase = str(volume.facts.get("phase", "unknown"))
    is_cut_short, regions = isinstance(error, IncompleteError), dict[str, Scan]()
    reading = Reading(
        **known,
        # We accepted a series that is cut short only to show it, and not "on purpose".
        warnings=tuple(
            redactor.note(one)
            for one in volume.warnings
            if not (is_cut_short and one.code == Caution.MAY_BE_INCOMPLETE)
        ),
        source=_title(chosen) if choice else "Volume file",
        facts=(
            {"enhanced": "contrast, phase unknown", "unknown": "phase unknown"}.get(phase, phase),
            f"covers {chosen.coverage_mm:.0f} mm",
            _slices(chosen),
        ),
        series_id=chosen.id,
        is_cut_short=is_cut_short,
        affine=scan.affine.tolist(),
        shape_xyz=scan.voxels.shape[::-1],
        window_hu=preprocessor.config.window_hu,
        **_marks(options, case.content, study, regions, redactor),
        **_proposals(preprocessor, study, regions),
    )
    layers = {name: layer_on(scan.affine, one.voxels, one.affine) for name, one in regions.items()}
    return reading, layers


def _marks(
    options: Mapping[str, str],
    study: Study,
    opened: OpenedStudy,
    regions: dict[str, Scan],
    redactor: Redactor,
) -> dict[str, Any]:
    """Return the fields of a `Reading` about the table's marks, and add any mask to `regions`."""
    scan, fields = opened.upright, dict[str, Any]()
    try:
        annotation = read_annotation(options, study, opened.volume)
        if annotation and annotation.point_ras_mm is not None:
            fields["point"] = _lps(annotation.point_ras_mm)
        if annotation and annotation.mask:
            inside = annotation.mask.on_scan(scan.voxels.T, scan.affine).T
            regions["mask"] = mask = grids.tight(replace(scan, voxels=inside))
            fields["mask_point"] = _lps(grids.inner_point(mask))
            one_tumour(mask, annotation.mask.source)
    except ImageError as error:
        fields["mark_problem"] = redactor.note(error.reason)
    return fields


def _proposals(
    preprocessor: CtPreprocessor, study: OpenedStudy, regions: dict[str, Scan]
) -> dict[str, Any]:
    """Return the fields of a `Reading` about the locator, and add its findings to `regions`."""
    if not (isinstance(preprocessor, TumourPreprocessor) and preprocessor.assets):
        return {}
    from mmrnet.ct.tumour.candidates import only_tumour

    found, doubt = [], ""
    try:
        found = preprocessor.candidates(Survey(study, preprocessor.config))[:MAX_PROPOSALS]
        only_tumour(found, preprocessor.tumour.threshold or 0, study.upright.name)
    except ImageError as error:
        doubt = "The model finds only a faint region." if found else "The model finds no tumour."
        if error.code == Reason.SEVERAL_TUMOURS:
            doubt = "The model finds several possible tumours."
    regions |= {f"proposal-{number}": one.probability for number, one in enumerate(found)}
    proposals = tuple(
        Proposal(point=_lps(grids.inner_point(own)), diameter_mm=grids.diameter_mm(own))
        for own in (one.outline for one in found)
    )
    return {"proposals": proposals, "locator_doubt": doubt}


def _entry(
    series: Series, passed_over: Mapping[str, str], first_s: float, redactor: Redactor
) -> SeriesEntry:
    """Describe a series well enough to tell it from the others without its description."""
    later_s, kernel = round((series.time_s or first_s) - first_s), technical_words(series.kernel)
    why = passed_over.get(series.id) or series.problem or ""
    details = (
        series.plane,
        series.phase * (series.phase != "unknown"),
        _slices(series),
        f"covers {series.coverage_mm:.0f} mm",
        f"kernel {kernel}" * any(map(str.isalpha, kernel)),
        f"{series.kev:g} keV" if series.kev else series.kind * (series.kind != "conventional"),
        f"{later_s} s after the first series" * (later_s > 0),
    )
    return SeriesEntry(
        id=series.id,
        title=_title(series),
        details=", ".join(filter(None, details)) if series.frames else "",
        passed_over=redactor.text(why) if why else "",
        is_stack=bool(series.frames),
    )


def _title(series: Series) -> str:
    words = technical_words(series.description)
    return f"Series {series.id}" + f": {words}" * any(map(str.isalpha, words))


def _slices(series: Series) -> str:
    return f"{series.slices} × {series.step_mm:.3g} mm" if series.step_mm else ""


def _lps(ras_mm: np.ndarray) -> Point:
    return -float(ras_mm[0]), -float(ras_mm[1]), float(ras_mm[2])
