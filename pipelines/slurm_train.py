r"""Train on a SLURM cluster: this process leads, and each worker is a job of its own.

    sbatch --time=24:00:00 --cpus-per-task=4 --mem=16G --wrap \
        "python pipelines/slurm_train.py cohort.csv --out run --jobs 3 --queue gpu --gpus 1"

It needs mmrnet's `cluster` extra. The images, --out, the current folder and $MMRNET_CACHE must have
the same paths on every node. The same command resumes a run whose jobs ran out of time. Give the
leader a GPU too if the model is to predict in float16: it checks the precisions of its own node.
"""

import argparse
from pathlib import Path

from dask_jobqueue import SLURMCluster
from options import run_script

import mmrnet
from mmrnet.cli.repeats import StrictParser


def train(options: argparse.Namespace, settings: dict[str, object]) -> Path:
    with SLURMCluster(
        queue=options.queue,
        cores=options.cores,
        processes=1,  # mmrnet divides a worker's cores and GPUs among processes of its own.
        memory=options.memory,
        walltime=options.walltime,
        job_extra_directives=[f"--gres=gpu:{options.gpus}"] if options.gpus else [],
        worker_extra_args=["--no-dashboard"],
        security=True,  # Keys made for this run: other users of the network are shut out.
        shared_temp_directory=str(Path.cwd()),
        scheduler_options={"host": options.host, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        cluster.scale(jobs=options.jobs)
        run = mmrnet.train(
            options.cohort, options.out, recipe=options.recipe, settings=settings, scheduler=cluster
        )
    return run.folder


if __name__ == "__main__":
    parser = StrictParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=3, help="one for each view and fold at most")
    parser.add_argument("--queue", help="the partition")
    parser.add_argument("--cores", type=int, default=12, help="of each job")
    parser.add_argument("--gpus", type=int, default=0, help="of each job")
    parser.add_argument("--memory", default="48GB", help="of each job")
    parser.add_argument("--walltime", default="12:00:00")
    parser.add_argument("--host", help="this node's address, if the workers need a certain one")
    run_script(parser, "mmrnet", train)
