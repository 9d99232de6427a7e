"""The stored form of a model: `model.json` and safetensors files, each under a checksum."""

import json
import shutil
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, StringConstraints, ValidationError

from mmrnet.errors import ModelError
from mmrnet.model.cases import Mark
from mmrnet.model.clinical import Fact
from mmrnet.model.decision import Decision
from mmrnet.model.domain_gate import Gate
from mmrnet.model.duplicates import StudySignature
from mmrnet.model.linear import LinearModel
from mmrnet.model.variants import Variant, choose_variant
from mmrnet.storage import atomic_write, checksum, digest, write_json
from mmrnet.tables import Classes

FORMAT_VERSION = 2
# What format 1 did not record. Only one release wrote it.
_FORMAT_1_MADE_BY = "0.1.0"
_FORMAT_1_PREPROCESSING = {"ct": 3, "slide": 4}
_FORMAT_1_MEASURES = {
    "the length scanned": "scan_length_mm",
    "the body's diameter": "body_diameter_mm",
    "the share of the length that lies below the lungs": "below_lungs_percent",
    "the share of bone": "bone_percent",
    "soft tissue": "soft_tissue_hu",
    "the lead of green in the light absorbed": "green_excess_percent",
}
# New patients may move further than any of the few who were checked.
_MARGIN_IN_SHIFTS, _LEAST_MARGIN = 2.5, 0.005
MANIFEST = "model.json"
FUSED = "fused.json"
SHARED_ENCODER = "encoder.safetensors"

_Content = TypeVar("_Content", bound=BaseModel)
_WeightsName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*\.safetensors$")]


class PrecisionCheck(BaseModel, frozen=True, extra="forbid"):
    """How far a faster runtime moved held-out patients' results from float32.

    `probability_shift` is the largest change. `logit_shift` is the root mean square change of the
    worst view's logit, as a share of its spread between patients. `float32_share` is the most of
    the arithmetic that an 8-bit form leaves in float32.
    """

    passed: bool
    patients: int
    probability_shift: float
    logit_shift: float
    calls_changed: int
    float32_share: float = 0

    @property
    def margin(self) -> float:
        """A probability within this of a cut-off is computed again in float32."""
        return max(_LEAST_MARGIN, _MARGIN_IN_SHIFTS * self.probability_shift)

    def __str__(self) -> str:
        wide = f" with up to {self.float32_share:.0%} of it in float32" * (self.float32_share > 0)
        return (
            f"{'allowed' if self.passed else 'not allowed'}{wide}; on {self.patients} held-out "
            f"patient(s), probabilities moved by up to {self.probability_shift:.3f} (limit 0.02), "
            f"logits by {self.logit_shift:.3f} of their spread (limit 0.1), and "
            f"{self.calls_changed} call(s) would have changed"
            + f", so a result within {self.margin:.3f} of a cut-off is made in float32"
            * self.passed
        )


class Manifest(BaseModel, frozen=True, extra="forbid"):
    """All of a model but its weights. It holds no patient identifier and no path.

    `fingerprints` and `signatures` are hashes of the images and studies that the model was made
    from, so that an evaluation can leave those out. `acquisition` counts how they were acquired.
    `held_out_quantiles` sum up the held-out patients' probabilities in steps of 5%, to show drift.
    `linear_models` has each fold's model of each view that is a row of numbers. Where there are
    `variants`, `decision` is that of the first.
    """

    mmrnet_version: str
    preprocessing_version: int
    recipe: dict[str, Any]
    classes: Classes
    decision: Decision
    variants: tuple[Variant, ...] = ()
    linear_models: dict[str, tuple[LinearModel, ...]] = {}
    clinical: tuple[Fact, ...] = ()
    gate: Gate
    recalibration: str = ""
    precisions: dict[str, PrecisionCheck] = {}
    phantom: bool
    patients: int
    fingerprints: tuple[str, ...]
    signatures: tuple[StudySignature, ...] = ()
    acquisition: dict[str, dict[str, int]] = {}
    held_out_quantiles: tuple[float, ...] = ()
    checksums: dict[_WeightsName, str]

    @property
    def id(self) -> str:
        """A hash of the whole model, which is also the checksum of `model.json`."""
        return content_hash(self)

    def variant_for(self, mark: Mark | None, views: Collection[str]) -> Variant | None:
        """Return the decision that was validated for a case with this mark and these views."""
        if self.variants:
            return choose_variant(self.variants, mark, views)
        return Variant(mark=mark, views=tuple(views), patients=0, decision=self.decision)


def weight_names(view: str, fold: int, *, frozen: bool) -> tuple[str, str]:
    """Return the file names of one network's encoder and head. Frozen ones share an encoder."""
    encoder = SHARED_ENCODER if frozen else f"{view}-{fold + 1}.encoder.safetensors"
    return encoder, f"{view}-{fold + 1}.head.safetensors"


def int8_name(encoder: str) -> str:
    """Return the file name of an encoder's 8-bit form."""
    return encoder.replace(".safetensors", ".int8.safetensors")


def write_model(manifest: Manifest, weights: Iterable[Path], folder: Path) -> None:
    """Make a model folder, with copies of the files `weights`."""
    with atomic_write(folder) as draft:
        draft.mkdir()
        for file in weights:
            shutil.copyfile(file, draft / file.name)
        write_with_checksum(manifest, draft / MANIFEST)


def is_fused(folder: Path) -> bool:
    """Tell whether a folder, or the model in a run folder, is one that `fuse` made."""
    return any((place / FUSED).is_file() for place in (folder, folder / "model"))


def model_folder(path: Path) -> Path:
    """Return the model of a run's folder, or else the path itself."""
    return path / "model" if (path / "model" / MANIFEST).is_file() else path


def read_manifest(folder: Path) -> tuple[str, Manifest]:
    """Return a model's id and manifest, after checking every file of it."""
    if is_fused(folder):
        raise ModelError(
            f"{folder} is a fused model, which serves 'mmrnet predict' and load_fused. Here, give "
            "one of the members inside it."
        )
    model_id, manifest = read_with_checksum(folder / MANIFEST, Manifest)
    for name in manifest.checksums:
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
    with ThreadPoolExecutor() as pool:
        found_sums = pool.map(checksum, [folder / name for name in manifest.checksums])
        for (name, expected), actual in zip(manifest.checksums.items(), found_sums, strict=True):
            if actual != expected:
                raise _damaged(folder, f"{name} does not match its checksum")
    return model_id, manifest


def content_hash(content: BaseModel) -> str:
    """Return the hash that serves as the id and the checksum of some content."""
    return _id(content.model_dump(mode="json"))


def write_with_checksum(content: BaseModel, file: Path) -> None:
    """Write content as JSON, with the format version and its checksum."""
    header = {"format_version": FORMAT_VERSION, "id": content_hash(content)}
    write_json({**header, **content.model_dump(mode="json")}, file)


def read_with_checksum(file: Path, kind: type[_Content]) -> tuple[str, _Content]:
    """Return the id and the content of what `write_with_checksum` wrote, or raise `ModelError`."""
    folder = file.parent
    if not file.is_file():
        found = (
            f"{folder} has no {file.name}" if folder.is_dir() else f"there is no folder {folder}"
        )
        raise ModelError(f"No model: {found}. Give a RUN/model folder that 'mmrnet train' made.")
    try:
        stored = json.loads(file.read_bytes())
        version, model_id = stored.pop("format_version"), stored.pop("id")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise _damaged(folder, f"{file.name} cannot be read") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ModelError(
            f"The model in {folder} has format version {version}, and this mmrnet reads up to "
            f"version {FORMAT_VERSION}. Upgrade mmrnet."
        )
    if _id(stored) != model_id:
        raise _damaged(folder, f"{file.name} does not match its checksum")
    if version == 1 and kind is Manifest:
        preprocessing = _FORMAT_1_PREPROCESSING.get(stored["recipe"]["modality"])
        stored |= {"mmrnet_version": _FORMAT_1_MADE_BY, "preprocessing_version": preprocessing}
    if kind is Manifest:
        ranges = stored["gate"]["ranges"]
        stored["gate"]["ranges"] = {_FORMAT_1_MEASURES.get(n, n): ranges[n] for n in ranges}
    try:
        return model_id, kind.model_validate(stored)
    except ValidationError:
        raise _damaged(folder, f"{file.name} does not describe a model") from None


def _damaged(folder: Path, fault: str) -> ModelError:
    return ModelError(f"The model in {folder} is damaged: {fault}. Copy it again.")


def _id(content: dict[str, Any]) -> str:
    return digest(content)[:16]
