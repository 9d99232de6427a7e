"""Carrying out a split plan: every network, then each fit's fusion, calibration and cut-off."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from mmrnet.core.decision import Decision, fit_decision
from mmrnet.core.modality import Progress
from mmrnet.core.networks import Networks
from mmrnet.errors import RunError
from mmrnet.storage import write_json
from mmrnet.tables import Fit, Fold

__all__ = ["Fitted", "fit_all"]

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """One finished fit.

    `weights` are the files of its networks, `scores` gives the view scores of each test
    patient and the out-of-fold ones of each held-out patient,
    and `losses` gives the epochs of each view's networks, fold by fold.
    """

    decision: Decision
    weights: tuple[Path, ...]
    scores: dict[int, dict[str, float]]
    losses: dict[str, list[list[dict[str, float]]]]


def fit_all(
    networks: Networks,
    fits: Mapping[str, Fit],
    *,
    subtypes: Sequence[str],
    work: Path,
    progress: Progress,
) -> dict[str, Fitted]:
    """Carry out each named fit in a folder under `work`. Networks finished there are kept."""
    views, seed = networks.modality.views, networks.recipe.seed

    def record(name: str, view: str, number: int) -> Path:
        return work / name / f"{view}-{number + 1}.json"

    def unseen(name: str, fold: Fold) -> list[int]:
        return np.concatenate([fold.held_out, *fits[name].test.values()]).tolist()

    jobs = [
        (name, view, number, fold)
        for name, fit in fits.items()
        for view in views
        for number, fold in enumerate(fit.folds)
    ]
    waiting = [(i, job) for i, job in enumerate(jobs) if not record(*job[:3]).exists()]
    if len(waiting) < len(jobs):
        log.info("Resuming: %d of %d networks are finished.", len(jobs) - len(waiting), len(jobs))
    done, total = 0, sum(networks.steps(job[3]) for _, job in waiting)
    scored, to_score = count(1), sum(len(unseen(job[0], job[3])) for _, job in waiting)
    for index, (name, view, number, fold) in waiting:
        scores, losses = networks.train(
            view,
            number,
            fold,
            unseen(name, fold),
            on_score=lambda: progress("Scoring", next(scored), to_score),
            folder=work / name,
            seed=int(np.random.SeedSequence([seed, index]).generate_state(1)[0]),
            on_step=lambda step, before=done: progress("Training", before + step, total),  # type: ignore[misc]
        )
        done += networks.steps(fold)
        if not np.isfinite([*scores.values(), *(e["held_out"] for e in losses)]).all():
            raise RunError(f"The {view} network diverged. Lower training.learning_rate.")
        write_json({"scores": scores, "losses": losses}, record(name, view, number))
        for checkpoint in (work / name).glob("*.checkpoint"):
            checkpoint.unlink()

    fitted = {}
    for name, fit in fits.items():
        records = {
            view: [json.loads(record(name, view, n).read_bytes()) for n in range(len(fit.folds))]
            for view in views
        }
        scored_by = {p: [n] for n, fold in enumerate(fit.folds) for p in fold.held_out.tolist()}
        held_out = list(scored_by)
        for patients in fit.test.values():
            scored_by |= {p: list(range(len(fit.folds))) for p in patients.tolist()}
        view_scores = {
            p: {v: float(np.mean([records[v][n]["scores"][str(p)] for n in folds])) for v in views}
            for p, folds in scored_by.items()
        }
        decision = fit_decision(
            np.array([list(view_scores[patient].values()) for patient in held_out]),
            networks.labels[held_out],
            networks.recipe,
            subtypes=[subtypes[patient] for patient in held_out],
        )
        weights = [*(work / name).glob("*.safetensors"), *work.glob(networks.shared_encoder.name)]
        fitted[name] = Fitted(
            decision=decision,
            weights=tuple(sorted(file for file in weights if not file.name.startswith("."))),
            scores=view_scores,
            losses={view: [r["losses"] for r in records[view]] for view in views},
        )
    return fitted
