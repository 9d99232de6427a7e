"""Reading one slide's features from a file of STAMP, TRIDENT or CLAM, or from a plain array."""

import math
import pickle
import re
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from mmrnet.codes import Reason
from mmrnet.errors import ImageError

MAX_TILES = 2_000_000
MAX_WIDTH = 65_536
MAX_VALUES = 2**30
MAX_CHUNK_VALUES = 2**28  # HDF5 unpacks a chunk whole, however little of it is wanted.
MAX_PT_BYTES = 2**31  # A .pt file is loaded whole.
MPP_AT_1X = 10  # The convention by which 20x is 0.5 µm/px.

_DAMAGE = (
    OSError,
    ValueError,
    TypeError,
    LookupError,
    EOFError,
    RuntimeError,
    OverflowError,
    SyntaxError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True, kw_only=True)
class FeatureFile:
    """An open file, and what it records. `rows` (tiles, width) are read as they are sliced.

    `corners_xy` and `side` are in level-0 pixels, except in STAMP's files.
    At the `level` of a slide there is one row, which sums up all of its tiles.
    """

    rows: Any
    level: Literal["tile", "slide"]
    encoder: str | None = None
    tile_um: float | None = None
    corners_xy: np.ndarray | None = None
    side: float | None = None
    is_in_level_0_px: bool = True


@contextmanager
def open_features(path: Path) -> Iterator[FeatureFile]:
    """Open a file, or raise `ImageError`, also for damage that shows as its rows are read."""
    try:
        if path.suffix.lower() == ".npy":
            yield _plain(path, np.lib.format.open_memmap(path, "r"))
        elif path.suffix.lower() == ".pt":
            yield _plain(path, _load_pt(path))
        else:
            with h5py.File(path, "r", locking=False) as file:
                yield _from_h5(path, file)
    except _DAMAGE as error:
        fault = str(error).partition("\n")[0][:120].rstrip(".")
        raise ImageError(
            f"{path.name} cannot be read as features ({fault}). Copy or extract it again."
        ) from None


class _FirstOfBatch:
    """The rows of an array (1, tiles, width), without reading them."""

    def __init__(self, batch: Any) -> None:
        self._batch, self.shape = batch, batch.shape[1:]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._batch[0, rows]


def _rows(path: Path, array: Any) -> Any:
    """Check an array by its header, and return it as (tiles, width)."""
    shape = tuple(array.shape or ())
    if array.dtype.kind != "f" or not (len(shape) in (1, 2) or (len(shape), *shape[:1]) == (3, 1)):
        raise ImageError(
            f"{path.name} holds an array of {array.dtype.name} with the shape {shape}. Features "
            "are floating-point numbers, with one row for each tile."
        )
    if not math.prod(shape):
        text = f"{path.name} holds no tiles. Check that the extractor found the slide's tissue."
        raise ImageError(text, Reason.NO_TISSUE)
    if math.prod(shape[:-1]) > MAX_TILES or shape[-1] > MAX_WIDTH or math.prod(shape) > MAX_VALUES:
        raise ImageError(
            f"{path.name} declares the shape {shape}. The limits are {MAX_TILES:,} tiles, "
            f"{MAX_WIDTH:,} features and {MAX_VALUES:,} values. Extract fewer tiles.",
            Reason.TOO_LARGE,
        )
    if len(shape) == 1:
        return array[:][None]
    return _FirstOfBatch(array) if len(shape) == 3 else array


def _plain(path: Path, array: np.ndarray) -> FeatureFile:
    return FeatureFile(rows=_rows(path, array), level="slide" if array.ndim == 1 else "tile")


def _from_h5(path: Path, file: h5py.File) -> FeatureFile:
    features = _dataset(path, file, "features" if "features" in file else "feats")
    if features is None:
        raise ImageError(
            f"{path.name} has no dataset 'features' or 'feats'. Give the file that the feature "
            "extraction wrote, and not that of the tiling."
        )
    rows, coords = _rows(path, features), _dataset(path, file, "coords")
    # STAMP describes the file, and TRIDENT each dataset. CLAM describes nothing.
    about = {**(coords.attrs if coords else {}), **features.attrs, **file.attrs}
    about = {k: v.decode() if isinstance(v, bytes) else v for k, v in about.items()}
    encoder, side = _encoder(about), about.get("patch_size_level0")
    tile_um = about.get("tile_size_um", about.get("unit") == "um" and about.get("tile_size"))
    is_in_um = bool(tile_um)
    if about.get("patch_size") and about.get("target_magnification"):
        tile_um = MPP_AT_1X * float(about["patch_size"]) / float(about["target_magnification"])
    tile_um, side = _length(tile_um), _length(tile_um if is_in_um else side)
    if features.ndim == 1 or about.get("feat_type") in ("slide", "patient"):
        return FeatureFile(rows=rows, level="slide", encoder=encoder, tile_um=tile_um)
    corners = None
    if coords is not None:
        count = rows.shape[0]
        if coords.shape not in ((count, 2), (1, count, 2)) or coords.dtype.kind not in "iuf":
            raise ImageError(
                f"{path.name} has features of {count} tiles, but 'coords' of the shape "
                f"{coords.shape}. Extract it again."
            )
        corners = np.asarray_chkfinite(coords[()], float).reshape(count, 2)
    return FeatureFile(
        rows=rows,
        level="tile",
        encoder=encoder,
        tile_um=tile_um,
        corners_xy=corners,
        side=side,
        # STAMP 1, which alone writes `augmented`, counts the pixels of a reduced copy.
        is_in_level_0_px=not is_in_um and "augmented" not in file,
    )


def _encoder(about: dict[str, Any]) -> str | None:
    name = str(about.get("encoder", about.get("extractor", ""))).strip()
    if name in ("", "None"):
        # For whole slides, and in its earlier versions, TRIDENT records only the output folder.
        folder = re.search(r"px_overlap.(slide_)?features_([\w.-]+)$", str(about.get("savetodir")))
        return folder and folder[2][:100]
    # STAMP may add its version, a hash of the weights and a hash of its own code. Version 1
    # normalises the stain and records no tile size, so its features keep a name of their own.
    name = re.sub(r"^STAMP-extract-[^_]*_", "stamp1-", name)
    return re.sub(r"(-[0-9a-f]{6,})+$", "", name)[:100]


def _length(value: Any) -> float | None:
    return float(value) if value and 0 < float(value) < math.inf else None


def _dataset(path: Path, file: h5py.File, name: str) -> h5py.Dataset | None:
    if (link := file.get(name, getlink=True)) is None:
        return None
    found = file[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual:
        raise ImageError(
            f"{path.name}: {name!r} is not an array stored in this file. Save the array itself."
        )
    if math.prod(found.chunks or ()) > MAX_CHUNK_VALUES:
        text = f"{path.name} stores {name!r} in chunks of {found.chunks}. Save it in smaller ones."
        raise ImageError(text, Reason.TOO_LARGE)
    return found


class _Inert:
    """Stands in for NumPy's classes in a .pt file, and only keeps what they would be given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _no_bytes() -> bytes:
    return b""


def _load_pt(path: Path) -> np.ndarray:
    """Return the tensor that CLAM saves, or the NumPy array that TRIDENT does."""
    import torch

    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_PT_BYTES:
        text = f"{path.name} holds over {MAX_PT_BYTES >> 30} GB. Save it as .npy or .h5."
        raise ImageError(text, Reason.TOO_LARGE)
    names = ("ndarray", "dtype", "core.multiarray._reconstruct", "_core.multiarray._reconstruct")
    allowed = [(_Inert, f"numpy.{name}") for name in names]
    try:
        # The data of an empty array are pickled as a call of `bytes`.
        with torch.serialization.safe_globals([*allowed, (_no_bytes, "builtins.bytes")]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(content, _Inert):
            _, shape, dtype, is_fortran, data = content.state
            values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
            return values.reshape(shape, order="F" if is_fortran else "C")
    except (pickle.UnpicklingError, AttributeError, AssertionError):
        content = None
    if not isinstance(content, torch.Tensor):
        raise ImageError(
            f"{path.name} is not one plain tensor, and mmrnet runs no pickled code. Save the "
            "features alone, with torch.save(tensor, FILE) or numpy.save."
        )
    if content.dtype == torch.bfloat16 and content.numel() <= MAX_PT_BYTES // 4:
        content = content.float()  # NumPy has no such type.
    return content.detach().numpy()
