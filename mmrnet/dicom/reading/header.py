"""Read one file's header into a small record that can be cached.

Positions and directions here are DICOM's: millimetres towards the patient's left, posterior
and superior (LPS). No record holds a name or a birth date.
"""

import re
import warnings
import zlib
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from pydicom import uid
from pydicom.datadict import keyword_dict
from pydicom.dataset import Dataset

from mmrnet.codes import Message, Reason
from mmrnet.dicom.reading import limits
from mmrnet.dicom.reading.authorship import marks_own_result
from mmrnet.dicom.reading.elements import (
    UNDEFINED_LENGTH,
    Elements,
    Parsed,
    looks_like_dicom,
    parse,
    parse_fast,
    private_creator,
)
from mmrnet.dicom.reading.files import Skipped, Source, brief
from mmrnet.dicom.reading.image_kind import ImageKind, image_kind
from mmrnet.errors import ImageError

_KEYWORDS = """
    ImageType SOPClassUID SOPInstanceUID StudyDate AcquisitionDateTime StudyTime AcquisitionTime
    AccessionNumber Modality Manufacturer StudyDescription SeriesDescription ManufacturerModelName
    PatientName PatientID PatientSex PatientAge QualityControlSubject ContrastBolusAgent
    ContrastBolusAgentSequence SliceThickness ContrastBolusRoute ContrastBolusVolume
    ContrastBolusStartTime ConvolutionKernel StudyInstanceUID SeriesInstanceUID StudyID
    SeriesNumber AcquisitionNumber InstanceNumber ImagePositionPatient ImageOrientationPatient
    SamplesPerPixel PhotometricInterpretation NumberOfFrames Rows Columns PixelSpacing
    BitsAllocated BitsStored HighBit PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit
    RescaleIntercept RescaleSlope RescaleType LossyImageCompression ModalityLUTSequence
    SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence SpecificCharacterSet
    FrameOfReferenceUID ImageComments MultienergyCTCharacteristicsSequence
    MonoenergeticEnergyEquivalent ImagesInAcquisition NumberOfSeriesRelatedInstances KVP
"""
# GE's Image Browser Annotation, such as "70keV", is often the only record of a GSI image's energy.
_GE_ANNOTATION = 0x00531066
_PHILIPS_SCAN_LENGTH = 0x01F11008
_TAGS = frozenset(
    [
        *(keyword_dict[keyword] for keyword in _KEYWORDS.split()),
        _GE_ANNOTATION,
        private_creator(_GE_ANNOTATION),
        _PHILIPS_SCAN_LENGTH,
        private_creator(_PHILIPS_SCAN_LENGTH),
    ]
)
_FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "CTXRayDetailsSequence",
    "MultienergyCTCharacteristicsSequence",
)
_CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
_LOSSY_SYNTAXES = {f"1.2.840.10008.1.2.4.{end}" for end in (50, 51, 53, 55, 81, 91, 203)}
_FIRST_READ_BYTES = 32_768
_T = TypeVar("_T", bound=Hashable)


class StudyTags(NamedTuple):
    patient_id: str
    uid: str
    accession: str
    date: str
    time: str
    study_id: str
    sex: str
    age: str
    description: str
    name_checksum: int  # Ten bits, which separate patients but identify nobody.


class SeriesTags(NamedTuple):
    uid: str
    number: int | None
    modality: str
    description: str
    scanner: str
    contrast: str  # The intravenous agent, if one is recorded.
    bolus_time: float | None  # Seconds after midnight.
    phantom: bool
    frame_of_reference: str


class PixelFormat(NamedTuple):
    """How a file stores its pixels."""

    rows: int
    columns: int
    frames: int
    bits_allocated: int
    bits_stored: int
    high_bit: int
    signed: bool
    little_endian: bool
    syntax: str
    encapsulated: bool
    lossy: bool
    padding: tuple[int, ...]  # The tagged value, or the two ends of the tagged range.

    @property
    def frame_bytes(self) -> int:
        return self.rows * self.columns * self.bits_allocated // 8


class Frame(NamedTuple):
    """One image of a file. An attribute that the file lacks is None."""

    source: Source
    number: int  # Within the file, from 0.
    offset: int  # Of the file's pixel data.
    deflated_from: int
    layout: PixelFormat
    position: tuple[float, ...] | None  # The centre of the first pixel.
    orientation: tuple[float, ...] | None  # Along a row, then down a column.
    spacing: tuple[float, ...] | None  # Between rows, then between columns.
    thickness: float | None
    rescale: tuple[float, float] | None  # Slope and intercept.
    image_type: tuple[str, ...]
    kernel: str
    kvp: float | None
    acquisition: int | None
    pass_index: tuple[int | None, str]  # A multi-frame file's time point and stack.
    instance: int | None
    time: float | None  # Seconds after midnight.
    sop_uid: str
    kind: ImageKind
    kev: float | None  # Of a monoenergetic image.
    units_unspecified: bool  # Only the pixel values can show whether they are HU.
    not_hu: str  # What the values are instead, if they are not HU.
    damage: str
    images_in_scan: int | None
    images_in_series: int | None
    scan_length_mm: float | None

    @property
    def damage_reason(self) -> Message:
        """The `damage` with the file's name and a code."""
        rows, columns, frames = self.layout[:3]
        is_too_large = max(rows, columns) > limits.MAX_SIDE_PX or frames > limits.MAX_FRAMES
        code = Reason.TOO_LARGE if is_too_large else Reason.UNREADABLE
        return Message(code, f"{self.source} {self.damage}")


class Header(NamedTuple):
    """One DICOM file. Only CT images have frames."""

    source: Source
    study: StudyTags
    series: SeriesTags
    frames: tuple[Frame, ...]


def read_header(source: Source) -> Header | Skipped:
    """Read the header of one file. A file that is damaged or not DICOM is `Skipped`."""
    parsed = Parsed(Elements(), Dataset(), size=source.size)
    with warnings.catch_warnings(action="ignore"):
        try:
            return _read(source, parsed)
        except ImageError as error:
            skipped = _unreadable(source, parsed, f"is refused: {error}")
            return skipped._replace(is_too_large=error.code == Reason.TOO_LARGE)
        except Exception as error:  # pydicom and zipfile raise errors of many types on damage.
            return _unreadable(source, parsed, f"has an unreadable header ({brief(error)})")


def _read(source: Source, parsed: Parsed) -> Header | Skipped:
    with source.open() as stream:
        start = stream.read(_FIRST_READ_BYTES)
        if not looks_like_dicom(start):
            return Skipped(source)
        if not parse_fast(start, _TAGS, parsed):
            stream.seek(0)
            parse(stream, _TAGS, parsed)
    tags = Elements(parsed.dataset, little_endian=parsed.little_endian)
    sop_class = parsed.meta.text("MediaStorageSOPClassUID") or tags.text("SOPClassUID")
    if sop_class == uid.MediaStorageDirectoryStorage:
        return Skipped(source)
    if marks_own_result(sop_class, tags.text("Manufacturer")):
        return Skipped(source)
    modality = tags.text("Modality").upper() or ("CT" if sop_class in _CT_CLASSES else "")
    has_image_tags = "Rows" in tags or "ImagePositionPatient" in tags
    is_image = sop_class in _CT_CLASSES or (modality == "CT" and (has_image_tags or not sop_class))
    if not parsed.pixel_offset and (is_image or not modality):
        return _unreadable(source, parsed, "is cut short or damaged before its pixel data")
    frames = _frames(source, parsed, tags) if modality == "CT" and is_image else ()
    return Header(source, interned(_study(tags)), interned(_series(tags, modality)), frames)


def _unreadable(source: Source, parsed: Parsed, damage: str) -> Skipped:
    sop_class = uid.UID(parsed.meta.text("MediaStorageSOPClassUID"), validation_mode=0)
    if sop_class.type == "SOP Class" and not re.search("CT Image|Multi-frame", sop_class.name):
        return Skipped(source)
    tags = Elements(parsed.dataset)
    sop_uid = parsed.meta.text("MediaStorageSOPInstanceUID")
    return Skipped(source, damage, tags.text("SeriesInstanceUID"), sop_uid)


@lru_cache(maxsize=4096, typed=True)
def interned(value: _T) -> _T:
    """Return a recent equal value, so that the files of a series share one copy."""
    return value


def _study(tags: Elements) -> StudyTags:
    study_uid = tags.text("StudyInstanceUID")
    return StudyTags(
        patient_id=tags.text("PatientID"),
        uid=study_uid,
        accession=tags.text("AccessionNumber"),
        date=tags.text("StudyDate"),
        time=tags.text("StudyTime"),
        study_id=tags.text("StudyID"),
        sex=tags.text("PatientSex"),
        age=tags.text("PatientAge"),
        description=tags.text("StudyDescription"),
        name_checksum=0 if study_uid else zlib.crc32(tags.raw("PatientName").strip(b" ^\0")) % 1024,
    )


def _series(tags: Elements, modality: str) -> SeriesTags:
    return SeriesTags(
        uid=tags.text("SeriesInstanceUID"),
        number=tags.integer("SeriesNumber"),
        modality=modality,
        description=tags.text("SeriesDescription"),
        scanner=f"{tags.text('Manufacturer')} {tags.text('ManufacturerModelName')}".strip(),
        contrast=_intravenous_contrast(tags),
        bolus_time=_seconds(tags.text("ContrastBolusStartTime")),
        phantom=tags.text("QualityControlSubject").upper() == "YES",
        frame_of_reference=tags.text("FrameOfReferenceUID"),
    )


def _intravenous_contrast(tags: Elements) -> str:
    agent, route = tags.text("ContrastBolusAgent"), tags.text("ContrastBolusRoute")
    for item in tags.items("ContrastBolusAgentSequence")[:1]:
        agent = agent or Elements(item).text("CodeMeaning")
    words = f"{agent} {route}".lower()
    if re.search(r"\bi\.?v\b|intraven", words):
        return agent or route
    if re.search(r"oral|rectal|barium|gastro|water|^(no|non|none|n/?a|0|-)?( |$)", words):
        return ""
    return agent


def _seconds(time: str) -> float | None:
    match = re.match(r"(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)?", time)
    return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3] or 0) if match else None


def _layout(parsed: Parsed, tags: Elements) -> PixelFormat:
    allocated = tags.unsigned("BitsAllocated") or 0
    stored = tags.unsigned("BitsStored") or allocated
    padding = (tags.unsigned("PixelPaddingValue"), tags.unsigned("PixelPaddingRangeLimit"))
    return PixelFormat(
        rows=tags.unsigned("Rows") or 0,
        columns=tags.unsigned("Columns") or 0,
        frames=tags.integer("NumberOfFrames") or 1,
        bits_allocated=allocated,
        bits_stored=stored,
        high_bit=tags.unsigned("HighBit") or stored - 1,
        signed=tags.unsigned("PixelRepresentation") == 1,
        little_endian=parsed.little_endian,
        syntax=parsed.syntax,
        encapsulated=parsed.pixel_length == UNDEFINED_LENGTH,
        lossy=tags.text("LossyImageCompression") == "01" or parsed.syntax in _LOSSY_SYNTAXES,
        padding=tuple(value for value in padding if value is not None),
    )


def _pixel_damage(layout: PixelFormat, parsed: Parsed, tags: Elements) -> str:
    """Say what the header alone shows to be wrong with the pixel data."""
    size = f"{layout.frames} × {layout.rows} × {layout.columns} pixels"
    sides = (layout.rows, layout.columns)
    if min(sides) < 1 or max(sides) > limits.MAX_SIDE_PX:
        return f"claims {size}, outside the limit of 1 to {limits.MAX_SIDE_PX} a side"
    if not 1 <= layout.frames <= limits.MAX_FRAMES:
        return f"claims {size}, outside the limit of {limits.MAX_FRAMES:,} frames"
    if layout.bits_allocated not in (8, 16, 32) or layout.bits_stored > layout.bits_allocated:
        return f"claims {layout.bits_stored} bits stored in {layout.bits_allocated}"
    if tags.unsigned("PixelRepresentation") not in (0, 1):
        return "does not say whether its pixels are signed"
    if layout.encapsulated:
        return ""
    needed = layout.frames * layout.frame_bytes
    if not 0 <= parsed.pixel_length - needed < max(2, min(sides)):
        return f"holds {parsed.pixel_length:,} bytes for {size}"
    return "is cut short" if parsed.pixel_offset + needed > parsed.size else ""


def _frames(source: Source, parsed: Parsed, tags: Elements) -> tuple[Frame, ...]:
    grey = (tags.unsigned("SamplesPerPixel") or 1) == 1
    if not grey or tags.text("PhotometricInterpretation") == "PALETTE COLOR":
        return ()
    layout = interned(_layout(parsed, tags))
    damage = _pixel_damage(layout, parsed, tags)
    per_frame = tags.items("PerFrameFunctionalGroupsSequence")
    views = [tags]
    if per_frame:
        shared = _functional_groups(tags.items("SharedFunctionalGroupsSequence"))
        views = [
            Elements(
                parsed.dataset,
                *shared,
                *_functional_groups([item]),
                little_endian=parsed.little_endian,
            )
            for item in per_frame
        ]
    if len(views) != layout.frames and not damage:
        damage = f"has {layout.frames} frames but positions for {len(views)}"
    return tuple(
        _frame(source, number, parsed, layout, view, damage) for number, view in enumerate(views)
    )


def _functional_groups(groups: list[Dataset]) -> list[Dataset]:
    return [
        item
        for group in map(Elements, groups[:1])
        for keyword in _FUNCTIONAL_GROUPS
        for item in group.items(keyword)[:1]
    ]


def _frame(
    source: Source, number: int, parsed: Parsed, layout: PixelFormat, tags: Elements, damage: str
) -> Frame:
    slope, intercept = tags.number("RescaleSlope"), tags.number("RescaleIntercept")
    for keyword, value in ("RescaleSlope", slope), ("RescaleIntercept", intercept):
        if tags.text(keyword) and (value is None or abs(value) > 1e6 or slope == 0):
            damage = damage or f"has the {keyword} {tags.text(keyword)[:20]!r}"
    rescale = None if slope is None and intercept is None else (slope or 1.0, intercept or 0.0)
    terms = (tags.text("FrameType") or tags.text("ImageType")).upper()
    image_type = tuple(part.strip() for part in terms.split("\\"))
    energies = tags.items("MultienergyCTCharacteristicsSequence")[:1]
    spectral = Elements(*energies, little_endian=parsed.little_endian) if energies else tags
    # Comments may name the patient, so only what they say of the kind of image is kept.
    kind, kev = image_kind(
        *image_type[2:],
        *map(tags.text, ("SeriesDescription", "ImageComments", "FrameComments")),
        tags.private_text("GEHC_CT_ADVAPP_001", _GE_ANNOTATION),
        kev=spectral.double("MonoenergeticEnergyEquivalent"),
    )
    moment = tags.text("FrameAcquisitionDateTime")[8:] or tags.text("AcquisitionTime")
    thickness = tags.number("SliceThickness")
    return Frame(
        source=source,
        number=number,
        offset=parsed.pixel_offset,
        deflated_from=parsed.deflated_from,
        layout=layout,
        position=tags.numbers("ImagePositionPatient", 3),
        orientation=interned(tags.numbers("ImageOrientationPatient", 6)),
        spacing=interned(tags.numbers("PixelSpacing", 2)),
        thickness=thickness if thickness and thickness >= limits.MIN_SPACING_MM else None,
        rescale=interned(rescale),
        image_type=interned(image_type),
        kernel=tags.text("ConvolutionKernel"),
        kvp=tags.number("KVP"),
        acquisition=tags.unsigned("FrameAcquisitionNumber") or tags.integer("AcquisitionNumber"),
        pass_index=interned((tags.unsigned("TemporalPositionIndex"), tags.text("StackID"))),
        instance=tags.integer("InstanceNumber"),
        time=_seconds(moment or tags.text("AcquisitionDateTime")[8:]),
        sop_uid=tags.text("SOPInstanceUID"),
        kind=kind,
        kev=kev,
        # An original classic CT image is in HU by definition, whatever some scanners say.
        units_unspecified=tags.text("RescaleType").upper() == "US" and image_type[0] != "ORIGINAL",
        not_hu=_other_units(tags),
        damage=damage,
        images_in_scan=tags.integer("ImagesInAcquisition"),
        images_in_series=tags.integer("NumberOfSeriesRelatedInstances"),
        scan_length_mm=_scan_length(tags),
    )


def _scan_length(tags: Elements) -> float | None:
    text = tags.private_text("ELSCINT1", _PHILIPS_SCAN_LENGTH)
    return float(text) if re.fullmatch(r"\d{1,4}(\.\d*)?", text) else None


def _other_units(tags: Elements) -> str:
    if "ModalityLUTSequence" in tags and "RescaleSlope" not in tags:
        return "a look-up table"
    units = tags.text("RescaleType").upper()
    if units in ("", "HU") or units.startswith(("HOUNSFIELD", "HOUNDSFIELD")):
        return ""
    # Some scanners write "unspecified" on classic CT images, and ITK does on all that it saves.
    classic = "PerFrameFunctionalGroupsSequence" not in tags
    return "" if units == "US" and classic else f"type {units!r}"
