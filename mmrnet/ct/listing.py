"""The studies of an export, as a cohort table describes them."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmrnet.ct.mask_files import is_mask
from mmrnet.dicom import SelectionRules, Series, Study, choose_series, iter_studies
from mmrnet.dicom.selection.choice import SHORT_STRETCH_MM
from mmrnet.dicom.selection.completeness import shortfall
from mmrnet.dicom.selection.region import SMALL_FIELD_MM
from mmrnet.errors import ImageError
from mmrnet.model.modality import Listing, Progress

__all__ = ["list_studies"]


def list_studies(folder: Path, rules: SelectionRules, progress: Progress) -> Iterator[Listing]:
    """Yield a listing for every study under a folder."""
    listings = []
    studies_under: Counter[Path] = Counter()
    for study in iter_studies(folder, progress=progress):
        listings.append((_listing(study, folder, rules), study.key))
        folders = {file.parent for file in study.files}
        above = {place for one in folders for place in (one, *one.parents)}
        studies_under.update({study.path, *above})
    for listing, key in listings:
        if studies_under[listing.path] == 1:
            yield listing
        else:
            # Without a UID, a study's key holds only under the folder that was searched.
            path = listing.path if listing.study_uid else folder
            yield replace(listing, path=path, options={"study": key})


def _listing(study: Study, folder: Path, rules: SelectionRules) -> Listing:
    series = problem = None
    try:
        series = _series_to_read(study, rules)
    except ImageError as error:
        problem = str(error)
    sources = {str(frame.source) for one in study.series for frame in one.frames}
    name = Path(os.path.relpath(_shared_start(sources) or study.path / study.member, folder))
    if is_mask(study):
        problem = f"{name} holds a mask, not a CT image."
    return Listing(
        path=study.path,
        name=str(name),
        patient_id=study.patient_id,
        accession=study.accession,
        study_uid=study.study_uid,
        date=study.date,
        facts={
            **_acquisition(series),
            "sex": study.sex,
            "age": f"{study.age_years:.3g}" if study.age_years else "",
        },
        problem=problem,
    )


def _acquisition(series: Series | None) -> dict[str, str]:
    thickness_mm = series and (series.thickness_mm or series.step_mm)
    return {
        "thickness": f"{thickness_mm:.3g}" if thickness_mm else "",
        "scanner": series.scanner if series else "",
    }


def _series_to_read(study: Study, rules: SelectionRules) -> Series:
    """Return the series that will be read, or one that is listed in just the same way."""
    stacks = [one for one in study.series if one.frames and (one.damaged or not one.problem)]
    axial = [one for one in stacks if one.plane == "axial"] or stacks
    may_be_refused = any(one.damaged or one.field_mm < SMALL_FIELD_MM for one in axial)
    are_alike = all(_acquisition(one) == _acquisition(axial[0]) for one in axial)
    if are_alike and not may_be_refused and not _may_be_partial(axial, study, rules):
        # Telling phases and regions apart can take pixels.
        rules = rules.model_copy(update={"phase": "any", "region": "any"})
    return choose_series(study, rules).series


def _may_be_partial(stacks: list[Series], study: Study, rules: SelectionRules) -> bool:
    return any(
        one.coverage_mm < SHORT_STRETCH_MM or shortfall(one, study.series, rules.region)
        for one in stacks
    )


def _shared_start(paths: set[str]) -> str:
    """Return the whole words that all paths start with: `a/P1_` of `a/P1_09` and `a/P1_10`."""
    start = os.path.commonprefix(list(paths))  # noqa: RUF071
    return start if len(paths) < 2 else re.sub(r"[^\W_]+$", "", start)
