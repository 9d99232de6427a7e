"""Write a result as a structured report and a secondary capture that join the source study."""

import copy
import os
import secrets
import warnings
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
from highdicom import UID, ko, sc, sr
from pydicom import Dataset, config
from pydicom.sr.codedict import codes
from pydicom.uid import (
    ComprehensiveSRStorage,
    ExplicitVRLittleEndian,
    SecondaryCaptureImageStorage,
)

from mmrnet.dicom.reading.authorship import PRODUCT, marks_own_result
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.model.result import Result
from mmrnet.pacs.results.capture import draw_capture
from mmrnet.pacs.results.issued import (
    FIRST_SERIES,
    SERIES_STEP,
    WITHDRAWN,
    Issued,
    is_rejection_note,
    read_issued,
)
from mmrnet.pacs.results.structured_report import coding_scheme, measurement_report
from mmrnet.pacs.results.study_attributes import read_study_attributes
from mmrnet.pacs.results.summary import (
    RESEARCH_NOTICE,
    ResultSummary,
    summarise,
    withdrawal_of,
)
from mmrnet.storage import atomic_write, safe_name

__all__ = [
    "Issued",
    "is_own_result",
    "is_rejection_note",
    "read_issued",
    "write_results",
    "write_withdrawal",
]

Grounds = Literal["retracted", "wrong-patient", "incomplete"]

_GROUNDS: dict[Grounds, str] = {
    "retracted": "The administrator has withdrawn the earlier result. Disregard it.",
    "wrong-patient": "The images were corrected to another patient. Disregard the earlier result.",
    "incomplete": "The earlier result was made from a part of the study. Disregard it.",
}
_KINDS = ("report", "summary", "rejection")  # In the order of their series numbers.


def is_own_result(dataset: Dataset) -> bool:
    """Tell whether `write_results` made this."""
    return marks_own_result(dataset.get("SOPClassUID", ""), dataset.get("Manufacturer", ""))


def write_results(
    result: Result,
    study: Study,
    folder: Path,
    *,
    positive: str,
    picture: np.ndarray | None = None,
    replaces: Issued | None = None,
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
        The study's earlier result. The new one says in its series descriptions and in its capture
        that it is a replacement, and a third file is an IOCM rejection note for the earlier one.

    Raises
    ------
    ImageError
        If the study's files can no longer be read.
    """
    series = next((one for one in study.series if one.id == result.identifiers.get("series")), None)
    origin = read_study_attributes(study, series)
    if origin is None:
        return []
    statement = summarise(result, study, positive=positive, replaces=replaces)
    stem = folder / f"{safe_name(study.path.name)}-{secrets.token_hex(4)}"
    return _write(statement, origin, stem, series=series, picture=picture)


def write_withdrawal(issued: Issued, folder: Path, *, reason: Grounds) -> list[Path]:
    """Write a rejection note for a result, and a report and a capture that say it is withdrawn.

    They need no images, and give the patient by id alone. An archive that follows IOCM hides the
    result; in any other, the clinician sees the notice beside it.
    """
    statement = withdrawal_of(issued, _GROUNDS[reason])
    stem = folder / f"withdrawal-{secrets.token_hex(4)}"
    return _write(statement, issued.origin(), stem, is_wrong_patient=reason == "wrong-patient")


def _write(
    statement: ResultSummary,
    origin: Dataset,
    stem: Path,
    *,
    series: Series | None = None,
    picture: np.ndarray | None = None,
    is_wrong_patient: bool = False,
) -> list[Path]:
    # The source's values are passed on as they are, and warnings would quote them.
    with config.disable_value_validation(), warnings.catch_warnings(action="ignore"):
        datasets = {
            "report": _joined(_report(statement, origin, series), origin),
            "capture": _joined(_capture(statement, origin, picture), origin),
        }
        if earlier := statement.replaces:
            note = _rejection_note(statement, earlier, is_wrong_patient)
            is_same_patient = earlier.study["PatientID"] == origin.PatientID
            datasets["rejection"] = _joined(note, origin) if is_same_patient else note
        files = {Path(f"{stem}-{kind}.dcm"): dataset for kind, dataset in datasets.items()}
        with ExitStack() as drafts:
            for file, dataset in files.items():
                _save(dataset, drafts.enter_context(atomic_write(file)))
    return list(files)


def _description(statement: ResultSummary, kind: str) -> str:
    """Return what a series list shows. The first words tell a later result from the first."""
    if kind == "rejection":
        return f"RESEARCH rejection note for result {statement.number - 1}"
    if statement.status == "withdrawn":
        return f"RESEARCH result {statement.number - 1} is {WITHDRAWN} ({kind})"
    news = f"REPLACEMENT {statement.number - 1}: " if statement.replaces else ""
    return f"RESEARCH {news}{statement.title}"[:54] + f" ({kind})"


def _identity(statement: ResultSummary, kind: str) -> dict[str, Any]:
    time = statement.time
    return {
        "series_instance_uid": UID(),
        "series_number": FIRST_SERIES + SERIES_STEP * (statement.number - 1) + _KINDS.index(kind),
        "series_description": _description(statement, kind),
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


def _rejection_note(statement: ResultSummary, earlier: Issued, is_wrong_patient: bool) -> Dataset:
    """Return the Key Object Selection document of IHE's Imaging Object Change Management."""
    rejected = earlier.references()
    for one in rejected:
        if one.SOPClassUID == SecondaryCaptureImageStorage:
            one.Rows = one.Columns = 0  # By these highdicom tells an image from a document.
    title = codes.DCM.RejectedForPatientSafetyReasons
    if is_wrong_patient:
        title = codes.DCM.IncorrectModalityWorklistEntry
    content = ko.KeyObjectSelection(title, rejected)
    return ko.KeyObjectSelectionDocument(rejected, content, **_identity(statement, "rejection"))


def _report(statement: ResultSummary, origin: Dataset, series: Series | None) -> Dataset:
    replaced = statement.replaces.references() if statement.replaces else []
    earlier = [one for one in replaced if one.SOPClassUID == ComprehensiveSRStorage]
    used = _images_used(origin, series)
    # highdicom takes the patient from the first evidence, and logs a name that it finds odd.
    subject = copy.deepcopy(origin)
    subject.PatientName = None
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID"):
        setattr(subject, keyword, subject.get(keyword, ""))
    subject.SOPClassUID = used[0].SOPClassUID if used else SecondaryCaptureImageStorage
    report = sr.ComprehensiveSR(
        evidence=[subject, *used],
        content=measurement_report(statement, series.uid if series else "")[0],
        is_complete=True,
        previous_versions=earlier or None,
        coding_schemes=[coding_scheme()],
        **_identity(statement, "report"),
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


def _capture(statement: ResultSummary, origin: Dataset, picture: np.ndarray | None) -> Dataset:
    capture = sc.SCImage(
        pixel_array=draw_capture(statement, picture),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),
        study_instance_uid=origin.StudyInstanceUID,
        **_identity(statement, "summary"),
    )
    # A page of text has no sides, and a viewer must not label it with any.
    capture.PatientOrientation, capture.Laterality = [], ""
    capture.ConversionType = "SYN"
    capture.BurnedInAnnotation = "NO"  # The attribute is about text that identifies the patient.
    capture.ImageComments = "\r\n".join([statement.headline, *statement.warnings, RESEARCH_NOTICE])
    return capture


def _joined(dataset: Dataset, origin: Dataset) -> Dataset:
    """Give an object the patient and study attributes of its source."""
    for element in origin:
        if element.keyword not in ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID"):
            dataset.add(element)
    return dataset


def _save(dataset: Dataset, file: Path) -> None:
    with file.open("wb") as stream:
        dataset.save_as(stream, enforce_file_format=True)
        stream.flush()
        os.fsync(stream.fileno())
