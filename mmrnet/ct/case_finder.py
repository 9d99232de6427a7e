"""Finding CT studies, and describing them as a cohort table does."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from mmrnet.codes import Message, Reason
from mmrnet.ct.recipe import CtRecipe
from mmrnet.dicom import (
    SelectionRules,
    Series,
    Study,
    choose_series,
    find_studies,
    find_study,
    iter_studies,
)
from mmrnet.dicom.annotations import annotation_files
from mmrnet.dicom.annotations.finding import ExportedMasks, holds_only_masks
from mmrnet.dicom.annotations.mask_files import is_mask
from mmrnet.dicom.selection.completeness import missing_part
from mmrnet.dicom.selection.region import SMALL_FIELD_MM
from mmrnet.dicom.selection.rules import SHORT_STRETCH_MM
from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Listing
from mmrnet.progress import Progress

log = logging.getLogger(__name__)


class CtFinder:
    """Finds CT cases. Each study is one case."""

    options = frozenset({"series", "study", "mask", "segment", "point"})

    def __init__(self, recipe: CtRecipe) -> None:
        self.config = recipe.ct
        self._used = self.options
        if self.config.focus == "body":
            self._used -= {"point"} if self.config.roi else {"point", "mask", "segment"}

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        wanted = options.get("study")
        studies = [find_study(path, wanted)] if wanted else find_studies(path)
        scans = [one for one in studies if len(studies) == 1 or not is_mask(one)] or studies
        if masks := len(studies) - len(scans):
            log.info("Skipped %d file(s) in %s that hold a mask and no scan.", masks, path)
        if "mask" in options:  # A planning system may file its contours as a study of their own.
            scans = [one for one in scans if not holds_only_masks(one)] or scans
        if self._used & options.keys() & {"mask", "point"} and len(scans) > 1:
            raise ImageError(
                f"{path} holds {len(scans)} studies, and a mask or point belongs to one. "
                "Give the path of the study that was marked.",
                Reason.ANNOTATION,
            )
        return [self.case(study, options) for study in scans]

    def case(self, study: Study, options: Mapping[str, str]) -> Case[Study]:
        """Return the case of a study that has been found."""
        options = {name: options[name] for name in options if name in self._used}
        options["study"] = study.key
        files = (*study.files, *annotation_files(options))
        known = {name: getattr(study, name) for name in ("patient_id", "accession", "study_uid")}
        identifiers = {name: text for name, text in known.items() if text} | {"study": study.key}
        return Case(
            path=study.path,
            files=files,
            options=options,
            content=study,
            identifiers=identifiers,
            demographics=_demographics(study),
        )

    def survey(self, folder: Path, progress: Progress) -> Iterator[Listing]:
        listings, masks = [], ExportedMasks()
        studies_under: Counter[Path] = Counter()
        for study in iter_studies(folder, progress=progress):
            listings.append((_listing(study, folder, self.config.selection), study.key))
            masks.add(study)
            folders = {file.parent for file in study.files}
            above = {place for one in folders for place in (one, *one.parents)}
            studies_under.update({study.path, *above})
        for listing, key in listings:
            listing = replace(listing, masks=tuple(masks.of(key)))
            if studies_under[listing.path] == 1:
                yield listing
            else:
                # Without a UID, a study's key holds only under the folder that was searched.
                path = listing.path if listing.study_uid else folder
                yield replace(listing, path=path, options={"study": key})

    def relist(self, listing: Listing, options: Mapping[str, str]) -> Listing:
        if not (series := options.get("series")):
            return listing
        try:
            study = self.find(listing.path, listing.options)[0].content
            if is_mask(study):
                return listing
            chosen = choose_series(study, self.config.selection, series=series).series
        except ImageError as error:
            return replace(listing, problem=error.reason)
        return replace(listing, facts={**listing.facts, **_acquisition(chosen)}, problem=None)


def _listing(study: Study, folder: Path, rules: SelectionRules) -> Listing:
    series = problem = None
    try:
        series = _series_to_read(study, rules)
    except ImageError as error:
        problem = error.reason
    sources = {str(frame.source) for one in study.series for frame in one.frames}
    name = Path(os.path.relpath(_common_prefix(sources) or study.path / study.member, folder))
    if is_mask(study):
        problem = Message(Reason.NOT_CT, f"{name} holds a mask, not a CT image.")
    return Listing(
        path=study.path,
        name=str(name),
        patient_id=study.patient_id,
        accession=study.accession,
        study_uid=study.study_uid,
        date=study.date,
        facts={**_acquisition(series), **_demographics(study)},
        problem=problem,
    )


def _demographics(study: Study) -> dict[str, str]:
    return {"sex": study.sex, "age": f"{study.age_years:.3g}" if study.age_years else ""}


def _acquisition(series: Series | None) -> dict[str, str]:
    thickness_mm = series and (series.thickness_mm or series.step_mm)
    return {
        "thickness": f"{thickness_mm:.3g}" if thickness_mm else "",
        "scanner": series.scanner if series else "",
    }


def _series_to_read(study: Study, rules: SelectionRules) -> Series:
    """Return the series that will be read, or another with the same thickness and scanner."""
    stacks = [one for one in study.series if one.frames and (one.damaged or not one.problem)]
    axial = [one for one in stacks if one.plane == "axial"] or stacks
    may_be_refused = any(one.damaged or one.field_mm < SMALL_FIELD_MM for one in axial)
    are_alike = all(_acquisition(one) == _acquisition(axial[0]) for one in axial)
    if are_alike and not may_be_refused and not _may_be_partial(axial, study, rules):
        # Telling phases and regions apart reads pixels, and would not change the listing.
        rules = rules.model_copy(update={"phase": "any", "region": "any"})
    return choose_series(study, rules).series


def _may_be_partial(stacks: list[Series], study: Study, rules: SelectionRules) -> bool:
    return any(
        one.coverage_mm < SHORT_STRETCH_MM or missing_part(one, study.series, rules.region)
        for one in stacks
    )


def _common_prefix(paths: set[str]) -> str:
    """Return the whole words that all paths start with: `a/P1_` of `a/P1_09` and `a/P1_10`."""
    start = os.path.commonprefix(list(paths))  # noqa: RUF071
    return start if len(paths) < 2 else re.sub(r"[^\W_]+$", "", start)
