"""An encoder's files, which every runtime loads."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmrnet.model.encoder import Encoder


@dataclass(frozen=True, kw_only=True)
class SavedEncoder:
    """An encoder's weights on disk, their checksum, and the images that it takes.

    `int8` is the file of its quantised weights, if there is one. The checksum then covers it too.
    """

    weights: Path
    checksum: str
    image_shape: tuple[int, int, int]
    int8: Path | None = None

    def load(self) -> "Encoder":
        from mmrnet.model.encoder import load_encoder

        return load_encoder(self.weights)

    def load_int8(self) -> "Encoder":
        from safetensors.torch import load_file

        from mmrnet.inference.quantisation import quantised

        return quantised(self.load(), load_file(self.int8)) if self.int8 else self.load()
