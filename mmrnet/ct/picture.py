"""A labelled picture of what the networks see."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from mmrnet.core.modality import Bag
from mmrnet.ct.slices import even_indices
from mmrnet.storage import whole

__all__ = ["save_views"]

COLUMNS = 6
# The side of the patient at the left, right, top and bottom of each view.
_SIDES = {"axial": "RLAP", "coronal": "RLHF", "sagittal": "APHF"}
_SIDE_PLACES = ((0.03, 0.5), (0.97, 0.5), (0.5, 0.96), (0.5, 0.04))


def save_views(bags: Mapping[str, Bag], title: str, target: Path) -> None:
    """Write a PNG with a row of evenly chosen images for each view, pixel for pixel as scored."""
    figure = Figure(figsize=(2.3 * COLUMNS, 2.45 * len(bags) + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    for row, (view, bag) in zip(figure.subplots(len(bags), COLUMNS), bags.items(), strict=True):
        for axes in row:
            axes.set_axis_off()
        for axes, index in zip(row, even_indices(len(bag.images), COLUMNS), strict=False):
            axes.imshow(bag.images[index, ..., 0], cmap="gray", vmin=0, vmax=255)
            axes.set_title(f"{view} {index + 1} of {len(bag.images)}", fontsize=10)
            for side, place in zip(_SIDES[view], _SIDE_PLACES, strict=True):
                axes.text(
                    *place, side, transform=axes.transAxes, color="gold", ha="center", va="center"
                )
    with whole(target) as draft:
        figure.savefig(draft, format="png", dpi=110)
