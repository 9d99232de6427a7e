"""Write a result as a structured report and a secondary capture that join the source study."""

import copy
import logging
import os
import secrets
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from highdicom import UID, sc, sr
from pydicom import Dataset, config, dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import (
    ComprehensiveSRStorage,
    ExplicitVRLittleEndian,
    SecondaryCaptureImageStorage,
)
from pydicom.valuerep import DT

from mmrnet.dicom.authorship import PRODUCT, marks_own_result
from mmrnet.dicom.capture import draw_capture
from mmrnet.dicom.origin import read_origin
from mmrnet.dicom.series import Series
from mmrnet.dicom.statement import RESEARCH_NOTICE, Answer, Statement, statement_of
from mmrnet.dicom.structured_report import coding_scheme, measurement_report
from mmrnet.dicom.studies import Study
from mmrnet.storage import safe_name, whole

__all__ = ["is_own_result", "write_results"]

logger = logging.getLogger(__name__)

_REPORT_SERIES, _CAPTURE_SERIES = 9901, 9902


def is_own_result(dataset: Dataset) -> bool:
    """Tell whether `write_results` made this."""
    return marks_own_result(dataset.get("SOPClassUID", ""), dataset.get("Manufacturer", ""))


def write_results(
    result: Answer,
    study: Study,
    folder: Path,
    *,
    positive: str,
    picture: np.ndarray | None = None,
    replaces: Sequence[Path] | None = None,
) -> list[Path]:
    """Write a TID 1500 report and a capture, readable by their owner alone, and return them.

    Each call makes new instances. For a study that is not DICOM, nothing is written.

    Parameters
    ----------
    result
        Its probability, call and picture are shown only if its status is `ok`.
    positive
        The name of the class whose probability it gives.
    picture
        RGB uint8 (height, width, 3), to show in the capture.
    replaces
        The files of the study's earlier result. The new report names the earlier one as its
        predecessor, and the new capture says that it replaces one.

    Raises
    ------
    ImageError
        If the study's files can no longer be read.
    """
    series = next((one for one in study.series if one.id == result.identifiers.get("series")), None)
    origin = read_origin(study, series)
    if origin is None:
        return []
    earlier = _earlier_reports(replaces or ())
    written_at = [DT(report.ContentDate + report.ContentTime) for report in earlier]
    statement = statement_of(
        result, study, positive=positive, replaces=max(written_at, default=None)
    )
    # The source's values are passed on as they are, and warnings would quote them.
    with config.disable_value_validation(), warnings.catch_warnings(action="ignore"):
        datasets = {
            "report": _report(statement, origin, series, earlier),
            "capture": _capture(statement, origin, picture),
        }
        stem = f"{safe_name(study.path.name)}-{secrets.token_hex(4)}"
        files = {folder / f"{stem}-{kind}.dcm": dataset for kind, dataset in datasets.items()}
        with ExitStack() as drafts:
            for file, dataset in files.items():
                _join_study(dataset, origin)
                _save(dataset, drafts.enter_context(whole(file)))
    return list(files)


def _earlier_reports(files: Sequence[Path]) -> list[Dataset]:
    reports: list[Dataset] = []
    for file in files:
        try:
            dataset = dcmread(file, stop_before_pixels=True)
        except (OSError, InvalidDicomError):
            logger.warning("A file of the earlier result is unreadable, so it cannot be cited.")
            continue
        if dataset.get("SOPClassUID") == ComprehensiveSRStorage:
            reports.append(dataset)
    return reports


def _identity(statement: Statement, series_number: int, kind: str) -> dict[str, Any]:
    time = statement.time
    return {
        "series_instance_uid": UID(),
        "series_number": series_number,
        "series_description": f"RESEARCH {statement.title[:44]} ({kind})",
        "series_date": time.date(),
        "series_time": time.time(),
        "content_date": time.date(),
        "content_time": time.time(),
        "sop_instance_uid": UID(),
        "instance_number": 1,
        "manufacturer": PRODUCT,
        "manufacturer_model_name": PRODUCT,
        "software_versions": (version(PRODUCT), statement.model[:64]),
        "content_qualification": "RESEARCH",
        "specific_character_set": "ISO_IR 192",
        "transfer_syntax_uid": ExplicitVRLittleEndian,
    }


def _report(
    statement: Statement, origin: Dataset, series: Series | None, earlier: list[Dataset]
) -> Dataset:
    used = _images_used(origin, series)
    # highdicom takes the patient from the first evidence, and logs a name that it finds odd.
    subject = copy.deepcopy(origin)
    subject.PatientName = None
    subject.SOPClassUID = used[0].SOPClassUID if used else SecondaryCaptureImageStorage
    report = sr.ComprehensiveSR(
        evidence=[subject, *used],
        content=measurement_report(statement, series.uid if series else "")[0],
        is_complete=True,
        previous_versions=earlier or None,
        coding_schemes=[coding_scheme()],
        **_identity(statement, _REPORT_SERIES, "report"),
    )
    if not used:
        del report.CurrentRequestedProcedureEvidenceSequence
    return report


def _images_used(origin: Dataset, series: Series | None) -> list[Dataset]:
    """Return the UIDs of the series' files. Files without UIDs cannot be referred to."""
    parts = (series.parts or (series,)) if series else ()
    uids = dict.fromkeys((part.uid, frame.sop_uid) for part in parts for frame in part.frames)
    images = []
    for series_uid, instance_uid in uids if all(map(all, uids)) else ():
        image = Dataset()
        image.StudyInstanceUID, image.SeriesInstanceUID = origin.StudyInstanceUID, series_uid
        image.SOPClassUID, image.SOPInstanceUID = origin.SOPClassUID, instance_uid
        images.append(image)
    return images


def _capture(statement: Statement, origin: Dataset, picture: np.ndarray | None) -> Dataset:
    capture = sc.SCImage(
        pixel_array=draw_capture(statement, picture),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),
        study_instance_uid=origin.StudyInstanceUID,
        **_identity(statement, _CAPTURE_SERIES, "summary"),
    )
    # A page of text has no sides, and a viewer must not label it with any.
    capture.PatientOrientation, capture.Laterality = [], ""
    capture.ConversionType = "SYN"
    capture.BurnedInAnnotation = "NO"  # The attribute is about text that identifies the patient.
    capture.ImageComments = "\r\n".join([statement.headline, *statement.warnings, RESEARCH_NOTICE])
    return capture


def _join_study(dataset: Dataset, origin: Dataset) -> None:
    for element in origin:
        if element.keyword not in ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID"):
            dataset.add(element)


def _save(dataset: Dataset, file: Path) -> None:
    file.touch(mode=0o600)
    with file.open("wb") as stream:
        dataset.save_as(stream, enforce_file_format=True)
        stream.flush()
        os.fsync(stream.fileno())
