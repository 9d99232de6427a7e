"""The cores and memory that this process may use, and the names of the runtimes."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from mmrnet.errors import RunError

RuntimeName = Literal[
    "auto",
    "float32",
    "cuda-float16",
    "cuda-float32",
    "openvino-int8",
    "openvino-bfloat16",
    "openvino-float32",
    "torch",
]

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
PROCESSORS = Path("/proc/cpuinfo")
# The values of ONEDNN_MAX_CPU_ISA, from the oldest instruction set to the newest.
_ISAS = "SSE41 AVX AVX2 AVX512_CORE AVX2_VNNI AVX512_CORE_VNNI AVX512_CORE_BF16".split()  # noqa: SIM905
_REQUIRED_ISA = {
    "avx_vnni": "AVX2_VNNI",
    "avx512_vnni": "AVX512_CORE_VNNI",
    "avx512_bf16": "AVX512_CORE_BF16",
}
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "Failed to allocate",
    "bad_alloc",
    # cuBLAS and cuDNN take memory of their own, and say these when they get none.
    "_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "_STATUS_NOT_INITIALIZED",
    "Unable to find a valid cuDNN algorithm",
    "unable to find an engine",
)


def cpu_count() -> int:
    """Return the cores to use, within the affinity, any CPU quota, and `$MMRNET_THREADS`."""
    counts = [_visible_cores()]
    quotas = [*_limits("cpu.max"), *_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    counts += [max(1, round(quota / period)) for quota, period in quotas if quota > 0]
    if asked := os.environ.get("MMRNET_THREADS", "").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise RunError(f"MMRNET_THREADS is {asked!r}. Give a whole number of 1 or more.")
        counts.append(int(asked))
    return min(counts)


def processor_features() -> set[str]:
    """Return the processor's flags and any cap on them by ONEDNN_MAX_CPU_ISA, which is applied."""
    flags = set()
    with suppress(OSError, StopIteration), PROCESSORS.open() as lines:  # Only Linux on x86 has any.
        flags.update(next(line for line in lines if line.startswith("flags")).split())
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    off = {flag for flag, isa in _REQUIRED_ISA.items() if cap.upper() in _ISAS[: _ISAS.index(isa)]}
    return flags - off | {cap}


def memory_bytes() -> int:
    """Return the machine's memory, or the limit of its container, service or job if lower."""
    import psutil

    limits = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def free_memory_bytes() -> int:
    """Return how much more memory this process could take now."""
    import psutil

    own = psutil.Process().memory_full_info().uss
    return min(psutil.virtual_memory().available, memory_bytes() - own)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. torch and OpenVINO report that as a `RuntimeError`."""
    if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def limit_threads() -> None:
    """Hold torch and BLAS to `cpu_count`. By themselves they count the whole host's cores."""
    count = cpu_count()
    if count < _visible_cores() and "OMP_NUM_THREADS" not in os.environ:
        from threadpoolctl import threadpool_limits

        os.environ["OMP_NUM_THREADS"] = str(count)  # For those that are not loaded yet.
        threadpool_limits(count)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(count)


def tune_process() -> None:
    """Tune a process that mmrnet itself started. Call this before any slow import."""
    # By default torch's idle threads spin, which starves them all on a server with other work.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # The imports make a million objects that all stay, and each collection would visit them.
    gc.set_threshold(200_000)


def _visible_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def _limits(*names: str) -> list[list[int]]:
    """Return the numbers in these files, for our control group and each one above it."""
    groups, found = {Path()}, []
    with suppress(OSError):
        for line in OWN_CGROUP.read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            groups |= {own, *own.parents}
    for group in groups:
        files = [CGROUPS / name.parent / group / name.name for name in map(Path, names)]
        with suppress(OSError, ValueError):  # No such file, or "max": there is no limit.
            found.append([int(word) for file in files for word in file.read_text().split()])
    return found
