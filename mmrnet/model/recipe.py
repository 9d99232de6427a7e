"""The settings of a run: one validated, immutable value, read from YAML and saved with the model.

Defaults marked "paper" are those of "CT-based deep learning model for the prediction of DNA
mismatch repair deficient colorectal cancer: a diagnostic study".
"""

import logging
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from importlib.resources import files
from importlib.resources.abc import Traversable
from operator import not_
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from mmrnet.errors import RecipeError
from mmrnet.model.modality import DEFAULT_MODALITY, modality_named
from mmrnet.stats import Targets
from mmrnet.tables import SplitConfig

DEFAULT_RECIPE = "mmrnet"
_SOLVING_KEYS = ("head.penalty", "head.site_penalty", "head.augmented_copy", "head.quadratic_share")
_ANY_HEADS_KEYS = ("training.balance", "training.augment")

log = logging.getLogger(__name__)

KernelName = Literal["squared-exponential", "exponential", "matern-3/2", "matern-5/2"]


class Section(BaseModel):
    """A part of a recipe. Unknown keys are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class NetworkConfig(Section):
    """The encoder: any timm name. A frozen one is run once for each image, and never trained.

    `arguments` go to timm. `features="stages"` adds, to the network's own output, the mean and the
    spread of each channel of each stage, which describe texture. `"spreads"` omits the means.
    """

    name: str = "resnet101"  # paper
    arguments: dict[str, str] = {}
    pretrained: bool = True
    weights: Path | None = None
    frozen: bool = False
    precomputed: bool = Field(default=False, exclude_if=not_)  # The cases are features already.
    trainable_share: float = Field(default=1, gt=0, le=1)
    features: Literal["output", "stages", "spreads"] = "output"

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, arguments: object) -> object:
        return (
            {k: str(v) for k, v in arguments.items()} if isinstance(arguments, dict) else arguments
        )


class HeadConfig(Section):
    """How image features become a view's score.

    With a `penalty`, the head is a ridge logistic regression on each patient's mean features,
    which is solved exactly. A `site_penalty` then keeps it from using what tells the training
    sites apart, and `augmented_copy` adds each image to the mean again, after `training.augment`.
    With a `quadratic_share`, it is a least-squares ridge regression that also sees the squares.
    """

    pooling: Literal["mean", "weighted", "top-k", "attention"] = "mean"
    top_fraction: float = Field(default=0.25, gt=0, le=1)
    hidden: tuple[PositiveInt, ...] = ()
    dropout: float = Field(default=0, ge=0, lt=1)
    penalty: PositiveFloat | None = Field(default=None, exclude_if=not_)
    site_penalty: NonNegativeFloat = Field(default=0, exclude_if=not_)
    augmented_copy: bool = Field(default=False, exclude_if=not_)
    quadratic_share: float = Field(default=0, ge=0, lt=1, exclude_if=not_)

    @property
    def trains_on_bags(self) -> bool:
        return self.pooling in ("top-k", "attention")

    @property
    def is_quadratic(self) -> bool:
        return bool(self.penalty and self.quadratic_share)

    @property
    def is_modalitys_own(self) -> bool:
        return False

    @property
    def is_linear(self) -> bool:
        return self.pooling == "mean" and not self.hidden


class AugmentConfig(Section):
    """The largest random change of each kind. Shift, brightness and hue are shares of the range.

    `flip` is off for CT, where the side that a tumour is on is part of the evidence.
    """

    rotate_deg: float = Field(default=10, ge=0, le=180)
    shift: float = Field(default=0.05, ge=0, lt=1)
    zoom: float = Field(default=0.1, ge=0, lt=1)
    flip: bool = False
    brightness: float = Field(default=0.05, ge=0, lt=1)
    contrast: float = Field(default=0.1, ge=0, lt=1)
    saturation: float = Field(default=0, ge=0, lt=1)
    hue: float = Field(default=0, ge=0, le=0.5)
    stain: float = Field(default=0, ge=0, lt=1, exclude_if=not_)
    blur_px: float = Field(default=0, ge=0, le=5)


class TrainingConfig(Section):
    """The optimiser and what it is fed. A batch is made of bags, each from one patient.

    The classes, and with `balance_by` each class in each level of that column, weigh the same:
    through the loss, or through how often they are drawn.
    """

    epochs: PositiveInt = 100  # paper
    batch_size: int = Field(default=128, ge=2)  # paper
    optimizer: Literal["sgd", "adam", "adamw", "rmsprop", "muon"] = "sgd"  # paper
    learning_rate: PositiveFloat = 0.001  # paper
    schedule: Literal["cosine", "constant"] = "cosine"
    weight_decay: NonNegativeFloat = 0.005  # paper
    momentum: float = Field(default=0.9, ge=0, lt=1)
    balance: Literal["loss", "batches"] = "loss"
    balance_by: str | None = None
    images_per_patient: PositiveInt = 32
    images_per_bag: PositiveInt = 4
    images_per_pass: int | None = Field(default=None, ge=4)
    mixed_precision: bool = True
    augment: AugmentConfig = AugmentConfig()

    @property
    def bag_size(self) -> int:
        """The images in a bag, which is never larger than a batch."""
        return min(self.images_per_bag, self.batch_size)


class FusionConfig(Section):
    """How the views' scores are joined."""

    method: Literal["gp", "mean"] = "gp"  # paper
    kernel: KernelName = "squared-exponential"  # paper
    length_scale: PositiveFloat | Literal["learned"] = 1.0  # paper


class DecisionConfig(Targets, frozen=True):
    """Which rule makes the calls: Youden's single cut-off, or the double threshold."""

    rule: Literal["youden", "double"] = "youden"  # paper

    @property
    def targets(self) -> Targets:
        return Targets(**self.model_dump(exclude={"rule"}))


class Recipe(Section):
    """Everything that shapes a model. Each modality adds a section in a subclass."""

    modality: str = DEFAULT_MODALITY
    seed: int = Field(default=0, ge=0, lt=2**32)
    exclude_labels: tuple[str, ...] = ()
    clinical: tuple[str, ...] = Field(default=(), exclude_if=not_)
    network: NetworkConfig = NetworkConfig()
    head: HeadConfig = HeadConfig()
    training: TrainingConfig = TrainingConfig()
    split: SplitConfig = SplitConfig()
    fusion: FusionConfig = FusionConfig()
    decision: DecisionConfig = DecisionConfig()
    gate: bool = True
    precision: Literal["auto", "float32"] = "auto"

    @field_validator("clinical", mode="before")
    @classmethod
    def _one_or_many(cls, names: object) -> object:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @model_validator(mode="after")
    def _head_suits_the_rest(self) -> Self:
        head = self.head
        if head.penalty and not (self.network.frozen and head.is_linear):
            raise ValueError(
                "head.penalty needs a frozen network, mean pooling and no hidden layer. "
                "Otherwise set head.penalty=null"
            )
        if head.quadratic_share and head.site_penalty:
            raise ValueError("head.site_penalty needs head.quadratic_share=0")
        if self.head.trains_on_bags and self.training.images_per_bag < 2:
            raise ValueError(f"{self.head.pooling} pooling needs training.images_per_bag above 1")
        return self


def load_recipe(
    recipe: str | Path = DEFAULT_RECIPE, settings: Mapping[str, object] | None = None
) -> Recipe:
    """Read a built-in recipe or a YAML file, and apply `settings`, whose keys are dotted.

    A file may start from a built-in recipe with `extends: NAME`.

    Examples
    --------
    >>> load_recipe("mmrnet", {"training.epochs": 3}).training.epochs
    3
    """
    base, values = _read(recipe)
    for key, value in (settings or {}).items():
        *sections, name = key.split(".")
        change = {name: value}
        for section in reversed(sections):
            change = {section: change}
        values = _merged(values, change)
    parsed = parse_recipe(_merged(base, values))
    _warn_of_unused(parsed, list(_keys(values)))
    return parsed


def parse_recipe(values: Mapping[str, Any]) -> Recipe:
    """Validate plain data as the recipe of the modality that it names."""
    modality = modality_named(str(values.get("modality", Recipe().modality)))
    try:
        return modality.recipe_type.model_validate(values)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc']))} is not a recipe key"
            if fault["type"] == "extra_forbidden"
            else f"{'.'.join(map(str, fault['loc'][:3])) or 'recipe'}: {fault['msg']}"
            for fault in error.errors()
        ]
        raise RecipeError(
            f"{'; '.join(faults)}. The manual's Recipes page lists the keys."
        ) from None


def parse_yaml(text: str | bytes, *, name: str) -> Any:
    """Parse YAML, leaving values as text for the recipe to type: the site `007` is not 7."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise RecipeError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(null|~|)$"), [*"n~", ""])


def _warn_of_unused(recipe: Recipe, given: list[str]) -> None:
    """Name the user's settings that belong to the other way of fitting a head."""
    if recipe.head.penalty:
        unused = [
            key
            for key in given
            if key.startswith(("training.", "head.dropout")) and not key.startswith(_ANY_HEADS_KEYS)
        ]
        why = "this head is solved exactly. To train it in epochs, add --set head.penalty=null"
    else:
        unused = [key for key in given if key in _SOLVING_KEYS]
        why = (
            "this head is trained in epochs. To be solved exactly, it needs head.penalty, a frozen "
            "network, mean pooling and no hidden layer"
        )
    if unused:
        log.warning("Setting %s has no effect, because %s.", ", ".join(unused), why)


def _keys(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from (f"{name}.{key}" for key in _keys(value))
        elif value is not None:
            yield name


def _read(
    recipe: str | Path, *, built_in_only: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values that come from built-in recipes, and those from the user's own file."""
    built_in = _recipes_of("mmrnet")
    if str(recipe) not in built_in:
        for modality in entry_points(group="mmrnet.modalities"):
            built_in |= _recipes_of(modality.module.partition(".")[0])
    source = built_in.get(str(recipe)) or Path(recipe)
    if str(recipe) not in built_in and (built_in_only or not source.is_file()):
        raise RecipeError(
            f"No recipe {str(recipe)!r}. Built-in recipes: {', '.join(sorted(built_in))}."
        )
    values = parse_yaml(source.read_bytes(), name=str(recipe)) or {}
    if not isinstance(values, dict):
        raise RecipeError(f"{recipe} must hold keys and values, such as 'seed: 1'.")
    base = _read(str(values.pop("extends")), built_in_only=True)[0] if "extends" in values else {}
    return (_merged(base, values), {}) if str(recipe) in built_in else (base, values)


def _recipes_of(package: str) -> dict[str, Traversable]:
    folder = files(package) / "recipes"
    entries = folder.iterdir() if folder.is_dir() else ()
    return {one.name.removesuffix(".yaml"): one for one in entries if one.name.endswith(".yaml")}


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_sections else value
    return merged
