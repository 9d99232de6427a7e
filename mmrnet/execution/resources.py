"""The cores and memory that each kind of task requires, and so how many can run at once."""

from collections.abc import Mapping
from dataclasses import dataclass

# Dask sets the last three to 1 for its workers, and torch obeys the one for MKL.
_THREAD_VARIABLES = ("MMRNET_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What one worker process requires.

    If `cores` is None, the process takes all the cores, or one GPU and an equal share of the cores.
    A process with a GPU takes half its `cores`, because they only read images, and does the work of
    `gpu_gain` processes without one. GPUs stay idle if the CPU alone would do more. A job of fewer
    than `min_tasks` tasks is too small to be worth starting worker processes for.
    """

    cores: int | None = None
    memory_gb: float = 0
    gpu_gb: float = 0
    gpu_gain: float = 1
    min_tasks: int = 0

    def environments(
        self, cores: int, memory_gb: float, gpus_gb: Mapping[str, float]
    ) -> list[dict[str, str]]:
        """Return the environment variables of each process that such a machine can run.

        Examples
        --------
        >>> [one["MMRNET_THREADS"] for one in SCORING.environments(16, 9, {})]
        ['8', '8']
        >>> gpus_gb = {"4": 80, "7": 80}
        >>> [one["CUDA_VISIBLE_DEVICES"] for one in TRAINING.environments(16, 64, gpus_gb)]
        ['4', '7']
        """
        names, count = list(gpus_gb), len(gpus_gb)
        if self.cores:
            in_memory = int(memory_gb / self.memory_gb)
            without_gpus = max(1, min(cores // self.cores, in_memory))
            # A GPU's name once for each process that it has room for, the GPUs taking turns.
            capacity = {name: int(gb / self.gpu_gb) for name, gb in gpus_gb.items() if self.gpu_gb}
            turns = range(max(capacity.values(), default=0))
            names = [name for turn in turns for name in capacity if turn < capacity[name]]
            count = min(len(names), max(1, min(cores // max(1, self.cores // 2), in_memory)))
            if count * self.gpu_gain < without_gpus:
                names, count = [], without_gpus
        threads = dict.fromkeys(_THREAD_VARIABLES, str(max(1, cores // max(1, count))))
        return [
            threads | {"CUDA_VISIBLE_DEVICES": name}
            for name in names[:count] or [""] * max(1, count)
        ]


HEADERS = Resources(cores=1, memory_gb=0.5, min_tasks=8)
# A tumour finder may use the GPU while slides are read.
READING = Resources(cores=1, memory_gb=3, gpu_gb=1.5)
SCORING = Resources(cores=4, memory_gb=4, gpu_gb=3, gpu_gain=8, min_tasks=100)
SERVING = Resources()
TRAINING = Resources()
