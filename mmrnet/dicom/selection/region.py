"""Find the series that show another part of the body than the wanted one."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from mmrnet.dicom.reading.phase_tags import plain_words
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.selection.phase_choice import sampled_slices

Region = Literal["abdomen", "chest"]

_WORDS = {
    "abdomen": (
        r"abd|addom|pelv|becken|bauch|\bbuik|brzuch|liver|leber|\bfoie|higado|fegato|hepat|colon"
        r"|\b(c?ap|tap|a/p)\b|body|腹|骨盤|盆|肝|брюш|복부"
    ),
    "chest": r"chest|th?ora[xck]|\bthx\b|lung|pulm|polmon|poumon|mediast|胸|肺|груд|흉부",
    "head or neck": (
        r"\b(head|brain|neck|hals|kopf|schadel|cou|cuello|collo|cran[ei]\w*)\b|头|頭|颈|頸|голов"
    ),
}
SMALL_FIELD_MM = 250  # An adult's trunk is wider.
_SMALLEST_FIELD_MM = 80
_SAME_STRETCH = 0.7  # The share of one series' length that another must cover.
_LUNG_HU = (-950, -500)
_MIN_LUNG_CM2 = 50
_MIN_LUNG_SLICES = 0.6  # As a share. Lung fills most of a chest scan, and the top of an abdomen.


def outside_region(candidates: Sequence[Series], wanted: Region) -> set[str]:
    """Return the ids of those that miss the wanted region, provided that another shows it.

    Descriptions often name a protocol, so a series that spans the wanted one is never among them.
    """
    spans = {one.id: np.quantile(one.z_positions, [0, 1]) for one in candidates if one.frames}

    def covers(one: str, other: str) -> bool:
        shared = min(spans[one][1], spans[other][1]) - max(spans[one][0], spans[other][0])
        return bool(shared >= _SAME_STRETCH * np.ptp(spans[other]))

    if all(covers(a, b) or covers(b, a) for a in spans for b in spans):
        return set()
    regions = {one.id: regions_of(one) for one in candidates if one.frames}
    shown = [name for name in spans if wanted in regions[name]]
    shown = shown or [name for name in spans if not regions[name]]
    if not shown:
        return set()
    widest = max(shown, key=lambda name: np.ptp(spans[name]))
    return {n for n in spans if regions[n] and n not in shown and not covers(n, widest)}


def regions_of(series: Series) -> set[str]:
    """Return what the description names. Failing that, the images can show a chest."""
    named = named_regions(series)
    if len(named) == 1:
        return named
    lungs = [shows_lung(hu, series) for hu in sampled_slices(series)]
    return {"chest"} if lungs and np.mean(lungs) >= _MIN_LUNG_SLICES else named


def named_regions(series: Series) -> set[str]:
    words = plain_words(series.description)
    return {region for region, pattern in _WORDS.items() if re.search(pattern, words)}


def shows_lung(hu: np.ndarray, series: Series) -> bool:
    """Tell whether a slice of the series passes through the lungs."""
    return bool(_lung_pixels(hu) * np.prod(series.frames[0].spacing or 0) / 100 >= _MIN_LUNG_CM2)


def cuts_off_trunk(series: Series) -> bool:
    """Tell whether a small field lies inside the body, as a reconstruction of the spine does."""
    if series.plane != "axial" or not _SMALLEST_FIELD_MM <= series.field_mm < SMALL_FIELD_MM:
        return False
    layout = series.frames[0].layout
    if layout.rows != layout.columns:  # Cropped on purpose: a scanner's images are square.
        return False
    # A round field leaves the corners empty, so only the middle of each side is looked at.
    filled = [
        [
            (hu[len(hu) * 2 // 5 : len(hu) * 3 // 5, side] > -500).mean()
            for side in (edge, -1 - edge)
        ]
        for hu in sampled_slices(series)
        for edge in [hu.shape[1] // 25]
    ]
    return bool(filled) and bool(np.mean(filled, axis=0).min() > 0.6)


def _lung_pixels(hu: np.ndarray) -> int:
    """Count the pixels of lung density that tissue encloses."""
    import cv2

    # A frame of air joins up all that lies outside the body, under the label of its corner.
    _, labels = cv2.connectedComponents(np.pad(hu < -200, 1, constant_values=True).view(np.uint8))
    inside = labels[1:-1, 1:-1] != labels[0, 0]
    return int(np.count_nonzero(inside & (hu > _LUNG_HU[0]) & (hu < _LUNG_HU[1])))
