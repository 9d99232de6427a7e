"""Running saved locators on a survey, in float32: by OpenVINO where it serves, or else by torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmrnet.errors import RunError
from mmrnet.gpus import best_device
from mmrnet.inference.compiling import CompiledNetwork
from mmrnet.inference.runtime import exact_runtime
from mmrnet.storage import checksum

if TYPE_CHECKING:
    from mmrnet.ct.tumour.network import Ensemble

SIDE_STEP = 12  # The side of the locator's coarsest cell, in voxels.


def tumour_logits(weights: Sequence[Path], grey_zyx: np.ndarray) -> np.ndarray:
    """Return the mean of the locators' logits for each voxel."""
    padded = np.pad(grey_zyx, [(0, -side % SIDE_STEP) for side in grey_zyx.shape])
    run = _opened(tuple(weights), tuple(map(checksum, weights)))
    return run(padded[None])[0][tuple(map(slice, grey_zyx.shape))]


@lru_cache(maxsize=3)
def _opened(weights: Sequence[Path], sums: Sequence[str]) -> Callable[[np.ndarray], np.ndarray]:
    def build() -> "Ensemble":
        from mmrnet.ct.tumour.network import Ensemble

        return Ensemble(weights)

    if exact_runtime() == "openvino-float32":
        with suppress(RunError):  # OpenVINO is not installed.
            shape = (1, -1, -1, -1)
            network = CompiledNetwork("the locator", sums, build, shape, example_side=2 * SIDE_STEP)
            return lambda grey: network.model.create_infer_request().infer(grey)[0]

    import torch

    ensemble = build().to(best_device())

    def run(grey: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return ensemble(torch.from_numpy(grey).to(best_device())).cpu().numpy()

    return run
