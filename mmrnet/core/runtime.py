"""Running a saved encoder: OpenVINO on a CPU, torch on CUDA and as the reference."""

import hashlib
import logging
import os
import platform
import warnings
from collections.abc import Collection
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

__all__ = [
    "Runtime",
    "SavedEncoder",
    "checksum",
    "exact_runtime",
    "faster_runtimes",
    "open_runtime",
]

log = logging.getLogger(__name__)


def checksum(file: Path) -> str:
    """Return a file's SHA-256."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True, kw_only=True)
class SavedEncoder:
    """An encoder's weights on disk, their checksum, and the images that it takes.

    `int8` is the file of its 8-bit form, if it has one, and the checksum then covers that too.
    """

    weights: Path
    checksum: str
    image_shape: tuple[int, int, int]
    int8: Path | None = None

    def load(self) -> "Encoder":
        from mmrnet.core.encoder import load_encoder

        return load_encoder(self.weights)


class Runtime(Protocol):
    """Turns uint8 images (n, height, width, channels) into float32 features (n, features)."""

    description: str

    def __call__(self, images: np.ndarray) -> np.ndarray: ...


def faster_runtimes() -> list[RuntimeName]:
    """Return the runtimes below float32 that this machine computes natively, fastest first."""
    import torch

    able = torch.cpu.get_capabilities()
    has: dict[RuntimeName, bool] = {
        "cuda-float16": torch.cuda.is_available(),
        # Without VNNI, sums of 8-bit products saturate, unlike those that were checked.
        "openvino-int8": bool(able.get("avx512_vnni") or able.get("avx_vnni")),
        "openvino-bfloat16": bool(able.get("avx512_bf16")),
    }
    return [name for name in has if has[name]]


def exact_runtime() -> RuntimeName:
    """Return this machine's fastest runtime in float32."""
    import torch

    if torch.cuda.is_available():
        return "cuda-float32"
    return "openvino-float32" if platform.machine().lower() in ("x86_64", "amd64") else "torch"


def open_runtime(
    encoder: SavedEncoder, name: RuntimeName = "auto", approved: Collection[str] = ()
) -> Runtime:
    """Make an encoder ready to run.

    A runtime below float32 must be among those `approved` for the model and native to the machine.
    `auto` takes the fastest that is, and otherwise float32.
    """
    if name not in get_args(RuntimeName):
        raise ValueError(f"runtime must be one of {get_args(RuntimeName)}, got {name!r}")
    exact = exact_runtime()
    usable = [one for one in faster_runtimes() if one in approved]
    if name == "auto":
        same_device = [one for one in usable if one.partition("-")[0] == exact.partition("-")[0]]
        try:
            return open_runtime(encoder, [*same_device, exact][0], approved)
        except RunError as error:
            log.warning("%s Using torch, which is slower.", error)
            name = "torch"
    if name not in (*usable, exact, "openvino-float32", "torch"):
        raise RunError(
            f"This machine lacks {name}, or the model has not passed its check in it. "
            "Leave the runtime on 'auto'."
        )
    return _OpenVino(encoder, name) if name.startswith("openvino") else _Torch(encoder, name)


class _Torch:
    def __init__(self, encoder: SavedEncoder, name: RuntimeName) -> None:
        import torch

        self.description: str = name
        self.device, self.half = "cpu" if name == "torch" else "cuda", name == "cuda-float16"
        self.module = encoder.load().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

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
    def __init__(self, encoder: SavedEncoder, name: RuntimeName) -> None:
        openvino = _import_openvino()
        core, bfloat16 = openvino.Core(), name == "openvino-bfloat16"
        self.description: str = name
        # One image to a core at a time: no core waits for another, and activations stay in cache.
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
            "NUM_STREAMS": str(cpu_count()),
            "INFERENCE_NUM_THREADS": cpu_count(),
            "ENABLE_CPU_PINNING": False,
        }
        graph = _graph(core, encoder, encoder.int8 if name == "openvino-int8" else None)
        self.compiled = core.compile_model(graph, "CPU", settings)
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


def _graph(core: Any, encoder: SavedEncoder, int8: Path | None) -> Any:
    """Return the encoder as an OpenVINO graph, from the cache if it is there."""
    key = digest([encoder.checksum, bool(int8), encoder.image_shape, version("openvino")])
    with suppress(OSError, RuntimeError):  # Absent, damaged or out of reach: converted below.
        folder = cache_folder("compiled") / key
        if (folder / "checksum").read_bytes() == _graph_checksum(folder):
            return core.read_model(folder / "encoder.xml")

    import torch

    openvino = _import_openvino()
    log.info("Converting %s for this processor; this is done once.", encoder.weights.stem)
    example = torch.zeros(1, *encoder.image_shape, dtype=torch.uint8)
    module = encoder.load()
    if int8:
        from safetensors.torch import load_file

        from mmrnet.core.quantise import quantised

        module = quantised(module, load_file(int8))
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
