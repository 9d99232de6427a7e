"""Carrying out a split plan: every network, then each fit's fusion, calibration and cut-off."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mmrnet.execution import TRAINING, Pool
from mmrnet.model.domain_gate import FeatureMoments, Gate, fit_gate, gate_sample
from mmrnet.model.variants import Variant
from mmrnet.progress import Progress
from mmrnet.tables import Fit
from mmrnet.training.features import views_of
from mmrnet.training.jobs import Job, run_job
from mmrnet.training.networks import Networks
from mmrnet.training.readings import Readings
from mmrnet.training.row_views import RowViews, fit_row_views, folds_with
from mmrnet.training.variants import fit_variants

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """One finished fit.

    `weights` are the files of its networks. `scores` gives the view scores of each test reading
    and the out-of-fold ones of each held-out reading, and `moments` such a reading's for the gate.
    `losses` gives the epochs of each view's networks, fold by fold.
    """

    readings: Readings
    variants: Sequence[Variant]
    row_views: RowViews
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
    clinical: Sequence[Mapping[str, str]],
    work: Path,
    pool: Pool,
    progress: Progress,
) -> dict[str, Fitted]:
    """Carry out each named fit in a folder under `work`. Networks finished there are kept.

    The fits' indices, `subtypes` and `clinical` cells are those of the networks' readings.
    """
    # These come first because they take seconds, and may show that a view cannot be trained.
    rows = {
        name: fit_row_views(networks.readings, networks.labels, clinical, fit)
        for name, fit in fits.items()
    }
    present = [views_of(networks.preprocessor, cases) for cases in networks.images]
    has = {view: np.array([view in own for own in present]) for view in networks.preprocessor.views}
    places = [
        (name, view, number, fold)
        for name, fit in fits.items()
        for view in networks.preprocessor.views
        for number, fold in enumerate(folds_with(view, has[view], networks.labels, fit))
    ]
    jobs = [
        Job(
            folder=work / name,
            view=view,
            number=number,
            fold=fold,
            unseen=[
                n
                for n in np.concatenate([fold.held_out, *fits[name].test.values()]).tolist()
                if has[view][n]
            ],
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
        counts = np.sum([job.progress() for job in waiting], axis=0).tolist()
        for stage, done in zip(totals, counts, strict=True):
            if done > shown[stage]:
                shown[stage] = done
                progress(stage, done, totals[stage])

    train = partial(run_job, networks, show if pool.is_single(TRAINING) else None)
    for _ in pool.map(train, waiting, TRAINING, tick=show):
        show()
    return {
        name: _gathered(
            networks, fit, [job for job in jobs if job.folder.name == name], rows[name], subtypes
        )
        for name, fit in fits.items()
    }


def _gathered(
    networks: Networks, fit: Fit, jobs: list[Job], rows: RowViews, subtypes: Sequence[str]
) -> Fitted:
    scores: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    offsets: dict[int, dict[str, tuple[Job, int]]] = defaultdict(dict)
    losses = defaultdict(list)
    for job in jobs:
        saved = job.record()
        if saved["losses"]:
            losses[job.view].append(saved["losses"])
        for patient, score, at in zip(job.unseen, saved["scores"], saved["offsets"], strict=True):
            scores[patient][job.view].append(score)
            # The gate sees through the first fold's encoder, which only frozen folds share.
            if job.number == 0 or networks.frozen:
                offsets[patient][job.view] = job, at

    def moments(patient: int) -> FeatureMoments:
        return {view: job.moments(offset) for view, (job, offset) in offsets[patient].items()}

    means = {
        patient: {view: float(np.mean(folds)) for view, folds in own.items()}
        | {view: known[patient] for view, known in rows.scores.items() if patient in known}
        for patient, own in scores.items()
    }
    held_out = np.concatenate([fold.held_out for fold in fit.folds]).tolist()
    new_to_encoder = fit.development if networks.frozen else fit.folds[0].held_out
    sample = new_to_encoder[gate_sample(len(new_to_encoder))].tolist()
    weights = [
        *(file for job in jobs for file in job.folder.glob(job.file("*.safetensors").name)),
        *networks.shared_weights,
    ]
    return Fitted(
        readings=networks.readings,
        variants=fit_variants(
            networks.recipe,
            networks.readings,
            {one: means[one] for one in held_out},
            networks.labels,
            subtypes,
        ),
        row_views=rows,
        gate=fit_gate(
            [case.details.measures for p in fit.development for case in networks.images[p]],
            list(map(networks.frozen_moments if networks.frozen else moments, sample)),
            networks.preprocessor.measures,
            precomputed=networks.recipe.network.precomputed,
        ),
        weights=tuple(sorted(weights)),
        scores=means,
        moments=moments,
        losses=dict(losses),
    )
