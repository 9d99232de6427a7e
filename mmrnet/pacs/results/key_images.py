"""The slices with the strongest evidence, labelled so that a radiologist can find them again."""

import cv2
import numpy as np
from PIL import Image, ImageDraw

from mmrnet.ct.heatmap import heat_of, overlay
from mmrnet.ct.slices import SIDES, placement
from mmrnet.model.cases import Bag, Evidence, Preprocessed
from mmrnet.pacs.results.capture import INNER_PX, font_of

_GAP_PX, _CAPTION_PX, _LEGEND_PX = 10, 52, 64
_PANEL_PX = (INNER_PX - 2 * _GAP_PX) // 3
_SIDE_PLACES = ((0.04, 0.5), (0.96, 0.5), (0.5, 0.04), (0.5, 0.96))


def key_images(preprocessed: Preprocessed, bags: dict[str, Bag], evidence: Evidence) -> np.ndarray:
    """Return each view's highest-scoring slice as RGB: plain, and below that under its heat."""
    height = _CAPTION_PX + 2 * (_PANEL_PX + _GAP_PX) + _LEGEND_PX
    sheet = Image.new("RGB", (INNER_PX, height))
    pen = ImageDraw.Draw(sheet)
    for column, (view, bag) in enumerate(bags.items()):
        left, best = column * (_PANEL_PX + _GAP_PX), evidence.scores[view].argsort()[-1:]
        image, (heat,) = bag.images[best[0]], heat_of(evidence, view, bag, best)
        caption = _caption(preprocessed, view, int(bag.positions[best[0]]), heat)
        pen.multiline_text((left, 2), caption, "white", font_of(18))
        for row, tint in enumerate((np.zeros_like(heat), heat)):
            top = _CAPTION_PX + row * (_PANEL_PX + _GAP_PX)
            sheet.paste(Image.fromarray(overlay(image, tint, _PANEL_PX)), (left, top))
            for side, (x, y) in zip(SIDES[view], _SIDE_PLACES, strict=True):
                place = (left + x * _PANEL_PX, top + y * _PANEL_PX)
                pen.text(
                    place, side, "gold", font_of(20, True), "mm", stroke_width=2, stroke_fill=0
                )
    top = height - _LEGEND_PX
    ramp = overlay(np.full((1, 1, 1), 128, np.uint8), np.linspace(0, 1, INNER_PX)[None], INNER_PX)
    sheet.paste(Image.fromarray(cv2.resize(ramp, (INNER_PX, 22))), (0, top))
    labels = {"la": "none", "ma": f"Evidence for {evidence.positive[:40]}", "ra": "most"}
    for share, (anchor, label) in zip((0, 0.5, 1), labels.items(), strict=True):
        pen.text((share * INNER_PX, top + 28), label, "white", font_of(18), anchor)
    return np.asarray(sheet)


def _caption(preprocessed: Preprocessed, view: str, position: int, heat: np.ndarray) -> str:
    """Name the axial image itself, or for a reformat the one that passes through its peak."""
    names = preprocessed.image_names
    if view == "axial":
        return f"Axial\n{names[position]}" if names else "Axial"
    rows, _ = placement(preprocessed.pixels.shape, preprocessed.geometry.affine, view, len(heat))
    by_row = heat[rows].max(axis=1)
    if not (names and by_row.any()):
        return f"{view.capitalize()} reformat"
    from_top = int((by_row.argmax() + 0.5) * len(names) / len(by_row))
    return f"{view.capitalize()}, with its peak at\n{names[-1 - from_top]}"
