"""A frozen encoder's features of each patient, computed once and kept in the cache."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mmrnet.execution import SCORING, Pool
from mmrnet.inference.runtime import NoEncoder, Runtime, open_runtime
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.model.modality import Preprocessor
from mmrnet.model.recipe import AugmentConfig
from mmrnet.progress import Progress
from mmrnet.storage import atomic_write, cache_folder, checksum, digest
from mmrnet.training.cache import CachedCase


def encode_cohort(
    weights: Path | None,
    preprocessor: Preprocessor,
    images: Sequence[Sequence[CachedCase]],
    *,
    pool: Pool,
    progress: Progress,
    augment: AugmentConfig | None = None,
) -> list[dict[str, Path]]:
    """Return each patient's file of features for each view, making those that are absent.

    Without `weights`, the cases are features already, and a patient's only case serves as it is.
    With `augment`, each image is changed first, in a way that depends only on the patient's pixels.
    """
    saved, shape = None, preprocessor.image_shape
    if weights:
        saved = SavedEncoder(weights=weights, checksum=checksum(weights), image_shape=shape)
    changes = [augment.model_dump()] if augment else []
    folder, files = cache_folder("features"), []
    for cases in images:
        names = [case.file.name for case in cases]
        key = digest([saved and saved.checksum, preprocessor.settings, names, *changes])
        views = views_of(preprocessor, cases)
        ready = None if saved or len(cases) > 1 else cases[0].file
        files.append({view: ready or folder / f"{key}-{view}.npy" for view in views})
    pairs = zip(images, files, strict=True)
    absent = [(cases, own) for cases, own in pairs if not all(map(_is_whole, own.values()))]
    for done, _ in enumerate(pool.map(_Encode(saved, preprocessor, augment), absent, SCORING), 1):
        progress("Encoding augmented images" if augment else "Encoding images", done, len(absent))
    return files


def views_of(preprocessor: Preprocessor, cases: Sequence[CachedCase]) -> list[str]:
    """Return the image views that all of a patient's cases have."""
    absent = {view for case in cases for view in case.details.absent}
    return [view for view in preprocessor.views if view not in absent]


class _Encode:
    def __init__(
        self,
        encoder: SavedEncoder | None,
        preprocessor: Preprocessor,
        augment: AugmentConfig | None,
    ) -> None:
        self._encoder, self._preprocessor, self._augment = encoder, preprocessor, augment

    def __reduce__(self) -> tuple:
        # Another process opens its own runtime.
        return _Encode, (self._encoder, self._preprocessor, self._augment)

    def __call__(self, patient: tuple[Sequence[CachedCase], dict[str, Path]]) -> None:
        cases, files = patient
        bags = [self._preprocessor.bags(case.open()) for case in cases]
        for view, file in files.items():
            parts = [bag[view].images for bag in bags]
            if self._augment:
                from mmrnet.training.augmentation import augmented_copy  # It imports torch.

                parts = [augmented_copy(images, self._augment) for images in parts]
            with atomic_write(file) as draft:
                np.save(draft, np.concatenate([self._run(images) for images in parts]))

    @cached_property
    def _run(self) -> Runtime:
        return open_runtime(self._encoder) if self._encoder else NoEncoder()


def _is_whole(file: Path) -> bool:
    try:
        np.load(file, mmap_mode="r")
        file.touch()  # The least recently used are pruned first.
    except (OSError, ValueError, EOFError):
        return False
    return True
