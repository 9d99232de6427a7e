"""One network's training as a task that any process can do, and the files that it leaves."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmrnet.errors import RunError
from mmrnet.storage import atomic_write, write_json
from mmrnet.tables import Fold
from mmrnet.training.networks import Networks

PROGRESS_EVERY_S = 1


@dataclass(frozen=True, kw_only=True)
class Job:
    """The network of one view and fold, to be run on its `unseen` patients once it is trained."""

    folder: Path
    view: str
    number: int
    fold: Fold
    unseen: list[int]
    seed: int

    def file(self, ending: str) -> Path:
        return self.folder / f"{self.view}-{self.number + 1}.{ending}"

    def is_finished(self) -> bool:
        return self.file("json").exists()

    def record(self) -> dict[str, Any]:
        """Return its `losses`, and for each unseen patient `scores` and `offsets` for `moments`."""
        return json.loads(self.file("json").read_bytes())

    def moments(self, offset: int) -> np.ndarray:
        """Read one patient's moments. A whole cohort's would take gigabytes."""
        with self.file("moments").open("rb") as file:
            file.seek(offset)
            return np.load(file)

    def progress(self) -> tuple[int, int]:
        """Return how many steps it has taken and how many patients it has scored."""
        with suppress(OSError, ValueError):  # Not started, or being written.
            steps, scored = map(int, self.file("progress").read_text().split())
            return steps, scored
        return 0, 0


def run_job(networks: Networks, on_progress: Callable[[], None] | None, job: Job) -> None:
    """Train, score and save. `on_progress` is called after each write of the progress file."""
    if job.is_finished():  # Its first worker was lost before it could say so.
        return
    offsets: list[int] = []
    written_at, steps = -float("inf"), networks.steps(job.fold)

    def write_progress(step: int, *, now: bool = False) -> None:
        nonlocal written_at
        if now or time.monotonic() > written_at + PROGRESS_EVERY_S:
            job.file("progress").write_text(f"{step} {len(offsets)}")
            written_at = time.monotonic()
            if on_progress:
                on_progress()

    with atomic_write(job.file("moments")) as draft, draft.open("wb") as stream:

        def keep(moments: np.ndarray) -> None:
            offsets.append(stream.tell())
            np.save(stream, moments)
            write_progress(steps)

        scores, losses = networks.train(
            job.view,
            job.number,
            job.fold,
            job.unseen,
            folder=job.folder,
            checkpoint=job.file("checkpoint"),
            seed=job.seed,
            on_step=write_progress,
            on_moments=keep,
        )
    if not np.isfinite([*scores, *(epoch["held_out"] for epoch in losses)]).all():
        raise RunError(f"The {job.view} network diverged. Lower training.learning_rate.")
    write_progress(steps, now=True)
    write_json({"scores": scores, "offsets": offsets, "losses": losses}, job.file("json"))
    job.file("checkpoint").unlink(missing_ok=True)
