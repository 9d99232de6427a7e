"""Running a finished model over a cohort's preprocessed images."""

from collections.abc import Iterator, Sequence
from functools import partial

from mmrnet.execution import SCORING, Pool
from mmrnet.inference.predictor import Predictor
from mmrnet.inference.scorer import Scores
from mmrnet.progress import Progress
from mmrnet.training.cache import CachedCase


def score_each(
    model: Predictor, images: Sequence[Sequence[CachedCase]], pool: Pool, progress: Progress
) -> Iterator[Scores]:
    """Yield each patient's scores, in order."""
    for done, scores in enumerate(pool.map(partial(_score, model), images, SCORING), 1):
        progress(f"Scoring with the {model.recipe.modality} model", done, len(images))
        yield scores


def _score(model: Predictor, cases: Sequence[CachedCase]) -> Scores:
    return model.score([case.open() for case in cases])
