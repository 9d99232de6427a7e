"""The CT section of a recipe."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from mmrnet.dicom import SelectionRules
from mmrnet.model.recipe import Recipe, Section

LOCATOR_FILES = ("locator-1.safetensors", "locator-2.safetensors")


class TumourConfig(Section):
    """How the tumour is found and read. Training fills in `diameter_mm` and `threshold`.

    `diameter_mm` is that of the usual tumour, which sets every other scale. `threshold` is the
    mean logit from which the locator reports a tumour.
    """

    locate: bool = True
    locator_steps: PositiveInt = 3000
    threshold: float | None = Field(default=None, gt=0)
    diameter_mm: float | None = Field(default=None, ge=2, le=200)
    field_mm: float | None = Field(default=None, ge=10, le=400)
    turn: bool = False
    radiomics: bool = False
    phases: tuple[Literal["unenhanced", "arterial", "portal venous", "delayed"], ...] = ()

    @field_validator("phases", mode="before")
    @classmethod
    def _one_or_many(cls, phases: object) -> object:
        return (phases,) if isinstance(phases, str) else phases


class CtConfig(Section):
    """Which series is read, and how it becomes images. The paper states none of these."""

    selection: SelectionRules = SelectionRules()
    roi: bool = False
    focus: Literal["body", "tumour"] = Field(default="body", exclude_if=lambda one: one == "body")
    tumour: TumourConfig = Field(
        default=TumourConfig(), exclude_if=lambda one: one == TumourConfig()
    )
    window_hu: tuple[float, float] = (-160, 240)
    image_px: int = Field(default=224, ge=32, le=1024)
    slices_per_axis: PositiveInt | Literal["all"] = 32

    @field_validator("window_hu")
    @classmethod
    def _rises(cls, window_hu: tuple[float, float]) -> tuple[float, float]:
        if window_hu[0] >= window_hu[1]:
            raise ValueError("give the lowest and the highest HU, such as [-160, 240]")
        return window_hu

    @model_validator(mode="after")
    def _one_focus(self) -> Self:
        if self.focus == "body" and self.tumour != TumourConfig():
            raise ValueError("the keys of ct.tumour need ct.focus=tumour")
        if self.focus == "tumour" and self.roi:
            raise ValueError("ct.focus=tumour uses masks in its own way, so leave out ct.roi")
        phases = [self.selection.phase, *self.tumour.phases]
        if len(set(phases)) < len(phases):
            raise ValueError("ct.tumour.phases lists, once each, the phases beside the main one")
        return self


class CtRecipe(Recipe):
    """A recipe for CT."""

    ct: CtConfig = CtConfig()
