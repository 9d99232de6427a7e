"""The studies of an export, as a cohort table describes them."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmrnet.core.modality import Listing, Progress
from mmrnet.ct.mask_files import is_mask
from mmrnet.dicom import SelectionRules, Study, choose_series, iter_studies
from mmrnet.errors import ImageError

__all__ = ["list_studies"]


def list_studies(folder: Path, rules: SelectionRules, progress: Progress) -> Iterator[Listing]:
    """Yield a listing for every study under a folder."""
    # Telling phases and regions apart can take pixels.
    rules = rules.model_copy(update={"phase": "any", "region": "any"})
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
        series = choose_series(study, rules).series
    except ImageError as error:
        problem = str(error)
    sources = {str(frame.source) for one in study.series for frame in one.frames}
    name = Path(os.path.relpath(_shared_start(sources) or study.path / study.member, folder))
    if is_mask(study):
        problem = f"{name} holds a mask, not a CT image."
    thickness_mm = series and (series.thickness_mm or series.step_mm)
    return Listing(
        path=study.path,
        name=str(name),
        patient_id=study.patient_id,
        accession=study.accession,
        study_uid=study.study_uid,
        date=study.date,
        facts={
            "thickness": f"{thickness_mm:.3g}" if thickness_mm else "",
            "scanner": series.scanner if series else "",
            "sex": study.sex,
            "age": f"{study.age_years:.3g}" if study.age_years else "",
        },
        problem=problem,
    )


def _shared_start(paths: set[str]) -> str:
    """Return the whole words that all paths start with: `a/P1_` of `a/P1_09` and `a/P1_10`."""
    start = os.path.commonprefix(list(paths))  # noqa: RUF071
    return start if len(paths) < 2 else re.sub(r"[^\W_]+$", "", start)
