"""Running a finished model over a cohort's prepared images."""

from collections.abc import Iterator, Sequence
from functools import partial

from mmrnet.core.cache import CachedCase
from mmrnet.core.ensemble import Scores
from mmrnet.core.modality import Progress
from mmrnet.core.model import Model
from mmrnet.execution import SCORING, Pool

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
