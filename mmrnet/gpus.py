"""Which GPUs can be used. It is decided once in each process, by running a small kernel on each."""

import logging
import os
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


log = logging.getLogger(__name__)

MIN_FREE_GB = 1.5  # Less than this does not hold a ResNet101 with its gradients and a small batch.
MIN_SHARE_OF_BEST = 0.25  # A far smaller card is there for the display, and would hold up the rest.
_DEVICE_FILES = ("nvidiactl", "dxg", "kfd")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU that works, by its index in this process, with the memory that was free at first."""

    index: int
    name: str
    free_gb: float


def usable_gpus() -> tuple[Gpu, ...]:
    """Return the GPUs to use, starting with the one that has the most free memory."""
    return _probe_gpus()[0]


def gpu_faults() -> tuple[str, ...]:
    """Return a sentence for each GPU that is not used, saying why."""
    return _probe_gpus()[1]


def gpus_gb() -> dict[str, float]:
    """Return each usable GPU's free memory, by the name that `CUDA_VISIBLE_DEVICES` knows it by."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return {
        names[gpu.index] if any(names) else str(gpu.index): gpu.free_gb for gpu in usable_gpus()
    }


def best_device() -> "torch.device":
    """Return the CPU, or the usable GPU with the most free memory, made torch's current one."""
    import torch

    for gpu in usable_gpus():
        torch.cuda.set_device(gpu.index)
        return torch.device("cuda", gpu.index)
    return torch.device("cpu")


@cache
def _probe_gpus() -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    has_driver = any(Path("/dev", name).exists() for name in _DEVICE_FILES)
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not (has_driver or "torch" in sys.modules):
        return (), ()  # Known without the seconds that importing torch takes.
    import torch

    gpus, faults = [], []
    if torch.backends.mps.is_available():
        faults.append("Apple's GPU is not used, because mmrnet supports only CUDA devices.")
    if has_driver and not torch.backends.cuda.is_built():
        faults.append("The GPU is not used, because this build of torch has no CUDA.")
    with warnings.catch_warnings(action="ignore"):  # The warnings only repeat the errors.
        for index in range(torch.cuda.device_count()):
            try:
                gpus.append(_probe(index))
            except Exception as error:  # torch raises several unrelated types for a bad driver.
                cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
                faults.append(f"GPU {index} is not used, because a trial on it failed: {cause}.")
    gpus.sort(key=lambda gpu: -gpu.free_gb)
    least_gb = max([MIN_FREE_GB, *(MIN_SHARE_OF_BEST * gpu.free_gb for gpu in gpus)])
    faults += [
        f"GPU {gpu.index} ({gpu.name}) is not used, because only {gpu.free_gb:.1f} GB is free."
        for gpu in gpus
        if gpu.free_gb < least_gb
    ]
    usable = tuple(gpu for gpu in gpus if gpu.free_gb >= least_gb)
    for fault in faults:
        log.warning("%s%s", fault, "" if usable else " The CPU does the work.")
    return usable, tuple(faults)


def _probe(index: int) -> Gpu:
    """Run a convolution and a matrix product, which start cuDNN and cuBLAS, or raise."""
    import torch

    ones = torch.ones(1, 1, 8, 8, device=f"cuda:{index}")
    (torch.nn.functional.conv2d(ones, ones[..., :1, :1]) @ ones).sum().item()
    free_bytes, _ = torch.cuda.mem_get_info(index)
    return Gpu(index=index, name=torch.cuda.get_device_name(index), free_gb=free_bytes / 1e9)
