"""What each kind of task takes of a machine, and so how many of them run at once."""

from collections.abc import Mapping
from dataclasses import dataclass

__all__ = ["HEADERS", "READING", "SCORING", "SERVING", "TRAINING", "Need"]


# Dask sets the last three to 1 for its workers, and torch obeys the one for MKL.
_THREAD_VARIABLES = ("MMRNET_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class Need:
    """The share of one process.

    Without `cores` it takes them all, or with several GPUs one of those and its part of the cores.
    Beside a GPU it takes half its `cores`, since they are left only the reading. `start_s`
    is about how long it takes to import what it needs.
    """

    cores: int | None = None
    memory_gb: float = 0
    gpu_gb: float = 0
    start_s: float = 5

    def environments(
        self, cores: int, memory_gb: float, gpus_gb: Mapping[str, float]
    ) -> list[dict[str, str]]:
        """Return the variables that set each process on its share of such a machine.

        Examples
        --------
        >>> [one["MMRNET_THREADS"] for one in SCORING.environments(16, 9, {})]
        ['8', '8']
        >>> gpus_gb = {"4": 80, "7": 80}
        >>> [one["CUDA_VISIBLE_DEVICES"] for one in TRAINING.environments(16, 64, gpus_gb)]
        ['4', '7']
        """
        count = 1
        if self.cores:
            each = max(1, self.cores // 2) if gpus_gb else self.cores
            count = min(cores // each, int(memory_gb / self.memory_gb))
            if gpus_gb and self.gpu_gb:
                count = min(count, len(gpus_gb) * int(min(gpus_gb.values()) / self.gpu_gb))
        count, names = max(count, len(gpus_gb), 1), list(gpus_gb)
        threads = str(max(1, cores // count))
        return [
            dict.fromkeys(_THREAD_VARIABLES, threads)
            | ({"CUDA_VISIBLE_DEVICES": names[index % len(names)]} if names else {})
            for index in range(count)
        ]


HEADERS = Need(cores=1, memory_gb=0.5, start_s=0.3)
READING = Need(cores=1, memory_gb=3, gpu_gb=1.5)  # A tumour finder may run while slides are read.
SCORING = Need(cores=4, memory_gb=4, gpu_gb=3)
SERVING = Need()
TRAINING = Need()
