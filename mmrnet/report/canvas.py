"""The look that all figures share, and their files."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from mmrnet.storage import atomic_write

WIDTH_IN = 7.0
GREY = "#777777"
# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
GUIDE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 0.8}  # A reference line.

_PANEL_IN = 2.7
_LINE_IN = 0.17
_STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--"]) * cycler(color=COLOURS),
    "svg.fonttype": "none",  # Text stays text: it can be edited, and shows in any script.
    "svg.hashsalt": "mmrnet",
    "text.parse_math": False,  # A level such as "$5-$9" is not a formula.
    "text.usetex": False,
}


@contextmanager
def house_style() -> Iterator[None]:
    """Surround both the drawing and the saving of figures."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        yield


def shortened(text: str, width: int = 28) -> str:
    """Return a user's text on one line of at most `width` characters."""
    # Matplotlib leaves a label that starts with an underscore out of a legend.
    text = "".join(filter(str.isprintable, " ".join(text.split()))).lstrip("_")
    return text if len(text) <= width else text[: width - 1] + "…"


def panels(count: int, *, legend_rows: int = 0) -> tuple[Figure, list[Axes]]:
    """Return a figure of equal panels, two to a row, with room for a legend under each.

    The places are fixed in inches, because a layout engine would double the time of a report.
    """
    columns = min(count, 2)
    rows, below_in = math.ceil(count / columns), 0.55 + _LINE_IN * legend_rows
    row_in, column_in = 0.3 + _PANEL_IN + below_in, WIDTH_IN / 2
    width_in, height_in = columns * column_in, rows * row_in
    figure = Figure(figsize=(width_in, height_in))
    for index in range(count):
        row, column = divmod(index, columns)
        left_in, bottom_in = column * column_in + 0.68, (rows - 1 - row) * row_in + below_in
        figure.add_axes(
            (left_in / width_in, bottom_in / height_in, _PANEL_IN / width_in, _PANEL_IN / height_in)
        )
    return figure, figure.axes


def legend_below(*panels: Axes) -> None:
    """Put each panel's legend where `panels` left room for it."""
    for axes in panels:
        axes.legend(
            loc="upper left", bbox_to_anchor=(-0.2, -0.16), labelspacing=0.3, handlelength=1.4
        )


def files_of(stem: Path) -> tuple[Path, Path]:
    """Return the PNG and the SVG file of a figure."""
    return stem.with_suffix(".png"), stem.with_suffix(".svg")


def save(figure: Figure, stem: Path) -> bytes:
    """Write a figure as SVG and as PNG at 300 dpi, and return the SVG."""
    png, svg = files_of(stem)
    with atomic_write(png) as draft:
        figure.savefig(draft, dpi=300, pil_kwargs={"compress_level": 1})
    with atomic_write(svg) as draft:
        figure.savefig(draft, metadata={"Date": None})
        return draft.read_bytes()
