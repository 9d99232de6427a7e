"""Training the locators of one fit, and choosing the score from which they report a tumour."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mmrnet.ct.recipe import LOCATOR_FILES
from mmrnet.ct.steps import Scan
from mmrnet.ct.tumour.candidates import CLICK_TOLERANCE, candidates
from mmrnet.ct.tumour.grids import ras_at
from mmrnet.ct.tumour.logits import tumour_logits
from mmrnet.ct.tumour.network import Locator, dice_and_cross_entropy
from mmrnet.ct.tumour.patches import CLICK_REACH, PATCHES_PER_BATCH, Patches, marked_voxel
from mmrnet.execution import Pool, Resources
from mmrnet.gpus import best_device
from mmrnet.hardware import cpu_count
from mmrnet.model.encoder import save_weights
from mmrnet.model.recipe import TrainingConfig
from mmrnet.progress import Progress
from mmrnet.storage import write_json
from mmrnet.training.cache import CachedCase
from mmrnet.training.device import seeded
from mmrnet.training.trainer import fit

STEPS_PER_EPOCH = 100
# The threshold lets a false finding through in at most this share of the held-out scans.
FALSE_FINDINGS = 0.05
# Other hospitals' scans give more false findings than those, so it also has these floors.
SHARE_OF_USUAL_SCORE, LEAST_THRESHOLD = 0.4, 0.5
MAX_CHECKED = 300
# A shorter run needs larger steps to get as far. This is 0.006 for the usual 3,000 steps.
RATE_OF_ONE_STEP, MAX_RATE = 0.33, 0.04


@dataclass(frozen=True, kw_only=True)
class _Job:
    weights: Path
    fit: Sequence[CachedCase]
    held_out: Sequence[CachedCase]
    diameter_mm: float
    steps: int
    seed: int

    def steps_done(self) -> int:
        with suppress(OSError, ValueError):  # Not started, or being written.
            return min(self.steps, int(self.weights.with_suffix(".steps").read_text()))
        return 0


def train_locators(
    halves: Sequence[Sequence[CachedCase]],
    folder: Path,
    *,
    diameter_mm: float,
    steps: int,
    seed: int,
    pool: Pool,
    progress: Progress,
) -> float:
    """Train a locator on each half of the marked surveys, and return their threshold.

    Each is saved in `folder` under one of `LOCATOR_FILES`, and is kept if it is there already.
    """
    jobs = [
        _Job(
            weights=folder / name,
            fit=halves[number],
            held_out=halves[1 - number][:MAX_CHECKED],
            diameter_mm=diameter_mm,
            steps=steps,
            seed=2 * seed + number,
        )
        for number, name in enumerate(LOCATOR_FILES)
    ]

    shown = 0

    def show() -> None:
        nonlocal shown
        if (done := sum(job.steps_done() for job in jobs)) > shown:
            progress("Training the locator", shown := done, len(jobs) * steps)

    # The network is too small to keep many threads busy, so both are trained at once.
    share = Resources(cores=max(1, cpu_count() // 2), memory_gb=3, gpu_gb=4, gpu_gain=20)
    train = partial(_train, show if pool.is_single(share) else None)
    scores = np.concatenate(list(pool.map(train, jobs, share, tick=show)))
    show()
    return threshold_for(scores)


def threshold_for(scores: np.ndarray) -> float:
    """Choose from each held-out scan's score at its tumour, and its best score elsewhere.

    Away from its tumour, each scan shows what a scan without one would give.
    """
    true, false = scores.T
    least = np.quantile(false, 1 - FALSE_FINDINGS, method="higher") + 0.001
    return float(max(least, SHARE_OF_USUAL_SCORE * np.median(true), LEAST_THRESHOLD))


def _train(show: Callable[[], None] | None, job: _Job) -> list[list[float]]:
    record, checkpoint = (job.weights.with_suffix(ending) for ending in (".json", ".checkpoint"))
    if record.exists():
        return json.loads(record.read_bytes())

    def on_step(step: int) -> None:
        job.weights.with_suffix(".steps").write_text(str(step))
        if show:
            show()

    job.weights.parent.mkdir(parents=True, exist_ok=True)
    with seeded(job.seed):
        network = Locator()
    steps = min(job.steps, STEPS_PER_EPOCH)
    config = TrainingConfig(
        epochs=-(-job.steps // steps),
        batch_size=PATCHES_PER_BATCH,
        optimizer="muon",
        learning_rate=min(MAX_RATE, RATE_OF_ONE_STEP / job.steps**0.5),
        weight_decay=0.03,
    )
    fit(
        network,
        Patches(job.fit, job.diameter_mm, steps=steps, seed=job.seed),
        dice_and_cross_entropy,
        config,
        held_out=Patches(job.held_out, job.diameter_mm, steps=1, seed=job.seed),
        seed=job.seed,
        checkpoint=checkpoint,
        device=best_device(),
        on_step=on_step,
    )
    save_weights(network, job.weights)
    write_json(scores := [_true_and_false_score(job, one) for one in job.held_out], record)
    checkpoint.unlink(missing_ok=True)
    return scores


def _true_and_false_score(job: _Job, survey: CachedCase) -> list[float]:
    affine = survey.details.geometry.affine
    logits = Scan(
        voxels=tumour_logits([job.weights], survey.open().pixels[0]), affine=affine, name=""
    )
    marked = ras_at(affine, marked_voxel(survey))
    found = [(one.distance_mm(marked), one.score) for one in candidates(logits, job.diameter_mm)]
    near_mm, far_mm = CLICK_TOLERANCE * job.diameter_mm, CLICK_REACH * job.diameter_mm / 2
    return [
        max((score for mm, score in found if mm <= near_mm), default=0),
        max((score for mm, score in found if mm > far_mm), default=0),
    ]
