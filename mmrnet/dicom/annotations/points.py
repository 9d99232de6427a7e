"""Read a point in the tumour as a person types it, and check that it lies in the patient."""

import re

import numpy as np

from mmrnet.dicom.annotations.identity import check_frame_of_reference
from mmrnet.dicom.reading.geometry import LPS_TO_RAS
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.volume import Volume
from mmrnet.dicom.volume_files.geometry import corners, slice_axis
from mmrnet.errors import AnnotationError

_AIR_HU = -920
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?")
_ON_IMAGE = re.compile(r"series\W*([\w.-]+?)[\s,;]+image[\s:=#]*(\d+)[\s,;]+pixel(.*)")


def read_point(text: str, study: Study, volume: Volume) -> np.ndarray:
    """Return in RAS mm the point "x y z" (LPS mm) or "series 4 image 57 pixel 251 310"."""
    plain = re.sub("[−–\u2010-\u2012\u2014]", "-", text.strip().lower())
    if not (on_image := _ON_IMAGE.fullmatch(plain)):
        return LPS_TO_RAS[:3, :3] @ _numbers(plain.replace("mm", " "), 3, text)
    name, image, pixel = on_image[1], int(on_image[2]), _numbers(on_image[3], 2, text)
    stacks = [one for one in study.series if one.frames]
    found = [
        (one, frame)
        for one in stacks
        if name in (one.id, str(one.number))
        for frame in one.frames
        if image == (frame.number + 1 if frame.layout.frames > 1 else frame.instance)
    ]
    if len(found) != 1:
        raise AnnotationError(
            f"The point {text!r} names {len(found) or 'no'} images of {study}, whose DICOM series "
            f"of slices are: {', '.join(one.id for one in stacks) or 'none'}. Check the series "
            "and image numbers, or give the point as x y z in millimetres."
        )
    series, frame = found[0]
    check_frame_of_reference(f"The point {text!r}", series.frame_of_reference, study, volume)
    steps_mm = np.reshape(frame.orientation or (), (2, 3)).T * np.flip(frame.spacing or ())
    return LPS_TO_RAS[:3, :3] @ np.add(frame.position or (), steps_mm @ pixel)


def _numbers(plain: str, count: int, text: str) -> np.ndarray:
    """Commas are decimal commas where spaces or semicolons part the numbers."""
    bare = re.sub(r"[][(){}]|^\s*[:=]", " ", plain).strip()
    parts = re.split(r"\s*[;\\]\s*|\s*,\s+|\s+,?", bare)
    parts = parts if len(parts) > 1 else bare.split(",")
    if len(parts) != count or not all(map(_NUMBER.fullmatch, parts)):
        raise AnnotationError(
            f"The point {text!r} cannot be read. Give three numbers in DICOM patient millimetres, "
            "as in '-41.5 12 -230'; or a place on an image, as in 'series 4 image 57 pixel "
            "251 310'; or a .mrk.json or .fcsv file of 3D Slicer."
        )
    return np.array([float(part.replace(",", ".")) for part in parts])


def check_point(point_ras_mm: np.ndarray, volume: Volume, text: str) -> None:
    """Refuse a point outside the scan, or in air that reaches the edge of its slice."""
    from scipy import ndimage

    remedy = (
        "Check that it was placed on this scan, and that typed numbers are DICOM patient "
        "coordinates: x grows to the patient's left, y to the back, and z to the head."
    )
    voxel = np.rint(np.linalg.solve(volume.affine, [*point_ras_mm, 1])[:3])
    if not ((voxel >= 0) & (voxel < volume.hu.shape)).all():
        reach = corners(LPS_TO_RAS @ volume.affine, volume.hu.shape).T
        spans = ", ".join(
            f"{axis} {mm.min():.0f} to {mm.max():.0f}"
            for axis, mm in zip("xyz", reach, strict=True)
        )
        raise AnnotationError(
            f"The point {text!r} lies outside the scan, which covers {spans} mm. {remedy}"
        )
    axis = slice_axis(volume.affine)
    plane = np.moveaxis(volume.hu, axis, 0)[int(voxel[axis])]
    is_air = ndimage.uniform_filter(plane, 3, np.float32) < _AIR_HU
    if not ndimage.binary_fill_holes(~is_air)[tuple(np.delete(voxel, axis).astype(int))]:
        raise AnnotationError(f"The point {text!r} lies in the air outside the body. {remedy}")
