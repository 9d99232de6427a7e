"""From a patient's feature files to the bag that is scored, if they suit the model.

A case's facts say how its features were made: `width`, `level`, and, where the files show them,
`encoder`, `tile_um` and `sign`.
"""

import hashlib
import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from mmrnet.codes import Caution, Message, Reason
from mmrnet.errors import ImageError, RecipeError
from mmrnet.model.cases import Acquisition, Bag, Case, Facts, Measure, Preprocessed
from wsi_bridge.case_finder import Specimen
from wsi_bridge.feature_files import FeatureFile, open_features
from wsi_bridge.geometry import TileGeometry
from wsi_bridge.preprocessor import VIEW
from wsi_bridge.recipe import FeaturesConfig, SlideRecipe
from wsi_bridge.tile_folders import SCALE_TOLERANCE
from wsi_bridge.tiling import FEW_TILES

BLOCK_VALUES = 2**21
VALUES_FOR_SIGN = 10_000  # Fewer could all be positive by chance.
# Features that were rescaled or normalised afterwards keep their width and their encoder's name.
MEASURES = {
    "feature_length": Measure(
        "the length of a tile's feature vector", 1.5, is_ratio=True, decimals=2
    )
}

_MADE = ("width", "level", "encoder", "tile_um", "sign")
# Other names for encoders, mostly TRIDENT's and early STAMP's, and those of today's STAMP.
_SYNONYMS = {
    "univ1": "uni",
    "univ2": "uni2",
    "conchv1": "conch",
    "conchv15": "conch15",
    "mahmooduni": "uni",
    "mahmoodconch": "conch",
    "mahmoodconch15": "conch15",
    "xiyuewangctranspath": "ctranspath",
    "provgigapath": "gigapath",
}

_log = logging.getLogger("mmrnet.slides")


class FeaturePreprocessor:
    """A preprocessed case's pixels are the features of its sampled tiles, float32 (n, width)."""

    version = 1
    views: tuple[str, ...] = (VIEW,)
    row_views: tuple[str, ...] = ()
    optional_views: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    geometry_type = TileGeometry
    measures: Mapping[str, Measure] = MEASURES
    assets: Mapping[str, Path] = MappingProxyType({})
    seen = frozenset[str]()

    def __init__(self, recipe: SlideRecipe) -> None:
        self.recipe, self.config = recipe, recipe.slide.features
        self.image_shape = (1, 1, self.config.width or 0)
        self.settings: object = ["features", self.version, self.config.model_dump()]
        self.description = (
            f"Slides were given as files of {_described(self.config.model_dump())}, which were "
            f"extracted beforehand. Up to {self.config.max_tiles} tiles of a case were sampled."
        )

    def preprocess(self, case: Case[Specimen]) -> Preprocessed:
        """Sample the tiles. A file that fails gives a warning, as long as another gives tiles."""
        specimen, left_out = case.content, list(case.content.left_out)
        if case.options.get("outlines"):
            text = f"Outlines cannot be applied to the features in {case.path.name}. Give none."
            raise ImageError(text, Reason.ANNOTATION)
        slides: dict[str, Preprocessed] = {}
        for index, path in enumerate(specimen.features):
            try:
                with open_features(path) as file:
                    slide = _sampled(path, index, file, self.config.max_tiles)
            except ImageError as error:
                left_out.append(error.reason)
            else:
                self._require_like(slide.facts, path.name)
                slides.setdefault(slide.source_hashes[0], slide)
        if not slides:
            raise ImageError(" ".join(left_out), Reason(left_out[-1].code))
        made = _shared([one.facts for one in slides.values()])
        if not all(_is_like(one.facts, made) for one in slides.values()):
            raise ImageError(
                f"One patient's files in {case.path} hold unlike features: "
                f"{_kinds([one.facts for one in slides.values()])}. Give those of one encoder.",
                Reason.UNLIKE_FEATURES,
            )
        warnings = [*specimen.warnings, *(Message(Caution.IMAGES_SKIPPED, t) for t in left_out)]
        if self.config.encoder and not all("encoder" in one.facts for one in slides.values()):
            text = f"The file names no encoder, and was taken to be from {self.config.encoder}."
            warnings.append(Message(Caution.ENCODER_UNKNOWN, text))
        elif self.config.width and not self.config.encoder and "encoder" in made:
            text = f"The file is from {made['encoder']}, and the model's own encoder is not known."
            warnings.append(Message(Caution.ENCODER_UNKNOWN, text))
        return _joined(list(slides.values()), made, warnings, self.config.max_tiles)

    def bags(self, preprocessed: Preprocessed) -> dict[str, Bag]:
        geometry = preprocessed.geometry
        bag = Bag(images=preprocessed.pixels, positions=geometry.corners_xy, slides=geometry.slides)
        return {VIEW: bag}

    def draw(
        self, preprocessed: Preprocessed, view: str, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        return preprocessed.pixels[np.resize(rng.permutation(len(preprocessed.pixels)), count)]

    def check_cohort(self, facts: Sequence[Facts]) -> None:
        made = _shared(facts)
        if not all(_is_like(one, made) for one in facts):
            choice = " ".join(f"--set slide.features.{name}={made[name]}" for name in made)
            raise RecipeError(
                f"The cohort mixes unlike features: {_kinds(facts)}. Extract them all in one way, "
                f"or leave the others out with {choice}."
            )
        if "encoder" in made and (unnamed := sum("encoder" not in one for one in facts)):
            _log.warning(
                "%d file(s) name no encoder. Check that they are from %s, as the others are.",
                unnamed,
                made["encoder"],
            )

    def recipe_for(self, facts: Sequence[Facts]) -> SlideRecipe:
        config = FeaturesConfig(**_shared(facts) | self.config.model_dump(exclude_none=True))
        slide = self.recipe.slide.model_copy(update={"features": config})
        network = self.recipe.network.model_copy(update={"name": config.encoder or "unnamed"})
        return self.recipe.model_copy(update={"slide": slide, "network": network})

    def rejection_reason(self, facts: Facts, trained_on: Acquisition) -> None:
        """Features that are unlike the model's are refused as they are read."""

    def _require_like(self, made: Facts, name: str) -> None:
        if not _is_like(made, wanted := self.config.model_dump(exclude_none=True)):
            raise ImageError(
                f"{name} holds {_described(made)}, and the model takes {_described(wanted)}. "
                "Extract them in the same way as the model's.",
                Reason.UNLIKE_FEATURES,
            )


def _made(file: FeatureFile, sample: np.ndarray) -> dict[str, Any]:
    # CLAM names no encoder, and its ResNet50 has the width of UNI, but gives no negative values.
    negative = np.mean(sample < 0) if sample.size >= VALUES_FOR_SIGN else math.nan
    sign = "non-negative" if negative == 0 else "mixed" if negative > 0.25 else None
    values = (file.rows.shape[1], file.level, file.encoder, file.tile_um, sign)
    return {name: value for name, value in zip(_MADE, values, strict=True) if value}


def _shared(facts: Sequence[Facts]) -> dict[str, Any]:
    """Return the commonest value of each thing that any of the files records."""
    counts = {name: Counter(one[name] for one in facts if name in one) for name in _MADE}
    return {name: own.most_common(1)[0][0] for name, own in counts.items() if own}


def _is_like(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Tell whether two kinds of features agree in all that both record."""

    def plain(name: str) -> str:
        letters = re.sub(r"[\W_]", "", name.casefold())
        return _SYNONYMS.get(letters, letters)

    return all(
        math.isclose(one[name], other[name], rel_tol=SCALE_TOLERANCE)
        if name == "tile_um"
        else plain(str(one[name])) == plain(str(other[name]))
        for name in one.keys() & other.keys() & {*_MADE}
    )


def _described(made: Mapping[str, Any]) -> str:
    parts = {
        "width": "{} features",
        "level": "for each {}",
        "encoder": "from {}",
        "tile_um": "(tiles of {:.0f} µm)",
        "sign": "(never negative)" * (made.get("sign") == "non-negative"),
    }
    words = [text.format(made[name]) for name, text in parts.items() if text and made.get(name)]
    return " ".join(words if made.get("width") else ["features", *words])


def _kinds(facts: Sequence[Facts]) -> str:
    counts = Counter(map(_described, facts)).most_common(5)
    return "; ".join(f"{count} with {kind}" for kind, count in counts)


def _sampled(path: Path, index: int, file: FeatureFile, most: int) -> Preprocessed:
    """Check every row a block at a time, and keep at most this many, in a random order.

    The hash is the same for a copy in another format, in another order, or in half precision.
    """
    count, width = file.rows.shape
    rng, step = np.random.default_rng(0), max(1, BLOCK_VALUES // width)
    multipliers = rng.integers(2**64, size=width, dtype=np.uint64)
    turns = rng.permutation(count)
    kept, rows, hashes = np.empty(0, int), np.empty((0, width), np.float32), []
    for start in range(0, count, step):
        block = np.asarray(file.rows[start : start + step])
        with np.errstate(over="ignore"):
            halves = block.astype(np.float32).astype(np.float16)
        if not np.isfinite(halves).all():
            raise ImageError(
                f"{path.name} holds values that are NaN, infinite or beyond ±65,504. Extract it "
                "again, in full precision if it was in half.",
                Reason.NOT_FINITE,
            )
        # Rows of zeros are padding, whose share would tell the model how many tiles there were.
        real = np.flatnonzero(halves.any(axis=1))
        hashes.append(np.einsum("ij,j", halves.view(np.uint16), multipliers)[real])
        kept = np.concatenate([kept, start + real])
        first = np.argsort(turns[kept])[:most]
        kept, rows = kept[first], np.concatenate([rows, block[real]], dtype=np.float32)[first]
    if not len(kept):
        raise ImageError(f"{path.name} holds only zeros. Extract it again.", Reason.NO_TISSUE)
    every = np.sort(np.concatenate(hashes))
    warnings = []
    if len(every) < count:
        text = f"Skipped {count - len(every)} row(s) of zeros in {path.name}."
        warnings.append(Message(Caution.IMAGES_SKIPPED, text))
    if file.level == "tile" and len(every) < FEW_TILES:
        warnings.append(Message(Caution.FEW_TILES, f"{path.name} has only {len(every)} tile(s)."))
    corners = np.zeros((len(kept), 2)) if file.corners_xy is None else file.corners_xy[kept]
    ones = np.ones(len(kept))
    return Preprocessed(
        pixels=rows,
        geometry=TileGeometry(np.full(len(kept), index), corners, _side(file) * ones, ones),
        source=path.name,
        warnings=tuple(warnings),
        facts={**_made(file, rows), "tiles": len(every)},
        source_hashes=(hashlib.sha256(every.tobytes()).hexdigest()[:20],),
    )


def _side(file: FeatureFile) -> float:
    """Return a tile's side as recorded, or else the usual step between tiles, or else 0."""
    if file.corners_xy is None:
        return 0
    x, y = file.corners_xy[np.lexsort(file.corners_xy.T)].T
    steps = Counter(np.diff(x)[np.diff(y) == 0].tolist())
    return file.side or (steps.most_common(1)[0][0] if steps else 0)


def _joined(
    slides: Sequence[Preprocessed], made: Facts, warnings: Sequence[Message], most: int
) -> Preprocessed:
    """Share the allowance of tiles among a case's slides by their number of tiles."""
    totals = [int(one.facts["tiles"]) for one in slides]
    counts = [min(total, max(1, most * total // sum(totals))) for total in totals]
    shares = list(zip(slides, counts, strict=True))
    pixels = np.concatenate([one.pixels[:count] for one, count in shares])
    places = ([array[:count] for array in one.geometry] for one, count in shares)
    return Preprocessed(
        pixels=pixels,
        geometry=TileGeometry(*map(np.concatenate, zip(*places, strict=True))),
        source=" + ".join(
            f"{one.source} ({count} of {one.facts['tiles']} tiles)"
            if made["level"] == "tile"
            else one.source
            for one, count in shares
        ),
        warnings=(*warnings, *(warning for one in slides for warning in one.warnings)),
        facts={"input": "features", **made, "tiles": sum(totals)},
        measures={"feature_length": float(np.linalg.norm(pixels, axis=1).mean())},
        source_hashes=tuple(one.source_hashes[0] for one in slides),
    )
