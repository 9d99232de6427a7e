"""Running a finished model over a cohort's preprocessed images."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from mmrnet.execution import SCORING, Pool
from mmrnet.inference.predictor import Predictor
from mmrnet.inference.scorer import Scores
from mmrnet.progress import Progress
from mmrnet.training.cache import CachedCase


def score_each(
    model: Predictor,
    images: Sequence[Sequence[CachedCase]],
    pool: Pool,
    progress: Progress,
    facts: Sequence[Mapping[str, str]] | None = None,
) -> Iterator[Scores]:
    """Yield each patient's scores in order, in float32 so that something can be fitted on them.

    Given each patient's clinical cells in `facts`, the scores are those that `predict` would use.
    """
    tasks = [(cases, facts[number] if facts else None) for number, cases in enumerate(images)]
    for done, scores in enumerate(pool.map(partial(_score, model), tasks, SCORING), 1):
        progress(f"Scoring with the {model.recipe.modality} model", done, len(images))
        yield scores


def _score(model: Predictor, task: tuple[Sequence[CachedCase], Mapping[str, str] | None]) -> Scores:
    cases, facts = task
    return model.score([case.open() for case in cases], facts, exact=facts is None)
