"""A finder's tiles and targets, kept on disk, split by slide and served in batches."""

import json
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import StratifiedGroupKFold

from mmrnet.codes import Reason
from mmrnet.errors import ImageError
from mmrnet.progress import Progress
from mmrnet.storage import atomic_write, write_json
from wsi_bridge.tissue import map_tissue
from wsi_bridge.tumour.datasets import Dataset, LabelledTiles, extract_tiles

# The classes of "Deep learning to assess microsatellite instability directly from
# histopathological whole slide images in endometrial cancer".
PIXEL_CLASSES = ("background", "tissue", "tumour")
TILE_CLASSES = ("other", "tumour")
PARTS = 5


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Tiles (n, px, px, 3) and targets (n,) or (n, px, px), which are indices into `classes`.

    `slides` has each tile's slide or, unless `slides_known`, for some tiles only their image.
    `strata` has a class for each tile: for a segmenter, the highest that it shows.
    """

    folder: Path
    px: int
    segments: bool
    classes: tuple[str, ...]
    tumour: tuple[str, ...]
    slides: list[str]
    strata: list[int]
    slides_known: bool
    phantom: bool

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tiles and the targets of some rows."""
        shape = (len(self.slides), self.px, self.px)
        tiles = np.memmap(self.folder / "tiles", np.uint8, "r", shape=(*shape, 3))
        targets = np.memmap(
            self.folder / "targets", np.uint8, "r", shape=shape if self.segments else shape[:1]
        )
        return np.array(tiles[rows]), np.array(targets[rows])

    def is_tumour(self, targets: np.ndarray) -> np.ndarray:
        """Tell which targets count as tumour."""
        return np.isin(self.classes, self.tumour)[targets]

    def split(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows to fit and to hold out: about a fifth, in whole slides."""
        strata = np.array(self.strata)
        parts = min(PARTS, len(set(self.slides)), np.bincount(strata).max())
        needed = {True} if self.segments else {True, False}
        if parts > 1:
            folds = StratifiedGroupKFold(parts, shuffle=True, random_state=seed)
            with warnings.catch_warnings(action="ignore"):  # It warns when a class is small.
                for sides in folds.split(strata, strata, self.slides):
                    if all(needed <= set(self.is_tumour(strata[rows])) for rows in sides):
                        return sides
        raise ImageError(
            "Nothing can be held out: tumour and other tissue must each come from at least two "
            "slides. Add more.",
            Reason.ANNOTATION,
        )


def store_examples(
    dataset: Dataset,
    folder: Path,
    *,
    px: int,
    segments: bool,
    normalise: bool,
    seed: int,
    progress: Progress,
) -> Examples:
    """Extract a dataset's tiles into `folder`, unless that has been done."""
    classes, tumour = dataset.classes, dataset.tumour
    if dataset.layout != "classes":
        classes, tumour = PIXEL_CLASSES if segments else TILE_CLASSES, ("tumour",)
    if not folder.exists():
        slides, strata, phantom = [], [], False
        extracted = extract_tiles(dataset, px, normalise=normalise, rng=np.random.default_rng(seed))
        with atomic_write(folder) as draft:
            draft.mkdir()
            with (draft / "tiles").open("wb") as tiles, (draft / "targets").open("wb") as targets:
                for done, labelled in enumerate(extracted, 1):
                    wanted = _targets(labelled, classes, segments=segments).astype(np.uint8)
                    tiles.write(labelled.tiles.tobytes())
                    targets.write(wanted.tobytes())
                    slides += [labelled.item.slide or str(labelled.item.image)] * len(wanted)
                    strata += wanted.reshape(len(wanted), -1).max(axis=1).tolist()
                    phantom |= labelled.phantom
                    progress("Cutting tiles", done, len(dataset.items))
            write_json({"slides": slides, "strata": strata, "phantom": phantom}, draft / "index")
    return Examples(
        folder=folder,
        px=px,
        segments=segments,
        classes=classes,
        tumour=tumour,
        slides_known=all(item.slide for item in dataset.items),
        **json.loads((folder / "index").read_bytes()),
    )


def _targets(labelled: LabelledTiles, classes: tuple[str, ...], *, segments: bool) -> np.ndarray:
    if labelled.masks is None:
        return np.full(len(labelled.tiles), classes.index(labelled.item.labels.name))
    if not segments:
        return labelled.masks.mean(axis=(1, 2)) >= 0.5
    tissue = [map_tissue(tile).tissue for tile in labelled.tiles]
    return np.where(labelled.masks, classes.index("tumour"), tissue)


class TileBatches:
    """Random batches of tiles, each turned and mirrored.

    Tumour is drawn as often as all other strata together, so that a probability of 0.5 means the
    same whatever their number. A step's batch depends only on the seed and the step.
    """

    def __init__(self, examples: Examples, rows: np.ndarray, size: int, seed: int) -> None:
        self.examples, self.size, self.seed = examples, size, seed
        strata = np.array(examples.strata)[rows]
        self.pools = [rows[strata == stratum] for stratum in np.unique(strata)]
        tumour = examples.is_tumour(np.unique(strata))
        weights = 1 / np.bincount(tumour)[tumour.astype(int)]
        self.shares = weights / weights.sum()
        self.steps = math.ceil(len(rows) / size)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        rng = np.random.default_rng([self.seed, step])
        pools = rng.choice(len(self.pools), self.size, p=self.shares)
        tiles, targets = self.examples.read(np.array([rng.choice(self.pools[p]) for p in pools]))
        for row, way in enumerate(rng.integers(8, size=self.size).tolist()):
            for part in (tiles, targets) if self.examples.segments else (tiles,):
                part[row] = np.rot90(part[row] if way < 4 else part[row, ::-1], way)
        return torch.from_numpy(tiles), torch.from_numpy(targets).long()
