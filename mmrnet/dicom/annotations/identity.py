"""Tell whether an annotation was made on the images that are read."""

from dataclasses import dataclass

from pydicom import Dataset

from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.volume import Volume
from mmrnet.errors import AnnotationError


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a SEG or RTSTRUCT says of the images that it was drawn on. The rest is empty."""

    patient_id: str = ""
    study_uid: str = ""
    frame_of_reference: str = ""
    series_uids: frozenset[str] = frozenset()


def origin_of(dataset: Dataset, number: int | None = None) -> Origin:
    """Return the origin of a file. Each region of an RTSTRUCT has its own frame of reference."""
    spaces = dataset.get("ReferencedFrameOfReferenceSequence", ())
    regions = dataset.get("StructureSetROISequence", ())
    frames = [
        *(one.get("ReferencedFrameOfReferenceUID") for one in regions if one.ROINumber == number),
        *(one.get("FrameOfReferenceUID") for one in (*spaces, dataset)),
    ]
    studies = [study for space in spaces for study in space.get("RTReferencedStudySequence", ())]
    series = [one for study in studies for one in study.get("RTReferencedSeriesSequence", ())]
    for study in (dataset, *dataset.get("StudiesContainingOtherReferencedInstancesSequence", ())):
        series += study.get("ReferencedSeriesSequence", ())
    return Origin(
        patient_id=str(dataset.get("PatientID") or "").strip(),
        study_uid=str(dataset.get("StudyInstanceUID") or ""),
        frame_of_reference=str(next(filter(None, frames), "")),
        series_uids=frozenset(str(one.get("SeriesInstanceUID") or "") for one in series) - {""},
    )


def check_origin(subject: str, origin: Origin, study: Study, volume: Volume) -> None:
    """Refuse an annotation of other images, as far as it and the study say which they are."""
    if origin.patient_id and study.patient_id and origin.patient_id != study.patient_id:
        raise AnnotationError(
            f"{subject} has another patient id than {study}. Give this patient's own mask."
        )
    drawn_on = [one for one in study.series if one.uid in origin.series_uids]
    frame = origin.frame_of_reference or next((one.frame_of_reference for one in drawn_on), "")
    check_frame_of_reference(subject, frame, study, volume)
    # One frame of reference may span several studies, between which the patient has moved.
    is_other_study = origin.study_uid and origin.study_uid not in study.study_uids
    if study.study_uids and is_other_study and not drawn_on:
        raise AnnotationError(
            f"{subject} belongs to another study than {study}. Give the study that it was drawn on."
        )


def check_frame_of_reference(subject: str, uid: str, study: Study, volume: Volume) -> None:
    """Refuse coordinates of another frame of reference than the volume's, if both are stated."""
    own = volume.choice.series.frame_of_reference if volume.choice else ""
    if not uid or not own or uid == own:
        return
    if others := [one.id for one in study.series if one.frames and one.frame_of_reference == uid]:
        raise AnnotationError(
            f"{subject} lies in the frame of reference of series {' and '.join(others)}, but "
            f"{volume.series} was chosen, which lies in another. Name the series that it was "
            "marked on, in the 'series' column or by --series."
        )
    raise AnnotationError(
        f"{subject} lies in another frame of reference than the CT series of {study}. "
        "Give the study that it was marked on."
    )
