"""What the classifier is fitted on: each patient's images, read once for each way to find a tumour.

A model of whole images has one reading of each patient. A model of the tumour has up to three:
around a person's mask, around a click, and around the place that its locator found unaided.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from mmrnet.codes import Message
from mmrnet.execution import Pool
from mmrnet.model.cases import MARKS, Case, Mark, Preprocessed, mark_of
from mmrnet.model.modality import Preprocessor
from mmrnet.progress import Progress
from mmrnet.tables import Fit, Fold
from mmrnet.training.cache import CachedCase


@dataclass(frozen=True, kw_only=True)
class Located:
    """A fit's own preprocessor, and for some patients one whose locator was not trained on them."""

    preprocessor: "Localising"
    out_of_fold: Mapping[int, "Localising"]


@runtime_checkable
class Localising(Preprocessor, Protocol):
    """A preprocessor that must learn from the development patients where the tumour is."""

    @property
    def survey(self) -> Preprocessor:
        """What reads the cohort before anything is learnt: whole scans with their annotations."""

    def learn(
        self,
        surveys: Mapping[int, Sequence[CachedCase]],
        folder: Path,
        pool: Pool,
        progress: Progress,
    ) -> Located:
        """Train the locator on the surveys of a fit's development patients, in `folder`."""

    def marks(self, case: Case) -> Sequence[Mark]:
        """Return the ways in which a case can be read, beginning with the most exact."""

    def reader(self, case: Case) -> Callable[[Mark], Preprocessed]:
        """Return a function that preprocesses a case in any of those ways, and opens it once."""


@dataclass(frozen=True, kw_only=True)
class Readings:
    """`images[i]` is a reading of `patients[i]`. A patient's first is with their own marks.

    `refusals` says why a patient has no reading with their own marks, or with none ("locator").
    """

    preprocessor: Preprocessor
    images: Sequence[Sequence[CachedCase]]
    patients: Sequence[int]
    refusals: Mapping[tuple[int, Mark | None], Message]

    def mark(self, reading: int) -> Mark | None:
        """Return how the tumour was found in a reading."""
        return mark_of([case.details for case in self.images[reading]])

    def of(self, patients: Iterable[int]) -> np.ndarray:
        """Return all the readings of these patients."""
        return np.array([one for patient in patients for one in self._own.get(patient, ())], int)

    def find(self, patient: int, mark: Mark | None = None) -> int | Message:
        """Return a patient's reading with their own marks or with this one, or why it failed."""
        own = (one for one in self.of([patient]).tolist() if mark in (None, self.mark(one)))
        return self.refusals.get((patient, mark)) or next(own)

    def split(self, fit: Fit) -> Fit:
        """Return a fit whose indices are readings. None is fitted on that missed a known tumour."""
        folds = []
        for fold in fit.folds:
            sound = [one for one in self.of(fold.fit) if not self._is_miss(one)]
            folds.append(Fold(fit=np.array(sound, int), held_out=self.of(fold.held_out)))
        return Fit(folds=tuple(folds), test={name: self.of(own) for name, own in fit.test.items()})

    def weights(self, readings: np.ndarray) -> np.ndarray:
        """Return a weight for each of some readings, so that each patient counts once."""
        patients = np.take(self.patients, readings)
        return 1 / np.bincount(patients)[patients]

    def _is_miss(self, reading: int) -> bool:
        tumours = (case.details.tumour for case in self.images[reading])
        return any(one and one.mark == MARKS[-1] and one.is_hit is False for one in tumours)

    @cached_property
    def _own(self) -> dict[int, list[int]]:
        own: dict[int, list[int]] = {}
        for reading, patient in enumerate(self.patients):
            own.setdefault(patient, []).append(reading)
        return own
