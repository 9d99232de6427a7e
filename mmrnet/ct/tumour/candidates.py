"""From the locator's logits to an outline: the one tumour of a scan, or the one at a click."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.special import expit

from mmrnet.codes import Caution, Message, Reason
from mmrnet.ct.slices import spacing_zyx_mm
from mmrnet.ct.steps import Scan
from mmrnet.ct.tumour import grids
from mmrnet.errors import ImageError

# As shares of the usual tumour's diameter.
CLICK_TOLERANCE, BALL_RADIUS, SMALLEST = 0.2, 0.3, 0.3
# A second finding rivals the first if it has this share of its score.
RIVAL = 0.5
# A finding is clear from this many times the threshold. Normal bowel seldom scores so much.
CLEAR = 1.7
_LISTED = 3
_REMEDY = "Mark the tumour with --point or --mask, or in the column of that name."


@dataclass(frozen=True)
class Candidate:
    """A region that may be a tumour. Its `score` is the mean of its logits."""

    score: float
    probability: Scan

    @property
    def outline(self) -> Scan:
        return replace(self.probability, voxels=self.probability.voxels > 0.5)

    def distance_mm(self, ras_mm: np.ndarray) -> float:
        """Return how far a point lies from the nearest voxel of the region."""
        affine = self.probability.affine
        apart = np.argwhere(self.outline.voxels) - grids.voxel_at(affine, ras_mm)
        return float(np.linalg.norm(apart * spacing_zyx_mm(affine), axis=1).min())


def candidates(logits: Scan, diameter_mm: float) -> list[Candidate]:
    """Return the connected regions of positive logits that are no specks, the most likely first."""
    labels, _ = ndimage.label(logits.voxels > 0)
    found = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        start, stop = np.array([(side.start - 1, side.stop + 1) for side in box]).T
        own = grids.padded_box(labels, start, stop - start) == label
        if grids.diameter_mm(replace(logits, voxels=own)) >= SMALLEST * diameter_mm:
            near = grids.cropped(logits, start, stop - start, fill=-30)
            # Holes belong to the tumour: they are its lumen, or necrosis.
            filled = ndimage.binary_fill_holes(own)
            probability = np.maximum(expit(near.voxels), filled & ~own)
            probability *= ndimage.binary_dilation(filled)
            found.append(
                Candidate(float(near.voxels[own].mean()), replace(near, voxels=probability))
            )
    return sorted(found, key=lambda one: -one.score)


def only_tumour(found: list[Candidate], threshold: float, name: str) -> Candidate:
    """Return the one candidate that reaches the threshold and has no rival, or raise `ImageError`.

    Only a clear finding can rival a clear one. A faint one must stand out from all the others,
    because anatomy that misleads the locator usually does so in several places.
    """
    if not found or found[0].score < threshold:
        raise ImageError(f"No tumour was found in {name}. {_REMEDY}", Reason.NO_TUMOUR)
    clear = [one for one in found if one.score >= CLEAR * threshold]
    likely = [one for one in clear or found if one.score >= RIVAL * found[0].score]
    if len(likely) > 1:
        places = "; ".join(
            grids.point_text(grids.centre_of(one.outline)) for one in likely[:_LISTED]
        )
        raise ImageError(
            f"{len(likely)} possible tumours were found in {name}, the likeliest at {places}. "
            f"{_REMEDY}",
            Reason.SEVERAL_TUMOURS,
        )
    return likely[0]


def passed_over(found: list[Candidate], threshold: float) -> list[Message]:
    """Return a warning for each finding that reaches the threshold, but is not the first."""
    text = "A fainter finding at {} was not taken for the tumour. Check that it is no second one."
    return [
        Message(Caution.OTHER_FINDING, text.format(grids.point_text(grids.centre_of(one.outline))))
        for one in found[1:_LISTED]
        if one.score >= threshold
    ]


def at_point(found: list[Candidate], ras_mm: np.ndarray, diameter_mm: float) -> Candidate | None:
    """Return the candidate that holds a click, or else the nearest if it nearly does."""
    nearest = min(found, key=lambda one: one.distance_mm(ras_mm), default=None)
    is_near = nearest and nearest.distance_mm(ras_mm) <= CLICK_TOLERANCE * diameter_mm
    return nearest if is_near else None


def ball(scan: Scan, ras_mm: np.ndarray, diameter_mm: float) -> Scan:
    """Return the outline to use at a click where the locator sees nothing."""
    radius_mm = BALL_RADIUS * diameter_mm
    near = grids.around(scan, ras_mm, radius_mm)
    middle = (np.array(near.voxels.shape) - 1) / 2
    apart = (np.moveaxis(np.indices(near.voxels.shape), 0, -1) - middle) * spacing_zyx_mm(
        near.affine
    )
    return replace(near, voxels=np.linalg.norm(apart, axis=-1) <= radius_mm)
