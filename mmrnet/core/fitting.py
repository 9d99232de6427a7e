"""Carrying out a split plan: every network, then each fit's fusion, calibration and cut-off."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path

import numpy as np

from mmrnet.core.decision import Decision, fit_decision
from mmrnet.core.ensemble import Scores
from mmrnet.core.gate import Gate, fit_gate
from mmrnet.core.modality import Progress
from mmrnet.core.networks import Networks
from mmrnet.errors import RunError
from mmrnet.storage import whole, write_json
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
    gate: Gate
    weights: tuple[Path, ...]
    scores: dict[int, Scores]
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
        scores, looks, losses = networks.train(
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
        if not np.isfinite([*scores, *(e["held_out"] for e in losses)]).all():
            raise RunError(f"The {view} network diverged. Lower training.learning_rate.")
        with whole(record(name, view, number).with_suffix(".npy")) as draft:
            np.save(draft, looks)
        write_json({"scores": scores.tolist(), "losses": losses}, record(name, view, number))
        for checkpoint in (work / name).glob("*.checkpoint"):
            checkpoint.unlink()

    def gathered(name: str, fit: Fit) -> Fitted:
        scores: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        looks: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        losses = defaultdict(list)
        for view, (number, fold) in product(views, enumerate(fit.folds)):
            saved = json.loads(record(name, view, number).read_bytes())
            own_looks = np.load(record(name, view, number).with_suffix(".npy"))
            losses[view].append(saved["losses"])
            for patient, score, look in zip(
                unseen(name, fold), saved["scores"], own_looks, strict=True
            ):
                scores[patient][view].append(score)
                # The gate sees through the first fold's encoder, which only frozen folds share.
                if number == 0 or networks.frozen:
                    looks[patient][view] = look
        means = {
            p: {view: float(np.mean(own[view])) for view in views} for p, own in scores.items()
        }
        held_out = np.concatenate([fold.held_out for fold in fit.folds]).tolist()
        development = np.concatenate([fit.folds[0].fit, fit.folds[0].held_out])
        weights = [*(work / name).glob("*.safetensors"), *work.glob(networks.shared_encoder.name)]
        return Fitted(
            decision=fit_decision(
                np.array([list(means[patient].values()) for patient in held_out]),
                networks.labels[held_out],
                networks.recipe,
                subtypes=[subtypes[patient] for patient in held_out],
            ),
            gate=fit_gate(
                [case.about["measures"] for p in development for case in networks.images[p]],
                [networks.frozen_look(patient) for patient in development]
                if networks.frozen
                else [looks[patient] for patient in fit.folds[0].held_out],
                networks.modality.tolerances,
            ),
            weights=tuple(sorted(file for file in weights if not file.name.startswith("."))),
            scores={patient: Scores(means[patient], looks[patient], {}) for patient in means},
            losses=dict(losses),
        )

    return {name: gathered(name, fit) for name, fit in fits.items()}
