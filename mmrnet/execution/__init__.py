"""Where the work on a cohort runs: in this process, in child processes, or on a Dask cluster."""

from mmrnet.execution.child import Lost, StoppedError
from mmrnet.execution.needs import HEADERS, READING, SCORING, SERVING, TRAINING, Need
from mmrnet.execution.pool import Pool

__all__ = [
    "HEADERS",
    "READING",
    "SCORING",
    "SERVING",
    "TRAINING",
    "Lost",
    "Need",
    "Pool",
    "StoppedError",
]
