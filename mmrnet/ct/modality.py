"""CT as the core sees it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mmrnet.core.modality import Bag, Case, Prepared
from mmrnet.ct.recipe import CtRecipe
from mmrnet.ct.slices import AXES, take_slices
from mmrnet.dicom import Study, find_studies
from mmrnet.errors import ImageError

__all__ = ["CtModality"]

# Part of every cache key. Raise it when a change to reading or to a transform alters pixels.
PREPARATION_VERSION = 1


class CtModality:
    """A case is a study. Its pixels are the prepared volume [z, y, x], its layout the affine."""

    recipe_type = CtRecipe
    options = frozenset({"series", "study"})
    views = tuple(AXES)

    def __init__(self, recipe: CtRecipe) -> None:
        self.config = recipe.ct
        self.image_shape = (self.config.image_px, self.config.image_px, 1)
        self.settings = ["ct", PREPARATION_VERSION, self.config.model_dump(mode="json")]

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        studies = find_studies(path)
        if wanted := options.get("study"):
            studies = [study for study in studies if wanted in (study.key, study.study_uid)]
            if not studies:
                raise ImageError(f"{path} holds no study {wanted}. 'mmrnet inspect' lists them.")
        return [self.case(study, options) for study in studies]

    def case(self, study: Study, options: Mapping[str, str]) -> Case:
        """Return the case of a study that has been found."""
        options = {**options, "study": study.key}
        return Case(path=study.path, files=study.files, options=options, handle=study)

    def prepare(self, case: Case) -> Prepared:
        from mmrnet.ct.transforms import preparation

        try:
            volume = preparation(self.config, series=case.options.get("series"))(case.handle)
        except RuntimeError as error:  # MONAI wraps whatever a transform raises.
            if isinstance(error.__cause__, ImageError):
                raise error.__cause__ from None
            raise
        phase = self.config.selection.phase
        if volume.meta["enhanced"] is False and phase not in ("unenhanced", "any"):
            raise ImageError(
                f"{case.path}: {volume.meta['series']} has no intravenous contrast, and the recipe "
                f"(ct.selection.phase) is for {phase} CT. Give a contrast-enhanced study."
            )
        return Prepared(
            pixels=volume.as_tensor().numpy()[0].T,
            layout=volume.affine.numpy(),
            source=volume.meta["series"],
            warnings=tuple(volume.meta["warnings"].splitlines()),
            facts=volume.meta["facts"],
            phantom=volume.meta["phantom"],
        )

    def bags(self, prepared: Prepared) -> dict[str, Bag]:
        from mmrnet.ct.transforms import SliceViews, as_meta_tensor

        volume = as_meta_tensor(prepared.pixels, prepared.layout)
        return SliceViews(self.config.slices_per_axis, self.config.image_px)(volume)

    def draw(
        self, prepared: Prepared, view: str, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        # One slice from each of `count` equal parts of the axis, so that a bag spans the body.
        length = prepared.pixels.shape[AXES[view]]
        indices = ((np.arange(count) + rng.random(count)) * length / count).astype(int)
        return take_slices(prepared.pixels, prepared.layout, view, indices, self.config.image_px)
