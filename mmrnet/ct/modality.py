"""CT as the core sees it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from mmrnet.ct.anatomy_hash import anatomy_hash
from mmrnet.ct.body import TOLERANCES
from mmrnet.ct.image_names import image_names
from mmrnet.ct.listing import list_studies
from mmrnet.ct.mask_files import is_mask
from mmrnet.ct.phases import phase_objection, trained_phases
from mmrnet.ct.preprocessing import Scan, steps
from mmrnet.ct.recipe import CtRecipe
from mmrnet.ct.slices import AXES, slice_views, take_slices
from mmrnet.dicom import Study, find_studies, find_study, read_ct
from mmrnet.errors import ImageError
from mmrnet.model.duplicates import StudySignature
from mmrnet.model.modality import Acquisition, Bag, Case, Evidence, Listing, Preprocessed, Progress
from mmrnet.model.result import Result
from mmrnet.storage import digest

__all__ = ["CtModality"]

log = logging.getLogger(__name__)

DEMO_PATIENTS = 120


class CtModality:
    """A case is a study, and its pixels are the prepared volume [z, y, x].

    Its layout stacks that volume's affine, the affine of the series read, and that series' shape.
    """

    recipe_type = CtRecipe
    options = frozenset({"series", "study", "mask", "segment"})
    seen: frozenset[str] = frozenset()
    preprocessing_version = 3
    views = tuple(AXES)
    tolerances = TOLERANCES
    default_recipe = "mmrnet"
    demo_recipe = "ct-demo"

    def __init__(self, recipe: CtRecipe, model: Path | None = None) -> None:
        self.recipe = recipe
        self.assets: dict[str, Path] = {}
        self.config = recipe.ct
        self.image_shape = (self.config.image_px, self.config.image_px, 1)
        self.settings = ["ct", self.preprocessing_version, self.config.model_dump(mode="json")]
        low, high = self.config.window_hu
        region = "mask" if self.config.roi else "body"
        count = self.config.slices_per_axis
        self.description = (
            f"One CT series of each study (preferred phase: {self.config.selection.phase}) was "
            f"cropped to the {region}, windowed from {low:g} to {high:g} HU, and cut into "
            f"{'all its' if count == 'all' else f'up to {count} evenly spaced'} slices along each "
            f"axis, at {self.config.image_px} px."
        )

    @staticmethod
    def recognises(path: Path) -> bool:
        return path.name.lower().endswith((".nii", ".nii.gz", ".nrrd", ".mha"))

    @staticmethod
    def write_demo(folder: Path, progress: Progress) -> None:
        from mmrnet.ct.phantom_cohort import write_phantom_cohort

        write_phantom_cohort(folder, patients=DEMO_PATIENTS, progress=progress)

    def settled(self, facts: Sequence[Mapping[str, str | float]]) -> CtRecipe:
        return self.recipe

    def explain(
        self, case: Case, prepared: Preprocessed, result: Result, evidence: Evidence, stem: Path
    ) -> None:
        from mmrnet.ct.heatmap import heat_of, heat_volume, write_heat_nifti
        from mmrnet.ct.picture import save_heatmaps

        bags = self.bags(prepared)
        heats = {
            v: heat_of(evidence, v, bag, np.arange(len(bag.images))) for v, bag in bags.items()
        }
        save_heatmaps(bags, heats, evidence, Path(f"{stem}-heatmap.png"))
        write_heat_nifti(
            heat_volume(prepared, bags, heats), prepared, Path(f"{stem}-heatmap.nii.gz")
        )
        if "series" in result.identifiers:
            from mmrnet.pacs.results.writing import write_results

            picture = self.picture(prepared, evidence) if result.status == "ok" else None
            write_results(
                result, case.handle, stem.parent, positive=evidence.positive, picture=picture
            )

    def picture(self, prepared: Preprocessed, evidence: Evidence) -> np.ndarray:
        from mmrnet.ct.key_images import key_images

        return key_images(prepared, self.bags(prepared), evidence)

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        wanted = options.get("study")
        studies = [find_study(path, wanted)] if wanted else find_studies(path)
        scans = [one for one in studies if len(studies) == 1 or not is_mask(one)] or studies
        if masks := len(studies) - len(scans):
            log.info("Passed over %d file(s) in %s that hold a mask and no scan.", masks, path)
        if self.config.roi and "mask" in options and len(scans) > 1:
            raise ImageError(
                f"{path} holds {len(scans)} studies, and a mask belongs to one. "
                "Give the path of the study that the mask was drawn on."
            )
        return [self.case(study, options) for study in scans]

    def survey(self, folder: Path, progress: Progress) -> Iterator[Listing]:
        return list_studies(folder, self.config.selection, progress)

    def case(self, study: Study, options: Mapping[str, str]) -> Case:
        """Return the case of a study that has been found."""
        options = {**options, "study": study.key}
        if not self.config.roi:
            options.pop("mask", None)
            options.pop("segment", None)
        files = (*study.files, *([Path(options["mask"])] if "mask" in options else []))
        known = {name: getattr(study, name) for name in ("patient_id", "accession", "study_uid")}
        identifiers = {name: text for name, text in known.items() if text} | {"study": study.key}
        return Case(
            path=study.path,
            files=files,
            options=options,
            handle=study,
            identifiers=identifiers,
        )

    def prepare(self, case: Case) -> Preprocessed:
        mask, segment = case.options.get("mask"), case.options.get("segment")
        if self.config.roi and not mask:
            raise ImageError(
                f"{case.path} has no mask. Give it in the 'mask' column, or by --mask."
            )
        rules = self.config.selection
        volume = read_ct(case.handle, rules=rules, series=case.options.get("series"))
        if volume.enhanced is False and rules.phase not in ("unenhanced", "any"):
            raise ImageError(
                f"{case.path}: {volume.series} has no intravenous contrast, and the recipe "
                f"(ct.selection.phase) is for {rules.phase} CT. Give a contrast-enhanced study."
            )
        orient, *later = steps(self.config, mask, segment)
        upright = orient(Scan(voxels=volume.hu.T, affine=volume.affine, name=str(case.path)))
        scan = reduce(lambda scan, step: step(scan), later, upright)
        chosen = volume.choice and volume.choice.series
        return Preprocessed(
            pixels=scan.voxels,
            layout=np.vstack([scan.affine, volume.affine, [*volume.hu.shape, 1]]),
            measures=scan.measures,
            identifiers={"series": chosen.id, "series_uid": chosen.uid} if chosen else {},
            source=volume.series,
            warnings=volume.warnings,
            facts=volume.facts,
            signature=StudySignature(
                uids=tuple(digest(uid)[:20] for uid in volume.study_uids),
                # Phantoms are drawn from a few numbers, so two of them may well coincide.
                slabs={} if volume.phantom else anatomy_hash(upright),
            ),
            phantom=volume.phantom,
            image_names=image_names(chosen, scan) if chosen and chosen.frames else (),
        )

    def objection(self, prepared: Preprocessed, trained_on: Acquisition) -> str | None:
        phases = trained_phases(trained_on.get("phase", {}))
        return phase_objection(prepared.facts, phases, wanted=self.config.selection.phase)

    def bags(self, prepared: Preprocessed) -> dict[str, Bag]:
        config = self.config
        return slice_views(
            prepared.pixels, prepared.layout, config.slices_per_axis, config.image_px
        )

    def draw(
        self, prepared: Preprocessed, view: str, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        # One slice from each of `count` equal parts of the axis, so that a bag spans the body.
        length = prepared.pixels.shape[AXES[view]]
        indices = ((np.arange(count) + rng.random(count)) * length / count).astype(int)
        return take_slices(prepared.pixels, prepared.layout, view, indices, self.config.image_px)
