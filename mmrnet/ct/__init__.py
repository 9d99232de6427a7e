"""CT: MONAI transforms from a study to three views, and the demo's phantoms."""

from typing import TYPE_CHECKING

from mmrnet.lazy import lazy_exports

if TYPE_CHECKING:
    from mmrnet.ct.recipe import CtConfig
    from mmrnet.ct.transforms import (
        CropToBody,
        CropToMask,
        LoadCT,
        LoadCTd,
        OrientLPS,
        Shrink,
        SliceViews,
        Window,
        preparation,
    )

__all__ = [
    "CropToBody",
    "CropToMask",
    "CtConfig",
    "LoadCT",
    "LoadCTd",
    "OrientLPS",
    "Shrink",
    "SliceViews",
    "Window",
    "preparation",
]

__getattr__ = lazy_exports(__name__, {"transforms": __all__, "recipe": ["CtConfig"]})
