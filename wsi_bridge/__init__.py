"""H&E slides as a second modality of mmrnet. It registers itself through entry points."""

from typing import TYPE_CHECKING

from mmrnet.lazy import lazy_exports

if TYPE_CHECKING:
    from wsi_bridge.slide import open_slide
    from wsi_bridge.tumour import load_finder, read_outlines
    from wsi_bridge.tumour.importing import import_tumour
    from wsi_bridge.tumour.training import train_tumour

__all__ = ["import_tumour", "load_finder", "open_slide", "read_outlines", "train_tumour"]

__getattr__ = lazy_exports(
    __name__,
    {
        "slide": ["open_slide"],
        "tumour": ["load_finder", "read_outlines"],
        "tumour.importing": ["import_tumour"],
        "tumour.training": ["train_tumour"],
    },
)
