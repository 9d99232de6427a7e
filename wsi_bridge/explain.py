"""Pictures of a prediction, and its tiles as objects that QuPath opens."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from mmrnet.codes import PHANTOM_WARNING
from mmrnet.model.cases import Case, Preprocessed
from mmrnet.report.canvas import COLOURS, house_style, shortened
from mmrnet.storage import atomic_write, write_json
from wsi_bridge.feature_files import open_features
from wsi_bridge.preprocessor import SlidePreprocessor
from wsi_bridge.slide import open_slide
from wsi_bridge.whole_slides import SampledSlide, sample_slides

SCORE = "mmrnet score"
SCORE_COLOURS = "viridis"  # It has no pink or white, so no score is mistaken for tissue or glass.
TOP_TILES = 12
DPI = 150
THUMBNAIL_PX = 1600


class _Background(NamedTuple):
    thumbnail: np.ndarray
    size_xy: tuple[int, int]


def explain(
    case: Case,
    preprocessed: Preprocessed,
    scores: Mapping[str, np.ndarray],
    stem: Path,
    preprocessor: SlidePreprocessor,
    notice: str = "For research use.",
) -> None:
    """Write `STEM-top-tiles.png`, and for each whole slide its pictures and its tiles.

    These are `STEM-heatmap.png`, `STEM-filters.png` and `STEM.geojson`. Where a case has several
    slides, `-slide1`, `-slide2` and so on follow the stem.

    Parameters
    ----------
    scores
        For the one view, a score from 0 to 1 for each tile of `preprocessed`.
    """
    (values,) = scores.values()
    if preprocessed.phantom and PHANTOM_WARNING not in notice:
        notice += " The slide is a phantom."

    save = partial(_save, stem, notice)
    with house_style():
        save(_top_tiles(case, preprocessed, values), "-top-tiles")
        # The filters run again, because a preprocessed case keeps only its sampled tiles.
        for slide in sample_slides(case, preprocessor.config, preprocessor.tumour_finder, []):
            with open_slide(slide.image.path, slide.mpp, scene=slide.image.scene) as opened:
                background = _Background(opened.thumbnail(THUMBNAIL_PX), opened.size_xy)
            number = f"-slide{slide.index + 1}" if len(case.content.slides) > 1 else ""
            own = preprocessed.geometry.files == slide.index
            squares = _squares(preprocessed.geometry.corners_xy[own], slide.sample.side)
            save(_heatmap(slide.image.name, background, squares, values[own]), f"{number}-heatmap")
            save(_filters(slide, background), f"{number}-filters")
            objects = _objects(squares, values[own], preprocessed.geometry.weights[own], notice)
            write_json(objects, Path(f"{stem}{number}.geojson"))


def explain_features(
    case: Case,
    preprocessed: Preprocessed,
    scores: Mapping[str, np.ndarray],
    stem: Path,
    notice: str,
) -> None:
    """Write `STEM-heatmap.png` for each file with coordinates, and `STEM.geojson` if in pixels."""
    (values,), geometry = scores.values(), preprocessed.geometry
    for index in np.unique(geometry.files[geometry.sides_px > 0]):
        path, own = case.content.features[index], geometry.files == index
        number = f"-slide{index + 1}" if len(case.content.features) > 1 else ""
        squares = _squares(geometry.corners_xy[own], geometry.sides_px[own][0])
        with house_style():
            _save(
                stem, notice, _heatmap(path.name, None, squares, values[own]), f"{number}-heatmap"
            )
        with open_features(path) as file:
            is_in_pixels = file.is_in_level_0_px
        if is_in_pixels:
            objects = _objects(squares, values[own], geometry.weights[own], notice)
            write_json(objects, Path(f"{stem}{number}.geojson"))


def _save(stem: Path, notice: str, figure: Figure, ending: str) -> None:
    figure.supxlabel(notice, fontsize="medium")
    with atomic_write(Path(f"{stem}{ending}.png")) as draft:
        figure.savefig(draft, dpi=DPI, bbox_inches="tight", metadata={"Disclaimer": notice})


def _squares(corners_xy: np.ndarray, side: float) -> np.ndarray:
    """Return closed rings (n, 5, 2) in level-0 pixels."""
    ring = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    return np.rint(corners_xy[:, None] + side * ring).astype(int)


def _panels(count: int, columns: int, width_in: float, slide: _Background | None = None) -> Figure:
    """Return a figure of bare panels, each showing the slide if there is one."""
    columns, rows = min(columns, count), math.ceil(count / columns)
    aspect = np.clip(slide.size_xy[1] / slide.size_xy[0], 0.3, 1.5) if slide else 1
    size_in = max(7, columns * width_in), rows * (width_in * aspect + 0.4) + 0.5
    figure = Figure(figsize=size_in, layout="compressed")
    for index in range(count):
        panel = figure.add_subplot(rows, columns, index + 1)
        panel.set_axis_off()
        if slide:
            step = max(1, int(slide.thumbnail.shape[1] / (width_in * DPI)))
            extent = (0, slide.size_xy[0], slide.size_xy[1], 0)
            panel.imshow(slide.thumbnail[::step, ::step], extent=extent)
    return figure


def _paint(panel: Axes, squares: np.ndarray, **style: object) -> PolyCollection:
    # The edge keeps a tile visible on a slide so large that it covers less than a pixel.
    tiles = PolyCollection(list(squares), edgecolors="face", linewidths=0.6, **style)  # type: ignore[arg-type]
    panel.add_collection(tiles, autolim=False)
    return tiles


def _heatmap(
    name: str, background: _Background | None, squares: np.ndarray, scores: np.ndarray
) -> Figure:
    figure = _panels(1, 1, 8, background)
    (panel,) = figure.axes
    if background:
        panel.images[0].set_alpha(0.6)
    else:
        (left, top), (right, bottom) = squares.min(axis=(0, 1)), squares.max(axis=(0, 1))
        panel.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    tiles = _paint(panel, squares, array=scores, cmap=SCORE_COLOURS, clim=(0, 1), alpha=0.8)
    figure.colorbar(tiles, shrink=0.6, label="Tile score (1 favours the positive class)")
    panel.set_title(f"{shortened(name, 70)}: the {len(scores)} scored tiles")
    return figure


def _filters(slide: SampledSlide, background: _Background) -> Figure:
    names = list(slide.sample.stages)[1:]  # The first is the bare grid.
    figure = _panels(len(names), 3, 3.4, background)
    before = next(iter(slide.sample.stages.values()))
    for panel, name in zip(figure.axes, names, strict=True):
        kept = slide.sample.stages[name]
        _paint(panel, _squares(kept, slide.sample.side), facecolors=COLOURS[0], alpha=0.45)
        panel.set_title(f"{name.capitalize()}: {len(kept):,} of {len(before):,}")
        before = kept
    figure.suptitle(f"{shortened(slide.image.name, 70)}: in blue, the tiles that each step kept")
    return figure


def _top_tiles(case: Case, preprocessed: Preprocessed, scores: np.ndarray) -> Figure:
    best = np.argsort(-scores, kind="stable")[:TOP_TILES]
    figure = _panels(len(best), 4, 2)
    for panel, index in zip(figure.axes, best, strict=True):
        file = preprocessed.geometry.files[index]
        x, y = map(round, preprocessed.geometry.corners_xy[index])
        if case.content.tiles:
            place = case.content.tiles[file].name
            place = shortened(place if len(place) <= 26 else f"…{place[-25:]}")
        else:
            place = f"slide {file + 1}, " * (len(case.content.slides) > 1) + f"x {x}, y {y}"
        panel.imshow(preprocessed.pixels[index])
        panel.set_title(f"{scores[index]:.2f}\n{place}", fontsize="small")
    figure.suptitle(f"The {len(best)} highest scores of {len(scores)} tiles, as the model saw them")
    return figure


def _objects(squares: np.ndarray, scores: np.ndarray, weights: np.ndarray, notice: str) -> dict:
    colours = matplotlib.colormaps[SCORE_COLOURS](scores.astype(float), bytes=True)[:, :3]
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [square.tolist()]},
            "properties": {
                "objectType": "tile",
                "color": colour.tolist(),
                "measurements": {SCORE: float(score), "mmrnet weight": float(weight)},
                "metadata": {"mmrnet": notice},
            },
        }
        for square, score, weight, colour in zip(squares, scores, weights, colours, strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}
