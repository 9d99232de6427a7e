"""DICOM to NIfTI, for one study or a whole export."""

import filecmp
import logging
import os
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from mmrnet.dicom import SelectionRules, Study, find_study, iter_studies, read_ct, write_nifti
from mmrnet.dicom.volume_files.scans import is_nifti
from mmrnet.errors import ImageError, RunError
from mmrnet.storage import atomic_write, safe_name

log = logging.getLogger(__name__)

INDEX = "converted.csv"
_OTHER_FORMATS = (".gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".img", ".hdr", ".dcm", ".npy", ".zip")


@dataclass(frozen=True, kw_only=True)
class Converted:
    """One study: the NIfTI `file` made from its `series`, or the `reason` why there is none."""

    patient_id: str
    accession: str
    study_uid: str
    source: Path
    file: Path | None = None
    series: str = ""
    warnings: tuple[str, ...] = ()
    reason: str = ""
    reason_code: str = ""


def names_one_file(out: Path) -> bool:
    """Tell a NIfTI file's name from a folder's. Another image format's is a `ValueError`."""
    if is_nifti(out):
        return True
    if out.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"{out.name} is not NIfTI. Give a .nii or .nii.gz file, or a folder.")
    return False


def convert(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    rules: SelectionRules | None = None,
    series: str | None = None,
    study: str | None = None,
    overwrite: bool = False,
) -> list[Converted]:
    """Write the chosen series in HU, on its own grid unless it is tilted or unevenly spaced.

    If `out` ends in `.nii` or `.nii.gz`, the path must hold one study, or `study` must give the
    key or UID of one, and a file with other content is replaced only with `overwrite`.
    Otherwise `out` is a folder that gets a file for each study and
    `converted.csv`, which lists the refused ones too.

    Raises
    ------
    ImageError
        If there is no study, or the one study asked for is refused.
    """
    out, rules = Path(out), rules or SelectionRules()
    studies = [find_study(Path(path), study)] if study else iter_studies(Path(path))

    def write(one: Study, target: Path) -> Converted:
        if target.exists() and any(map(target.samefile, one.files)):
            raise RunError(f"{target} is the input. Choose another --out.")
        volume = read_ct(one, rules=rules, series=series)
        with atomic_write(target) as draft:
            write_nifti(volume, draft)
            is_at_risk = target == out and out.is_file() and out.stat().st_size and not overwrite
            if is_at_risk and not filecmp.cmp(draft, out, shallow=False):
                raise RunError(
                    f"{out} holds something else. Choose another --out, or add --overwrite."
                )
        return Converted(**_about(one), file=target, series=volume.series, warnings=volume.warnings)

    if names_one_file(out):
        first, *others = islice(studies, 6)
        if others:
            keys = ", ".join(one.key for one in [first, *others[:4]]) + ", …" * (len(others) > 4)
            raise ImageError(
                f"{path} holds several studies ({keys}). Say which with --study, as "
                "'mmrnet inspect' lists them, or give --out a folder to convert them all."
            )
        return [write(first, out)]

    if out.resolve() == Path(path).resolve():
        raise RunError(f"{out} is the input. Choose another --out.")
    converted = []
    for one in studies:
        if one.path.resolve().parent == out.resolve() and one.path.is_file():
            continue  # An earlier output, where the folder lies inside the export.
        name = safe_name(one.patient_id or one.path.name.partition(".")[0])
        try:
            converted.append(write(one, out / f"{name}_{one.key}.nii.gz"))
            log.info("%s: %s", converted[-1].file, converted[-1].series)
        except ImageError as error:
            converted.append(Converted(**_about(one), reason=str(error), reason_code=error.code))
            log.warning("Refused: %s", error)
    _write_index(converted, out / INDEX)
    return converted


def _about(study: Study) -> dict:
    identifiers = {name: getattr(study, name) for name in ("patient_id", "accession", "study_uid")}
    return {**identifiers, "source": study.path}


def _write_index(converted: list[Converted], target: Path) -> None:
    import pandas as pd

    from mmrnet.tables import write_table

    rows = [
        {
            **asdict(one),
            "file": one.file.name if one.file else "",
            "warnings": " ".join(one.warnings),
        }
        for one in converted
    ]
    write_table(pd.DataFrame(rows).rename(columns={"file": "path"}), target)
