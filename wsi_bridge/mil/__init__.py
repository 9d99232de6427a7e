"""The multiple-instance learning (MIL) networks that the endometrial paper compares itself with."""

from wsi_bridge.mil.attention import Clam, Toad
from wsi_bridge.mil.kat import Kat
from wsi_bridge.mil.recurrent import ClassicMil

ARCHITECTURES = {"classic-mil": ClassicMil, "clam": Clam, "toad": Toad, "kat": Kat}

__all__ = ["ARCHITECTURES"]
