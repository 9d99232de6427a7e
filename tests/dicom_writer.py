"""Write generated volumes as real DICOM. Volumes are HU indexed [x, y, z], with a RAS affine."""

import copy
import io
from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.filewriter import dcmwrite

ENCODERS = {
    uid.JPEGLosslessSV1: lambda a: imagecodecs.jpeg8_encode(
        a.view("u2"), lossless=True, bitspersample=16
    ),
    uid.JPEGLSLossless: lambda a: imagecodecs.jpegls_encode(a.view("u2")),
    uid.JPEGLSNearLossless: lambda a: imagecodecs.jpegls_encode(a.view("u2"), level=2),
    uid.JPEG2000Lossless: lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k"),
    uid.HTJ2KLossless: lambda a: imagecodecs.htj2k_encode(a, reversible=True),
}
LOSSLESS_SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
]
_AORTA_AND_LIVER_HU = {
    "unenhanced": (42, 55),
    "arterial": (320, 68),
    "portal venous": (160, 115),
    "delayed": (115, 92),
}


def axial_affine(spacing_mm=(0.8, 0.8, 2.5), origin_ras=(20.0, 30.0, -100.0)):
    """Return the affine of a head-first supine scan."""
    affine = np.diag([-spacing_mm[0], -spacing_mm[1], spacing_mm[2], 1.0])
    affine[:3, 3] = origin_ras
    return affine


def noise_volume(shape=(20, 16, 8), *, seed=0):
    """Return random HU, in which any slice or pixel out of place shows."""
    return np.random.default_rng(seed).integers(-1000, 1000, shape).astype(np.int16)


def abdomen(phase="portal venous", *, slices=12, step_mm=5.0, seed=0):
    """Return the HU and affine of a trunk with liver, spine and aorta, on 4 mm pixels."""
    aorta, liver = _AORTA_AND_LIVER_HU[phase]
    left, back = np.meshgrid(np.arange(-40, 40) * 4.0, np.arange(-32, 32) * 4.0, indexing="ij")
    plane = np.full(left.shape, -1000.0)
    for x, y, width, depth, hu in [
        (0, 0, 150, 110, 45),
        (0, 0, 138, 98, -95),
        (-70, -10, 58, 65, liver),
        (0, 65, 22, 20, 700),
        (0, 65, 17, 15, 180),
        (15, 22, 13, 13, aorta),
    ]:
        plane[np.hypot((left - x) / width, (back - y) / depth) <= 1] = hu
    noise = np.random.default_rng(seed).normal(0, 4, (*plane.shape, slices))
    return np.rint(plane[..., None] + noise).astype(np.int16), axial_affine((4, 4, step_mm))


def decimals(values):
    return [f"{value:.9g}" for value in values]


def make_slices(hu, affine=None, *, slope=1, intercept=-1024, dtype="i2", **tags):
    """Return one CT data set for each z. `tags` are keywords; None removes an element.

    `slope` and `intercept` may hold a value for each slice. A sheared affine gives a tilted stack.
    """
    lps = np.diag([-1, -1, 1, 1]) @ (axial_affine() if affine is None else affine)
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    shared = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientName": "Example^Erin",
        "PatientBirthDate": "19570203",
        "PatientID": "P001",
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=[tags.get("PatientID") or "P001"]),
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 2,
        "StudyDate": "20210304",
        "ImageOrientationPatient": decimals((lps[:3, :2] / spacing[:2]).T.ravel()),
        "PixelSpacing": decimals(spacing[1::-1]),
        "SliceThickness": f"{spacing[2]:.6g}",
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Rows": hu.shape[1],
        "Columns": hu.shape[0],
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(np.dtype(dtype).kind == "i"),
    }
    count = hu.shape[2]
    slopes, intercepts = np.broadcast_to(slope, count), np.broadcast_to(intercept, count)
    datasets = []
    for z in range(count):
        stored = np.rint((hu[:, :, z].T.astype(float) - intercepts[z]) / slopes[z])
        own = {
            "SOPInstanceUID": uid.generate_uid(),
            "InstanceNumber": z + 1,
            "ImagePositionPatient": decimals((lps @ [0, 0, z, 1])[:3]),
            "RescaleSlope": f"{slopes[z]:.9g}",
            "RescaleIntercept": f"{intercepts[z]:.9g}",
            "PixelData": stored.astype(np.int64).astype(dtype).tobytes(),
        }
        dataset = Dataset()
        for keyword, value in (shared | own | tags).items():
            if value is not None:
                setattr(dataset, keyword, value)
        datasets.append(dataset)
    return datasets


def as_multiframe(slices):
    """Return classic slices as one Enhanced CT data set."""

    def move(source, group, sequence, *keywords):
        item = Dataset()
        for keyword in keywords:
            item[keyword] = source[keyword]
            merged.pop(keyword, None)
        setattr(group, sequence, [item])

    merged, shared = copy.deepcopy(slices[0]), Dataset()
    move(slices[0], shared, "PlaneOrientationSequence", "ImageOrientationPatient")
    move(slices[0], shared, "PixelMeasuresSequence", "PixelSpacing", "SliceThickness")
    merged.SharedFunctionalGroupsSequence = [shared]
    merged.PerFrameFunctionalGroupsSequence = [Dataset() for _ in slices]
    for one, group in zip(slices, merged.PerFrameFunctionalGroupsSequence, strict=True):
        move(one, group, "PlanePositionSequence", "ImagePositionPatient")
        move(one, group, "PixelValueTransformationSequence", "RescaleSlope", "RescaleIntercept")
    merged.SOPClassUID = uid.EnhancedCTImageStorage
    merged.NumberOfFrames = len(slices)
    merged.PixelData = b"".join(one.PixelData for one in slices)
    return merged


def encode(dataset, syntax=uid.ExplicitVRLittleEndian):
    """Return the bytes of a DICOM file."""
    dataset = copy.copy(dataset) if syntax == uid.ExplicitVRLittleEndian else copy.deepcopy(dataset)
    dataset.preamble = bytes(128)
    meta = dataset.file_meta = FileMetaDataset()
    meta.FileMetaInformationGroupLength = 0
    meta.MediaStorageSOPClassUID = dataset.get("SOPClassUID", "")
    meta.MediaStorageSOPInstanceUID = dataset.get("SOPInstanceUID", "")
    meta.TransferSyntaxUID = syntax
    if "PixelData" in dataset:
        dataset["PixelData"].VR = "OW"
        words = np.frombuffer(dataset.PixelData, "i2" if dataset.PixelRepresentation else "u2")
        if syntax == uid.ExplicitVRBigEndian:
            dataset.PixelData = words.byteswap().tobytes()
        elif syntax == uid.RLELossless:
            meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
        elif syntax in ENCODERS:
            frames = words.reshape(-1, dataset.Rows, dataset.Columns)
            dataset.PixelData = encapsulate([bytes(ENCODERS[syntax](frame)) for frame in frames])
            dataset["PixelData"].VR = "OB"
    buffer = io.BytesIO()
    dcmwrite(buffer, dataset)
    return buffer.getvalue()


def save(datasets, folder, *, syntax=uid.ExplicitVRLittleEndian, name="IM{:04d}.dcm"):
    """Write data sets as numbered files, and return their paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder) / name.format(number + 1) for number in range(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        path.write_bytes(encode(dataset, syntax))
    return paths


def write_series(folder, hu, affine=None, *, syntax=uid.ExplicitVRLittleEndian, **options):
    """Write a volume as one series, and return its files. `options` go to `make_slices`."""
    return save(make_slices(hu, affine, **options), folder, syntax=syntax)


def assert_same(volume, hu, affine=None):
    """Check that a volume holds these values at these places, whatever the order of its axes."""
    from nibabel import Nifti1Image, as_closest_canonical

    found = as_closest_canonical(Nifti1Image(volume.hu, volume.affine))
    wanted = Nifti1Image(hu.astype(np.float32), axial_affine() if affine is None else affine)
    wanted = as_closest_canonical(wanted)
    np.testing.assert_array_equal(np.asarray(found.dataobj), np.asarray(wanted.dataobj))
    np.testing.assert_allclose(found.affine, wanted.affine, atol=1e-3)
