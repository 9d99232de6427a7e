"""The stored form of a model: `model.json` and safetensors files, each under a checksum."""

import json
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, StringConstraints, ValidationError

from mmrnet.core.decision import Decision
from mmrnet.core.runtime import checksum
from mmrnet.errors import ModelError
from mmrnet.storage import digest, whole, write_json
from mmrnet.tables import Classes

__all__ = ["Manifest", "read_manifest", "weight_names", "write_model"]

FORMAT_VERSION = 1
MANIFEST = "model.json"
SHARED_ENCODER = "encoder.safetensors"

_WeightsName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*\.safetensors$")]


class Manifest(BaseModel, frozen=True, extra="forbid"):
    """All of a model but its weights. It holds no patient identifier and no path.

    `fingerprints` are hashes of the images that the model was made from, so that an evaluation
    can leave those out.
    """

    recipe: dict[str, Any]
    classes: Classes
    decision: Decision
    phantom: bool
    fingerprints: tuple[str, ...]
    checksums: dict[_WeightsName, str]

    @property
    def id(self) -> str:
        """A hash of the whole model, which is also the checksum of `model.json`."""
        return _id(self.model_dump(mode="json"))


def weight_names(view: str, fold: int, *, frozen: bool) -> tuple[str, str]:
    """Return the file names of one network's encoder and head. Frozen ones share an encoder."""
    encoder = SHARED_ENCODER if frozen else f"{view}-{fold + 1}.encoder.safetensors"
    return encoder, f"{view}-{fold + 1}.head.safetensors"


def write_model(manifest: Manifest, weights: Iterable[Path], folder: Path) -> None:
    """Make a model folder, with copies of the files `weights`."""
    with whole(folder) as draft:
        draft.mkdir()
        for file in weights:
            shutil.copyfile(file, draft / file.name)
        header = {"format_version": FORMAT_VERSION, "id": manifest.id}
        write_json({**header, **manifest.model_dump(mode="json")}, draft / MANIFEST)


def read_manifest(folder: Path) -> tuple[str, Manifest]:
    """Return a model's id and manifest, after checking every file of it."""

    def damaged(fault: str) -> ModelError:
        return ModelError(f"The model in {folder} is damaged: {fault}. Copy it again.")

    if not (folder / MANIFEST).is_file():
        found = f"{folder} has no {MANIFEST}" if folder.is_dir() else f"there is no folder {folder}"
        raise ModelError(f"No model: {found}. Give a RUN/model folder that 'mmrnet train' made.")
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        version, model_id = stored.pop("format_version"), stored.pop("id")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise damaged(f"{MANIFEST} cannot be read") from None
    if version != FORMAT_VERSION:
        raise ModelError(
            f"The model in {folder} has format version {version}, and this mmrnet reads version "
            f"{FORMAT_VERSION}. Upgrade mmrnet."
        )
    if _id(stored) != model_id:
        raise damaged(f"{MANIFEST} does not match its checksum")
    try:
        manifest = Manifest.model_validate(stored)
    except ValidationError:
        raise damaged(f"{MANIFEST} does not describe a model") from None

    for name in manifest.checksums:
        if not (folder / name).is_file():
            raise damaged(f"{name} is missing")
    with ThreadPoolExecutor() as pool:
        found_sums = pool.map(checksum, [folder / name for name in manifest.checksums])
        for (name, expected), actual in zip(manifest.checksums.items(), found_sums, strict=True):
            if actual != expected:
                raise damaged(f"{name} does not match its checksum")
    return model_id, manifest


def _id(content: dict[str, Any]) -> str:
    return digest(content)[:16]
