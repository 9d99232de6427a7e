r"""Train on a SLURM cluster: this process leads, and each worker is a job of its own.

    sbatch --time=24:00:00 --cpus-per-task=4 --mem=16G --wrap \
        "python pipelines/slurm_train.py cohort.csv --out run --jobs 3 --queue gpu --gpus 1"

It needs mmrnet's `cluster` extra. The images, --out, the current folder and $MMRNET_CACHE must have
the same paths on every node. The same command resumes a run whose jobs ran out of time. Give the
leader a GPU too if the model is to predict in float16: it checks the precisions of its own node.
"""

from pathlib import Path
from typing import Annotated

from dask_jobqueue import SLURMCluster
from options import Recipe
from typer import Option

import mmrnet
from mmrnet.cli import run_script
from mmrnet.cli.options import Cohort, Out, Settings, parse_settings


def train(
    cohort: Cohort,
    out: Out,
    recipe: Recipe = "mmrnet",
    changes: Settings = None,
    jobs: Annotated[int, Option(help="At most one job is used for each view and fold.")] = 3,
    queue: Annotated[str | None, Option(help="The SLURM partition.")] = None,
    cores: Annotated[int, Option(help="The cores of each job.")] = 12,
    gpus: Annotated[int, Option(help="The GPUs of each job.")] = 0,
    memory: Annotated[str, Option(help="The memory of each job.")] = "48GB",
    walltime: Annotated[str, Option(help="The time limit of each job.")] = "12:00:00",
    host: Annotated[str | None, Option(help="The address at which workers reach us.")] = None,
) -> None:
    settings = parse_settings(changes)
    with SLURMCluster(
        queue=queue,
        cores=cores,
        processes=1,  # mmrnet divides a worker's cores and GPUs among processes of its own.
        memory=memory,
        walltime=walltime,
        job_extra_directives=[f"--gres=gpu:{gpus}"] if gpus else [],
        worker_extra_args=["--no-dashboard"],
        security=True,  # Keys made for this run: other users of the network are shut out.
        shared_temp_directory=str(Path.cwd()),
        scheduler_options={"host": host, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        cluster.scale(jobs=jobs)
        run = mmrnet.train(cohort, out, recipe=recipe, settings=settings, scheduler=cluster)
    print(run.folder / "report.html")


if __name__ == "__main__":
    run_script(train, __doc__)
