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
    Beside a GPU it takes half its `cores`, since they are left only the reading, and does the work
    of `gpu_gain` processes without one. GPUs are left idle where they have room for so few
    processes that the CPU alone would do more. `start_s` is about how long it takes to start.
    """

    cores: int | None = None
    memory_gb: float = 0
    gpu_gb: float = 0
    gpu_gain: float = 1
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
        names, count = list(gpus_gb), len(gpus_gb)
        if self.cores:
            in_memory = int(memory_gb / self.memory_gb)
            without_gpus = max(1, min(cores // self.cores, in_memory))
            # A GPU's name once for each process that it has room for, the GPUs taking turns.
            rooms = {name: int(gb / self.gpu_gb) for name, gb in gpus_gb.items() if self.gpu_gb}
            turns = range(max(rooms.values(), default=0))
            names = [name for turn in turns for name in rooms if turn < rooms[name]]
            count = min(len(names), max(1, min(cores // max(1, self.cores // 2), in_memory)))
            if count * self.gpu_gain < without_gpus:
                names, count = [], without_gpus
        threads = dict.fromkeys(_THREAD_VARIABLES, str(max(1, cores // max(1, count))))
        return [
            threads | {"CUDA_VISIBLE_DEVICES": name}
            for name in names[:count] or [""] * max(1, count)
        ]


HEADERS = Need(cores=1, memory_gb=0.5, start_s=0.3)
READING = Need(cores=1, memory_gb=3, gpu_gb=1.5)  # A tumour finder may run while slides are read.
SCORING = Need(cores=4, memory_gb=4, gpu_gb=3, gpu_gain=8)
SERVING = Need()
TRAINING = Need()
