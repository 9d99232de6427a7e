"""Read a study's chosen series as a volume in HU."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.finding import find_studies
from mmrnet.dicom.reading.files import Source
from mmrnet.dicom.reading.geometry import plan_grid, resample
from mmrnet.dicom.reading.hounsfield import rescale_fault
from mmrnet.dicom.reading.phase_tags import TIMED_PHASES
from mmrnet.dicom.reading.pixels import EXPORT_AGAIN, read_stack
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.selection.choice import Choice, choose_series
from mmrnet.dicom.selection.enhancement import Enhancement, measure, sample_indices
from mmrnet.dicom.selection.phase_choice import with_image_evidence, with_phase_as_read
from mmrnet.dicom.selection.rules import DEFAULT_RULES, SelectionRules
from mmrnet.dicom.volume_files.scans import read_volume_file, slice_axis
from mmrnet.errors import ImageError


@dataclass(frozen=True, kw_only=True, eq=False)
class Volume:
    """A CT volume on its own grid.

    Attributes
    ----------
    hu
        Hounsfield units, indexed [x, y, z] as `affine` expects: int16 if the values are whole
        and fit, else float32. Padding, and everything below -1024, is -1024.
    affine
        The 4 × 4 matrix from voxel indices to RAS mm. Its axes may be flipped, swapped or oblique.
    series
        One line that names the series.
    phantom
        Whether the images are marked as not of a patient.
    facts
        `thickness` (mm), `pixel_mm`, `scanner`, `kvp`, `kernel`, `phase`, `scan_length_mm`,
        `slices` and `year`, each where known. The phase rests on both tags and images, and is
        "enhanced" if they show contrast but not its timing.
    enhanced
        Whether intravenous contrast was given, or None if that is unclear.
    study_uids
        The study UIDs, and the series' frame of reference UID, that the DICOM files state.
    choice
        How the series was chosen, for a DICOM study.
    """

    hu: np.ndarray = field(repr=False)
    affine: np.ndarray
    series: str = ""
    warnings: tuple[Message, ...] = ()
    phantom: bool = False
    facts: dict[str, str | float] = field(default_factory=dict)
    enhanced: bool | None = None
    study_uids: tuple[str, ...] = ()
    choice: Choice | None = field(default=None, repr=False)


def read_ct(
    source: Path | str | Study, *, rules: SelectionRules = DEFAULT_RULES, series: str | None = None
) -> Volume:
    """Read one study, resampling only a stack that is tilted or unevenly spaced.

    Raises
    ------
    ImageError
        If the path holds no study or several, or the series cannot be read rightly.
    IncompleteError
        If only a part of the series is there. `series="cropped"` accepts one that stops short.
    """
    study = source if isinstance(source, Study) else _only_study(source)
    choice = choose_series(study, rules, series=series)
    chosen = choice.series
    if chosen.frames:
        grid = plan_grid(chosen.frames)
        stack = read_stack(chosen.frames)
        if fault := rescale_fault(stack):
            raise ImageError(
                f"Series {chosen.id} of {study} is not in HU: {fault}. {EXPORT_AGAIN}.",
                Reason.NOT_CT,
            )
        hu, affine = (resample(stack, grid) if grid.notes else stack).T, grid.affine
    else:
        hu, affine = read_volume_file(Source(str(study.path), study.member))

    axis = slice_axis(affine)
    planes = np.moveaxis(hu, axis, 0)
    steps = np.delete(affine[:3, :3], axis, axis=1).T
    level = measure((planes[index].T for index in sample_indices(len(planes))), steps[::-1])
    tagged = with_image_evidence(chosen, level)
    enhanced, doubts = _is_enhanced(tagged, level)
    chosen = with_phase_as_read(chosen, level)
    if not doubts and tagged.phase not in ("enhanced", chosen.phase):
        doubts = [_phase_conflict(tagged, level)]
    facts = {
        "thickness": chosen.thickness_mm or chosen.step_mm,
        "pixel_mm": round(float(np.linalg.norm(steps, axis=1).max()), 4),
        "scanner": chosen.scanner,
        "kvp": chosen.frames[len(chosen.frames) // 2].kvp if chosen.frames else None,
        "kernel": chosen.kernel,
        "phase": None if chosen.phase == "unknown" else chosen.phase,
        "scan_length_mm": round(len(planes) * float(np.linalg.norm(affine[:3, axis])), 1),
        "slices": chosen.slices,
        "year": study.date.year if study.date else None,
    }
    return Volume(
        hu=hu,
        affine=affine,
        series=str(chosen),
        warnings=(*choice.warnings, *doubts),
        phantom=chosen.phantom,
        facts={name: value for name, value in facts.items() if value},
        enhanced=enhanced,
        study_uids=tuple(filter(None, (*study.study_uids, chosen.frame_of_reference))),
        choice=choice if chosen.frames else None,
    )


def _only_study(path: Path | str) -> Study:
    studies = find_studies(path)
    if len(studies) == 1:
        return studies[0]
    listed = "; ".join(
        f"{study} ({'/'.join(sorted({one.modality for one in study.series}))})"
        for study in studies[:5]
    )
    more = "; …" if len(studies) > 5 else ""
    raise ImageError(
        f"{path} holds {len(studies)} studies: {listed}{more}. Say which to read.",
        Reason.AMBIGUOUS,
    )


def _is_enhanced(series: Series, level: Enhancement) -> tuple[bool | None, list[Message]]:
    """Compare the tags with the images. If they disagree, warn, and never return False."""
    if series.phase == "unknown":
        return None, []
    stated = series.phase == "enhanced" or series.phase in TIMED_PHASES
    if level.enhanced in (None, stated):
        return stated, []
    return level.enhanced or None, [_phase_conflict(series, level)]


def _phase_conflict(series: Series, level: Enhancement) -> Message:
    claim = f"Series {series.id} is labelled as {series.phase} ({series.phase_evidence})"
    return Message(Caution.SERIES_CHOICE, f"{claim}, but its images show {level}.")
