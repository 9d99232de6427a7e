"""Measure contrast enhancement in a few axial slices: of the aorta, and of the solid organs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

SAMPLED_SLICES = 9
_PIXEL_MM = 2.5
_PIXEL_CM2 = _PIXEL_MM**2 / 100
_FLAT_HU = 30  # The range of values across 7.5 mm of one organ.
_BODY_HU = -300
_DIM_HU = 80
_MIN_SLICES = 3
_MIN_TRUNK_CM2 = 150
_MIN_ORGAN_RADIUS_MM = 25  # The muscles of the trunk are thinner.
_MIN_CORE_MM = 20
_GIRDLE_CM2 = 9  # More bone than this on each side is not ribs.
_RING_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)


@dataclass(frozen=True, kw_only=True)
class Enhancement:
    """What the images show. A value is None where the structure was not found.

    Attributes
    ----------
    organs_hu
        The level of the brighter even soft tissue, which in the upper abdomen is the liver.
    aorta_hu
        The level of the round structure that runs along the midline.
    body_cm2
        The largest cross-section of the body.
    large_organ_hu
        The level of a thick organ, such as the liver, in the slice where it is second brightest.
        In a long scan it shows what `organs_hu`, being mostly muscle, does not.
    shows_large_organ
        Whether several slices hold an even organ as thick as the liver, spleen or heart.
    """

    organs_hu: float | None
    aorta_hu: float | None
    body_cm2: float
    large_organ_hu: float | None
    shows_large_organ: bool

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
        # A dim aorta can vanish beside the liver, where a bright one would have been found.
        is_blood_dim = self.shows_large_organ if self.aorta_hu is None else self.aorta_hu <= 60
        is_dim = is_blood_dim and self.organs_hu <= 72 and self._brightest_hu < 90
        return False if is_dim and self.body_cm2 >= _MIN_TRUNK_CM2 else None

    @property
    def arterial(self) -> bool:
        """Whether the aorta is far brighter than the organs, as it is before the portal phase."""
        aorta, organs = self.aorta_hu or 0, self._brightest_hu
        if aorta >= 280:
            return organs > 0 and aorta >= (2.3 if organs < 105 else 2.7) * organs
        # A venous aorta can be this bright too, so an organ must be there to compare it with.
        is_far_brighter = aorta >= (2.3 if aorta >= 240 else 2.7) * organs
        return aorta >= 200 and self.large_organ_hu is not None and is_far_brighter

    @property
    def venous(self) -> bool:
        """Whether the organs are bright, and the aorta is still somewhat brighter."""
        aorta, organs = self.aorta_hu or 0, self._brightest_hu
        return organs >= 95 and max(130, 1.05 * organs) <= aorta <= 1.9 * organs

    @property
    def _brightest_hu(self) -> float:
        return max(self.organs_hu or 0, self.large_organ_hu or 0)


def measure(slices: Iterable[np.ndarray], steps_ras: np.ndarray) -> Enhancement:
    """Measure slices in HU. The rows of `steps_ras` are their two array axes, in RAS mm."""
    import cv2

    lateral = int((np.abs(steps_ras[:, 0]) / np.linalg.norm(steps_ras, axis=1)).argmax())
    backwards = -1 if steps_ras[1 - lateral, 1] > 0 else 1
    leftwards = -1 if steps_ras[lateral, 0] > 0 else 1
    scale = np.linalg.norm(steps_ras, axis=1) / _PIXEL_MM
    tissue: list[np.ndarray] = [np.empty(0)]
    large_organs: list[float] = []
    discs, body_cm2, organ_slices = [], 0.0, 0
    for index, plane in enumerate(slices):
        height, width = np.clip(np.rint(plane.shape * scale), 1, 400).astype(int).tolist()
        image = cv2.resize(plane.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        image = image if lateral == 1 else image.T
        image = np.ascontiguousarray(image[::backwards, ::leftwards])
        level = cv2.blur(image, (3, 3))  # Rows now run backwards, and columns to the left.
        spread = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        tissue.append(level[(spread < _FLAT_HU) & (level > 20) & (level < 200)])
        solid = ((spread < 1.5 * _FLAT_HU) & (level > 30) & (level < 200)).astype(np.uint8)
        depth_mm = cv2.distanceTransform(solid, cv2.DIST_L2, 3) * _PIXEL_MM
        organ_slices += bool(depth_mm.max() >= _MIN_ORGAN_RADIUS_MM)
        if (core := depth_mm >= max(_MIN_CORE_MM, 0.8 * depth_mm.max())).any():
            large_organs.append(float(np.median(level[core])))
        body_cm2 = max(body_cm2, np.count_nonzero(image > _BODY_HU) * _PIXEL_CM2)
        discs += [(index, *disc) for disc in _midline_discs(image, level, spread)]
    values = np.concatenate(tissue)
    organs = float(np.quantile(values, 0.75)) if len(values) >= 200 else None
    return Enhancement(
        organs_hu=organs,
        aorta_hu=_aorta_level(np.array(discs)),
        body_cm2=body_cm2,
        large_organ_hu=sorted(large_organs)[-2:][0] if large_organs else None,
        shows_large_organ=organ_slices >= _MIN_SLICES,
    )


def _midline_discs(image: np.ndarray, level: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return (row, column, HU) of points inside even discs of a vessel's size near the midline."""
    body = np.argwhere(image > _BODY_HU)
    if not len(body):
        return np.empty((0, 3))
    even = (spread < np.maximum(_FLAT_HU, 0.15 * level)) & (level > 20) & (level < 650)
    centre = body.mean(axis=0)
    across = (np.arange(image.shape[1]) - centre[1]) * _PIXEL_MM
    dense = min(np.count_nonzero(image[:, side] > 200) for side in (across < -45, across > 45))
    if dense * _PIXEL_CM2 > _GIRDLE_CM2:
        even &= (
            level > _DIM_HU
        )  # Between the hips or shoulders, a dim disc is gut and not the aorta.
    points = np.argwhere(even)
    depth, left = ((points - centre) * _PIXEL_MM).T
    points = points[(np.abs(depth) < 60) & (left > -15) & (left < 35)]
    hu = level[tuple(points.T)]
    radii = np.arange(7.5, 18, _PIXEL_MM) / _PIXEL_MM
    offsets = radii[:, None, None] * np.c_[np.sin(_RING_ANGLES), np.cos(_RING_ANGLES)]
    strides = [image.shape[1], 1]
    where = (points @ strides)[:, None, None] + np.rint(offsets).astype(int) @ strides
    rings = image.take(where, mode="clip") - hu[:, None, None]
    margin = np.maximum(30, 0.25 * hu)[:, None, None]
    # Going outwards, a vessel gives way to darker tissue. Marrow first meets brighter bone.
    darker, brighter = rings < -margin, rings > np.maximum(30, margin / 2)
    ends_in_dark = (darker & ~np.logical_or.accumulate(brighter, axis=1)).any(axis=1)
    return np.c_[points, hu][ends_in_dark.mean(axis=1) >= 2 / 3]


def _aorta_level(discs: np.ndarray) -> float | None:
    """Return the level of the disc that recurs most, in place and level. Bright ones come first."""
    columns = []
    for _, row, column, hu in discs[:: 1 + len(discs) // 200]:
        near = np.hypot(discs[:, 1] - row, discs[:, 2] - column) * _PIXEL_MM <= 15
        same = discs[near & (np.abs(discs[:, 3] - hu) <= max(15, 0.15 * hu))]
        count = len(set(same[:, 0].tolist()))
        if count >= _MIN_SLICES:
            columns.append((hu > _DIM_HU, count, same[:, 3].mean(), row, column))
    if not columns:
        return None
    _, count, hu, row, column = max(columns)
    # An evenly dense vertebra passes for a vessel, but has the aorta running in front of it.
    in_front = [
        other
        for other in columns
        if other[0] and other[1] >= count - 1 and 20 < (row - other[3]) * _PIXEL_MM < 55
        if abs(column - other[4]) * _PIXEL_MM < 25
    ]
    return float(max(in_front)[2] if in_front else hu)


def sample_indices(count: int) -> np.ndarray:
    """Return which of `count` slices to measure."""
    return np.unique(((np.arange(SAMPLED_SLICES) + 0.5) * count / SAMPLED_SLICES).astype(int))
