"""The whole body on the locator's grid, with what a person marked in it."""

from dataclasses import replace

import numpy as np

from mmrnet.codes import Reason
from mmrnet.ct.preprocessor import CtPreprocessor, OpenedStudy, VolumeGeometry
from mmrnet.ct.recipe import CtConfig, CtRecipe
from mmrnet.ct.slices import spacing_zyx_mm
from mmrnet.ct.steps import Scan, crop_to_body, resize, window
from mmrnet.ct.tumour import grids
from mmrnet.dicom import Study
from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Preprocessed, Tumour
from mmrnet.training.cache import fingerprint

SURVEY_MM = 2.0


class Survey:
    """A study as the locator sees it: `body` is windowed, in cubic voxels of about `SURVEY_MM`.

    `mask` is the person's outline on a box of the scan's own grid. `point` is their click, or else
    the voxel of that outline that is nearest to its centre, in RAS millimetres.
    """

    def __init__(self, study: OpenedStudy, config: CtConfig) -> None:
        from scipy import ndimage

        self.study, scan = study, study.upright
        low_hu, high_hu = config.window_hu
        body = window(crop_to_body(scan), low_hu=low_hu, high_hu=high_hu)
        extent_mm = spacing_zyx_mm(body.affine) * body.voxels.shape
        self.body = resize(body, np.ceil(extent_mm / SURVEY_MM).astype(int))
        self.mask: Scan | None = None
        self.point = study.annotation.point_ras_mm if study.annotation else None
        if study.annotation and study.annotation.mask:
            inside = study.annotation.mask.on_scan(scan.voxels.T, scan.affine).T
            (box,) = ndimage.find_objects(inside.view(np.uint8))
            start, stop = np.array([(side.start, side.stop) for side in box]).T
            self.mask = grids.cropped(replace(scan, voxels=inside), start, stop - start)
            if self.point is None:
                voxels = np.argwhere(self.mask.voxels)
                nearest = np.square(voxels - voxels.mean(axis=0)).sum(axis=1).argmin()
                self.point = grids.ras_at(self.mask.affine, voxels[nearest])
        elif not config.tumour.locate:
            raise ImageError(
                f"{scan.name} has no mask, and this model has no locator (ct.tumour.locate). "
                "Give the mask in the 'mask' column, or by --mask.",
                Reason.ANNOTATION,
            )

    def preprocessed(self, pixels: np.ndarray, affine: np.ndarray) -> Preprocessed[VolumeGeometry]:
        """Describe some pixels of this study, so that it is known again whatever is marked."""
        scan = replace(self.body, voxels=pixels, affine=affine)
        return replace(
            self.study.preprocessed(scan), source_hashes=(fingerprint(self.body.voxels),)
        )


class Surveyor(CtPreprocessor):
    """Reads a cohort for the locator. The pixels are two volumes: the body, and the mask or zeros.

    The mask's voxels give the share of them that is tumour, from 0 to 255.
    """

    def __init__(self, recipe: CtRecipe) -> None:
        super().__init__(recipe)
        config = self.config.model_dump(mode="json", include={"selection", "window_hu"})
        self.settings = ["ct survey", self.version, config, self.config.tumour.locate]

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
        return replace(survey.preprocessed(pixels, body.affine), tumour=tumour)
