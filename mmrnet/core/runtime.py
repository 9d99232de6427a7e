"""Running a saved encoder: OpenVINO on a CPU, half precision on CUDA, torch as the reference."""

import hashlib
import logging
import os
import platform
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, get_args

import numpy as np

from mmrnet.errors import RunError
from mmrnet.hardware import RuntimeName, cpu_count
from mmrnet.storage import cache_folder, digest, whole

if TYPE_CHECKING:
    from mmrnet.core.encoder import Encoder

__all__ = ["Runtime", "SavedEncoder", "checksum", "open_runtime"]

log = logging.getLogger(__name__)


def checksum(file: Path) -> str:
    """Return a file's SHA-256."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True, kw_only=True)
class SavedEncoder:
    """An encoder's weights on disk, their checksum, and the images that it takes."""

    weights: Path
    checksum: str
    image_shape: tuple[int, int, int]

    def load(self) -> "Encoder":
        from mmrnet.core.encoder import load_encoder

        return load_encoder(self.weights)


class Runtime(Protocol):
    """Turns uint8 images (n, height, width, channels) into float32 features (n, features)."""

    description: str

    def __call__(self, images: np.ndarray) -> np.ndarray: ...


def open_runtime(encoder: SavedEncoder, name: RuntimeName = "auto") -> Runtime:
    """Make an encoder ready to run. `auto` takes the fastest runtime that this machine has."""
    if name not in get_args(RuntimeName):
        raise ValueError(f"runtime must be one of {get_args(RuntimeName)}, got {name!r}")
    import torch

    if name == "torch":
        return _Torch(encoder, "cpu")
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        if not torch.cuda.is_available():
            raise RunError("There is no CUDA device here. Leave the runtime on 'auto'.")
        return _Torch(encoder, "cuda")
    if name != "auto":
        return _OpenVino(encoder, float32=name == "openvino-float32")
    if platform.machine().lower() in ("x86_64", "amd64"):
        try:
            return _OpenVino(encoder, float32=False)
        except RunError as error:
            log.warning("%s Using torch, which is slower.", error)
    return _Torch(encoder, "cpu")


class _Torch:
    def __init__(self, encoder: SavedEncoder, device: str) -> None:
        import torch

        self.device, self.half = device, device == "cuda"
        self.description = f"torch, {device}, {'float16' if self.half else 'float32'}"
        self.module = encoder.load().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __call__(self, images: np.ndarray) -> np.ndarray:
        features = self._run(images, half=self.half)
        if self.half and not np.isfinite(features).all():  # float16 overflows at 65,504.
            return self._run(images, half=False)
        return features

    def _run(self, images: np.ndarray, *, half: bool) -> np.ndarray:
        import torch

        batches = torch.tensor(images).split(128 if self.device == "cuda" else 8)
        with torch.inference_mode(), torch.autocast(self.device, torch.float16, enabled=half):
            features = [self.module(batch.to(self.device)).float() for batch in batches]
        return torch.cat(features).cpu().numpy()


class _OpenVino:
    def __init__(self, encoder: SavedEncoder, *, float32: bool) -> None:
        openvino = _import_openvino()
        core = openvino.Core()
        bfloat16 = not float32 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.description = f"OpenVINO, {'bfloat16' if bfloat16 else 'float32'}"
        # One image to a core at a time: no core waits for another, and activations stay in cache.
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
            "NUM_STREAMS": str(cpu_count()),
            "INFERENCE_NUM_THREADS": cpu_count(),
            "ENABLE_CPU_PINNING": False,
        }
        self.compiled = core.compile_model(_graph(core, encoder), "CPU", settings)
        self.queue = openvino.AsyncInferQueue(self.compiled)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        features = np.empty((len(images), self.compiled.output(0).shape[1]), np.float32)

        def keep(request: Any, index: int) -> None:
            features[index] = request.get_output_tensor(0).data[0]

        self.queue.set_callback(keep)
        for index, image in enumerate(images):
            self.queue.start_async(image[None], index)
        self.queue.wait_all()
        return features


def _import_openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # It reports usage unless told so first.
    try:
        import openvino
    except ImportError as error:
        raise RunError(f"OpenVINO cannot be imported ({error}).") from error
    return openvino


def _graph_checksum(folder: Path) -> bytes:
    return " ".join(checksum(folder / name) for name in ("encoder.xml", "encoder.bin")).encode()


def _graph(core: Any, encoder: SavedEncoder) -> Any:
    """Return the encoder as an OpenVINO graph, from the cache if it is there."""
    key = digest([encoder.checksum, encoder.image_shape, version("openvino")])
    with suppress(OSError, RuntimeError):  # Absent, damaged or out of reach: converted below.
        folder = cache_folder("compiled") / key
        if (folder / "checksum").read_bytes() == _graph_checksum(folder):
            return core.read_model(folder / "encoder.xml")

    import torch

    openvino = _import_openvino()
    log.info("Converting %s for this processor; this is done once.", encoder.weights.stem)
    example = torch.zeros(1, *encoder.image_shape, dtype=torch.uint8)
    module = encoder.load()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            traced = torch.jit.trace(module, example, check_trace=False)
            graph = openvino.convert_model(traced, example_input=example, input=[example.shape])
    except Exception as error:  # Its frontends raise types of their own, with no common base.
        raise RunError(f"OpenVINO cannot convert {encoder.weights}.") from error
    try:
        folder = cache_folder("compiled") / key
        for damaged in folder.glob("*"):
            damaged.unlink()
        with whole(folder) as draft:
            draft.mkdir()
            openvino.save_model(graph, draft / "encoder.xml", compress_to_fp16=False)
            (draft / "checksum").write_bytes(_graph_checksum(draft))
        # A saved graph rounds differently in the last bit, and every run should agree.
        return core.read_model(folder / "encoder.xml")
    except (OSError, RuntimeError):
        log.warning("The converted network could not be cached. Set MMRNET_CACHE to a folder.")
        return graph
