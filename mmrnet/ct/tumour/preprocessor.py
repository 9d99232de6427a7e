"""From a CT study to the images and the radiomic features of its tumour, in each phase."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from mmrnet.codes import Caution, Message, Reason
from mmrnet.ct.image_names import image_names
from mmrnet.ct.preprocessor import CtPreprocessor, VolumeGeometry
from mmrnet.ct.recipe import LOCATOR_FILES, CtRecipe
from mmrnet.ct.slices import AXES, spacing_zyx_mm, turn
from mmrnet.ct.steps import Scan, window
from mmrnet.ct.tumour import grids
from mmrnet.ct.tumour.logits import tumour_logits
from mmrnet.ct.tumour.overview import whole_planes
from mmrnet.ct.tumour.phases import aligned, read_phases
from mmrnet.ct.tumour.survey import Survey, Surveyor
from mmrnet.ct.tumour.views import through_tumour, tumour_images
from mmrnet.dicom import Study
from mmrnet.errors import ImageError, TableError
from mmrnet.execution import Pool
from mmrnet.model.cases import MARKS, Bag, Case, Mark, Preprocessed, Tumour
from mmrnet.progress import Progress
from mmrnet.storage import checksum
from mmrnet.training.cache import CachedCase
from mmrnet.training.readings import Located

RADIOMICS = "radiomics"
RIM_MM = 5
DIAMETER_WITHOUT_MASKS_MM = 40
FIELD_IN_DIAMETERS = 2
RADIOMIC_VOXELS_ACROSS = 27
MIN_MARKED = 10
# Of a tumour's largest section. A ball that is cut with this area has lost an eighth.
MAX_CUT_AREA = 0.7
_ROUGH_OUTLINE = Message(
    Caution.ROUGH_OUTLINE,
    "The locator sees no tumour at the given point, so a ball around it was used. Check the point.",
)


class TumourPreprocessor(CtPreprocessor):
    """A preprocessed study is a box around the tumour, on the grid of the series that was read.

    Its pixels are volumes [z, y, x]: the tumour's outline (0 or 255), the main phase, and then each
    of `ct.tumour.phases`. `locators` are the files of the networks whose logits are averaged.
    """

    def __init__(
        self, recipe: CtRecipe, model: Path | None = None, locators: Sequence[str] = LOCATOR_FILES
    ) -> None:
        super().__init__(recipe)
        self.tumour = tumour = recipe.ct.tumour
        self.assets = {name: model / name for name in locators if model and tumour.locate}
        prefixes = ["", *(f"{phase.replace(' ', '-')}-" for phase in tumour.phases)]
        self._planes = {
            p + axis: (layer, axis) for layer, p in enumerate(prefixes, 1) for axis in AXES
        }
        self.views = tuple(self._planes)
        self.row_views = tuple(p + RADIOMICS for p in prefixes) * tumour.radiomics
        self.optional_views = {
            f"the {phase} phase": tuple(
                v for v in (*self.views, *self.row_views) if v.startswith(p)
            )
            for phase, p in zip(tumour.phases, prefixes[1:], strict=True)
        }
        self.diameter_mm = tumour.diameter_mm or DIAMETER_WITHOUT_MASKS_MM
        self.field_mm = tumour.field_mm or FIELD_IN_DIAMETERS * self.diameter_mm
        self.voxel_mm = float(
            np.clip(round(4 * self.diameter_mm / RADIOMIC_VOXELS_ACROSS) / 4, 1, 2)
        )
        sums = [checksum(file) for file in self.assets.values() if file.exists()]
        self.settings = [self.settings, sums]
        self.description = self._description()

    @property
    def survey(self) -> Surveyor:
        return Surveyor(self.recipe)

    def learn(
        self,
        surveys: Mapping[int, Sequence[CachedCase]],
        folder: Path,
        pool: Pool,
        progress: Progress,
    ) -> Located:
        tumours = {
            patient: [case.details.tumour for case in cases if case.details.tumour]
            for patient, cases in surveys.items()
        }
        sizes = [one.diameter_mm for one in chain(*tumours.values()) if one.mark == "mask"]
        usual_mm = round(np.median(sizes or DIAMETER_WITHOUT_MASKS_MM))
        learnt: dict[str, float] = {"diameter_mm": float(self.tumour.diameter_mm or usual_mm)}
        # In this order, taking every other patient shares out the masks evenly.
        marked = sorted(filter(tumours.get, tumours), key=lambda one: tumours[one][0].mark)
        halves = [marked[::2], marked[1::2]] if self.tumour.locate else []
        if halves:
            from mmrnet.ct.tumour.training import train_locators

            if len(marked) < MIN_MARKED:
                raise TableError(
                    f"The tumour is marked in {len(marked)} development patient(s), and a model of "
                    f"the tumour needs {MIN_MARKED} or, to work well, 100. Add a column 'mask' or "
                    "'point', or use the recipe 'ct-quick', which reads the whole body."
                )
            threshold = train_locators(
                [[c for one in half for c in surveys[one] if c.details.tumour] for half in halves],
                folder,
                diameter_mm=learnt["diameter_mm"],
                steps=self.tumour.locator_steps,
                seed=self.recipe.seed,
                pool=pool,
                progress=progress,
            )
            learnt["threshold"] = self.tumour.threshold or round(threshold, 4)
        config = self.config.model_copy(update={"tumour": self.tumour.model_copy(update=learnt)})
        recipe = self.recipe.model_copy(update={"ct": config})
        others = [TumourPreprocessor(recipe, folder, [name]) for name in reversed(LOCATOR_FILES)]
        return Located(
            preprocessor=TumourPreprocessor(recipe, folder),
            out_of_fold={one: others[n] for n, half in enumerate(halves) for one in half},
        )

    def marks(self, case: Case) -> Sequence[Mark]:
        if not self.tumour.locate:
            return MARKS[:1]
        return MARKS[0 if "mask" in case.options else 1 if "point" in case.options else 2 :]

    def preprocess(self, case: Case[Study]) -> Preprocessed[VolumeGeometry]:
        return self.reader(case)(self.marks(case)[0])

    def candidates(self, survey: Survey) -> list:
        """Return the regions that the locator finds in a study, the most likely first."""
        from mmrnet.ct.tumour.candidates import candidates

        logits = tumour_logits(list(self.assets.values()), survey.body.voxels)
        return candidates(replace(survey.body, voxels=logits), self.diameter_mm)

    def reader(self, case: Case[Study]) -> Callable[[Mark], Preprocessed[VolumeGeometry]]:
        survey = cache(lambda: Survey(self.open(case), self.config))
        found = cache(lambda: self.candidates(survey()))
        phases = cache(lambda: read_phases(case.content, survey().study.volume, self.config))

        def read(mark: Mark) -> Preprocessed[VolumeGeometry]:
            from mmrnet.ct.tumour.candidates import at_point, ball, only_tumour, passed_over

            region, point, warnings = survey().mask, survey().point, []
            if mark == "point" and point is not None:
                clicked = at_point(found(), point, self.diameter_mm)
                warnings = [] if clicked else [_ROUGH_OUTLINE]
                scan = survey().study.upright
                region = clicked.probability if clicked else ball(scan, point, self.diameter_mm)
            elif mark == "locator" or region is None:
                threshold = self.tumour.threshold or 0
                region = only_tumour(found(), threshold, str(case.path)).probability
                warnings = passed_over(found(), threshold)
            read = self._around(region, mark, survey(), phases())
            return replace(read, warnings=(*read.warnings, *warnings))

        return read

    def _around(
        self, region: Scan, mark: Mark, survey: Survey, phases: Sequence[Scan | None]
    ) -> Preprocessed[VolumeGeometry]:
        """Crop every phase around a region, whose voxels are above 0.5 in the tumour."""
        from mmrnet.ct.radiomics import radiomics

        centre = grids.centre_of(replace(region, voxels=region.voxels > 0.5))
        middle = grids.voxel_at(region.affine, centre)
        extent_mm = np.maximum(middle, region.voxels.shape - middle) * spacing_zyx_mm(region.affine)
        reach_mm = np.maximum(extent_mm + RIM_MM + self.voxel_mm, self.field_mm / 2)
        crop = grids.around(survey.study.upright, centre, reach_mm)
        share = grids.interpolated(region, crop)
        # A thin region may fall between thick slices, and then takes the nearest voxels.
        outline = replace(crop, voxels=share > min(0.5, share.max() / 2))
        if not outline.voxels.any():
            raise ImageError(f"The tumour in {crop.name} is too small to read.", Reason.NO_TUMOUR)
        _require_whole(outline, survey.study.upright)
        volumes = [
            crop.voxels,
            *(aligned(one, crop, outline.voxels) if one else None for one in phases),
        ]
        low_hu, high_hu = self.config.window_hu
        pixels = np.zeros((1 + len(volumes), *crop.voxels.shape), np.uint8)
        pixels[0], rows = 255 * outline.voxels, {}
        for layer, hu in enumerate(volumes):
            if hu is not None:
                grey = window(replace(crop, voxels=hu), low_hu=low_hu, high_hu=high_hu)
                pixels[1 + layer] = grey.voxels
            if hu is not None and self.row_views:
                features = radiomics(
                    hu,
                    outline.voxels,
                    spacing_zyx_mm(crop.affine),
                    voxel_mm=self.voxel_mm,
                    range_hu=self.config.window_hu,
                    rim_mm=RIM_MM,
                )
                rows[self.row_views[layer]] = list(features.values())
        optional = zip(self.optional_views.values(), volumes[1:], strict=True)
        choice = survey.study.volume.choice
        return replace(
            survey.preprocessed(pixels, crop.affine),
            tumour=_described(outline, mark, survey, self.diameter_mm),
            overview=whole_planes(survey.study.upright, outline, self.config.window_hu),
            rows=rows,
            absent=[view for views, hu in optional if hu is None for view in views],
            image_names=image_names(choice.series, crop) if choice else (),
        )

    def bags(self, preprocessed: Preprocessed[VolumeGeometry]) -> dict[str, Bag]:
        bags = {}
        for view in self.views:
            if view not in preprocessed.absent:
                outline, axis = preprocessed.pixels[0], self._planes[view][1]
                count = self.config.slices_per_axis
                if count == "all":
                    planes = np.unique(np.nonzero(outline)[AXES[axis]])
                else:
                    planes = through_tumour(outline, axis, (np.arange(count) + 0.5) / count)
                bags[view] = self._bag(preprocessed, view, planes)
        return bags

    def draw(
        self,
        preprocessed: Preprocessed[VolumeGeometry],
        view: str,
        count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        shares = (np.arange(count) + rng.random(count)) / count
        planes = through_tumour(preprocessed.pixels[0], self._planes[view][1], shares)
        order = rng.permutation(planes) if self.tumour.turn else planes
        return self._bag(preprocessed, view, order).images

    def _bag(
        self, preprocessed: Preprocessed[VolumeGeometry], view: str, planes: np.ndarray
    ) -> Bag:
        layer, axis = self._planes[view]
        plain, images = tumour_images(
            preprocessed.pixels[layer],
            preprocessed.pixels[0],
            preprocessed.geometry.affine,
            axis,
            planes,
            field_mm=self.field_mm,
            image_px=self.config.image_px,
        )
        if self.tumour.turn:
            images = np.stack([turn(image, number) for number, image in enumerate(images)])
        return Bag(images=images, positions=planes, plain=plain, turned=self.tumour.turn)

    def _description(self) -> str:
        config, tumour = self.config, self.tumour
        low, high = config.window_hu
        sentences = {
            f"{self._series_chosen} It was windowed from {low:g} to {high:g} HU.": True,
            "The tumour was taken from a mask.": not tumour.locate,
            "The tumour was taken from a mask where one was given. Otherwise two 3D networks "
            "(SegResNet), each trained on half of the marked development patients, outlined it at "
            "a given point or found it unaided. Each development patient was located by the "
            "network that had not been trained on them.": tumour.locate,
            f"Along each axis, {config.slices_per_axis} slices through the tumour showed "
            f"{self.field_mm:g} mm in {config.image_px} pixels, with the tissue around it "
            "dimmed.": True,
            "Each slice of a view was shown in another of the eight orientations.": tumour.turn,
            f"Radiomic features (IBSI) of the tumour, its core and a rim of {RIM_MM} mm were "
            f"computed on voxels of {self.voxel_mm:g} mm, and modelled by an elastic "
            "net.": tumour.radiomics,
            f"Further phases ({', '.join(tumour.phases)}) were aligned to the tumour by a shift, "
            "and read in the same way.": tumour.phases,
        }
        return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _require_whole(outline: Scan, scan: Scan) -> None:
    """Refuse a tumour of which much must lie beyond an end of the scan."""
    first = np.rint(grids.voxel_at(outline.affine, scan.affine[:3, 3])).astype(int)
    for axis, (start, length) in enumerate(zip(first, scan.voxels.shape, strict=True)):
        areas = np.count_nonzero(np.moveaxis(outline.voxels, axis, 0), axis=(1, 2))
        ends = [areas[plane] for plane in (start, start + length - 1) if 0 <= plane < len(areas)]
        if max(ends, default=0) > MAX_CUT_AREA * areas.max():
            raise ImageError(
                f"The tumour in {scan.name} is cut off by the edge of the scan. Give a series that "
                "covers all of it.",
                Reason.INCOMPLETE,
            )


def _described(outline: Scan, mark: Mark, survey: Survey, diameter_mm: float) -> Tumour:
    """Say where the tumour is, and how the locator's outline compares with a person's mark."""
    from mmrnet.ct.tumour.candidates import CLICK_TOLERANCE, Candidate

    size_mm = round(grids.diameter_mm(outline), 1)
    tumour = Tumour(mark, grids.point_text(grids.centre_of(outline)), size_mm)
    if mark == "mask" or survey.point is None:
        return tumour
    apart_mm, dice = Candidate(0, outline).distance_mm(survey.point), None
    if survey.mask:
        overlap = np.count_nonzero(
            outline.voxels & (grids.interpolated(survey.mask, outline) > 0.5)
        )
        dice = 2 * overlap / float(outline.voxels.sum() + survey.mask.voxels.sum())
    return tumour._replace(is_hit=apart_mm <= CLICK_TOLERANCE * diameter_mm, dice=dice)
