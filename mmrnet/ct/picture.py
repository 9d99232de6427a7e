"""Labelled pictures of what the networks see."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from warnings import catch_warnings

import numpy as np
from matplotlib import patheffects
from matplotlib.figure import Figure

from mmrnet.ct.heatmap import overlay
from mmrnet.ct.slices import SIDES, axis_of, even_indices
from mmrnet.model.cases import Bag, Evidence
from mmrnet.storage import atomic_write

Row = Mapping[str, np.ndarray]  # Images by their captions, which start with the name of the view.

COLUMNS = 6
_SIDE_PLACES = ((0.03, 0.5), (0.97, 0.5), (0.5, 0.96), (0.5, 0.04))


def save_views(
    bags: Mapping[str, Bag],
    title: str,
    target: Path,
    above: Sequence[Row] = (),
    overview: Row | None = None,
) -> None:
    """Write a PNG with a row of evenly chosen images for each view, pixel for pixel as scored."""
    rows = {
        view: {
            f"{view} {index + 1} of {len(bag.images)}": bag.shown[index, ..., 0]
            for index in even_indices(len(bag.images), COLUMNS)
        }
        for view, bag in bags.items()
    }
    _save([*above, *rows.values()], title, target, overview)


def save_heatmaps(
    bags: Mapping[str, Bag],
    heats: Mapping[str, np.ndarray],
    evidence: Evidence,
    target: Path,
    overview: Row | None = None,
    place: str = "",
) -> None:
    """Write a PNG of each view's highest-scoring images under their heat, in the body's order."""
    rows = {
        view: {
            f"{view} {index + 1} of {len(bag.images)}": overlay(
                bag.shown[index], heats[view][index]
            )
            for index in sorted(evidence.scores[view].argsort()[-COLUMNS:])
        }
        for view, bag in bags.items()
    }
    scale = f"Evidence for {evidence.positive}, from none (clear) through blue to most (red)."
    _save(list(rows.values()), f"{place}\n{scale}\n{evidence.notice}".strip(), target, overview)


def _save(rows: Sequence[Row], title: str, target: Path, overview: Row | None) -> None:
    """Draw rows of images, below those of the overview at twice their size."""
    sizes = [2] * bool(overview) + [1] * len(rows)
    figure = Figure(figsize=(2.3 * COLUMNS, 2.45 * sum(sizes) + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    grid = figure.add_gridspec(len(sizes), COLUMNS, height_ratios=sizes)
    for row, images in enumerate([overview, *rows] if overview else rows):
        for column, (name, image) in enumerate(images.items()):
            axes = figure.add_subplot(grid[row, column * sizes[row] : (column + 1) * sizes[row]])
            axes.set_axis_off()
            axes.imshow(image, cmap="gray", vmin=0, vmax=255)
            axes.set_title(name, fontsize=10)
            for side, place in zip(SIDES[axis_of(name.split()[0])], _SIDE_PLACES, strict=True):
                axes.text(
                    *place,
                    side,
                    transform=axes.transAxes,
                    color="gold",
                    ha="center",
                    va="center",
                    path_effects=[patheffects.withStroke(linewidth=2, foreground="black")],
                )
    with (
        atomic_write(target) as draft,
        catch_warnings(action="ignore"),
    ):  # Of glyphs that the font lacks.
        figure.savefig(draft, format="png", dpi=110)
