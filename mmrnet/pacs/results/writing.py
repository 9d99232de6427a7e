"""Write a result as a report, a capture and a segmentation that join the source study."""

import copy
import logging
import secrets
import warnings
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from highdicom import UID, ko, sc, sr
from pydicom import Dataset, config
from pydicom.sr.codedict import codes
from pydicom.uid import (
    ComprehensiveSRStorage,
    ExplicitVRLittleEndian,
    SecondaryCaptureImageStorage,
    SegmentationStorage,
)

from mmrnet.ct.explanation import tumour_sentences
from mmrnet.ct.tumour.overview import outline_of
from mmrnet.dicom.reading.authorship import PRODUCT, marks_own_result
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.errors import AnnotationError
from mmrnet.model.cases import Preprocessed
from mmrnet.model.result import Result
from mmrnet.pacs.folders import sync
from mmrnet.pacs.results.capture import draw_capture
from mmrnet.pacs.results.segmentation import segmentation
from mmrnet.pacs.results.sent import FIRST_SERIES, SERIES_STEP, WITHDRAWN, SentResult
from mmrnet.pacs.results.structured_report import coding_scheme, measurement_report
from mmrnet.pacs.results.study_attributes import read_study_attributes
from mmrnet.pacs.results.summary import RESEARCH_NOTICE, ResultSummary, summarise
from mmrnet.storage import atomic_write, safe_name

_GROUNDS = {
    "retracted": "The administrator has withdrawn the earlier result. Disregard it.",
    "wrong-patient": "The images were corrected to another patient. Disregard the earlier result.",
    "incomplete": "The earlier result was made from a part of the study. Disregard it.",
}
_KINDS = ("report", "summary", "rejection", "outline")  # In the order of their series numbers.
_log = logging.getLogger(__name__)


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
    preprocessed: Preprocessed | None = None,
    replaces: SentResult | None = None,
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
    preprocessed
        What was scored. If that is a tumour and the status is `ok`, both objects say where it lies,
        and a further file is its outline as a DICOM Segmentation.
    replaces
        The study's earlier result. The new one says in its series descriptions and in its capture
        that it is a replacement, and a further file is an IOCM rejection note for the earlier one.

    Raises
    ------
    ImageError
        If the study's files can no longer be read.
    """
    series = next((one for one in study.series if one.id == result.identifiers.get("series")), None)
    attributes = read_study_attributes(study, series)
    if attributes is None:
        return []
    tumour = tumour_sentences(preprocessed) if preprocessed else ""
    summary = summarise(result, study, positive=positive, replaces=replaces, tumour=tumour)
    stem = folder / f"{safe_name(study.path.name)}-{secrets.token_hex(4)}"
    return _write(
        summary, attributes, stem, series=series, picture=picture, preprocessed=preprocessed
    )


def write_withdrawal(issued: SentResult, folder: Path, *, reason: str) -> list[Path]:
    """Write a rejection note for a result, and a report and a capture that say it is withdrawn.

    They need no images, and give the patient by id alone. An archive that follows IOCM hides the
    result; in any other, the clinician sees the notice beside it. `reason` is `retracted`,
    `wrong-patient` or `incomplete`.
    """
    summary = ResultSummary(
        status="withdrawn", reason=_GROUNDS[reason], model=issued.model, replaces=issued
    )
    stem = folder / f"withdrawal-{secrets.token_hex(4)}"
    return _write(
        summary, issued.study_attributes(), stem, is_wrong_patient=reason == "wrong-patient"
    )


def _write(
    summary: ResultSummary,
    attributes: Dataset,
    stem: Path,
    *,
    series: Series | None = None,
    picture: np.ndarray | None = None,
    preprocessed: Preprocessed | None = None,
    is_wrong_patient: bool = False,
) -> list[Path]:
    # The source's values are passed on as they are, and warnings would quote them.
    with config.disable_value_validation(), warnings.catch_warnings(action="ignore"):
        datasets = {
            "report": _joined(_report(summary, attributes, series), attributes),
            "capture": _joined(_capture(summary, attributes, picture), attributes),
        }
        if summary.tumour and series and preprocessed and preprocessed.tumour:
            identity = {"mark": preprocessed.tumour.mark, **_identity(summary, "outline")}
            try:
                outline = segmentation(outline_of(preprocessed), series, attributes, **identity)
                datasets["segmentation"] = _joined(outline, attributes)
            except AnnotationError:  # A thin region can lie between unevenly spaced images.
                _log.warning("The tumour's outline touches no image, so its result has no SEG.")
        if earlier := summary.replaces:
            note = _rejection_note(summary, earlier, is_wrong_patient)
            is_same_patient = earlier.study["PatientID"] == attributes.PatientID
            datasets["rejection"] = _joined(note, attributes) if is_same_patient else note
        files = {Path(f"{stem}-{kind}.dcm"): dataset for kind, dataset in datasets.items()}
        with ExitStack() as drafts:
            for file, dataset in files.items():
                draft = drafts.enter_context(atomic_write(file))
                dataset.save_as(draft, enforce_file_format=True)
                sync(draft)
    return list(files)


def _description(summary: ResultSummary, kind: str) -> str:
    """Return what a series list shows. The first words tell a later result from the first."""
    if kind == "rejection":
        return f"RESEARCH rejection note for result {summary.number - 1}"
    if summary.status == "withdrawn":
        return f"RESEARCH result {summary.number - 1} is {WITHDRAWN} ({kind})"
    news = f"REPLACEMENT {summary.number - 1}: " if summary.replaces else ""
    return f"RESEARCH {news}{summary.title}"[:54] + f" ({kind})"


def _identity(summary: ResultSummary, kind: str) -> dict[str, Any]:
    time = summary.time
    return {
        "series_instance_uid": UID(),
        "series_number": FIRST_SERIES + SERIES_STEP * (summary.number - 1) + _KINDS.index(kind),
        "series_description": _description(summary, kind),
        "series_date": time.date(),
        "series_time": time.time(),
        "content_date": time.date(),
        "content_time": time.time(),
        "sop_instance_uid": UID(),
        "instance_number": 1,
        "manufacturer": PRODUCT,
        "manufacturer_model_name": PRODUCT,
        "software_versions": (version(PRODUCT), summary.model[:64]),
        "content_qualification": "RESEARCH",
        "specific_character_set": "ISO_IR 192",
        "transfer_syntax_uid": ExplicitVRLittleEndian,
    }


def _rejection_note(summary: ResultSummary, earlier: SentResult, is_wrong_patient: bool) -> Dataset:
    """Return the Key Object Selection document of IHE's Imaging Object Change Management."""
    rejected = earlier.references()
    for one in rejected:
        if one.SOPClassUID in (SecondaryCaptureImageStorage, SegmentationStorage):
            one.Rows = one.Columns = 0  # By these highdicom tells an image from a document.
    title = codes.DCM.RejectedForPatientSafetyReasons
    if is_wrong_patient:
        title = codes.DCM.IncorrectModalityWorklistEntry
    content = ko.KeyObjectSelection(title, rejected)
    return ko.KeyObjectSelectionDocument(rejected, content, **_identity(summary, "rejection"))


def _report(summary: ResultSummary, attributes: Dataset, series: Series | None) -> Dataset:
    replaced = summary.replaces.references() if summary.replaces else []
    earlier = [one for one in replaced if one.SOPClassUID == ComprehensiveSRStorage]
    used = _images_used(attributes, series)
    # highdicom takes the patient from the first evidence, and logs a name that it finds odd.
    subject = copy.deepcopy(attributes)
    subject.PatientName = None
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID"):
        setattr(subject, keyword, subject.get(keyword, ""))
    subject.SOPClassUID = used[0].SOPClassUID if used else SecondaryCaptureImageStorage
    report = sr.ComprehensiveSR(
        evidence=[subject, *used],
        content=measurement_report(summary, series.uid if series else "")[0],
        is_complete=True,
        previous_versions=earlier or None,
        coding_schemes=[coding_scheme()],
        **_identity(summary, "report"),
    )
    if not used:
        del report.CurrentRequestedProcedureEvidenceSequence
    return report


def _images_used(attributes: Dataset, series: Series | None) -> list[Dataset]:
    """Return the UIDs of the series' files. Files without UIDs cannot be referred to."""
    parts = (series.parts or (series,)) if series else ()
    uids = dict.fromkeys((part.uid, frame.sop_uid) for part in parts for frame in part.frames)
    images = []
    for series_uid, instance_uid in uids if all(map(all, uids)) else ():
        image = Dataset()
        image.StudyInstanceUID, image.SeriesInstanceUID = attributes.StudyInstanceUID, series_uid
        image.SOPClassUID, image.SOPInstanceUID = attributes.SOPClassUID, instance_uid
        images.append(image)
    return images


def _capture(summary: ResultSummary, attributes: Dataset, picture: np.ndarray | None) -> Dataset:
    capture = sc.SCImage(
        pixel_array=draw_capture(summary, picture),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),
        study_instance_uid=attributes.StudyInstanceUID,
        **_identity(summary, "summary"),
    )
    # A page of text has no sides, and a viewer must not label it with any.
    capture.PatientOrientation, capture.Laterality = [], ""
    capture.ConversionType = "SYN"
    capture.BurnedInAnnotation = "NO"  # The attribute is about text that identifies the patient.
    capture.ImageComments = "\r\n".join(
        filter(None, [summary.headline, summary.tumour, *summary.warnings, RESEARCH_NOTICE])
    )
    return capture


def _joined(dataset: Dataset, attributes: Dataset) -> Dataset:
    """Give an object the patient and study attributes of its source."""
    for element in attributes:
        if element.keyword not in ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID"):
            dataset.add(element)
    return dataset
