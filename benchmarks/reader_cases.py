"""Awkward CT inputs, each with the HU that lie at its true positions."""

import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import uid

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from dicom_writer import LOSSLESS_SYNTAXES, as_multiframe, decimals, encode, make_slices, save

HEIGHTS_MM = np.arange(16) * 2.5


class Case(NamedTuple):
    name: str
    folder: Path
    truth: list[tuple[np.ndarray, np.ndarray]]  # For each slice, points in RAS mm and their HU.
    tolerance_hu: float
    must_refuse: bool = False


def sampled(one: pydicom.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return points of the middle of a slice, placed as the DICOM standard says, and their HU."""
    rows, columns = np.mgrid[
        one.Rows // 4 : 3 * one.Rows // 4 : 3, one.Columns // 4 : 3 * one.Columns // 4 : 3
    ].reshape(2, -1)
    along, down = np.reshape(one.ImageOrientationPatient, (2, 3))
    lps = (
        np.array(one.ImagePositionPatient)
        + np.outer(columns * one.PixelSpacing[1], along)
        + np.outer(rows * one.PixelSpacing[0], down)
    )
    if "TransferSyntaxUID" in getattr(one, "file_meta", ()):
        stored = one.pixel_array
    else:
        kind = "i2" if one.PixelRepresentation else "u2"
        stored = np.frombuffer(one.PixelData, kind).reshape(one.Rows, one.Columns)
    hu = stored[rows, columns] * float(one.get("RescaleSlope", 1)) + one.get("RescaleIntercept", 0)
    return lps * [-1, -1, 1], np.maximum(hu, -1024)


def ramp(heights=HEIGHTS_MM, *, axes=((1, 0, 0), (0, 1, 0)), pixel_mm=(1, 1), hu=0, **tags):
    """Return slices whose HU rise linearly in space, so that interpolation loses nothing."""
    affine = np.eye(4)
    affine[:3, :2] = (np.array(axes) * [-1, -1, 1]).T * pixel_mm
    affine[:3, 2] = 0, 0, 2.5
    affine[:3, 3] = -affine[:3, :2] @ (24, 20)
    x, y, z = np.meshgrid(np.arange(48), np.arange(40), heights, indexing="ij")
    ras = np.stack([x, y], -1) @ affine[:3, :2].T + affine[:3, 3] + z[..., None] * [0, 0, 1]
    usual = {"Manufacturer": "Generated", "StudyTime": "100000", "AcquisitionNumber": 1}
    slices = make_slices(ras @ [9, 11, 10] - 250 + hu, affine, **usual | tags)
    for one, height in zip(slices, heights, strict=True):
        one.ImagePositionPatient = decimals((affine[:3, 3] + [0, 0, height]) * [-1, -1, 1])
    return slices


def with_each(slices, keyword, values):
    for one, value in zip(slices, values, strict=True):
        setattr(one, keyword, value)
    return slices


def generated(work: Path) -> Iterator[Case]:
    def case(title, slices, *, before=(), files=None, must_refuse=False, **options) -> Case:
        folder = work / "".join(filter(str.isalnum, title))
        truth = list(map(sampled, slices))
        save([*before, *(files or slices)], folder, **options)
        return Case(title, folder, truth, 4, must_refuse)

    rng = np.random.default_rng(0)
    one_series = {"SeriesInstanceUID": "1.2.3"}
    scout = {"axes": ((1, 0, 0), (0, 0, -1)), "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
    tilted = ((1, 0, 0), (0, np.cos(0.3), -np.sin(0.3)))
    yield case("Plain series", ramp())
    strays = case("No endings, stray files", ramp(), name="{}")
    (strays.folder / "Thumbs.db").write_bytes(rng.bytes(900))
    yield strays
    others = ramp([0], SeriesNumber=1, **scout) + ramp(hu=-80, SeriesDescription="Plain")
    venous = ramp(SeriesNumber=3, SeriesDescription="Venous")
    yield case("Scout and two phases", venous, before=others)
    early = ramp(hu=-80, **one_series, AcquisitionTime="100030", ContrastBolusStartTime="100000")
    late = ramp(**one_series, AcquisitionTime="100110", ContrastBolusStartTime="100000")
    with_each(with_each(late, "InstanceNumber", range(17, 33)), "AcquisitionNumber", [2] * 16)
    yield case("Two passes under one UID", late, before=early)
    yield case(
        "Acquisition number changes", with_each(ramp(), "AcquisitionNumber", [1] * 8 + [2] * 8)
    )
    localiser = ramp([0], **scout, **one_series, InstanceNumber=0)
    yield case("Localiser in the series", ramp(**one_series), before=localiser)
    yield case("Exported twice", ramp(**one_series), before=ramp(**one_series))
    yield case(
        "Numbers out of order", with_each(ramp(), "InstanceNumber", rng.permutation(16).tolist())
    )
    yield case(
        "Negative spacing, wrong thickness",
        ramp(HEIGHTS_MM[::-1], SpacingBetweenSlices=-2.5, SliceThickness=5),
    )
    yield case("Rounded positions", ramp(np.round(np.arange(16) * 0.625, 2)))
    yield case("Prone, non-square pixels", ramp(axes=((-1, 0, 0), (0, -1, 0)), pixel_mm=(0.7, 1.1)))
    yield case("Tilt, tagged", ramp(axes=tilted, GantryDetectorTilt=f"{np.degrees(0.3):.2f}"))
    yield case("Tilt, untagged", ramp(axes=tilted))
    yield case("Step changes", ramp(np.r_[0:20:2.5, 20:45:5]))
    yield case("One slice missing", ramp(np.delete(HEIGHTS_MM, 6)))
    yield case("Gap of 17.5 mm", ramp(np.delete(HEIGHTS_MM, range(4, 10))), must_refuse=True)
    cut = case("Truncated slice", ramp(), must_refuse=True)
    (cut.folder / "IM0007.dcm").write_bytes((cut.folder / "IM0007.dcm").read_bytes()[:2500])
    yield cut
    yield case("No rescale", ramp(intercept=0, RescaleSlope=None, RescaleIntercept=None))
    yield case("Rescale differs by slice", ramp(slope=[1, 0.5] * 8, intercept=[-1024, -900] * 8))
    yield case("Signed 12-bit", ramp(intercept=0, BitsStored=12, HighBit=11))
    yield case("Unsigned above 32767", ramp(intercept=-40_000, dtype="u2"))
    for syntax in LOSSLESS_SYNTAXES[1:]:
        yield case(syntax.keyword, ramp(), syntax=syntax)
    bare = case("No preamble", slices := ramp())
    for one, file in zip(slices, sorted(bare.folder.iterdir()), strict=True):
        data = encode(one, uid.ImplicitVRLittleEndian)
        file.write_bytes(data[144 + int.from_bytes(data[140:144], "little") :])
    yield bare
    yield case("Enhanced multi-frame", slices := ramp(), files=[as_multiframe(slices)])
    empty = dict.fromkeys(["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"], "")
    yield case("Empty UIDs", ramp(**empty))


def real(ct: Path, work: Path) -> Iterator[Case]:
    """Yield the real sets. Their truth is what pydicom reads from the wanted slices."""

    def case(folder, wanted=lambda one: True, *, source=None, must_refuse=False) -> Case:
        files = [file for file in sorted((source or folder).rglob("*")) if file.is_file()]
        read = (pydicom.dcmread(file, force=True) for file in files)
        truth = [sampled(one) for one in read if "ImagePositionPatient" in one and wanted(one)]
        return Case(f"Real: {folder.name}", folder, truth, 15, must_refuse)

    liver = work / "hcc007-multiphase-study"
    with tarfile.open(ct / f"{liver.name}.tar.xz") as archive:
        archive.extractall(liver, filter="data")
    yield case(liver, lambda one: (one.SeriesNumber, one.AcquisitionNumber) == (4, 3))
    yield case(ct / "philips-study", lambda one: "AXIAL" in one.ImageType)
    for name in ("crlm1004-abdomen", "philips-tilt", "totalseg-j2k-no-uids", "d2n-gap-ge"):
        yield case(ct / name)
    yield case(ct / "multiframe-ct/multiframe", source=ct / "multiframe-ct/classic")
    yield case(ct / "d2n-same-position", must_refuse=True)
    yield case(ct / "dicomdir-mixed/77654033/CT2", must_refuse=True)
