"""Getting the most from the device that trains: its number format, its feeding and its memory."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import nn
from torch.utils.data import DataLoader

from mmrnet.gpus import usable_gpus
from mmrnet.hardware import cpu_count, free_memory_bytes, memory_bytes
from mmrnet.model.encoder import Encoder

log = logging.getLogger(__name__)

# Activations kept for the backward pass may take this share of memory; the rest is for the
# weights, the gradients, the optimiser and the allocator's slack.
ACTIVATION_SHARE = 0.3
SHARE_OF_FREE_MEMORY = 0.6
MAX_LOADERS = 12
LOADING_LIMIT_S = 600
WORTH_COMPILING_IMAGES = 250_000


class Batches(Protocol):
    """Inputs and targets for any step number; the length is the number of steps in an epoch."""

    def __len__(self) -> int: ...
    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]: ...


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make torch repeatable inside the block, and give the caller's random state back after it."""
    with (
        torch.random.fork_rng(devices=[gpu.index for gpu in usable_gpus()]),
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True),
    ):
        torch.manual_seed(seed)
        yield


def half_precision(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that the hardware computes in. Emulating one is slower than none."""
    if device.type == "cuda":
        return (
            torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
        )
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return None


def loader(batches: Batches, steps: range, device: torch.device) -> DataLoader:
    """Return the batches of these steps, made ahead by other processes if a GPU is waiting."""
    # On a CPU the cores are all needed for the network, which dwarfs the loading.
    workers = 0
    if device.type == "cuda":
        # Each holds up to three batches in shared memory, of which a container may have little.
        room = shutil.disk_usage("/dev/shm").free // (3 * batches[0][0].nbytes)
        workers = min(cpu_count() - 1, MAX_LOADERS, room)
    return DataLoader(
        batches,  # type: ignore[arg-type]
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
        timeout=LOADING_LIMIT_S if workers else 0,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or starting it would draw from the seeded global one.
    )


def is_worth_compiling(device: torch.device, images: int) -> bool:
    """Tell whether compiling saves more time than it takes, in training on so many images."""
    return device.type == "cuda" and images >= WORTH_COMPILING_IMAGES


def compile_encoders(module: nn.Module) -> None:
    """Have a module's encoders fuse their kernels and replay them as CUDA graphs."""
    log.info("Compiling the network, which takes a minute or two.")
    for part in module.modules():
        if isinstance(part, Encoder):
            part.compile(mode="reduce-overhead", dynamic=False)


@contextmanager
def stepping(*, compiled: bool) -> Iterator[None]:
    """Run compiled encoders as such, or as they were written. One that fails to compile does so."""
    with (
        torch.compiler.set_stance("default" if compiled else "force_eager"),
        torch._dynamo.config.patch(suppress_errors=True),
    ):
        if compiled:
            torch.compiler.cudagraph_mark_step_begin()
        yield


def total_memory_bytes(device: torch.device) -> int:
    """Return the memory of a GPU, or for the CPU that of the machine."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory_bytes()


def rows_that_fit(
    module: nn.Module,
    forward: Callable[[torch.Tensor], torch.Tensor],
    inputs: torch.Tensor,
    device: torch.device,
) -> int:
    """Return how many rows of a batch can go through the network at once.

    It is measured, not found by trial, because a CPU that runs out of memory kills the process.
    It follows total memory, so that a run repeats on the same machine, unless half is taken.
    """

    def kept_bytes(rows: int) -> int:
        kept: dict[int, torch.Tensor] = {}

        def record(tensor: torch.Tensor) -> torch.Tensor:
            return kept.setdefault(tensor.data_ptr(), tensor.detach()).detach()

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            forward(inputs[:rows])
        return sum(tensor.nbytes for tensor in kept.values())

    module.eval()  # Leaves the running statistics alone.
    row_bytes = kept_bytes(2) - kept_bytes(1)  # The weights and their 16-bit copies cancel.
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        free = free_memory_bytes()
    room = min(ACTIVATION_SHARE * total_memory_bytes(device), SHARE_OF_FREE_MEMORY * free)
    rows = max(1, int(room / max(1, row_bytes)))
    if rows < len(inputs):
        log.info("Each batch takes %d passes, to fit in memory.", math.ceil(len(inputs) / rows))
    return rows
