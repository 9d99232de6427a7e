"""A region that was marked slice by slice, as in a SEG or an RTSTRUCT, and its voxels on a scan."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mmrnet.dicom.annotations.masks import box_around, shifted
from mmrnet.dicom.reading.geometry import LPS_TO_RAS, slice_locations
from mmrnet.dicom.reading.series import Series
from mmrnet.errors import ImageError

_SAME_SLICE_MM = 0.15
_THICKEST_SLICE_MM = 10.5
_WIDEST_MM = 600


@dataclass(frozen=True, kw_only=True, eq=False)
class Patch:
    """What is marked on one plane. Places are (n, 3), in LPS mm.

    `extent` are places on the plane that enclose it. `covers` tells which places it marks, at
    whatever distance from the plane.
    """

    extent: np.ndarray
    covers: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, kw_only=True, eq=False)
class Drawing:
    """Patches on parallel planes, with the distance between slices if the file states it."""

    normal: np.ndarray
    patches: Sequence[Patch]
    step_mm: float | None = None

    def on_grid(
        self, affine: np.ndarray, series: Iterable[Series]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the marked voxels [x, y, z] of a box of a scan's grid, and the box's affine.

        Each voxel takes what is marked on the nearest of the slices that were drawn on.
        """
        extent = np.concatenate([patch.extent for patch in self.patches])
        if not np.ptp(extent, axis=0).max() < _WIDEST_MM:
            raise ImageError(f"it spans more than {_WIDEST_MM} mm, which is too much for a tumour")
        depths = np.array([patch.extent.mean(axis=0) @ self.normal for patch in self.patches])
        scan_step_mm = np.abs(self.normal @ (LPS_TO_RAS @ affine)[:3, :3]).max()
        borders = self._borders(depths, series, scan_step_mm)
        reach = np.diff(borders).max() / 2 * self.normal
        around = np.concatenate([extent - reach, extent + reach]) @ LPS_TO_RAS[:3, :3]
        start, stop = box_around(around, affine)
        to_lps = LPS_TO_RAS @ shifted(affine, start, nudge=1)
        marked = np.zeros(stop - start, bool)
        in_plane = np.moveaxis(np.indices(marked.shape[:2]), 0, -1) @ to_lps[:3, :2].T
        slice_of_patch = np.searchsorted(borders, depths)
        for z in range(marked.shape[2]):
            places = in_plane + to_lps[:3, 2:] @ [z, 1]
            slices = np.searchsorted(borders, places @ self.normal)
            for index in np.flatnonzero(np.isin(slice_of_patch, slices)).tolist():
                near = slices == slice_of_patch[index]
                marked[near, z] |= self.patches[index].covers(places[near])
        return marked, shifted(affine, start)

    def _borders(
        self, depths: np.ndarray, series: Iterable[Series], scan_step_mm: float
    ) -> np.ndarray:
        """Return the depths at which one slice ends and the next begins, empty ones included."""
        drawn = depths[[group[0] for group in same_slices(depths)]]
        gaps = np.diff(drawn)
        step = gaps.min(initial=np.inf)
        if step > _THICKEST_SLICE_MM or (self.step_mm and len(gaps) < 2):
            step = min(step, self.step_mm or scan_step_mm)
        for one in series:  # If it was drawn on one of these, that tells where the step changes.
            if len(one.frames) > 1 and not one.problem:
                own = np.sort(slice_locations(one.frames, self.normal))
                apart, steps = np.abs(own - depths[:, None]), np.diff(own)
                usual = np.append(steps, steps[-1])[apart.argmin(axis=1)].min()
                if apart.min(axis=1).max() < _SAME_SLICE_MM and abs(step - usual) < usual / 4:
                    own = np.r_[own[0] - steps[0], own, own[-1] + steps[-1]]
                    return (own[1:] + own[:-1]) / 2
        # Rounded positions would make a regular grid drift, so each border is set by its slice.
        is_next = gaps < 1.5 * step
        above = np.where(is_next, (drawn[1:] + drawn[:-1]) / 2, drawn[:-1] + step / 2)
        return np.sort([*drawn[np.r_[True, ~is_next]] - step / 2, *above, drawn[-1] + step / 2])


def same_slices(depths: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the depths, in a group for each slice."""
    order = np.argsort(depths)
    return np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_SLICE_MM) + 1)
