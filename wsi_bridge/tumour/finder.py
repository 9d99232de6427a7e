"""Running a tumour finder on tiles of any size and scale."""

import math
import threading
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from mmrnet.hardware import RuntimeName
from mmrnet.inference.runtime import Runtime, open_runtime
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.storage import checksum
from wsi_bridge.slide import resized
from wsi_bridge.tumour.card import read_card


class Finder:
    """A trained tumour finder. Several threads may call it at once.

    Attributes
    ----------
    mpp, tile_px
        The scale and size of the tiles that its network takes.
    stain
        The normalisation that the caller must give the tiles first: `none` or `macenko`.
    segments
        Whether it marks pixels, and not whole tiles.
    card
        Everything that its file says about it.
    """

    def __init__(self, path: Path, runtime: RuntimeName = "auto") -> None:
        self.path, self.card = path, read_card(path)
        self.mpp, self.tile_px, self.stain = self.card.mpp, self.card.tile_px, self.card.stain
        self.segments = self.card.kind != "classifier"
        self._runtime_name = runtime
        self._runtime: Runtime | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Path, RuntimeName]]:
        return Finder, (self.path, self._runtime_name)  # Another process opens its own runtime.

    def __call__(self, tiles: np.ndarray, mpp: float) -> np.ndarray:
        """Find tumour in uint8 tiles (n, height, width, 3), whose pixels are `mpp` µm wide.

        The tiles are brought to the finder's own scale. One that is then larger than `tile_px` is
        taken in several windows, and a smaller one is extended by reflection.

        Returns
        -------
        numpy.ndarray
            float32. From a classifier (n, 1, 1): the probability of tumour, averaged over the
            windows. From a segmenter (n, height, width): 1 where tumour is the likeliest class,
            and 0 elsewhere.
        """
        if tiles.dtype != np.uint8 or tiles.ndim != 4 or tiles.shape[3] != 3:
            raise ValueError(f"need uint8 tiles (n, h, w, 3), got {tiles.dtype} {tiles.shape}")
        if not 0 < mpp < math.inf:
            raise ValueError(f"mpp must be positive, got {mpp}")
        count, px, shape = len(tiles), self.tile_px, tiles.shape[1:3]
        if not count:
            return np.zeros((0, *(shape if self.segments else (1, 1))), np.float32)
        height, width = (max(1, round(side * mpp / self.mpp)) for side in shape)
        scaled = np.stack([resized(tile, width, height) for tile in tiles])
        if min(height, width) < px:
            more = (0, 0), (0, max(0, px - height)), (0, max(0, px - width)), (0, 0)
            scaled = np.pad(scaled, more, "symmetric")
        parts = windows(scaled.shape[1:3], px, cover=self.segments)
        if not self.segments:
            logits = np.stack([self._run(scaled[:, y, x]) for y, x in parts])
            tumour = softmax(logits, axis=2)[..., self.card.is_tumour].sum(axis=2)
            return tumour.mean(axis=0).clip(0, 1).reshape(count, 1, 1)
        margin = np.zeros(scaled.shape[:3], np.float32)
        for y, x in parts:
            margin[:, y, x] += self._run(scaled[:, y, x]).reshape(count, px, px)
        masks = [resized(each[:height, :width], shape[1], shape[0]) > 0 for each in margin]
        return np.array(masks, np.float32)

    def _run(self, images: np.ndarray) -> np.ndarray:
        with self._lock:  # A runtime uses every core, and holds one queue.
            if self._runtime is None:
                shape = (self.tile_px, self.tile_px, 3)
                saved = _SavedFinder(
                    weights=self.path, checksum=checksum(self.path), image_shape=shape
                )
                self._runtime = open_runtime(saved, self._runtime_name)
            return self._runtime(np.ascontiguousarray(images))


class _SavedFinder(SavedEncoder):
    def load(self) -> Any:
        from wsi_bridge.tumour.network import load_scorer

        return load_scorer(self.weights)


def load_finder(path: Path | str, *, runtime: RuntimeName = "auto") -> Finder:
    """Open a file that `train_tumour` or `import_tumour` wrote, or raise `ModelError`."""
    return Finder(Path(path), runtime)


def windows(shape_yx: tuple[int, ...], px: int, *, cover: bool) -> list[tuple[slice, slice]]:
    """Spread square windows over an image: over all of it, or without `cover` over most.

    Examples
    --------
    >>> [columns.start for _, columns in windows((10, 23), 10, cover=True)]
    [0, 6, 13]
    """

    def along(length: int) -> list[slice]:
        count, room = (math.ceil if cover else round)(length / px), length - px
        starts = [room // 2] if count == 1 else [room * n // (count - 1) for n in range(count)]
        return [slice(start, start + px) for start in starts]

    return list(product(along(shape_yx[0]), along(shape_yx[1])))
