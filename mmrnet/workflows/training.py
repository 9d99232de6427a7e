"""From a cohort table to a model and its measured performance."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from mmrnet.gpus import usable_gpus
from mmrnet.hardware import limit_threads
from mmrnet.progress import Progress, silent
from mmrnet.tables import TableSource
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.workflows import training_stages as stages
from mmrnet.workflows.outputs import OUTPUTS
from mmrnet.workflows.preprocessing import pool_for
from mmrnet.workflows.run_folder import SPLITS, Run, claim, locked, record_source

log = logging.getLogger(__name__)

MANY_IMAGES = 100_000  # For a ResNet101 on each view, a day on two cores.


def train(
    cohort: TableSource,
    out: str | os.PathLike[str],
    *,
    recipe: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    label: Sequence[str] = (),
    positive: str | None = None,
    subgroups: Sequence[str] = (),
    clinical: Sequence[str] = (),
    overwrite: bool = False,
    scheduler: object = None,
    time_limit_s: float | None = None,
    progress: Progress = silent,
) -> Run:
    """Train a model, test it on patients who influenced nothing, and write a run folder.

    The same call resumes a run that was killed, and returns a finished one as it is.

    Parameters
    ----------
    cohort
        A table with `patient_id`, `path` and `label`: a file, or a DataFrame.
    out
        The run folder. The model is `out/model`.
    recipe
        A built-in name or a YAML file. The default is `mmrnet`, or `slide-msi` for slides.
    settings
        Changes to the recipe, such as `{"training.epochs": 10}`.
    label
        The column of the labels, or the four columns of the stains for MMR proteins.
    positive
        The label of the positive class, where the table leaves that open.
    subgroups
        Columns to report by, beside the default ones: `"age"`, or `"age=50,70"` to cut it there.
    clinical
        Columns for a clinical baseline, which the audit sets the model against.
    overwrite
        Replace what an earlier run left in `out`.
    scheduler
        A Dask scheduler's address, or a Dask cluster, whose workers then read and train.
    time_limit_s
        How long reading one row may take. The default is 10 minutes, or 60 with a tumour finder.

    Raises
    ------
    MmrnetError
        If the table, the recipe or the folder cannot be used. Bad studies are listed in
        `out/excluded.csv` and raise nothing.
    """
    folder = Path(out)
    task = stages.load(
        cohort,
        folder,
        recipe,
        settings,
        label=label,
        positive=positive,
        subgroups=subgroups,
        clinical=clinical,
    )
    limit_threads()
    patients, training = task.cohort.patients, task.recipe.training
    is_long = len(patients) * training.images_per_patient * training.epochs > MANY_IMAGES
    if is_long and not (task.recipe.network.frozen or scheduler or usable_gpus()):
        log.warning(
            "There is no GPU, so this recipe may take days. 'ct-quick' and 'slide-msi' suit a CPU."
        )
    with locked(folder), cache_in_use(), pool_for(patients, folder, scheduler) as pool:
        data = stages.preprocess(task, pool, progress, time_limit_s)
        if claim(folder, data.key, [*OUTPUTS, "model", SPLITS], overwrite=overwrite):
            log.info("%s already holds this run.", folder)
            record_source(task.cohort, folder)
            task.outputs.report_again(task.recipe.modality, data.usable, task.clinical)
            return Run(folder)
        fitted = stages.fit(task, data, pool, progress)
        curve = stages.fit_smaller(task, data, fitted, pool, progress)
        models = stages.finalise(task, data, fitted, progress)
        stages.report(task, data, fitted, models, curve)
    return Run(folder)
