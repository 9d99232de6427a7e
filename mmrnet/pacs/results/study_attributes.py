"""Read from a study's own files what a new object needs in order to join that study."""

import re
import warnings
from collections.abc import Iterator

from pydicom import Dataset, config, dcmread
from pydicom.uid import CTImageStorage, generate_uid

from mmrnet.dicom.reading.files import Source, brief, list_files
from mmrnet.dicom.reading.header import Header, read_header
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study, parse_date
from mmrnet.errors import ImageError

# Present in every object, if only empty.
_REQUIRED = """
    PatientName PatientID PatientBirthDate PatientSex StudyInstanceUID StudyDate StudyTime StudyID
    AccessionNumber ReferringPhysicianName
"""
_OPTIONAL = """
    IssuerOfPatientID StudyDescription QualityControlSubject SOPClassUID SOPInstanceUID
    SeriesInstanceUID
"""


def read_study_attributes(study: Study, series: Series | None) -> Dataset | None:
    """Return the patient, study and UIDs of one file, or None if the study is not DICOM.

    Text is decoded, so that it can be written in any character set. A study without a UID is given
    one that is the same for all its results. Other UIDs that the file lacks are empty.
    """
    source = next(_sources(study, series), None)
    if source is None:
        return None
    keywords = (_REQUIRED + _OPTIONAL).split()
    # pydicom would quote a malformed name or birth date in its warning.
    with config.disable_value_validation(), warnings.catch_warnings(action="ignore"):
        try:
            with source.open() as stream:
                found = dcmread(stream, force=True, stop_before_pixels=True, specific_tags=keywords)
            values = {keyword: _text(found, keyword) for keyword in keywords}
        except Exception as error:  # pydicom and zipfile raise errors of many types on damage.
            raise ImageError(f"{source} can no longer be read ({brief(error)}).") from None
        values |= {
            "PatientBirthDate": _date(values["PatientBirthDate"]),
            "StudyDate": _date(values["StudyDate"]),
            "StudyTime": _time(values["StudyTime"]),
            "StudyID": values["StudyID"] if len(values["StudyID"]) <= 16 else "",
            "PatientSex": {"M": "M", "F": "F", "O": "O"}.get(values["PatientSex"][:1].upper(), ""),
            "SOPClassUID": values["SOPClassUID"] or CTImageStorage,
            "StudyInstanceUID": values["StudyInstanceUID"]
            or generate_uid(entropy_srcs=[ascii(study.path.resolve()), study.key]),
        }
        attributes = Dataset()
        for keyword, value in values.items():
            if value or keyword in _REQUIRED.split() or keyword.endswith("UID"):
                setattr(attributes, keyword, value)
    return attributes


def _sources(study: Study, series: Series | None) -> Iterator[Source]:
    for one in (series, *study.series):
        if one and one.frames:
            yield one.frames[0].source
    # With no stack of slices, any of its files will do; but a zip may hold other studies too.
    wanted = (study.study_uid, study.patient_id, study.accession)
    for file in () if study.member else study.files:
        for source in list_files(file, {}):
            if isinstance(source, Source) and isinstance(header := read_header(source), Header):
                tags = header.study
                if (tags.uid, tags.patient_id, tags.accession) == wanted:
                    yield source


def _text(dataset: Dataset, keyword: str) -> str:
    if keyword not in dataset or dataset[keyword].is_empty:
        return ""
    element = dataset[keyword]
    return str(element.value[0] if element.VM > 1 else element.value)


def _date(text: str) -> str:
    date = parse_date(text)
    return date.isoformat().replace("-", "") if date else ""


def _time(text: str) -> str:
    match = re.fullmatch(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", text.replace(":", ""))
    return match[0] if match else ""
