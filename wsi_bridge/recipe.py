"""The slide section of a recipe."""

from operator import not_
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mmrnet.model.recipe import HeadConfig, Recipe, Section

Stain = Literal["macenko", "none"]


class TumourConfig(Section):
    """Which tiles count as tumour. A slide's own outlines take precedence over the finder."""

    required: bool = False
    finder: Path | None = None
    min_score: float = Field(default=0.5, ge=0, lt=1)
    mask: bool = False


class ReadyCutConfig(Section):
    """How tiles that were extracted elsewhere were made, if known. Training fills in `used`."""

    mpp: PositiveFloat | None = None
    stain: Stain | None = None
    used: bool | None = None


class FeaturesConfig(Section):
    """Which feature files a model takes. Training fills in what the cohort's files record."""

    max_tiles: PositiveInt = 4096
    width: PositiveInt | None = None
    level: Literal["tile", "slide"] | None = None
    encoder: str | None = None
    tile_um: PositiveFloat | None = None
    sign: Literal["mixed", "non-negative"] | None = None


class SlideConfig(Section):
    """How a slide becomes tiles: `tile_px` pixels of `mpp` microns, resized to `image_px`."""

    mpp: float = Field(default=0.5, ge=0.05, le=20)
    tile_px: int = Field(default=448, ge=16, le=4096)
    image_px: int = Field(default=224, ge=32, le=1024)
    foreground: Literal["colour", "eosin"] = "colour"
    min_tissue_fraction: float = Field(default=0.5, ge=0, le=1)
    min_edge_fraction: float = Field(default=0.04, ge=0, le=1)
    stain: Stain = "macenko"
    max_tiles: PositiveInt = 256
    sampling: Literal["spread", "iterative"] = "spread"
    min_distance: PositiveFloat = 3
    tumour: TumourConfig = TumourConfig()
    ready_cut: ReadyCutConfig = ReadyCutConfig()
    features: FeaturesConfig = Field(default=FeaturesConfig(), exclude_if=FeaturesConfig().__eq__)

    @property
    def tile_um(self) -> float:
        """The side of a tile in microns."""
        return self.mpp * self.tile_px


class SlideHeadConfig(HeadConfig):
    """With an `architecture`, the head is one of the published networks in `wsi_bridge.mil`."""

    architecture: Literal["classic-mil", "clam", "toad", "kat"] | None = Field(
        default=None, exclude_if=not_
    )

    @property
    def is_modalitys_own(self) -> bool:
        return bool(self.architecture)


class SlideRecipe(Recipe):
    """A recipe for H&E slides."""

    modality: str = "slide"
    head: SlideHeadConfig = SlideHeadConfig()
    slide: SlideConfig = SlideConfig()

    @model_validator(mode="after")
    def _architecture_suits_the_rest(self) -> Self:
        head = self.head
        needs = {
            "network.frozen=true": self.network.frozen,
            "a width in head.hidden": head.hidden,
            "head.pooling=mean": head.pooling == "mean",
            "training.images_per_bag above 1": self.training.images_per_bag > 1,
        }
        if head.architecture and (unmet := [need for need in needs if not needs[need]]):
            raise ValueError(f"the head {head.architecture} needs {' and '.join(unmet)}")
        return self

    @field_validator("head")
    @classmethod
    def _penalty_gives_way(cls, head: HeadConfig, info: ValidationInfo) -> HeadConfig:
        """Let one setting, such as attention, turn a recipe's exact head into a trained one."""
        network = info.data.get("network")
        is_solvable = network and network.frozen and head.is_linear
        return head if is_solvable else head.model_copy(update={"penalty": None})
