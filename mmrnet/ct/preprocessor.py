"""From a CT study to the images of its three views."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from mmrnet.codes import Message, Reason
from mmrnet.ct.anatomy_hash import anatomy_hash
from mmrnet.ct.body import MEASURES
from mmrnet.ct.image_names import image_names
from mmrnet.ct.phases import phase_rejection_reason, trained_phases
from mmrnet.ct.recipe import CtRecipe
from mmrnet.ct.slices import AXES, slice_views, take_slices
from mmrnet.ct.steps import Scan, orient_lps, steps
from mmrnet.dicom import Study, Volume, read_ct
from mmrnet.dicom.annotations import Annotation, read_annotation
from mmrnet.errors import ImageError
from mmrnet.model.cases import Acquisition, Bag, Case, Facts, Measure, Preprocessed
from mmrnet.model.duplicates import StudySignature
from mmrnet.storage import digest


class VolumeGeometry(NamedTuple):
    """The affine from [x, y, z] to RAS mm of a preprocessed volume, and the grid that was read."""

    affine: np.ndarray
    source_affine: np.ndarray
    source_shape_xyz: np.ndarray


@dataclass(frozen=True)
class OpenedStudy:
    """The series that was read, the same as an LPS scan in HU, and what a person marked in it."""

    volume: Volume
    upright: Scan
    annotation: Annotation | None

    def preprocessed(self, scan: Scan) -> Preprocessed[VolumeGeometry]:
        """Return what was made of this study, with all that is known of it."""
        volume = self.volume
        chosen = volume.choice and volume.choice.series
        return Preprocessed(
            pixels=scan.voxels,
            geometry=VolumeGeometry(scan.affine, volume.affine, np.array(volume.hu.shape)),
            measures=scan.measures,
            identifiers={"series": chosen.id, "series_uid": chosen.uid} if chosen else {},
            source=volume.series,
            warnings=volume.warnings,
            facts=volume.facts,
            signature=self._signature,
            phantom=volume.phantom,
        )

    @cached_property
    def _signature(self) -> StudySignature:
        return StudySignature(
            uids=tuple(digest(uid)[:20] for uid in self.volume.study_uids),
            # Phantoms are drawn from a few numbers, so two of them may well coincide.
            slabs={} if self.volume.phantom else anatomy_hash(self.upright),
        )


class CtPreprocessor:
    """A preprocessed study's pixels are a volume [z, y, x]."""

    version = 3
    views: tuple[str, ...] = tuple(AXES)
    row_views: tuple[str, ...] = ()
    optional_views: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    geometry_type = VolumeGeometry
    measures: Mapping[str, Measure] = MEASURES
    seen: frozenset[str] = frozenset()

    def __init__(self, recipe: CtRecipe, model: Path | None = None) -> None:
        self.recipe = recipe
        self.assets: Mapping[str, Path] = {}
        self.config = recipe.ct
        self.image_shape = (self.config.image_px, self.config.image_px, 1)
        self.settings: object = ["ct", self.version, self.config.model_dump(mode="json")]
        low, high = self.config.window_hu
        region = "mask" if self.config.roi else "body"
        count = self.config.slices_per_axis
        self.description = (
            f"{self._series_chosen} It was cropped to the {region}, "
            f"windowed from {low:g} to {high:g} HU, and cut into "
            f"{'all its' if count == 'all' else f'up to {count} evenly spaced'} slices along each "
            f"axis, at {self.config.image_px} × {self.config.image_px} pixels."
        )

    @property
    def _series_chosen(self) -> str:
        phase = self.config.selection.phase
        which = "in any contrast phase" if phase == "any" else f"preferring the {phase} phase"
        return f"One CT series was selected from each study, {which}."

    def preprocess(self, case: Case[Study]) -> Preprocessed[VolumeGeometry]:
        if self.config.roi and not case.options.get("mask"):
            raise ImageError(
                f"{case.path} has no mask. Give it in the 'mask' column, or by --mask.",
                Reason.ANNOTATION,
            )
        study = self.open(case)
        _, *later = steps(self.config, study.annotation.mask if study.annotation else None)
        scan = reduce(lambda scan, step: step(scan), later, study.upright)
        choice = study.volume.choice
        names = image_names(choice.series, scan) if choice else ()
        return replace(study.preprocessed(scan), image_names=names)

    def open(self, case: Case[Study]) -> OpenedStudy:
        """Read a study's series and its annotation, or raise `ImageError`."""
        rules = self.config.selection
        volume = read_ct(case.content, rules=rules, series=case.options.get("series"))
        if volume.enhanced is False and rules.phase not in ("unenhanced", "any"):
            raise ImageError(
                f"{case.path}: {volume.series} has no intravenous contrast, and the recipe "
                f"(ct.selection.phase) is for {rules.phase} CT. Give a contrast-enhanced study.",
                Reason.NO_CONTRAST,
            )
        upright = orient_lps(Scan(voxels=volume.hu.T, affine=volume.affine, name=str(case.path)))
        return OpenedStudy(volume, upright, read_annotation(case.options, case.content, volume))

    def bags(self, preprocessed: Preprocessed[VolumeGeometry]) -> dict[str, Bag]:
        config = self.config
        return slice_views(
            preprocessed.pixels,
            preprocessed.geometry.affine,
            config.slices_per_axis,
            config.image_px,
        )

    def draw(
        self,
        preprocessed: Preprocessed[VolumeGeometry],
        view: str,
        count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        # One slice from each of `count` equal parts of the axis, so that a bag spans the body.
        length = preprocessed.pixels.shape[AXES[view]]
        indices = ((np.arange(count) + rng.random(count)) * length / count).astype(int)
        return take_slices(
            preprocessed.pixels, preprocessed.geometry.affine, view, indices, self.config.image_px
        )

    def check_cohort(self, facts: Sequence[Facts]) -> None:
        """Any studies can be trained on together."""

    def recipe_for(self, facts: Sequence[Facts]) -> CtRecipe:
        return self.recipe

    def rejection_reason(self, facts: Facts, trained_on: Acquisition) -> Message | None:
        phases = trained_phases(trained_on.get("phase", {}))
        return phase_rejection_reason(facts, phases, wanted=self.config.selection.phase)
