"""A tumour's mask, whatever file it came from: choosing it, checking it, placing it on a scan."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mmrnet.codes import Reason
from mmrnet.dicom.volume_files.geometry import corners, spacing_mm
from mmrnet.errors import ImageError

MIN_VOXELS = 16
MAX_LITRES = 5
_GAS_HU = -950  # Aerated lung and ground-glass nodules lie above it.
_LISTED_SEGMENTS = 12


@dataclass(frozen=True)
class Segment:
    """One labelled region of an annotation. Its name is empty if the format has none."""

    number: int
    name: str = ""

    def __str__(self) -> str:
        return f"{self.number} {self.name!r}" if self.name else str(self.number)


def choose_segment(segments: Sequence[Segment], wanted: str | int | None, source: str) -> Segment:
    """Return the segment with the wanted number or name, or else the only one."""
    if not segments:
        raise ImageError(
            f"{source} marks nothing. Outline the tumour, and save the mask again.",
            Reason.ANNOTATION,
        )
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
    fault = f"{len(found)} segments" if found else "no segment"
    fault += f" {text!r}; it has {listed}" if text else f": {listed}"
    raise ImageError(
        f"{source} has {fault}. Say which is the tumour, by its number or name, in the 'segment' "
        "column or by --segment.",
        Reason.ANNOTATION,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Mask:
    """`marked` is boolean [x, y, z], and `affine` maps its voxels to RAS mm."""

    marked: np.ndarray = field(repr=False)
    affine: np.ndarray
    source: str

    def on_scan(self, hu: np.ndarray, affine: np.ndarray) -> np.ndarray:
        """Return which voxels of a scan [x, y, z] are marked, by the nearest voxel of the mask.

        Raises
        ------
        ImageError
            If the mask cannot be the outline of a tumour in this scan.
        """
        from scipy import ndimage

        if self._has_lost_geometry(hu.shape, affine):
            raise ImageError(
                f"{self.source} has the scan's number of voxels, but not its spacing and position: "
                "it was saved without the scan's geometry. Save it again with that geometry.",
                Reason.ANNOTATION,
            )
        count = int(np.count_nonzero(self.marked))
        if (litres := count * abs(np.linalg.det(self.affine)) / 1e6) > MAX_LITRES:
            raise ImageError(
                f"{self.source} marks {litres:.0f} litres, which is too much for a tumour. "
                "Give a mask that is 0 everywhere except in the tumour.",
                Reason.ANNOTATION,
            )
        if (outside := self._fraction_outside(hu.shape, affine)) > 0.5:
            raise ImageError(
                f"{self.source} lies {outside:.0%} outside the scan. Check that it was drawn on "
                "this series, and saved with its geometry.",
                Reason.ANNOTATION,
            )
        inside = ndimage.affine_transform(
            self.marked.view(np.uint8),
            np.linalg.inv(self.affine) @ affine,
            output_shape=hu.shape,
            order=0,
            mode="grid-constant",
        ).view(bool)
        values = hu[inside]
        if (fewest := min(count, len(values))) < MIN_VOXELS:
            raise ImageError(
                f"{self.source} marks only {fewest} voxel(s), and at least {MIN_VOXELS} are "
                "needed. Outline the whole tumour.",
                Reason.ANNOTATION,
            )
        if np.median(values) < _GAS_HU:
            raise ImageError(
                f"{self.source} marks mostly air in this scan. Check that it was drawn on this "
                "series, and saved with its geometry.",
                Reason.ANNOTATION,
            )
        return inside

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
