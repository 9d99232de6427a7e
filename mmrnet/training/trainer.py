"""The one training loop: a module, batches and a loss in; a trained module out."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path

import torch
from torch import nn

from mmrnet.errors import RunError
from mmrnet.hardware import is_out_of_memory, limit_threads
from mmrnet.model.recipe import TrainingConfig
from mmrnet.storage import atomic_write
from mmrnet.training.device import (
    Batches,
    compile_encoders,
    half_precision,
    is_worth_compiling,
    loader,
    rows_that_fit,
    seeded,
    stepping,
    total_memory_bytes,
)
from mmrnet.training.muon import Muon

log = logging.getLogger(__name__)

CHECKPOINT_EVERY_S = 60
HELD_OUT_BATCHES = 8
SETTLING_BATCHES = 16

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Given a module's outputs and their targets, returns their mean loss."""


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
    exists, training goes on from it, on any kind of device. A batch that does not fit in memory is
    taken in several passes, whose gradients are added.
    """
    limit_threads()
    module.to(device)
    optimizer = _optimizer(module, config)
    half = half_precision(device) if config.mixed_precision else None
    scaler = torch.amp.GradScaler(device.type, enabled=half is torch.float16)
    place = [device.type, total_memory_bytes(device)]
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
    first_inputs, rows = batches[0][0], 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in stateful.items():
            if saved[name]:  # A scaler has no state unless it trained in float16.
                part.load_state_dict(saved[name])  # type: ignore[attr-defined]
        # What fitted in one device's memory says nothing of another's.
        history, rows = saved["history"], saved["rows"] if saved.get("device") == place else 0
        log.info("Resuming after epoch %d of %d.", len(history), config.epochs)
    if not rows and config.images_per_pass:
        rows = max(1, config.images_per_pass * len(first_inputs) // config.batch_size)
    if not rows:
        with seeded(seed):
            rows = rows_that_fit(module, forward, first_inputs, device)
    images = config.epochs * len(batches) * config.batch_size
    # A CUDA graph would overwrite the gradients of the pass before, so a batch must fit in one.
    has_compiled = is_compiled = is_worth_compiling(device, images) and rows >= len(first_inputs)
    if has_compiled:
        compile_encoders(module)

    def running(*, compiled: bool) -> AbstractContextManager:
        return stepping(compiled=compiled) if has_compiled else nullcontext()

    def learn(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        """Take one step, uncompiled or in more passes if need be, and return its loss."""
        nonlocal rows, is_compiled
        while True:
            optimizer.zero_grad()
            value = torch.zeros((), device=device)
            try:
                with running(compiled=is_compiled):
                    for part in passes(batch):
                        scaler.scale(part).backward()
                        value += part.detach()
                break
            except RuntimeError as error:
                if is_compiled:  # The backward pass is compiled only as it first runs.
                    log.warning("Going on uncompiled, after a %s.", type(error).__name__)
                    is_compiled = False
                    torch.compiler.reset()  # Frees the CUDA graphs' memory.
                    continue
                rows = min(rows, len(batch[0])) // 2
                if not (rows and is_out_of_memory(error)):
                    raise
                log.warning("Out of memory; each batch now takes more passes.")
        scaler.step(optimizer)
        scaler.update()
        return value

    steps = range(len(history) * len(batches), config.epochs * len(batches))
    stream = zip(steps, loader(batches, steps, device), strict=True)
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
                total += learn(batch)
                on_step(step + 1)
            if not total.isfinite():
                raise RunError(
                    f"The loss stopped being finite in epoch {epoch + 1}. Lower "
                    "training.learning_rate, or set training.mixed_precision=false."
                )
            if epoch == config.epochs - 1:
                with running(compiled=False):
                    _settle_batch_norm(module, forward, batches, rows)
        module.eval()
        with torch.no_grad(), running(compiled=False):
            count = min(len(held_out), HELD_OUT_BATCHES)
            held = sum(part.item() for step in range(count) for part in passes(held_out[step]))
        history.append({"training": total.item() / len(batches), "held_out": held / count})
        if time.monotonic() - saved_at >= CHECKPOINT_EVERY_S:
            state = {name: part.state_dict() for name, part in stateful.items()}  # type: ignore[attr-defined]
            with atomic_write(checkpoint) as draft, draft.open("wb") as file:
                torch.save({**state, "history": history, "rows": rows, "device": place}, file)
            saved_at = time.monotonic()
    optimizer.zero_grad()
    module.eval().cpu()
    return history


def _optimizer(module: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    rate, decay = config.learning_rate, config.weight_decay
    if config.optimizer == "sgd":
        return torch.optim.SGD(weights, rate, config.momentum, weight_decay=decay, foreach=True)
    if config.optimizer == "rmsprop":
        return torch.optim.RMSprop(weights, rate, config.momentum, weight_decay=decay, foreach=True)
    adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}[config.optimizer]
    return adam(weights, rate, weight_decay=decay, foreach=True)


def _settle_batch_norm(
    module: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], batches: Batches, rows: int
) -> None:
    """Measure the normalisation statistics again for the final weights.

    The running averages trail the weights, and after a short run they are far enough behind to
    spoil every prediction.
    """
    norms = [part for part in module.modules() if isinstance(part, nn.BatchNorm2d | nn.BatchNorm3d)]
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
