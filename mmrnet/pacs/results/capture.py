"""A result as a picture that a radiologist reads at a glance."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydicom.uid import SegmentationStorage

from mmrnet.pacs.results.sent import FIRST_SERIES, SERIES_STEP
from mmrnet.pacs.results.summary import INDETERMINATE, RESEARCH_NOTICE, ResultSummary

WIDTH_PX = 1024
_MARGIN_PX = 40
INNER_PX = WIDTH_PX - 2 * _MARGIN_PX
_MAX_PICTURE_PX = 1200
_MAX_CHARACTERS = 600
# Light on black for a dark room, and apart in brightness for a grey-scale monitor.
_WHITE, _GREY, _DIM, _AMBER, _BLUE = "#ffffff", "#c0c0c0", "#484848", "#ffc640", "#8cc8ff"


def draw_capture(summary: ResultSummary, picture: np.ndarray | None = None) -> np.ndarray:
    """Return RGB uint8 (height, `WIDTH_PX`, 3). It shows no name or identifier of the patient."""
    made = f"Model {summary.model}  ·  {summary.time:%Y-%m-%d %H:%M %Z}"
    rows = [
        *_text(RESEARCH_NOTICE, 21, "black", bold=True, background=_AMBER),
        *_replacement(summary),
        _blank(24),
        *_text(summary.title, 30, _GREY),
        *_text(summary.headline, 64 if summary.status == "ok" else 40, _WHITE, bold=True),
    ]
    if summary.probability is not None:
        digits = _digits(summary.probability, summary.cut_offs)
        figure = f"Probability of {summary.positive}: {summary.probability:.{digits}f}"
        rows += [*_text(figure, 36, _WHITE), _scale(summary.probability, summary.cut_offs)]
        rows += _text(_rule(summary, digits), 24, _GREY)
    if summary.reason:
        rows += [_blank(12), *_text(summary.reason, 24, _WHITE)]
    for warning in summary.warnings:
        rows += [_blank(12), *_text(f"Warning: {warning}", 24, _AMBER)]
    if summary.tumour:
        rows += [_blank(12), *_text(summary.tumour, 24, _WHITE)]
    if picture is not None and summary.probability is not None:
        rows += [_blank(20), _fitted(picture)]
    rows.append(_blank(24))
    if summary.source:
        rows += _text(f"From {summary.source}", 20, _GREY)
    rows += _text(made, 20, _GREY)
    return np.concatenate([np.asarray(row) for row in (*rows, _blank(28))])


def _replacement(summary: ResultSummary) -> Iterator[Image.Image]:
    if earlier := summary.replaces:
        verb = "withdraws" if summary.status == "withdrawn" else "replaces"
        series = FIRST_SERIES + SERIES_STEP * (earlier.number - 1)
        numbers = f"{series} and {series + 1}"
        if any(one.sop_class == SegmentationStorage for one in earlier.instances):
            numbers = f"{series}, {series + 1} and {series + 3}"
        text = f"This {verb} series {numbers}, of {earlier.time:%Y-%m-%d %H:%M}."
        yield from _text(text, 24, "black", bold=True, background=_WHITE)


def _digits(probability: float, cut_offs: tuple[float, ...]) -> int:
    """Return enough decimals to show on which side of each cut-off the probability lies."""
    others = {0.0, 1.0, *cut_offs} - {probability}
    apart = (n for n in (2, 3) if all(round(probability, n) != round(x, n) for x in others))
    return next(apart, 4)


def _rule(summary: ResultSummary, digits: int) -> str:
    if not summary.cut_offs:
        return ""
    low, high = (f"{summary.cut_offs[end]:.{digits}f}" for end in (0, -1))
    if len(summary.cut_offs) == 1:
        return f"Cut-off: {summary.positive} from {high}"
    return f"{INDETERMINATE.capitalize()} from {low} to {high}; {summary.positive} from {high}"


def _scale(probability: float, cut_offs: tuple[float, ...]) -> Image.Image:
    row = _blank(84)
    pen = ImageDraw.Draw(row)
    at, *marks = (_MARGIN_PX + value * INNER_PX for value in (probability, *cut_offs))
    right = WIDTH_PX - _MARGIN_PX
    pen.rectangle((_MARGIN_PX, 34, right, 52), _DIM)
    if marks:
        pen.rectangle((marks[0], 34, marks[-1], 52), "#808080")
        pen.rectangle((marks[-1], 34, right, 52), _BLUE)
    for mark in marks:
        pen.line((mark, 30, mark, 58), _WHITE, 3)
    pen.polygon([(at, 32), (at - 13, 10), (at + 13, 10)], _WHITE)
    pen.text((_MARGIN_PX, 58), "0", _GREY, font_of(18), anchor="la")
    pen.text((right, 58), "1", _GREY, font_of(18), anchor="ra")
    return row


def _fitted(picture: np.ndarray) -> Image.Image:
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
        raise ValueError(f"picture must be RGB uint8, got {picture.dtype} {picture.shape}")
    height, width = picture.shape[:2]
    zoom = min(INNER_PX / width, _MAX_PICTURE_PX / height)
    image = Image.fromarray(picture).resize([max(1, round(n * zoom)) for n in (width, height)])
    row = _blank(image.height)
    row.paste(image, (_MARGIN_PX, 0))
    return row


def _text(
    text: str, size_px: int, colour: str, *, bold: bool = False, background: str = "black"
) -> Iterator[Image.Image]:
    font = font_of(size_px, bold)
    rest = text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "…"
    while rest:
        end = len(rest)
        while end > 1 and font.getlength(rest[:end]) > INNER_PX:
            space = rest.rfind(" ", 0, end)
            end = space if space > 0 else end - 1
        row = _blank(round(size_px * (1.4 if background == "black" else 2.4)), background)
        ImageDraw.Draw(row).text((_MARGIN_PX, row.height / 2), rest[:end], colour, font, "lm")
        yield row
        rest = rest[end:].lstrip()


def _blank(height_px: int, colour: str = "black") -> Image.Image:
    return Image.new("RGB", (WIDTH_PX, height_px), colour)


@cache
def font_of(size_px: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Return a font that comes with Matplotlib, since a server may have none."""
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), size_px)
