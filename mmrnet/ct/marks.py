"""A mask and a point on their scan, in words and pictures, for a person to check."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from scipy import ndimage

from mmrnet.dicom import Study, Volume
from mmrnet.dicom.annotations import Annotation, read_annotation
from mmrnet.dicom.reading.hounsfield import AIR_HU
from mmrnet.dicom.volume_files.geometry import corners, spacing_mm

_SIDE_PX = 256
_CLOSE_UP_MM = 120
_NEAR_PLANE_MM = 5
_OUTLINE_RGB, _POINT_RGB = (255, 64, 64), (0, 200, 255)
# The RAS directions of a picture, from left to right and from top to bottom.
_DIRECTIONS = {
    "axial": np.array([(-1, 0, 0), (0, -1, 0)]),
    "coronal": np.array([(-1, 0, 0), (0, 0, -1)]),
    "sagittal": np.array([(0, -1, 0), (0, 0, -1)]),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Marks:
    """`inside` are the mask's voxels. `places_ras_mm` has a place for "mask", "point" or both."""

    options: Mapping[str, str]
    volume: Volume
    inside: np.ndarray | None
    places_ras_mm: Mapping[str, np.ndarray]

    def to_dict(self) -> dict[str, Any]:
        """Return each mark's place in LPS mm and its median HU, and the mask's volume."""
        hu, affine, facts = self.volume.hu, self.volume.affine, {}
        for name, place in self.places_ras_mm.items():
            voxel = tuple(np.rint(np.linalg.solve(affine, [*place, 1])[:3]).astype(int))
            values = hu[self.inside if name == "mask" else voxel]
            place_lps = (place * (-1, -1, 1)).round(1) + 0.0
            facts[name] = {"xyz_mm": place_lps.tolist(), "hu": float(np.median(values))}
            if name == "mask":
                facts[name]["ml"] = round(values.size * abs(float(np.linalg.det(affine))) / 1000, 2)
        return facts

    def sentences(self) -> list[str]:
        lines = []
        for name, facts in self.to_dict().items():
            size = f"{facts['ml']:g} ml around" if "ml" in facts else "at"
            place = " ".join(f"{mm:g}" for mm in facts["xyz_mm"])
            lines.append(f"{name.capitalize()}: {size} {place} mm, {facts['hu']:.0f} HU")
        return lines

    def pictures(self, window_hu: tuple[float, float]) -> list[dict[str, np.ndarray]]:
        """Return for each mark three RGB planes through it, of the whole scan and in close-up."""
        reach = corners(self.volume.affine, self.volume.hu.shape)
        rows = []
        for name, place in self.places_ras_mm.items():
            whole, close = {}, {}
            for view, axes in _DIRECTIONS.items():
                middle = place + axes @ (reach.mean(axis=0) - place) @ axes
                width_mm = np.ptp(reach @ axes.T, axis=0).max()
                whole[f"{view} through the {name}"] = self._plane(middle, axes, width_mm, window_hu)
                close[f"{view} close-up"] = self._plane(place, axes, _CLOSE_UP_MM, window_hu)
            rows.append(whole | close)
        return rows

    def _plane(
        self, middle: np.ndarray, axes: np.ndarray, width_mm: float, window_hu: tuple[float, float]
    ) -> np.ndarray:
        affine, pixel_mm = self.volume.affine, width_mm / _SIDE_PX
        offsets_xy = np.indices((_SIDE_PX, _SIDE_PX)).T - _SIDE_PX // 2
        places = middle + offsets_xy @ axes * pixel_mm
        voxels = np.moveaxis((places - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T, -1, 0)
        hu = ndimage.map_coordinates(self.volume.hu, voxels, float, 1, "grid-constant", AIR_HU)
        picture = np.interp(hu, window_hu, (0, 255)).astype(np.uint8)[..., None].repeat(3, -1)
        if self.inside is not None:
            marked = ndimage.map_coordinates(self.inside, voxels, order=0, mode="grid-constant")
            picture[ndimage.binary_dilation(marked, iterations=2) & ~marked] = _OUTLINE_RGB
        point = self.places_ras_mm.get("point")
        if point is not None and abs(np.cross(*axes) @ (point - middle)) < _NEAR_PLANE_MM:
            x, y = np.rint(axes @ (point - middle) / pixel_mm + _SIDE_PX // 2)
            cv2.drawMarker(picture, (int(x), int(y)), _POINT_RGB, cv2.MARKER_CROSS, 15, 2)
        return picture


def place_marks(options: Mapping[str, str], study: Study, volume: Volume) -> Marks:
    """Read and check a study's annotation. A mask's place is the voxel farthest from its edge."""
    annotation = read_annotation(options, study, volume) or Annotation()
    inside, places = None, {}
    if annotation.mask:
        inside = annotation.mask.on_scan(volume.hu, volume.affine)
        (box,) = ndimage.find_objects(inside.view(np.uint8))
        depth = ndimage.distance_transform_edt(np.pad(inside[box], 1), spacing_mm(volume.affine))
        voxel = np.add(ndimage.maximum_position(depth), [side.start - 1 for side in box])
        places["mask"] = (volume.affine @ [*voxel, 1])[:3]
    if annotation.point_ras_mm is not None:
        places["point"] = annotation.point_ras_mm
    return Marks(options=options, volume=volume, inside=inside, places_ras_mm=places)
