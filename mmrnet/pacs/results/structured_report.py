"""A result as the content of a TID 1500 measurement report."""

import re
from importlib.metadata import version

from highdicom import UID, sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from mmrnet.dicom.reading.authorship import PRODUCT
from mmrnet.pacs.results.summary import INDETERMINATE, RESEARCH_NOTICE, ResultSummary
from mmrnet.storage import digest

SCHEME = "99MMRNET"

_CT_PROCEDURE = Code("25045-6", "LN", "CT unspecified body region")
_NO_UNITS = Code("1", "UCUM", "no units")
_CUT_OFFS = {
    0: [],
    1: [("CUTOFF", "Cut-off: positive at or above")],
    2: [
        ("BANDLOW", "Uncertain band: negative below"),
        ("BANDHIGH", "Uncertain band: positive from"),
    ],
}


def coding_scheme() -> CodingSchemeIdentificationItem:
    """Return the declaration of our private codes."""
    return CodingSchemeIdentificationItem(
        designator=SCHEME,
        name="mmrnet codes for predictions from CT, which are not tissue tests",
        responsible_organization=PRODUCT,
    )


def measurement_report(summary: ResultSummary, series_uid: str) -> sr.MeasurementReport:
    """Return the report's content. `series_uid` is that of the source series, or empty."""
    subject = _code("CTMMR" if summary.target == "MMR" else "CTSTATUS", summary.title)
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(uid=UID(), identifier=summary.title),
        algorithm_id=sr.AlgorithmIdentification(
            name=PRODUCT, version=version(PRODUCT), parameters=[f"Model {summary.model}"]
        ),
        measurements=_measurements(summary),
        qualitative_evaluations=[sr.QualitativeEvaluation(subject, _call(summary))],
    )
    remarks = [
        ("POSITIVE", "Positive class", summary.positive),
        ("REASON", "Reason", summary.reason),
        ("TUMOUR", "Region read as the tumour", summary.tumour),
        *(("WARNING", "Warning", warning) for warning in summary.warnings),
        ("NOTICE", "Intended use", RESEARCH_NOTICE),
        ("SOURCE", "Source series", summary.source),
    ]
    items = group[0].ContentSequence
    for value, meaning, text in remarks:
        if text:
            items.append(sr.TextContentItem(_code(value, meaning), text, "CONTAINS"))
    if series_uid:
        items.append(
            sr.UIDRefContentItem(codes.DCM.SeriesInstanceUID, series_uid, "HAS OBS CONTEXT")
        )
    device = sr.DeviceObserverIdentifyingAttributes(
        uid=generate_uid(entropy_srcs=[PRODUCT, summary.model]), name=PRODUCT
    )
    observer = sr.ObserverContext(codes.DCM.Device, device)
    return sr.MeasurementReport(
        observation_context=sr.ObservationContext(observer_device_context=observer),
        procedure_reported=_CT_PROCEDURE,
        imaging_measurements=[group],
    )


def _measurements(summary: ResultSummary) -> list[sr.Measurement]:
    if summary.probability is None:
        return []
    names = [("PROBABILITY", "CT-predicted probability of the positive class")]
    names += _CUT_OFFS[len(summary.cut_offs)]
    values = (summary.probability, *summary.cut_offs)
    return [
        sr.Measurement(_code(*name), float(value), _NO_UNITS)
        for name, value in zip(names, values, strict=True)
    ]


def _call(summary: ResultSummary) -> Code:
    if summary.status != "ok":
        value = summary.status.upper()
    elif summary.call == INDETERMINATE:
        value = INDETERMINATE.upper()
    else:  # A code value holds 16 plain characters.
        is_plain = re.fullmatch(r"[\w+-]{1,11}", summary.call, re.ASCII)
        value = f"PRED-{summary.call if is_plain else digest(summary.call)[:11]}"
    return _code(value, summary.headline)


def _code(value: str, meaning: str) -> Code:
    fitted = meaning.replace("\\", "/").encode()[:64].decode(errors="ignore")
    return Code(value, SCHEME, fitted)
