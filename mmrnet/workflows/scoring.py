"""Running a finished model over a cohort's prepared images."""

from collections.abc import Iterator, Sequence
from functools import partial

from mmrnet.execution import SCORING, Pool
from mmrnet.inference.predictor import Model
from mmrnet.inference.scorer import Scores
from mmrnet.model.modality import Progress
from mmrnet.training.cache import CachedCase

__all__ = ["score_each"]


def score_each(
    model: Model, images: Sequence[Sequence[CachedCase]], pool: Pool, progress: Progress
) -> Iterator[Scores]:
    """Yield each patient's scores, in order."""
    for done, scores in enumerate(pool.map(partial(_score, model), images, SCORING), 1):
        progress(f"Scoring with the {model.recipe.modality} model", done, len(images))
        yield scores


def _score(model: Model, cases: Sequence[CachedCase]) -> Scores:
    return model.score([case.open() for case in cases])
