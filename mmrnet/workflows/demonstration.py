"""The whole job on generated phantoms, with nothing downloaded."""

import os
from pathlib import Path

from mmrnet.core.modality import Progress, silent
from mmrnet.ct.phantom_cohort import write_phantom_cohort
from mmrnet.errors import RunError
from mmrnet.workflows.run_folder import Run
from mmrnet.workflows.training import train

__all__ = ["demo"]

PATIENTS = 120
MARK = ".mmrnet-demo"


def demo(out: str | os.PathLike[str] = "mmrnet-demo", *, progress: Progress = silent) -> Run:
    """Write phantom studies and their cohort table to `out`, and train a small model there.

    `out` must be new, empty or an earlier demo's.
    """
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / MARK).exists():
        raise RunError(f"{folder} holds other files. Give the demo a new folder with --out.")
    (folder / MARK).touch()
    cohort = folder / "cohort.csv"
    if not cohort.exists():
        write_phantom_cohort(folder, patients=PATIENTS, progress=progress)
    return train(cohort, folder, recipe="ct-demo", progress=progress)
