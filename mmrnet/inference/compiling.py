"""Compiling a network with OpenVINO for this processor, and the cache of compiled networks.

A network that is in the cache loads without torch, whose import takes seconds.
"""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from isal.isal_zlib import crc32

from mmrnet.errors import RunError
from mmrnet.hardware import cpu_count, processor_features
from mmrnet.storage import atomic_write, cache_folder, digest

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)

KEPT_NETWORKS = 48  # The least recently used go first.
_CHECK_BYTES = 4


class CompiledNetwork:
    """A torch module that takes one uint8 array, as OpenVINO runs it.

    `identity` must cover all that `build` makes. A side of -1 in `shape` may have any length, and
    has `example_side` while the module is traced. `streams` inputs can run at once.
    """

    def __init__(
        self,
        name: str,
        identity: object,
        build: Callable[[], "nn.Module"],
        shape: Sequence[int],
        *,
        example_side: int = 1,
        precision: str = "f32",
        streams: int = 1,
    ) -> None:
        openvino = import_openvino()
        core = openvino.Core()
        settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "NUM_STREAMS": str(streams),
            "INFERENCE_NUM_THREADS": cpu_count(),
            "ENABLE_CPU_PINNING": False,
        }
        processor = [core.get_property("CPU", "FULL_DEVICE_NAME"), sorted(processor_features())]
        versions = [version(one) for one in ("mmrnet", "torch", "timm", "openvino")]
        key = digest([identity, shape, precision, versions, processor])
        # The network reads its weights from this memory for as long as it lives.
        self._blob = _read_cache(key)
        if self._blob is None:
            log.info("Compiling %s for this processor.", name)
            graph = _graph(name, build(), shape, example_side)
            exported = core.compile_model(graph, "CPU", settings).export_model().getbuffer()
            self._blob = np.frombuffer(exported, np.uint8)
            _write_cache(key, self._blob)
        blob = openvino.Tensor(self._blob, shared_memory=True)
        self.model = core.import_model(blob, "CPU", settings)


def import_openvino() -> Any:
    """Return the package, or raise `RunError`."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # It reports usage unless told so first.
    try:
        import openvino
    except ImportError as error:
        raise RunError(f"OpenVINO cannot be imported ({error}).") from error
    return openvino


def _graph(name: str, module: "nn.Module", shape: Sequence[int], example_side: int) -> Any:
    import torch

    example = torch.zeros([side if side > 0 else example_side for side in shape], dtype=torch.uint8)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            traced = torch.jit.trace(module, example, check_trace=False)
            return import_openvino().convert_model(traced, example_input=example, input=[[*shape]])
    except Exception as error:  # Its frontends raise types of their own, with no common base.
        raise RunError(f"OpenVINO cannot convert {name}.") from error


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
