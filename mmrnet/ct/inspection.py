"""What a path holds, and which series of each study would be read."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrnet.codes import Message
from mmrnet.dicom import Choice, SelectionRules, Series, Study, choose_series, iter_studies, read_ct
from mmrnet.dicom.selection.choice import CROPPED
from mmrnet.errors import ImageError

if TYPE_CHECKING:
    from mmrnet.ct.marks import Marks


log = logging.getLogger(__name__)

_BODY_PX = 256
_SERIES_FIELDS = (
    "id",
    "uid",
    "modality",
    "description",
    "plane",
    "kernel",
    "kind",
    "kev",
    "field_mm",
    "slices",
    "thickness_mm",
    "step_mm",
    "coverage_mm",
    "phase",
    "phase_evidence",
    "scanner",
)


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """A study with the choice of its series, or with the `reason` why none can be chosen.

    `marks` are the mask and the point that were given, placed on that series.
    """

    study: Study
    choice: Choice | None = None
    reason: Message | None = None
    marks: "Marks | None" = None

    @property
    def series(self) -> tuple[Series, ...]:
        """Every series, with what choosing found out about its phase."""
        return self.choice.assessed if self.choice else self.study.series

    def rejection_reason(self, series: Series) -> str | None:
        """Return why a series was not chosen, if that is known."""
        return self.choice.passed_over.get(series.id) if self.choice else series.problem

    def save_picture(self, target: Path, recipe: Any, model: Path | None = None) -> None:
        """Write a labelled PNG of the views that a CT recipe makes of the chosen series.

        A recipe for the tumour needs a mask, or else the folder of a `model` with its locator.
        With neither, the picture shows the body in which the locator would search.
        """
        from mmrnet.ct.case_finder import CtFinder
        from mmrnet.ct.explanation import overview
        from mmrnet.ct.modality import CT
        from mmrnet.ct.picture import save_views
        from mmrnet.ct.preprocessor import CtPreprocessor

        if not self.choice:
            raise ImageError(str(self.reason))
        accepted = f"{self.choice.series.id}:{CROPPED}"
        options = {**(self.marks.options if self.marks else {}), "series": accepted}
        low, high = recipe.ct.window_hu
        title = f"Study {self.study.key}, {self.choice.series}; window {low:g} to {high:g} HU"
        preprocessor = CT.preprocessor(recipe, model)
        if recipe.ct.focus == "tumour" and not (model or "mask" in options):
            body = recipe.ct.model_copy(update={"image_px": _BODY_PX})
            preprocessor = CtPreprocessor(recipe.model_copy(update={"ct": body}))
            title += (
                "\nThis recipe reads only the tumour. To see its images, give a mask or a model."
            )
        try:
            preprocessed = preprocessor.preprocess(CtFinder(recipe).case(self.study, options))
        except ImageError as error:
            if not self.marks:
                raise
            log.warning("The picture shows only the marks. %s", error)
            bags, planes, place = {}, None, ""
        else:
            bags, (planes, place) = preprocessor.bags(preprocessed), overview(preprocessed)
        marked = self.marks.pictures((low, high)) if self.marks else []
        save_views(bags, f"{title}\n{place}".strip(), target, marked, planes)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-like data. It holds the study's identifiers, and no name or birth date."""
        study, choice = self.study, self.choice
        return {
            "path": str(study.path),
            "study": study.key,
            "patient_id": study.patient_id,
            "accession": study.accession,
            "study_uid": study.study_uid,
            "date": study.date.isoformat() if study.date else None,
            "status": "ok" if choice else "refused",
            "reason": self.reason,
            "reason_code": self.reason.code.value if self.reason else None,
            "chosen": choice.series.id if choice else None,
            "reasons": list(choice.reasons) if choice else [],
            "warnings": list(choice.warnings if choice else study.warnings),
            "annotation": self.marks.to_dict() if self.marks else None,
            "skipped_files": study.skipped_files,
            "series": [
                {
                    **{name: getattr(series, name) for name in _SERIES_FIELDS},
                    "passed_over": self.rejection_reason(series),
                }
                for series in self.series
            ],
        }


def inspect(
    path: str | os.PathLike[str],
    *,
    rules: SelectionRules | None = None,
    series: str | None = None,
    mask: str | os.PathLike[str] | None = None,
    segment: str | None = None,
    point: str | os.PathLike[str] | None = None,
) -> Iterator[Inspection]:
    """Yield each study under a path. Only headers are read, and a few slices where phase is open.

    With a `mask` or a `point`, the chosen series is read whole, and they are checked against it.

    Raises
    ------
    ImageError
        If there is no study at all.
    """
    given = {"mask": mask, "segment": segment, "point": point}
    options = {name: str(value) for name, value in given.items() if value}
    rules = rules or SelectionRules()
    for study in iter_studies(os.fspath(path)):
        try:
            choice = choose_series(study, rules, series=series)
            marks = None
            if mask or point:
                from mmrnet.ct.marks import place_marks

                marks = place_marks(options, study, read_ct(study, rules=rules, series=series))
        except ImageError as error:
            yield Inspection(study=study, reason=error.reason)
        else:
            yield Inspection(study=study, choice=choice, marks=marks)
