"""The whole job on generated phantoms, with nothing downloaded."""

import os
from pathlib import Path

from mmrnet.errors import RunError
from mmrnet.model.modality import DEFAULT_MODALITY, modality_named
from mmrnet.progress import Progress, silent
from mmrnet.workflows.run_folder import Run
from mmrnet.workflows.training import train

MARK = ".mmrnet-demo"


def demo(
    out: str | os.PathLike[str] = "mmrnet-demo",
    *,
    modality: str = DEFAULT_MODALITY,
    progress: Progress = silent,
) -> Run:
    """Write phantoms (`ct` or `slide`) and their cohort table to `out`, and train a model there.

    `out` must be new, empty or an earlier demo's.
    """
    folder, kind = Path(out), modality_named(modality)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / f"{MARK}-{modality}").exists():
        raise RunError(f"{folder} holds other files. Give the demo a new folder with --out.")
    (folder / f"{MARK}-{modality}").touch()
    cohort = folder / "cohort.csv"
    if not cohort.exists():
        kind.write_demo(folder, progress)
    return train(cohort, folder, recipe=kind.demo_recipe, progress=progress)
