"""Running a saved encoder: OpenVINO on a CPU, torch on CUDA and as the reference."""

import logging
import platform
from collections.abc import Collection
from typing import Any, Protocol, get_args

import numpy as np

from mmrnet.errors import RunError
from mmrnet.gpus import best_device, usable_gpus
from mmrnet.hardware import RuntimeName, cpu_count, is_out_of_memory, processor_features
from mmrnet.inference.compiling import CompiledNetwork, import_openvino
from mmrnet.inference.saved_encoder import SavedEncoder

log = logging.getLogger(__name__)


class Runtime(Protocol):
    """Turns uint8 images (n, height, width, channels) into float32 features (n, features)."""

    name: RuntimeName

    def __call__(self, images: np.ndarray) -> np.ndarray: ...


class NoEncoder:
    """The runtime of a model whose cases are features already."""

    name: RuntimeName = "torch"

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return images


def faster_runtimes() -> list[RuntimeName]:
    """Return the reduced-precision runtimes that this machine supports, fastest first."""
    features = processor_features()
    has: dict[RuntimeName, bool] = {
        "cuda-float16": bool(usable_gpus()),
        # Without VNNI, sums of 8-bit products saturate, unlike those that were checked.
        "openvino-int8": bool(features & {"avx512_vnni", "avx_vnni"}),
        "openvino-bfloat16": "avx512_bf16" in features,
    }
    return [name for name in has if has[name]]


def exact_runtime() -> RuntimeName:
    """Return this machine's fastest runtime in float32."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return "openvino-float32" if is_x86 and not usable_gpus() else torch_runtime()


def torch_runtime() -> RuntimeName:
    """Return the fastest runtime in float32 that needs no conversion of the network."""
    return "cuda-float32" if usable_gpus() else "torch"


def _preferred(approved: Collection[str]) -> RuntimeName:
    """Return the fastest runtime that is native to this machine and approved, or else float32."""
    exact = exact_runtime()
    device = exact.partition("-")[0]
    usable = (one for one in faster_runtimes() if one in approved and one.startswith(device))
    return next(usable, exact)


def open_runtime(
    encoder: SavedEncoder, name: RuntimeName = "auto", approved: Collection[str] = ()
) -> Runtime:
    """Make an encoder ready to run.

    A reduced-precision runtime must be `approved` for the model and supported by the machine.
    `auto` takes the fastest such runtime, and otherwise the fastest in `float32`.
    """
    if name not in get_args(RuntimeName):
        raise ValueError(f"runtime must be one of {get_args(RuntimeName)}, got {name!r}")
    usable = [one for one in faster_runtimes() if one in approved]
    if name in ("auto", "float32"):
        try:
            return open_runtime(encoder, _preferred(approved if name == "auto" else ()), approved)
        except RunError as error:
            log.warning("%s Using torch, which is slower.", error)
            name = "torch"
    if name not in (*usable, exact_runtime(), "openvino-float32", "torch"):
        raise RunError(
            f"This machine cannot run {name}, or the model has not passed the check for it. "
            "Leave the runtime on 'auto'."
        )
    return (
        _OpenVinoRuntime(encoder, name)
        if name.startswith("openvino")
        else _TorchRuntime(encoder, name)
    )


class _OpenVinoRuntime:
    """Each core takes one image at a time, so that none waits for another."""

    def __init__(self, encoder: SavedEncoder, name: RuntimeName) -> None:
        self.name = name
        self._network = CompiledNetwork(
            encoder.weights.stem,
            [encoder.checksum, name],
            encoder.load_int8 if name == "openvino-int8" else encoder.load,
            (1, *encoder.image_shape),
            precision="bf16" if name == "openvino-bfloat16" else "f32",
            streams=cpu_count(),
        )
        self._queue = import_openvino().AsyncInferQueue(self._network.model)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        features = np.empty((len(images), self._network.model.output(0).shape[1]), np.float32)

        def keep(request: Any, index: int) -> None:
            features[index] = request.get_output_tensor(0).data[0]

        self._queue.set_callback(keep)
        try:
            for index, image in enumerate(images):
                self._queue.start_async(image[None], index)
        finally:
            self._queue.wait_all()
        return features


class _TorchRuntime:
    def __init__(self, encoder: SavedEncoder, name: RuntimeName) -> None:
        import torch

        self.name, self.half = name, name == "cuda-float16"
        self.device = torch.device("cpu") if name == "torch" else best_device()
        self.batch_size = 8 if name == "torch" else 128
        try:
            self.module = encoder.load().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        except torch.OutOfMemoryError as error:
            raise RunError("The GPU has no room for the model's networks.") from error

    def __call__(self, images: np.ndarray) -> np.ndarray:
        features = self._run(images, half=self.half)
        if self.half and not np.isfinite(features).all():  # float16 overflows at 65,504.
            return self._run(images, half=False)
        return features

    def _run(self, images: np.ndarray, *, half: bool) -> np.ndarray:
        import torch

        with (
            torch.inference_mode(),
            torch.autocast(self.device.type, torch.float16, enabled=half),
            # By default a GPU's float32 convolutions keep only ten bits of each number.
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            while True:
                try:
                    batches = torch.tensor(images).split(self.batch_size)
                    features = [self.module(batch.to(self.device)).float() for batch in batches]
                    return torch.cat(features).cpu().numpy()
                except RuntimeError as error:
                    if self.batch_size == 1 or not is_out_of_memory(error):
                        raise
                    self.batch_size //= 2
