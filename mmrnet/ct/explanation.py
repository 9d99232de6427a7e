"""The pictures, volumes and words that explain a result."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from mmrnet.ct import heatmap
from mmrnet.ct.preprocessor import CtPreprocessor, VolumeGeometry
from mmrnet.ct.slices import AXES, axis_of, spacing_zyx_mm
from mmrnet.ct.tumour.overview import OVERVIEW_PX, middle_image, outline_of, outlined
from mmrnet.ct.tumour.preprocessor import TumourPreprocessor
from mmrnet.dicom import Volume, write_nifti
from mmrnet.model.cases import Bag, Case, Evidence, Preprocessed
from mmrnet.model.modality import Preprocessor

_MARKED_BY = {
    "mask": "A person outlined it.",
    "point": "A person pointed to it, and the software outlined it.",
    "locator": "The software chose it, and no person has checked it.",
}


def write_heatmaps(
    preprocessor: CtPreprocessor,
    case: Case,
    preprocessed: Preprocessed[VolumeGeometry],
    evidence: Evidence,
    stem: Path,
) -> None:
    """Write `STEM-heatmap.png` and `STEM-heatmap.nii.gz`, and for a tumour `STEM-tumour.nii.gz`."""
    from mmrnet.ct.picture import save_heatmaps

    bags = preprocessor.bags(preprocessed)
    heats = view_heats(bags, evidence)
    picture = Path(f"{stem}-heatmap.png")
    if isinstance(preprocessor, TumourPreprocessor):
        save_heatmaps(bags, heats, evidence, picture, *overview(preprocessed))
        _, affine, shape = preprocessed.geometry
        inside = outline_of(preprocessed).resampled(tuple(shape), affine).view(np.uint8)
        volume = Volume(hu=inside, affine=affine, phantom=preprocessed.phantom)
        write_nifti(volume, Path(f"{stem}-tumour.nii.gz"))
    else:
        save_heatmaps(bags, heats, evidence, picture)
    heat = heat_on_grid(preprocessor, preprocessed, bags, heats)
    heatmap.write_heat_nifti(heat, preprocessed, Path(f"{stem}-heatmap.nii.gz"))


def view_heats(bags: Mapping[str, Bag], evidence: Evidence) -> dict[str, np.ndarray]:
    """Return the heat of every image of every view."""
    return {
        view: heatmap.heat_of(evidence, view, bag, np.arange(len(bag.images)))
        for view, bag in bags.items()
    }


def heat_on_grid(
    preprocessor: CtPreprocessor,
    preprocessed: Preprocessed[VolumeGeometry],
    bags: Mapping[str, Bag],
    heats: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return the mean of the views' heat on the preprocessed grid [z, y, x]."""
    if isinstance(preprocessor, TumourPreprocessor):
        return tumour_heat(preprocessed, bags, heats, preprocessor.field_mm)
    return heatmap.heat_volume(preprocessed, bags, heats)


def tumour_sentences(preprocessed: Preprocessed) -> str:
    """Say what was read as the tumour and who marked it, or nothing for the whole body."""
    if not (tumour := preprocessed.tumour):
        return ""
    point = f"{tumour.point} mm in patient coordinates"
    place = f"{image} ({point})" if (image := middle_image(preprocessed)) else point
    return (
        f"A region about {tumour.diameter_mm:.0f} mm across was read as the tumour, at {place}. "
        f"{_MARKED_BY[tumour.mark]}"
    )


def overview(preprocessed: Preprocessed) -> tuple[dict[str, np.ndarray], str]:
    """Return the outlined planes of the whole scan by their captions, and the words for them."""
    planes = {}
    for axis, plane in preprocessed.overview.items():
        image = middle_image(preprocessed) if axis == "axial" else ""
        caption = f"{axis} through the tumour" + f": {image}" * bool(image)
        planes[caption] = outlined(plane[..., 0], plane[..., 1], OVERVIEW_PX)
    return planes, tumour_sentences(preprocessed)


def outline_bags(preprocessor: Preprocessor, preprocessed: Preprocessed) -> Mapping[str, Bag]:
    """Return bags like the tumour's, which show its outline."""
    pixels = np.broadcast_to(preprocessed.pixels[0], preprocessed.pixels.shape)
    return preprocessor.bags(replace(preprocessed, pixels=pixels))


def tumour_heat(
    preprocessed: Preprocessed[VolumeGeometry],
    bags: Mapping[str, Bag],
    heats: Mapping[str, np.ndarray],
    field_mm: float,
) -> np.ndarray:
    """Return the mean of the views' heat on the crop [z, y, x]. A view ends with the tumour."""
    outline, spacing_mm = preprocessed.pixels[0], spacing_zyx_mm(preprocessed.geometry.affine)
    total = np.zeros(outline.shape, np.float32)
    for view, heat in heats.items():
        number, image_px = AXES[axis_of(view)], heat.shape[1]
        size_xy = np.delete(outline.shape, number)[::-1]
        zoom = np.delete(spacing_mm, number)[::-1] / field_mm * image_px
        zoom[1] *= -1 if number else 1  # Reformats have the head at the top.
        to_image = np.column_stack([np.diag(zoom), (image_px - 1 - zoom * (size_xy - 1)) / 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cut = np.stack(
            [cv2.warpAffine(one, to_image, size_xy.tolist(), flags=flags) for one in heat]
        )
        crossed = np.moveaxis(outline, number, 0).any(axis=(1, 2))
        planes = heatmap.between(cut, bags[view].positions, len(crossed))
        np.moveaxis(total, number, 0)[crossed] += planes[crossed]
    return total / len(heats)
