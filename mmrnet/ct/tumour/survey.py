"""The whole body on the locator's grid, with what a person marked in it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mmrnet.codes import Reason
from mmrnet.ct.preprocessor import CtPreprocessor, OpenedStudy, VolumeGeometry
from mmrnet.ct.recipe import CtConfig, CtRecipe
from mmrnet.ct.slices import spacing_zyx_mm
from mmrnet.ct.steps import Scan, crop_to_body, resize, window
from mmrnet.ct.tumour import grids
from mmrnet.ct.tumour.phases import read_phases
from mmrnet.dicom import Study
from mmrnet.errors import AnnotationError, ImageError
from mmrnet.model.cases import Case, Preprocessed, Tumour
from mmrnet.storage import digest
from mmrnet.training.cache import fingerprint

SURVEY_MM = 2.0
# Parts of a mask that lie closer than this are one tumour. Others may hold this share of it.
MAX_GAP_MM, MAX_STRAY_SHARE = 20, 0.1
MIN_HASHED_VALUES = 30  # A box with fewer different values might be alike in two patients.


class Survey:
    """A study as the locator sees it: `body` is windowed, in cubic voxels of about `SURVEY_MM`.

    `mask` is the person's outline on a box of the scan's own grid. `point` is their click, or else
    the voxel of that outline that is nearest to its centre, in RAS millimetres.
    """

    def __init__(self, study: OpenedStudy, config: CtConfig) -> None:
        self.study, scan = study, study.upright
        low_hu, high_hu = config.window_hu
        body = window(crop_to_body(scan), low_hu=low_hu, high_hu=high_hu)
        extent_mm = spacing_zyx_mm(body.affine) * body.voxels.shape
        self.body = resize(body, np.ceil(extent_mm / SURVEY_MM).astype(int))
        self.mask: Scan | None = None
        self.point = study.annotation.point_ras_mm if study.annotation else None
        if study.annotation and study.annotation.mask:
            inside = study.annotation.mask.on_scan(scan.voxels.T, scan.affine).T
            self.mask = one_tumour(replace(scan, voxels=inside), study.annotation.mask.source)
            if self.point is None:
                self.point = grids.inner_point(self.mask)
        elif not config.tumour.locate:
            raise ImageError(
                f"{scan.name} has no mask, and this model has no locator (ct.tumour.locate). "
                "Give the mask in the 'mask' column, or by --mask.",
                Reason.ANNOTATION,
            )

    def preprocessed(self, pixels: np.ndarray, affine: np.ndarray) -> Preprocessed[VolumeGeometry]:
        """Describe some pixels of this study, so that it is known again whatever is marked."""
        scan = replace(self.body, voxels=pixels, affine=affine)
        return replace(self.study.preprocessed(scan), source_hashes=self._hashes)

    @cached_property
    def _hashes(self) -> tuple[str, ...]:
        """Hashes of the body, and of the tumour's box, which another crop of the scan shares."""
        parts, scan = [self.body.voxels], self.study.upright
        if self.mask:
            start = np.rint(grids.voxel_at(scan.affine, self.mask.affine[:3, 3])).astype(int)
            box = grids.padded_box(scan.voxels, start, np.array(self.mask.voxels.shape))
            parts += [box] * (len(np.unique(box)) >= MIN_HASHED_VALUES)
        return tuple(map(fingerprint, parts))


def one_tumour(mask: Scan, source: str) -> Scan:
    """Return a mask's box without any specks that lie apart. Refuse one of separate tumours."""
    from scipy import ndimage

    mask = grids.tight(mask)
    groups, count = ndimage.label(mask.voxels, np.ones((3, 3, 3)))
    if count > 1:
        apart_mm = ndimage.distance_transform_edt(~mask.voxels, spacing_zyx_mm(mask.affine))
        groups = ndimage.label(apart_mm <= MAX_GAP_MM / 2)[0] * mask.voxels
    sizes = np.bincount(groups[mask.voxels])
    if sizes.max() < (1 - MAX_STRAY_SHARE) * sizes.sum():
        raise AnnotationError(
            f"{source} marks regions that lie over {MAX_GAP_MM} mm apart. Mark only the primary "
            "tumour, or give each region a label of its own and name one by 'segment'."
        )
    return grids.tight(replace(mask, voxels=groups == sizes.argmax()))


class Surveyor(CtPreprocessor):
    """Reads a cohort for the locator. The pixels are two volumes: the body, and the mask or zeros.

    The mask's voxels give the share of them that is tumour, from 0 to 255.
    """

    def __init__(self, recipe: CtRecipe) -> None:
        super().__init__(recipe)
        config = self.config.model_dump(mode="json", include={"selection", "window_hu"})
        tumour = self.config.tumour
        self.settings = ["ct survey", self.version, config, tumour.locate, tumour.phases]

    def preprocess(self, case: Case[Study]) -> Preprocessed[VolumeGeometry]:
        survey = Survey(self.open(case), self.config)
        body, mask, tumour = survey.body, survey.mask, None
        pixels = np.stack([body.voxels, np.zeros_like(body.voxels)])
        if survey.point is not None:
            tumour = Tumour("point", grids.point_text(survey.point), 0)
        if mask:
            centre = grids.centre_of(mask)
            tumour = Tumour("mask", grids.point_text(centre), grids.diameter_mm(mask))
            extent_mm = spacing_zyx_mm(mask.affine) * mask.voxels.shape
            near = grids.around(body, centre, extent_mm, 0)
            start = np.rint(grids.voxel_at(near.affine, body.affine[:3, 3])).astype(int)
            share = np.rint(255 * grids.interpolated(mask, near)).astype(np.uint8)
            pixels[1] = grids.padded_box(share, start, np.array(body.voxels.shape))
        click = [] if survey.point is None else survey.point.round(1).tolist()
        phases = read_phases(case.content, survey.study.volume, self.config)
        extras = digest([click, [one and fingerprint(one.voxels) for one in phases]])
        return replace(survey.preprocessed(pixels, body.affine), tumour=tumour, extras_hash=extras)
