"""The choices that the command line offers, apart from anything that is slow to import."""

from typing import Literal

__all__ = ["Kind", "StainName"]

Kind = Literal["classifier", "fcn", "deeplabv3"]
StainName = Literal["none", "macenko"]
