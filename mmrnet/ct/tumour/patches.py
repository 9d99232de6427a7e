"""The locator's batches: patches of the surveys, turned, re-enhanced, and given more tumours."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch.utils.data import Dataset

from mmrnet.ct.tumour.grids import padded_box, voxel_at
from mmrnet.ct.tumour.network import UNKNOWN
from mmrnet.ct.tumour.survey import SURVEY_MM
from mmrnet.dicom.annotations.masks import bounding_box
from mmrnet.training.cache import CachedCase

PATCH = 48
PATCHES_PER_BATCH = 8
SHARE_ON_TUMOUR = 0.3
MAX_PASTED = 2
# Around a click, as shares of the usual tumour's diameter: what is tumour, and what may be.
CLICK_CORE, CLICK_REACH = 0.2, 1.1
_GAIN, _ENHANCEMENT = 0.08, (-0.6, 0.3)  # Logarithms of the factors.
_ZOOM, _STRETCH = (-0.25, 0.08), 0.1
_LIKE_SURROUNDINGS = 30  # Grey levels.
_PLACES_TRIED = 4
_NOISE_GREY = 5
_NOISE = np.random.default_rng(0).standard_normal(2 * PATCH**3, np.float32)


class Patches(Dataset):
    """Item `i` is the batch of step `i`: uint8 patches, and the share of each voxel that is tumour.

    A scan has one tumour and much else, so most patches would teach nothing about tumours. Other
    patients' outlined tumours are therefore pasted in, where the surroundings are like their own.
    """

    def __init__(
        self, surveys: Sequence[CachedCase], diameter_mm: float, *, steps: int, seed: int
    ) -> None:
        self.surveys, self.steps, self.seed = surveys, steps, seed
        self.diameter = diameter_mm / SURVEY_MM
        self.centres = [marked_voxel(one) for one in surveys]
        marks = [one.details.tumour and one.details.tumour.mark for one in surveys]
        self.outlined = [index for index, mark in enumerate(marks) if mark == "mask"]
        self._pixels = lru_cache(maxsize=256)(
            lambda index: np.asarray(surveys[index].open().pixels)
        )
        self._tumour = lru_cache(maxsize=None)(self._cut_out)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        rng = np.random.default_rng([self.seed, step])
        greys, targets = zip(*(self._patch(rng) for _ in range(PATCHES_PER_BATCH)), strict=True)
        return torch.from_numpy(np.stack(greys)), torch.from_numpy(np.stack(targets))

    def _patch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        index = int(rng.integers(len(self.surveys)))
        pixels = self._pixels(index)
        size = np.rint(
            PATCH * np.exp(rng.uniform(-_STRETCH, _STRETCH, 3) + rng.uniform(-_STRETCH, _STRETCH))
        ).astype(int)
        centre = rng.uniform(0.15, 0.85, 3) * pixels.shape[1:]
        if rng.random() < SHARE_ON_TUMOUR:
            centre = self.centres[index] + rng.uniform(-0.35, 0.35, 3) * PATCH
        start = np.rint(centre.clip(0, pixels.shape[1:]) - size / 2).astype(int)
        grey, share = _stretched(padded_box(pixels, start, size), np.full(3, PATCH))
        target = share / np.float32(255)
        if index not in self.outlined:
            z, y, x = np.ix_(
                *(
                    np.linspace(0, side - 1, PATCH) - at
                    for side, at in zip(size, self.centres[index] - start, strict=True)
                )
            )
            apart = np.sqrt(z**2 + y**2 + x**2) / self.diameter
            target[apart < CLICK_REACH] = UNKNOWN
            target[apart < CLICK_CORE] = 1
        # Organs enhance very differently between scans, and must never pass for tumours.
        is_tumour = (target > 0.5) | (target == UNKNOWN)
        organs = _grey_change(rng, rng.uniform(*_ENHANCEMENT)).take(grey)
        organs[is_tumour] = _grey_change(rng).take(grey[is_tumour])
        grey, target = _turned(rng, organs, target)
        for _ in range(rng.integers(MAX_PASTED + 1) if self.outlined else 0):
            self._paste(grey, target, rng)
        # Scanners and doses differ in their noise.
        first = rng.integers(grey.size)
        noise = _NOISE[first : first + grey.size].reshape(grey.shape) * (
            _NOISE_GREY * rng.random() ** 2
        )
        return np.where(grey > 0, (grey + noise + 0.5).clip(0, 255), 0).astype(np.uint8), target

    def _paste(self, grey: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
        tumour = self._tumour(self.outlined[rng.integers(len(self.outlined))])
        zoom = np.exp(rng.uniform(*_ZOOM) + rng.uniform(-_STRETCH, _STRETCH, 3))
        size = np.rint(tumour.shape[1:] * zoom).clip(1, PATCH).astype(int)
        own, share = _turned(rng, *_stretched(tumour, size))
        size, share = np.array(own.shape), share / np.float32(255)
        surroundings = np.average(own, weights=1.001 - share)
        starts = rng.integers(0, PATCH - size + 1, (_PLACES_TRIED, 3))
        boxes = [tuple(map(slice, start, start + size)) for start in starts]
        unlike = [
            np.inf if target[box].any() else abs(grey[box].mean() - surroundings) for box in boxes
        ]
        if min(unlike) < _LIKE_SURROUNDINGS:
            box = boxes[np.argmin(unlike)]
            grey[box] = np.rint(grey[box] * (1 - share) + _grey_change(rng).take(own) * share)
            target[box] = share

    def _cut_out(self, index: int) -> np.ndarray:
        pixels = self._pixels(index)
        start, stop = bounding_box(pixels[1])
        return padded_box(pixels, start - 1, stop - start + 2)


def marked_voxel(survey: CachedCase) -> np.ndarray:
    """Return the place in a survey of its click, or of the centre of its mask."""
    details = survey.details
    lps_mm = np.array(details.tumour.point.split() if details.tumour else (), float)
    return voxel_at(details.geometry.affine, lps_mm * [-1, -1, 1])


def _stretched(volumes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Resize volumes (n, z, y, x) by the nearest voxel, since interpolation would smooth them."""
    for axis, new in enumerate(size, 1):
        volumes = volumes.take(
            ((np.arange(new) + 0.5) * volumes.shape[axis] / new).astype(int), axis
        )
    return volumes


def _turned(rng: np.random.Generator, *volumes: np.ndarray) -> list[np.ndarray]:
    """Return the volumes in one of the 48 orientations of a cube."""
    order, flips = rng.permutation(3), tuple(np.flatnonzero(rng.random(3) < 0.5).tolist())
    return [np.ascontiguousarray(np.flip(one.transpose(order), flips)) for one in volumes]


def _grey_change(rng: np.random.Generator, enhancement: float = 0) -> np.ndarray:
    """Return a table of new grey levels. `enhancement` scales the upper half of the window."""
    grey = np.arange(256.0) - 128
    grey[grey > 0] *= np.exp(enhancement)
    grey = 128 + grey * np.exp(rng.uniform(-_GAIN, _GAIN)) + 64 * rng.uniform(-_GAIN, _GAIN)
    grey[0] = 0
    return np.rint(grey.clip(0, 255)).astype(np.uint8)
