"""What is installed, and what this machine would run a model on."""

import os
import platform
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from mmrnet.errors import MmrnetError
from mmrnet.gpus import gpu_faults, usable_gpus
from mmrnet.hardware import cpu_count, memory_bytes
from mmrnet.inference.runtime import exact_runtime, faster_runtimes
from mmrnet.model.folder import is_fused
from mmrnet.storage import cache_folder
from mmrnet.workflows.multimodal_model import load_fused
from mmrnet.workflows.prediction import load_model

_LIBRARIES = ("torch", "timm", "monai", "openvino", "pydicom", "imagecodecs", "openslide-bin")
_DECODERS = {"JPEG": "JPEG8", "JPEG-LS": "JPEGLS", "JPEG 2000, HTJ2K": "JPEG2K", "RLE": "PACKBITS"}
_EXTRAS = {"nrrd": ("simpleitk", "MHA files"), "cluster": ("distributed", "--scheduler")}


@dataclass(frozen=True)
class InstallationCheck:
    """`sections` hold the findings under their headings. With no `faults`, mmrnet can work."""

    sections: dict[str, dict[str, str]]
    faults: list[str]


def doctor(model: str | os.PathLike[str] | None = None) -> InstallationCheck:
    """Check the installation and, if one is given, a model: its files, and that it runs here."""
    needed = [re.split(r"[^\w.-]", one)[0] for one in requires("mmrnet") or () if ";" not in one]
    faults = [f"{name} is not installed." for name in needed if not _version(name)]
    versions = {name: _version(name) or "absent" for name in ("mmrnet", *_LIBRARIES)}
    sections = {"Versions": {"Python": platform.python_version(), **versions}}
    parts = {"Extras": _extras(), "Decoders": _decoders(), "Machine": _machine(), "Cache": _cache()}
    for heading, findings in (parts | ({"Model": _model(model)} if model else {})).items():
        sections[heading] = {}
        try:
            sections[heading].update(findings)
        except (MmrnetError, ImportError, OSError) as error:
            faults.append(str(error))
    return InstallationCheck(sections, faults)


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _extras() -> Iterator[tuple[str, str]]:
    for extra, (package, purpose) in _EXTRAS.items():
        yield extra, f"{'installed' if _version(package) else 'not installed'}; for {purpose}"


def _decoders() -> Iterator[tuple[str, str]]:
    import imagecodecs
    import openslide

    for name, codec in _DECODERS.items():
        if not getattr(imagecodecs, codec).available:
            raise ImportError(f"This build of imagecodecs cannot decode {name}.")
        yield name, "yes"
    yield "Slides", f"OpenSlide {openslide.__library_version__}, and tifffile"


def _machine() -> Iterator[tuple[str, str]]:
    import torch

    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    to_use = f"{cpu_count()} core(s) and {memory_bytes() / 1e9:.0f} GB to use"
    yield "Processor", f"{processor}; {to_use}"
    gpus = [f"{gpu.name}, with {gpu.free_gb:.0f} GB free." for gpu in usable_gpus()]
    yield "GPU", " ".join([*gpus, *gpu_faults()]) or "none"
    yield "Runtimes", ", ".join([*faster_runtimes(), exact_runtime()])


def _cache() -> Iterator[tuple[str, str]]:
    try:
        folder = cache_folder("compiled")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"The cache cannot be used ({error.strerror}). Set MMRNET_CACHE to a folder of yours."
        ) from None
    size = sum(file.stat().st_size for file in folder.parent.glob("*/*"))
    yield "Folder", f"{folder.parent} ({size / 1e9:.1f} GB)"


def _model(folder: str | os.PathLike[str]) -> Iterator[tuple[str, str]]:
    models = load_fused(folder).members.values() if is_fused(Path(folder)) else [load_model(folder)]
    for model in models:
        kind, classes = model.recipe.modality, model.manifest.classes
        target = f"{classes.target} {classes.positive} against {classes.negative}".strip()
        yield kind, f"{model.id}: {model.recipe.network.name}, {target}; its checksums match"
        yield from ((f"{kind} warning {n}", text) for n, text in enumerate(model.warnings, 1))
        yield from ((f"{kind} {name}", str(one)) for name, one in model.manifest.precisions.items())
        yield f"{kind} precision in use", model.start()
