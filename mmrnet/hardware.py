"""The cores and memory that this process may use, and the names of the ways to use them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

__all__ = ["RuntimeName", "cpu_count", "memory_bytes"]

RuntimeName = Literal[
    "auto",
    "cuda-float16",
    "cuda-float32",
    "openvino-int8",
    "openvino-bfloat16",
    "openvino-float32",
    "torch",
]

_CGROUP = Path("/sys/fs/cgroup")


def cpu_count() -> int:
    """Return the cores available, within the process's affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = count or 1
    with suppress(OSError, ValueError):  # No such file, or "max": there is no quota.
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        count = min(count, max(1, round(quota / period)))
    return count


def memory_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is lower."""
    import psutil

    total = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int((_CGROUP / limit).read_text()))
    return total
