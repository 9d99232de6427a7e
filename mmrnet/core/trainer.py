"""The one training loop: a module, batches and a loss in; a trained module out."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Protocol

import torch
from torch import nn
from torch.utils.data import DataLoader

from mmrnet.core.recipe import TrainingConfig
from mmrnet.errors import RunError
from mmrnet.hardware import cpu_count, memory_bytes
from mmrnet.storage import whole

__all__ = ["Batches", "Loss", "best_device", "fit", "seeded"]

log = logging.getLogger(__name__)

CHECKPOINT_EVERY_S = 5
HELD_OUT_BATCHES = 8
SETTLING_BATCHES = 16
# Activations kept for the backward pass may take this share of memory; the rest is for the
# weights, the gradients, the optimiser and the allocator's slack.
ACTIVATION_SHARE = 0.3

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Given a module's outputs and their targets, returns their mean loss."""


class Batches(Protocol):
    """Inputs and targets for any step number; the length is the number of steps in an epoch."""

    def __len__(self) -> int: ...
    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]: ...


def best_device() -> torch.device:
    """Return the accelerator that torch can use, or the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make torch repeatable inside the block, and give the caller's random state back after it."""
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count())),
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True),
    ):
        torch.manual_seed(seed)
        yield


def fit(
    module: nn.Module,
    batches: Batches,
    loss: Loss,
    config: TrainingConfig,
    *,
    held_out: Batches,
    seed: int,
    checkpoint: Path,
    device: torch.device,
    on_step: Callable[[int], None],
) -> list[dict[str, float]]:
    """Train `module` in place, and return each epoch's training and held-out loss.

    The held-out loss is only recorded: the last epoch is always the one kept. If `checkpoint`
    exists, training goes on from it, to the weights that an unbroken run would reach. A batch that
    does not fit in memory is taken in several passes, whose gradients are added.
    """
    module.to(device)
    optimizer = _optimizer(module, config)
    half = _half_precision(device) if config.mixed_precision else None
    scaler = torch.amp.GradScaler(device.type, enabled=half is torch.float16)
    stateful = {"module": module, "optimizer": optimizer, "scaler": scaler}

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, dtype=half, enabled=half is not None):
            return module(inputs.to(device, non_blocking=True))

    def passes(batch: tuple[torch.Tensor, torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield parts of a batch's loss that add up to it."""
        count = math.ceil(len(batch[0]) / rows)
        for inputs, targets in zip(*(part.tensor_split(count) for part in batch), strict=True):
            targets = targets.to(device, non_blocking=True)
            yield loss(forward(inputs), targets) * (len(inputs) / len(batch[0]))

    history: list[dict[str, float]] = []
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in stateful.items():
            part.load_state_dict(saved[name])  # type: ignore[attr-defined]
        history, rows = saved["history"], saved["rows"]
        log.info("Resuming after epoch %d of %d.", len(history), config.epochs)
    else:
        with seeded(seed):
            rows = _rows_per_pass(module, forward, batches[0][0], config, device)

    steps = range(len(history) * len(batches), config.epochs * len(batches))
    stream = zip(steps, _loader(batches, steps, device), strict=True)
    saved_at = time.monotonic()
    for epoch in range(len(history), config.epochs):
        total = torch.zeros((), device=device)
        module.train()
        with seeded(seed + epoch):
            for step, batch in islice(stream, len(batches)):
                for group in optimizer.param_groups:
                    cosine = (1 + math.cos(math.pi * step / steps.stop)) / 2
                    group["lr"] = config.learning_rate * (
                        cosine if config.schedule == "cosine" else 1
                    )
                for part in passes(batch):
                    scaler.scale(part).backward()
                    total += part.detach()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                on_step(step + 1)
            if not total.isfinite():
                raise RunError(
                    f"The loss stopped being finite in epoch {epoch + 1}. Lower "
                    "training.learning_rate, or set training.mixed_precision=false."
                )
            if epoch == config.epochs - 1:
                _settle_batch_norm(module, forward, batches, rows)
        module.eval()
        with torch.no_grad():
            count = min(len(held_out), HELD_OUT_BATCHES)
            held = sum(part.item() for step in range(count) for part in passes(held_out[step]))
        history.append({"training": total.item() / len(batches), "held_out": held / count})
        if time.monotonic() - saved_at >= CHECKPOINT_EVERY_S:
            state = {name: part.state_dict() for name, part in stateful.items()}  # type: ignore[attr-defined]
            with whole(checkpoint) as draft, draft.open("wb") as file:
                torch.save({**state, "history": history, "rows": rows}, file)
            saved_at = time.monotonic()
    module.eval().cpu()
    return history


def _optimizer(module: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    rate, decay = config.learning_rate, config.weight_decay
    if config.optimizer == "sgd":
        return torch.optim.SGD(weights, rate, config.momentum, weight_decay=decay, foreach=True)
    if config.optimizer == "rmsprop":
        return torch.optim.RMSprop(weights, rate, config.momentum, weight_decay=decay, foreach=True)
    adam = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
    return adam(weights, rate, weight_decay=decay, foreach=True)


def _half_precision(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that the hardware computes in. Emulating one is slower than none."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return None


def _loader(batches: Batches, steps: range, device: torch.device) -> DataLoader:
    # On a CPU the cores are all needed for the network, which dwarfs the loading.
    on_gpu = device.type == "cuda"
    return DataLoader(
        batches,  # type: ignore[arg-type]
        batch_size=None,
        sampler=steps,
        num_workers=min(cpu_count() - 1, 12) if on_gpu else 0,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # Or starting it would draw from the seeded global one.
    )


def _rows_per_pass(
    module: nn.Module,
    forward: Callable[[torch.Tensor], torch.Tensor],
    inputs: torch.Tensor,
    config: TrainingConfig,
    device: torch.device,
) -> int:
    """Return how many rows of a batch go through the network at once.

    It is measured, not found by trial, because a CPU that runs out of memory kills the process.
    It follows total and not free memory, so that a run repeats on the same machine.
    """
    if config.images_per_pass:
        return max(1, config.images_per_pass * len(inputs) // config.batch_size)
    weights = {weight.data_ptr() for weight in module.parameters()}
    kept: dict[int, int] = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.data_ptr() not in weights:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    module.eval()  # Leaves the running statistics alone.
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward(inputs[:1])
    on_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else memory_bytes()
    rows = max(1, int(ACTIVATION_SHARE * memory / max(1, sum(kept.values()))))
    if rows < len(inputs):
        log.info("Each batch takes %d passes, to fit in memory.", math.ceil(len(inputs) / rows))
    return rows


def _settle_batch_norm(
    module: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], batches: Batches, rows: int
) -> None:
    """Measure the normalisation statistics again for the final weights.

    The running averages trail the weights, and after a short run they are far enough behind to
    spoil every prediction.
    """
    norms = [part for part in module.modules() if isinstance(part, nn.BatchNorm2d)]
    if not norms:
        return
    module.eval()
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # A plain mean over the passes.
        norm.train()
    with torch.no_grad():
        for step in range(min(len(batches), SETTLING_BATCHES)):
            inputs = batches[step][0]
            for part in inputs.tensor_split(math.ceil(len(inputs) / rows)):
                forward(part)
