"""The slices with the strongest evidence, labelled so that a radiologist can find them again."""

import cv2
import numpy as np
from PIL import Image, ImageDraw

from mmrnet.ct.explanation import outline_bags
from mmrnet.ct.heatmap import heat_of, overlay
from mmrnet.ct.slices import AXES, SIDES, placement
from mmrnet.ct.tumour.overview import middle_image, outlined
from mmrnet.model.cases import Evidence, Preprocessed
from mmrnet.model.modality import Preprocessor
from mmrnet.pacs.results.capture import INNER_PX, font_of

_GAP_PX, _CAPTION_PX, _LEGEND_PX = 10, 52, 64
_PANEL_PX = (INNER_PX - 2 * _GAP_PX) // 3
_STEP_PX = _PANEL_PX + _GAP_PX
_SIDE_PLACES = ((0.04, 0.5), (0.96, 0.5), (0.5, 0.04), (0.5, 0.96))


def key_images(
    preprocessor: Preprocessor, preprocessed: Preprocessed, evidence: Evidence
) -> np.ndarray:
    """Return each axis's highest-scoring slice as RGB: plain, and below that under its heat.

    For a tumour these are close-ups in the main phase, below the whole scan's planes through it.
    """
    bags, overview = preprocessor.bags(preprocessed), preprocessed.overview
    outlines = outline_bags(preprocessor, preprocessed) if overview else {}
    start = (_CAPTION_PX + _STEP_PX) * bool(overview)
    height = start + _CAPTION_PX + 2 * _STEP_PX + _LEGEND_PX
    sheet = Image.new("RGB", (INNER_PX, height))
    pen = ImageDraw.Draw(sheet)

    def draw(view: str, top: int, caption: str, *panels: np.ndarray) -> None:
        left = AXES[view] * _STEP_PX
        pen.multiline_text((left, top + 2), caption, "white", font_of(18))
        for row, panel in enumerate(panels):
            upper = top + _CAPTION_PX + row * _STEP_PX
            sheet.paste(Image.fromarray(panel), (left, upper))
            for side, (x, y) in zip(SIDES[view], _SIDE_PLACES, strict=True):
                place = (left + x * _PANEL_PX, upper + y * _PANEL_PX)
                pen.text(
                    place, side, "gold", font_of(20, True), "mm", stroke_width=2, stroke_fill=0
                )

    for view in AXES:
        bag, best = bags[view], evidence.scores[view].argsort()[-1:]
        image, (heat,) = bag.shown[best[0]], heat_of(evidence, view, bag, best)
        plain = overlay(image, np.zeros_like(heat), _PANEL_PX)
        if overview:
            name = middle_image(preprocessed) if view == "axial" else ""
            whole = outlined(overview[view][..., 0], overview[view][..., 1], _PANEL_PX)
            draw(view, 0, f"{view.capitalize()} through the tumour\n{name}", whole)
            plain = outlined(image[..., 0], outlines[view].shown[best[0], ..., 0], _PANEL_PX)
        caption = _caption(preprocessed, view, int(bag.positions[best[0]]), heat)
        draw(view, start, caption, plain, overlay(image, heat, _PANEL_PX))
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
    if preprocessed.tumour:
        name = names[position] if names and view == "axial" else ""
        return f"{view.capitalize()} close-up\n{name}"
    if view == "axial":
        return f"Axial\n{names[position]}" if names else "Axial"
    rows, _ = placement(preprocessed.pixels.shape, preprocessed.geometry.affine, view, len(heat))
    by_row = heat[rows].max(axis=1)
    if not (names and by_row.any()):
        return f"{view.capitalize()} reformat"
    from_top = int((by_row.argmax() + 0.5) * len(names) / len(by_row))
    return f"{view.capitalize()}, with its peak at\n{names[-1 - from_top]}"
