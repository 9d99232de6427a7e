"""Where the tumour is: found by a network, or outlined by a pathologist."""

from wsi_bridge.tumour.finder import Finder, load_finder
from wsi_bridge.tumour.outlines import Outlines, read_outlines

__all__ = ["Finder", "Outlines", "load_finder", "read_outlines"]
