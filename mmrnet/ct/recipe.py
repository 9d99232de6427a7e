"""The CT section of a recipe."""

from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from mmrnet.dicom import SelectionRules
from mmrnet.model.recipe import Recipe, Section


class CtConfig(Section):
    """Which series is read, and how it becomes images. The paper states none of these."""

    selection: SelectionRules = SelectionRules()
    roi: bool = False
    window_hu: tuple[float, float] = (-160, 240)
    image_px: int = Field(default=224, ge=32, le=1024)
    slices_per_axis: PositiveInt | Literal["all"] = 32

    @field_validator("window_hu")
    @classmethod
    def _rises(cls, window_hu: tuple[float, float]) -> tuple[float, float]:
        if window_hu[0] >= window_hu[1]:
            raise ValueError("give the lowest and the highest HU, such as [-160, 240]")
        return window_hu


class CtRecipe(Recipe):
    """A recipe for CT."""

    ct: CtConfig = CtConfig()
