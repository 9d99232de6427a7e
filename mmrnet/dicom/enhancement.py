"""Measure contrast enhancement in a few axial slices: of the aorta, and of the solid organs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

SAMPLED_SLICES = 9
_PIXEL_MM = 2.5
_FLAT_HU = 30  # The range of values across 7.5 mm of one organ.
_BODY_HU = -300
_MIN_AORTA_SLICES = 3
_MIN_TRUNK_CM2 = 150
_RING_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)


@dataclass(frozen=True, kw_only=True)
class Enhancement:
    """What the images show. A value is None where the structure was not found.

    Attributes
    ----------
    organs_hu
        The level of the brighter even soft tissue, which in the upper abdomen is the liver.
    aorta_hu
        The level of the brightest round structure that runs along the midline.
    body_cm2
        The largest cross-section of the body.
    """

    organs_hu: float | None
    aorta_hu: float | None
    body_cm2: float

    def __str__(self) -> str:
        levels = {"aorta": self.aorta_hu, "organs": self.organs_hu}
        found = [f"{name} {hu:.0f} HU" for name, hu in levels.items() if hu is not None]
        return ", ".join(found) or "no organ found"

    @property
    def enhanced(self) -> bool | None:
        """True or False where the images leave no doubt. Unenhanced blood is 30 to 55 HU."""
        if self.organs_hu is None:
            return None
        if self.organs_hu >= 90 or (self.aorta_hu or 0) >= 110:
            return True
        is_dim = self.aorta_hu is not None and self.aorta_hu <= 60 and self.organs_hu <= 72
        return False if is_dim and self.body_cm2 >= _MIN_TRUNK_CM2 else None

    @property
    def arterial(self) -> bool:
        """Whether the aorta is far brighter than the organs, as it is before the portal phase."""
        aorta, organs = self.aorta_hu or 0, self.organs_hu or 0
        return organs > 0 and aorta >= 200 and aorta >= 2.3 * organs


def measure(slices: Iterable[np.ndarray], steps_ras: np.ndarray) -> Enhancement:
    """Measure slices in HU. The rows of `steps_ras` are their two array axes, in RAS mm."""
    import cv2

    lateral = int((np.abs(steps_ras[:, 0]) / np.linalg.norm(steps_ras, axis=1)).argmax())
    scale = np.linalg.norm(steps_ras, axis=1) / _PIXEL_MM
    tissue, discs, body_cm2 = [np.empty(0)], [], 0.0
    for index, plane in enumerate(slices):
        height, width = np.clip(np.rint(plane.shape * scale), 1, 400).astype(int).tolist()
        image = cv2.resize(plane.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        image = image if lateral == 1 else image.T
        image = np.ascontiguousarray(image[:, :: -1 if steps_ras[lateral, 0] > 0 else 1])
        level = cv2.blur(image, (3, 3))  # Columns now run towards the patient's left.
        spread = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        tissue.append(level[(spread < _FLAT_HU) & (level > 20) & (level < 200)])
        body_cm2 = max(body_cm2, np.count_nonzero(image > _BODY_HU) * _PIXEL_MM**2 / 100)
        discs += [(index, *disc) for disc in _midline_discs(image, level, spread)]
    values = np.concatenate(tissue)
    organs = float(np.quantile(values, 0.75)) if len(values) >= 200 else None
    return Enhancement(
        organs_hu=organs, aorta_hu=_brightest_column(np.array(discs)), body_cm2=body_cm2
    )


def _midline_discs(image: np.ndarray, level: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return (row, column, HU) of points inside even discs of a vessel's size near the midline."""
    body = np.argwhere(image > _BODY_HU)
    if not len(body):
        return np.empty((0, 3))
    even = (spread < np.maximum(_FLAT_HU, 0.2 * level)) & (level > 20) & (level < 650)
    points = np.argwhere(even)
    depth, left = ((points - body.mean(axis=0)) * _PIXEL_MM).T
    points = points[(np.abs(depth) < 60) & (left > -15) & (left < 35)]
    hu = level[tuple(points.T)]
    radii = np.arange(7.5, 21, _PIXEL_MM) / _PIXEL_MM
    offsets = radii[:, None, None] * np.c_[np.sin(_RING_ANGLES), np.cos(_RING_ANGLES)]
    where = np.clip(np.rint(points[:, None, None] + offsets), 0, np.array(image.shape) - 1)
    rings = image[tuple(np.moveaxis(where.astype(int), -1, 0))] - hu[:, None, None]
    margin = np.maximum(30, 0.25 * hu)[:, None, None]
    # Going outwards, a vessel gives way to darker tissue. Marrow first meets brighter bone.
    darker, brighter = rings < -margin, rings > margin
    ends_in_dark = (darker & ~np.logical_or.accumulate(brighter, axis=1)).any(axis=1)
    return np.c_[points, hu][ends_in_dark.mean(axis=1) >= 0.75]


def _brightest_column(discs: np.ndarray) -> float | None:
    """Return the level of the brightest disc that recurs, in place and level, on several slices."""
    if not len(discs):
        return None
    for _, row, column, hu in discs[np.argsort(-discs[:, 3])]:
        near = np.hypot(discs[:, 1] - row, discs[:, 2] - column) * _PIXEL_MM <= 15
        same = discs[near & (np.abs(discs[:, 3] - hu) <= max(15, 0.15 * hu))]
        if len(set(same[:, 0])) >= _MIN_AORTA_SLICES:
            return float(np.median(same[:, 3]))
    return None


def spread_over(count: int) -> np.ndarray:
    """Return which of `count` slices to measure."""
    return np.unique(((np.arange(SAMPLED_SLICES) + 0.5) * count / SAMPLED_SLICES).astype(int))
