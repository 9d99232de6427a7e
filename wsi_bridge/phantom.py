"""Generated slides that look enough like H&E to pass through every step, and a cohort of them."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile

from mmrnet.progress import Progress, silent
from mmrnet.storage import atomic_write, write_json
from mmrnet.tables import write_table
from wsi_bridge.whole_slides import PHANTOM_MARK

__all__ = ["STAINS", "write_demo", "write_slide"]

PREVALENCE = 0.4
STAINS = {
    "North": ((0.65, 0.70, 0.29), (0.12, 0.80, 0.34)),
    "South": ((0.60, 0.80, 0.38), (0.16, 0.95, 0.30)),
    "East": ((0.66, 0.64, 0.24), (0.07, 0.72, 0.40)),
}
"""Each site's optical density in red, green and blue, of haematoxylin and of eosin."""

GLASS = 243
INK = (25, 120, 75)
# Textures are drawn once on a square of this scale and size, and repeated over the slide.
TEXTURE_MPP, TEXTURE_PX = 0.5, 640
STORED_TILE_PX = 256


def write_slide(
    path: Path,
    *,
    positive: bool,
    seed: int,
    mpp: float = 0.5,
    side_um: float = 1536,
    site: str = "North",
    ink: bool = False,
    outline: Path | None = None,
) -> np.ndarray:
    """Write a square JPEG pyramid of stroma around a tumour, on glass.

    Parameters
    ----------
    positive
        Whether the tumour is crowded with lymphocytes. Nothing else depends on it.
    site
        Whose stains to use: a key of `STAINS`.
    ink
        Whether a stroke of green pen crosses the stroma.
    outline
        Where to write the tumour's outline, as QuPath exports one.

    Returns
    -------
    numpy.ndarray
        The corners of the tumour, int32 (n, 2), as x and y in pixels of the full resolution.
    """
    rng = np.random.default_rng(seed)
    side = round(side_um / mpp)
    tissue = _blob(rng, (0.5, 0.5), 0.43, side)
    tumour = _blob(rng, rng.uniform(0.47, 0.53, 2) + np.array([0, 0.03]), 0.29, side)
    stains = np.float32(rng.uniform(0.9, 1.1, (2, 1)) * STAINS[site])
    pixels = np.full((side, side, 3), GLASS, np.uint8)
    for corners, amounts in ((tissue, _stroma(rng)), (tumour, _tumour(rng, crowded=positive))):
        texture = (GLASS * np.exp(-np.dot(amounts, stains))).astype(np.uint8)
        period = round(TEXTURE_PX * TEXTURE_MPP / mpp)
        shrink = cv2.INTER_AREA if period < TEXTURE_PX else cv2.INTER_LINEAR
        texture = cv2.resize(texture, (period, period), interpolation=shrink)
        more = max(0, side - period)
        texture = cv2.copyMakeBorder(texture, 0, more, 0, more, cv2.BORDER_REFLECT)[:side, :side]
        inside = cv2.fillPoly(np.zeros((side, side), np.uint8), [corners], 1)
        cv2.copyTo(texture, inside, pixels)
    if ink:
        centre, radius = side // 2, round(0.37 * side)
        cv2.ellipse(pixels, (centre, centre), (radius, radius), 0, 215, 325, INK, side // 25)
    _write_pyramid(pixels, path, mpp)
    if outline:
        feature = {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[*tumour.tolist(), tumour[0].tolist()]],
            },
            "properties": {"objectType": "annotation", "classification": {"name": "Tumor"}},
        }
        write_json({"type": "FeatureCollection", "features": [feature]}, outline)
    return tumour


def write_demo(folder: Path, progress: Progress = silent, *, patients: int = 60) -> None:
    """Write `folder/cohort.csv`, and in `folder/studies/` slides with their tumours' outlines.

    One slide in five is at 40x and the rest at 20x. Slides that are already there are kept.
    """
    rng = np.random.default_rng(0)
    rows = []
    for index, positive in enumerate(rng.permutation(patients) < PREVALENCE * patients):
        row = {
            "patient_id": f"PH{index + 1:03}",
            "path": f"studies/PH{index + 1:03}.tif",
            "label": "MSI-H" if positive else "MSS",
            "site": str(rng.choice(list(STAINS))),
            "sex": str(rng.choice(["F", "M"])),
            "subtype": "adenocarcinoma",
            "tissue": ("colon", "stomach")[index % 2],
        }
        path = folder / row["path"]
        if not (path.exists() and path.with_suffix(".geojson").exists()):
            write_slide(
                path,
                positive=positive,
                seed=index,
                mpp=0.25 if index % 5 == 4 else 0.5,
                site=row["site"],
                ink=index % 7 == 0,
                outline=path.with_suffix(".geojson"),
            )
        rows.append(row)
        progress("Writing phantom slides", len(rows), patients)
    write_table(pd.DataFrame(rows), folder / "cohort.csv")


def _blob(
    rng: np.random.Generator, centre_xy: np.ndarray | tuple[float, float], radius: float, side: int
) -> np.ndarray:
    """Return the corners of an uneven disc, whose centre and radius are shares of `side`."""
    angles = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    waves = sum(np.sin(lobes * angles + rng.uniform(0, 2 * np.pi)) for lobes in (2, 3, 5))
    offsets = radius * (1 + 0.035 * waves) * np.array([np.cos(angles), np.sin(angles)])
    return np.rint(side * (offsets.T + centre_xy)).astype(np.int32)


def _noise(rng: np.random.Generator, width_px: int, height_px: int) -> np.ndarray:
    """Return smooth noise of about unit spread, with blotches of the given size."""
    coarse = rng.standard_normal((TEXTURE_PX // height_px, TEXTURE_PX // width_px), np.float32)
    return cv2.resize(coarse, (TEXTURE_PX, TEXTURE_PX), interpolation=cv2.INTER_CUBIC)


def _nuclei(rng: np.random.Generator, count: int, radii_px: tuple[int, int]) -> np.ndarray:
    """Return 1 inside scattered ellipses and 0 elsewhere."""
    canvas = np.zeros((TEXTURE_PX, TEXTURE_PX), np.float32)
    for x, y, angle in rng.integers(TEXTURE_PX, size=(count, 3)).tolist():
        cv2.ellipse(canvas, (x, y), radii_px, angle, 0, 360, 1, cv2.FILLED)
    return canvas


def _stroma(rng: np.random.Generator) -> np.ndarray:
    """Return the haematoxylin and eosin (side, side, 2) of fibres with a few thin nuclei."""
    nuclei = _nuclei(rng, 110, (10, 3))
    eosin = (0.65 + 0.16 * _noise(rng, 64, 8) + 0.1 * _noise(rng, 16, 3)) * (1 - 0.7 * nuclei)
    return np.dstack([0.08 + 1.5 * nuclei, eosin]).clip(0)


def _tumour(rng: np.random.Generator, *, crowded: bool) -> np.ndarray:
    """Return the same for sheets of large nuclei, among which lie small dark lymphocytes."""
    grain, nuclei = _noise(rng, 3, 3), _nuclei(rng, 420, (13, 9))
    density = rng.uniform(0.7, 1.3) * (480 if crowded else 60)
    lymphocytes = _nuclei(rng, round(density), (7, 7))
    haematoxylin = np.maximum(0.3 + nuclei * (0.6 + 0.15 * grain), 2.2 * lymphocytes)
    eosin = (0.5 + 0.1 * _noise(rng, 20, 20) + 0.05 * grain) * (1 - 0.7 * nuclei)
    return np.dstack([haematoxylin, eosin]).clip(0)


def _write_pyramid(pixels: np.ndarray, path: Path, mpp: float) -> None:
    side = len(pixels)
    with atomic_write(path) as draft, tifffile.TiffWriter(draft) as tiff:
        while True:
            per_cm = 1e4 / mpp * len(pixels) / side
            tiff.write(
                pixels,
                tile=(STORED_TILE_PX, STORED_TILE_PX),
                compression="jpeg",
                compressionargs={"level": 80},
                photometric="rgb",
                resolution=(per_cm, per_cm),
                resolutionunit="CENTIMETER",
                subfiletype=int(len(pixels) < side),
                description=PHANTOM_MARK,
                metadata=None,
            )
            if len(pixels) < 4 * STORED_TILE_PX:
                return
            for _ in range(2):  # Halving twice is several times faster than quartering.
                pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
