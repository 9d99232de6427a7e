"""A tumour's mask, whatever file it came from: choosing it, checking it, placing it on a scan."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from mmrnet.dicom.annotations.identity import Origin
from mmrnet.dicom.volume_files.geometry import corners, spacing_mm
from mmrnet.errors import AnnotationError

MIN_VOXELS = 16
MAX_LITRES = 5
_GAS_HU = -950  # Aerated lung and ground-glass nodules lie above it.
_LISTED_SEGMENTS = 12
# A voxel of the scan may lie just between two of a mask. It goes to the left, posterior or upper
# one, whatever the order and the rounding of the numbers in the file.
_NUDGE_RAS_MM = (-0.002, -0.002, 0.002)


@dataclass(frozen=True)
class Segment:
    """One labelled region of an annotation. Its name is empty if the format has none."""

    number: int
    name: str = ""

    def __str__(self) -> str:
        return f"{self.number} {self.name!r}" if self.name else str(self.number)


def choose_segment(
    segments: Sequence[Segment], wanted: str | int | None, source: str, noun: str = "segment"
) -> Segment:
    """Return the segment with the wanted number or name, or else the only one."""
    if not segments:
        raise AnnotationError(f"{source} marks nothing. Mark the tumour, and save it again.")
    text = "" if wanted is None else str(wanted).strip()
    number = None
    with suppress(ValueError):
        number = float(text)  # A spreadsheet may hold 2 as 2.0.
    found = [
        one
        for one in segments
        if not text or one.number == number or one.name.strip().casefold() == text.casefold()
    ]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(map(str, segments[:_LISTED_SEGMENTS]))
    listed += ", …" * (len(segments) > _LISTED_SEGMENTS)
    fault = f"{len(found)} {noun}s" if found else f"no {noun}"
    fault += f" {text!r}; it has {listed}" if text else f": {listed}"
    raise AnnotationError(
        f"{source} has {fault}. Say which is the tumour, by its number or name, in the 'segment' "
        "column or by --segment."
    )


def box_around(places_ras_mm: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop of the voxels that enclose places (n, 3). They may be negative."""
    voxels = (places_ras_mm - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T
    return np.floor(voxels.min(axis=0)).astype(int), np.ceil(voxels.max(axis=0)).astype(int) + 1


def bounding_box(marked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where the nonzero voxels start and stop on each axis, or else the first voxel."""
    filled = [np.flatnonzero(marked.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    start, stop = np.array([(side[0], side[-1] + 1) if side.size else (0, 1) for side in filled]).T
    return start, stop


def shifted(affine: np.ndarray, start: np.ndarray, *, nudge: int = 0) -> np.ndarray:
    """Return the affine of a grid that begins at voxel `start`.

    `nudge` is 1 for a grid that samples a mask, and -1 for one that will be sampled in its turn.
    """
    moved = affine.astype(float)
    moved[:3, 3] += affine[:3, :3] @ start + np.multiply(nudge, _NUDGE_RAS_MM)
    return moved


@dataclass(frozen=True, kw_only=True, eq=False)
class Mask:
    """`marked` is boolean [x, y, z], and `affine` maps its voxels to RAS mm."""

    marked: np.ndarray = field(repr=False)
    affine: np.ndarray
    source: str
    origin: Origin = field(default_factory=Origin)

    def on_scan(self, hu: np.ndarray, affine: np.ndarray) -> np.ndarray:
        """Return which voxels of a scan [x, y, z] are marked, by the nearest voxel of the mask.

        Raises
        ------
        AnnotationError
            If the mask cannot be the outline of a tumour in this scan.
        """
        if self._has_lost_geometry(hu.shape, affine):
            raise AnnotationError(
                f"{self.source} has the scan's number of voxels, but not its spacing and position: "
                "it was saved without the scan's geometry. Save it again with that geometry."
            )
        tight = self.cropped()
        count = int(np.count_nonzero(tight.marked))
        if (litres := count * abs(np.linalg.det(self.affine)) / 1e6) > MAX_LITRES:
            raise AnnotationError(
                f"{self.source} marks {litres:.0f} litres, which is too much for a tumour. "
                "Give a mask that is 0 everywhere except in the tumour."
            )
        if (outside := tight._fraction_outside(hu.shape, affine)) > 0.5:
            raise AnnotationError(
                f"{self.source} lies {outside:.0%} outside the scan. Check that it was drawn on "
                "this series, and saved with its geometry."
            )
        inside = tight.resampled(hu.shape, affine)
        values = hu.T[inside.T]
        if (fewest := min(count, len(values))) < MIN_VOXELS:
            raise AnnotationError(
                f"{self.source} marks only {fewest} voxel(s), and at least {MIN_VOXELS} are "
                "needed. Outline the whole tumour."
            )
        if np.median(values) < _GAS_HU:
            raise AnnotationError(
                f"{self.source} marks mostly air in this scan. Check that it was drawn on this "
                "series, and saved with its geometry."
            )
        return inside

    def resampled(self, shape: tuple[int, ...], affine: np.ndarray, nudge: int = 1) -> np.ndarray:
        """Return which voxels of a grid are marked, unchecked. See `shifted` for `nudge`."""
        from scipy import ndimage

        with_rim = corners(shifted(self.affine, -np.ones(3)), tuple(np.add(self.marked.shape, 2)))
        start, stop = (side.clip(0, shape) for side in box_around(with_rim, affine))
        inside = np.zeros(shape, bool, order="F")
        inside[tuple(map(slice, start, stop))] = ndimage.affine_transform(
            self.marked.view(np.uint8),
            np.linalg.inv(self.affine) @ shifted(affine, start, nudge=nudge),
            output_shape=tuple(stop - start),
            order=0,
            mode="grid-constant",
        )
        return inside

    def cropped(self) -> "Mask":
        """Return the same mask without the empty planes around it."""
        start, stop = bounding_box(self.marked)
        marked = self.marked[tuple(map(slice, start, stop))]
        return replace(self, marked=marked, affine=shifted(self.affine, start))

    def _has_lost_geometry(self, shape: tuple[int, ...], affine: np.ndarray) -> bool:
        """Tell whether the mask has the scan's size but a default origin or spacing."""
        is_default = not self.affine[:3, 3].any() or np.allclose(spacing_mm(self.affine), 1)
        if not is_default or sorted(shape) != sorted(self.marked.shape):
            return False
        own, scans = corners(self.affine, self.marked.shape), corners(affine, shape)
        apart_mm = np.linalg.norm(own[:, None] - scans, axis=-1).min(axis=1).max()
        return bool(apart_mm > spacing_mm(affine).max())

    def _fraction_outside(self, shape: tuple[int, ...], affine: np.ndarray) -> float:
        marked = np.flatnonzero(self.marked.T)
        sample = np.unravel_index(marked[:: 1 + len(marked) // 100_000], self.marked.shape, "F")
        to_scan = np.linalg.inv(affine) @ self.affine
        places = np.rint(np.transpose(sample) @ to_scan[:3, :3].T + to_scan[:3, 3])
        return float(((places < 0) | (places >= shape)).any(axis=1).sum() / max(1, len(places)))
