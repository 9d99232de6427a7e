"""Where the work on a cohort runs: in this process, in worker processes, or on a Dask cluster."""

from mmrnet.execution.pool import Pool
from mmrnet.execution.resources import HEADERS, READING, SCORING, SERVING, TRAINING, Resources
from mmrnet.execution.worker import Lost, StoppedError

__all__ = [
    "HEADERS",
    "READING",
    "SCORING",
    "SERVING",
    "TRAINING",
    "Lost",
    "Pool",
    "Resources",
    "StoppedError",
]
