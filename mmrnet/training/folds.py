"""Carrying out a split plan: every network, then each fit's fusion, calibration and cut-off."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mmrnet.execution import TRAINING, Pool
from mmrnet.model.decision import Decision, fit_decision
from mmrnet.model.domain_gate import FeatureMoments, Gate, fit_gate, gate_sample
from mmrnet.progress import Progress
from mmrnet.tables import Fit
from mmrnet.training.jobs import Job, carry_out
from mmrnet.training.networks import Networks

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """One finished fit.

    `weights` are the files of its networks. `scores` gives the view scores of each test patient
    and the out-of-fold ones of each held-out patient, and `moments` such a patient's for the gate.
    `losses` gives the epochs of each view's networks, fold by fold.
    """

    decision: Decision
    gate: Gate
    weights: tuple[Path, ...]
    scores: dict[int, dict[str, float]]
    moments: Callable[[int], FeatureMoments]
    losses: dict[str, list[list[dict[str, float]]]]


def fit_all(
    networks: Networks,
    fits: Mapping[str, Fit],
    *,
    subtypes: Sequence[str],
    work: Path,
    pool: Pool,
    progress: Progress,
) -> dict[str, Fitted]:
    """Carry out each named fit in a folder under `work`. Networks finished there are kept."""
    places = [
        (name, view, number, fold)
        for name, fit in fits.items()
        for view in networks.preprocessor.views
        for number, fold in enumerate(fit.folds)
    ]
    jobs = [
        Job(
            folder=work / name,
            view=view,
            number=number,
            fold=fold,
            unseen=np.concatenate([fold.held_out, *fits[name].test.values()]).tolist(),
            seed=int(np.random.SeedSequence([networks.recipe.seed, index]).generate_state(1)[0]),
        )
        for index, (name, view, number, fold) in enumerate(places)
    ]
    waiting = [job for job in jobs if not job.is_finished()]
    if len(waiting) < len(jobs):
        log.info("Resuming: %d of %d networks are finished.", len(jobs) - len(waiting), len(jobs))
    totals = {
        "Training": sum(networks.steps(job.fold) for job in waiting),
        "Scoring": sum(len(job.unseen) for job in waiting),
    }
    shown = dict.fromkeys(totals, 0)

    def show() -> None:
        tallies = np.sum([job.tally() for job in waiting], axis=0).tolist()
        for stage, done in zip(totals, tallies, strict=True):
            if done > shown[stage]:
                shown[stage] = done
                progress(stage, done, totals[stage])

    train = partial(carry_out, networks, show if pool.is_single(TRAINING) else None)
    for _ in pool.map(train, waiting, TRAINING, tick=show):
        show()
    return {
        name: _gathered(networks, fit, [job for job in jobs if job.folder.name == name], subtypes)
        for name, fit in fits.items()
    }


def _gathered(networks: Networks, fit: Fit, jobs: list[Job], subtypes: Sequence[str]) -> Fitted:
    scores: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    offsets: dict[int, dict[str, tuple[Job, int]]] = defaultdict(dict)
    losses = defaultdict(list)
    for job in jobs:
        saved = job.record()
        losses[job.view].append(saved["losses"])
        for patient, score, at in zip(job.unseen, saved["scores"], saved["offsets"], strict=True):
            scores[patient][job.view].append(score)
            # The gate sees through the first fold's encoder, which only frozen folds share.
            if job.number == 0 or networks.frozen:
                offsets[patient][job.view] = job, at

    def moments(patient: int) -> FeatureMoments:
        return {view: job.moments(offset) for view, (job, offset) in offsets[patient].items()}

    means = {
        patient: {view: float(np.mean(own[view])) for view in networks.preprocessor.views}
        for patient, own in scores.items()
    }
    held_out = np.concatenate([fold.held_out for fold in fit.folds]).tolist()
    new_to_encoder = fit.development if networks.frozen else fit.folds[0].held_out
    sample = new_to_encoder[gate_sample(len(new_to_encoder))].tolist()
    weights = [*jobs[0].folder.glob("[!.]*.safetensors"), *networks.shared_weights]
    return Fitted(
        decision=fit_decision(
            np.array([list(means[patient].values()) for patient in held_out]),
            networks.labels[held_out],
            networks.recipe,
            subtypes=[subtypes[patient] for patient in held_out],
        ),
        gate=fit_gate(
            [case.details.measures for p in fit.development for case in networks.images[p]],
            list(map(networks.frozen_moments if networks.frozen else moments, sample)),
            networks.preprocessor.measures,
        ),
        weights=tuple(sorted(weights)),
        scores=means,
        moments=moments,
        losses=dict(losses),
    )
