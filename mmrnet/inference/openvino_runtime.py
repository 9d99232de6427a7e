"""An encoder compiled by OpenVINO for this processor, and the cache of compiled networks."""

import logging
import os
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from mmrnet.errors import RunError
from mmrnet.hardware import RuntimeName, cpu_count
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.storage import atomic_write, cache_folder, digest

log = logging.getLogger(__name__)

KEPT_NETWORKS = 48  # The least recently used go first.
_CHECK_BYTES = 4
# The values of ONEDNN_MAX_CPU_ISA, from the oldest instruction set to the newest.
_ISAS = "SSE41 AVX AVX2 AVX512_CORE AVX2_VNNI AVX512_CORE_VNNI AVX512_CORE_BF16".split()  # noqa: SIM905
_REQUIRED_ISA = {
    "avx_vnni": "AVX2_VNNI",
    "avx512_vnni": "AVX512_CORE_VNNI",
    "avx512_bf16": "AVX512_CORE_BF16",
}


class OpenVinoRuntime:
    """A `Runtime`. Each core takes one image at a time, so that none waits for another."""

    def __init__(self, encoder: SavedEncoder, name: RuntimeName) -> None:
        self.name, openvino = name, _import_openvino()
        core = openvino.Core()
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if name == "openvino-bfloat16" else "f32",
            "NUM_STREAMS": str(cpu_count()),
            "INFERENCE_NUM_THREADS": cpu_count(),
            "ENABLE_CPU_PINNING": False,
        }
        processor = [core.get_property("CPU", "FULL_DEVICE_NAME"), processor_features()]
        versions = [version(one) for one in ("mmrnet", "torch", "timm", "openvino")]
        key = digest([encoder.checksum, encoder.image_shape, name, versions, processor])
        # The network reads its weights from this memory for as long as it lives.
        self._blob = _read_cache(key)
        if self._blob is None:
            graph = _graph(encoder, encoder.int8 if name == "openvino-int8" else None)
            exported = core.compile_model(graph, "CPU", settings).export_model().getbuffer()
            self._blob = np.frombuffer(exported, np.uint8)
            _write_cache(key, self._blob)
        blob = openvino.Tensor(self._blob, shared_memory=True)
        self._network = core.import_model(blob, "CPU", settings)
        self._queue = openvino.AsyncInferQueue(self._network)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        features = np.empty((len(images), self._network.output(0).shape[1]), np.float32)

        def keep(request: Any, index: int) -> None:
            features[index] = request.get_output_tensor(0).data[0]

        self._queue.set_callback(keep)
        try:
            for index, image in enumerate(images):
                self._queue.start_async(image[None], index)
        finally:
            self._queue.wait_all()
        return features


def processor_features() -> dict[str, Any]:
    """Return the processor's features, without those that ONEDNN_MAX_CPU_ISA turns off."""
    import torch

    features = dict(torch.cpu.get_capabilities())
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    for feature, required in _REQUIRED_ISA.items():
        if cap.upper() in _ISAS[: _ISAS.index(required)]:
            features[feature] = False
    return features | {"cap": cap}


def _import_openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # It reports usage unless told so first.
    try:
        import openvino
    except ImportError as error:
        raise RunError(f"OpenVINO cannot be imported ({error}).") from error
    return openvino


def _graph(encoder: SavedEncoder, int8: Path | None) -> Any:
    import torch

    log.info("Compiling %s for this processor.", encoder.weights.stem)
    example = torch.zeros(1, *encoder.image_shape, dtype=torch.uint8)
    module = encoder.load()
    if int8:
        from safetensors.torch import load_file

        from mmrnet.inference.quantisation import quantised

        module = quantised(module, load_file(int8))
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            traced = torch.jit.trace(module, example, check_trace=False)
            convert = _import_openvino().convert_model
            return convert(traced, example_input=example, input=[example.shape])
    except Exception as error:  # Its frontends raise types of their own, with no common base.
        raise RunError(f"OpenVINO cannot convert {encoder.weights}.") from error


def _crc(blob: np.ndarray) -> bytes:
    return crc32(blob.data).to_bytes(_CHECK_BYTES)


def _read_cache(key: str) -> np.ndarray | None:
    """Return a compiled network from the cache, unless it is absent, damaged or out of reach."""
    with suppress(OSError):
        file = cache_folder("compiled") / f"{key}.blob"
        blob, check = np.split(np.fromfile(file, np.uint8), [-_CHECK_BYTES])
        if len(blob) and _crc(blob) == check.tobytes():
            with suppress(OSError):  # The cache may be read-only.
                file.touch()
            return blob
    return None


def _write_cache(key: str, blob: np.ndarray) -> None:
    try:
        folder = cache_folder("compiled")
        with atomic_write(folder / f"{key}.blob") as draft, draft.open("wb") as file:
            file.writelines([blob.data, _crc(blob)])
    except OSError:
        log.warning("The compiled network could not be cached. Set MMRNET_CACHE to a folder.")
        return
    with suppress(OSError):  # Another process may be doing the same.
        by_age = sorted(folder.glob("[!.]*.blob"), key=lambda file: file.stat().st_mtime)
        for unused in by_age[:-KEPT_NETWORKS]:
            unused.unlink()
