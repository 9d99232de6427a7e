"""A frozen encoder's features of each patient, computed once and kept in the cache."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mmrnet.execution import SCORING, Pool
from mmrnet.inference.runtime import NoEncoder, Runtime, open_runtime
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.model.modality import Preprocessor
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
) -> list[dict[str, Path]]:
    """Return each patient's file of features for each view, making those that are absent.

    Without `weights`, the cases are features already, and a patient's only case serves as it is.
    """
    saved, shape = None, preprocessor.image_shape
    if weights:
        saved = SavedEncoder(weights=weights, checksum=checksum(weights), image_shape=shape)
    folder, files = cache_folder("features"), []
    for cases in images:
        names = [case.file.name for case in cases]
        key = digest([saved and saved.checksum, preprocessor.settings, names])
        views = views_of(preprocessor, cases)
        ready = None if saved or len(cases) > 1 else cases[0].file
        files.append({view: ready or folder / f"{key}-{view}.npy" for view in views})
    pairs = zip(images, files, strict=True)
    absent = [(cases, own) for cases, own in pairs if not all(map(_is_whole, own.values()))]
    for done, _ in enumerate(pool.map(_Encode(saved, preprocessor), absent, SCORING), 1):
        progress("Encoding images", done, len(absent))
    return files


def views_of(preprocessor: Preprocessor, cases: Sequence[CachedCase]) -> list[str]:
    """Return the image views that all of a patient's cases have."""
    absent = {view for case in cases for view in case.details.absent}
    return [view for view in preprocessor.views if view not in absent]


class _Encode:
    def __init__(self, encoder: SavedEncoder | None, preprocessor: Preprocessor) -> None:
        self._encoder, self._preprocessor = encoder, preprocessor

    def __reduce__(self) -> tuple:
        return _Encode, (
            self._encoder,
            self._preprocessor,
        )  # Another process opens its own runtime.

    def __call__(self, patient: tuple[Sequence[CachedCase], dict[str, Path]]) -> None:
        cases, files = patient
        bags = [self._preprocessor.bags(case.open()) for case in cases]
        for view, file in files.items():
            with atomic_write(file) as draft:
                np.save(draft, np.concatenate([self._run(bag[view].images) for bag in bags]))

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
