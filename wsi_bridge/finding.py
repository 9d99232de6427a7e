"""Finding slides, folders of tiles and feature files on disk, without reading pixels."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pydicom
import tifffile
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

from mmrnet.codes import Reason
from mmrnet.errors import ImageError
from wsi_bridge.barcodes import Barcode, barcode_in
from wsi_bridge.pyramids import READ_ERRORS, count_scenes

MAX_TILE_PX = 2048
FILES_TO_RECOGNISE = 50

_TIFFS = {".tif", ".tiff"}
SLIDE_SUFFIXES = {
    ".svs",
    ".ndpi",
    ".mrxs",
    ".scn",
    ".bif",
    ".vms",
    ".svslide",
    ".btf",
    ".tf8",
    *_TIFFS,
}
_PICTURES = {".png", ".jpg", ".jpeg"}
_UNSUPPORTED = {".czi", ".isyntax", ".vsi", ".kfb", ".sdpc"}
_DICOM = {".dcm", ".dicom"}
_FEATURES = {".h5", ".hdf5", ".pt", ".npy"}
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")


@dataclass(frozen=True, kw_only=True)
class Source:
    """A slide and every file that it is stored in, a patient's folder of tiles, or features."""

    path: Path
    files: tuple[Path, ...]
    barcode: Barcode
    is_tiles: bool = False
    is_features: bool = False

    def scenes(self, outlines: Path | None = None) -> dict[int | None, Path | None]:
        """Return a slide's scenes with the outlines of each. A lone scene has the number None.

        Outlines are those given, or else a GeoJSON file of the same stem beside the slide.

        Raises
        ------
        ImageError
            If there are several scenes, and outlines that do not say which they belong to.
        """
        outlines = outlines or self._beside(".geojson")
        if (count := count_scenes(self.path)) == 1:
            return {None: outlines}
        if outlines:
            raise ImageError(
                f"{self.path.name} has {count} scenes, and {outlines.name} does not say which it "
                f"was drawn on. Put it beside the slide as {self.path.stem}.scene1.geojson, with "
                "the number of its scene, and name no outlines in the table or the command.",
                Reason.ANNOTATION,
            )
        return {n: self._beside(f".scene{n}.geojson") for n in range(1, count + 1)}

    def _beside(self, ending: str) -> Path | None:
        stems = (self.path.stem, self.path.stem.removesuffix(".ome"), self.path.name)
        return next(filter(Path.is_file, (self.path.with_name(s + ending) for s in stems)), None)


def find_sources(path: Path) -> list[Source]:
    """Return the slides and tiles in a file or folder, or raise `ImageError` if it has none."""
    if holds_features(path):
        raise ImageError(
            f"{path} holds features, and the model takes images. Give the slide or its tiles, or "
            "use a model that was trained on such features.",
            Reason.UNLIKE_FEATURES,
        )
    if path.is_file():
        if _is_tile(path):
            return [Source(path=path, files=(path,), barcode=barcode_in(path.name), is_tiles=True)]
        if series := _slide_series(path):
            files = _by_series([path, *_files_in(path.parent)])[series]
            return [Source(path=path, files=tuple(sorted({*files})), barcode=barcode_in(path.name))]
        return [_slide(path)]
    if not path.is_dir():
        raise ImageError(
            f"{path} does not exist. Give a slide, or a folder of slides or tiles.",
            Reason.NOT_FOUND,
        )
    sources = [one for folder in _folders(path) for one in _sources_in(folder)]
    if not sources:
        raise ImageError(
            f"{path} holds no slide (SVS, NDPI, MRXS, TIFF, OME-TIFF, DICOM) and no tiles "
            "(PNG, JPEG, TIFF). Give a folder that does.",
            Reason.NOT_FOUND,
        )
    return sources


def find_feature_files(path: Path) -> list[Source]:
    """Return the feature files in a file or folder, or raise `ImageError` if it has none."""
    if not path.exists():
        text = f"{path} does not exist. Give a feature file, or a folder of them."
        raise ImageError(text, Reason.NOT_FOUND)
    # CLAM and TRIDENT keep the tiles' bare coordinates in `patches`.
    folders = (one for one in _folders(path) if one == path or one.name != "patches")
    found = [path] if path.is_file() else [file for one in folders for file in _files_in(one)]
    files = {file for file in found if file.suffix.lower() in _FEATURES}
    if not files:
        raise ImageError(
            f"{path} holds no feature file (.h5, .pt, .npy). The model takes features and no "
            "images, so extract them in the same way as those that it was trained on.",
            Reason.UNLIKE_FEATURES,
        )
    # CLAM writes each slide twice, and only the h5 file has coordinates.
    twins = {f.parent.parent / "pt_files" / f"{f.stem}.pt" for f in files if f.suffix == ".h5"}
    # TRIDENT's bare coordinates may have been moved beside the features.
    twins |= {file.with_name(f"{file.stem}_patches.h5") for file in files}
    sources = [
        Source(path=file, files=(file,), barcode=barcode_in(file.name), is_features=True)
        for file in sorted(files - twins)
    ]
    _require_one_extraction(sources)
    return sources


def _require_one_extraction(sources: Sequence[Source]) -> None:
    """Refuse two sets of features of one slide, which would pass for two slides of a patient.

    A name alone may belong to several slides, unless it has a barcode or is in TRIDENT's folders.
    """
    first: dict[tuple[str, Path | None], Path] = {}
    for source in sources:
        file, has_barcode = source.path, source.barcode.patient_id
        if has_barcode or file.parent.name.startswith(("features_", "slide_features_")):
            other = first.setdefault((file.name, None if has_barcode else file.parent.parent), file)
            if other != file and _differ(other, file):
                raise ImageError(
                    f"{other.parent} and {file.parent} hold different features of {file.name}. "
                    "Give the folder of one encoder.",
                    Reason.UNLIKE_FEATURES,
                )


def _differ(one: Path, other: Path) -> bool:
    with suppress(OSError):  # An unreadable file is reported when its turn comes.
        return not filecmp.cmp(one, other, shallow=False)
    return False


def holds_features(path: Path) -> bool:
    """Tell whether the first few files are features, with no images beside them but thumbnails."""
    files = _first_files(path)
    suffixes = [file.suffix.lower() for file in files]
    features, pictures = (sum(map(suffixes.count, kind)) for kind in (_FEATURES, _PICTURES))
    has_slides = not SLIDE_SUFFIXES.isdisjoint(suffixes)
    return 0 < features >= pictures / 2 and not has_slides and not any(map(_may_be_dicom, files))


def looks_like_slides(path: Path) -> bool:
    """Tell whether the first few files are slides, tiles or features, and none is another scan."""
    files = _first_files(path)
    named = [file for file in files if file.suffix.lower() in SLIDE_SUFFIXES | _PICTURES]
    others = [file for file in files if file not in named and _may_be_dicom(file)]
    if others:
        return all(map(_slide_series, others))
    has_volumes = any(file.name.lower().endswith(_VOLUMES) for file in files)
    return bool(named) or (holds_features(path) and not has_volumes)


def _first_files(path: Path) -> list[Path]:
    under = (file for folder in _folders(path) for file in _files_in(folder))
    return [path] if path.is_file() else list(islice(under, FILES_TO_RECOGNISE))


def _folders(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        place = Path(folder)
        if (real := place.resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and not (place / f"{name}.mrxs").exists()
        )
        yield place


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if not file.is_dir())


def _sources_in(folder: Path) -> list[Source]:
    files = _files_in(folder)
    tiles = set(filter(_is_tile, files))
    tiffs = {file for file in files if file.suffix.lower() in _TIFFS}
    if len(tiffs & tiles) > 4 * len(tiffs - tiles):  # The odd one out is a damaged tile.
        tiles |= tiffs
    rest = [file for file in files if file not in tiles]
    slides = [_slide(file) for file in rest if file.suffix.lower() in SLIDE_SUFFIXES | _UNSUPPORTED]
    slides += [
        Source(path=own[0], files=tuple(own), barcode=barcode_in(f"{own[0].name} {folder.name}"))
        for own in _by_series(rest).values()
    ]
    if slides:
        return slides  # Pictures beside them are thumbnails and labels.
    groups = defaultdict(list)
    for file in sorted(tiles):
        groups[barcode_in(f"{file.name} {folder.name}")].append(file)
    return [
        Source(path=folder, files=tuple(own), barcode=barcode, is_tiles=True)
        for barcode, own in groups.items()
    ]


def _slide(path: Path) -> Source:
    parts = _files_in(path.with_suffix("")) if path.suffix.lower() == ".mrxs" else []
    return Source(path=path, files=(path, *parts), barcode=barcode_in(path.name))


def _is_tile(file: Path) -> bool:
    if file.suffix.lower() in _TIFFS:
        with suppress(*READ_ERRORS), tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            is_small = max(page.imagewidth, page.imagelength) <= MAX_TILE_PX // 2
            return is_small and not page.is_tiled and not tiff.is_ome
    return file.suffix.lower() in _PICTURES


def _may_be_dicom(file: Path) -> bool:
    with suppress(OSError):
        return file.suffix.lower() in _DICOM or pydicom.misc.is_dicom(file)
    return False


def _slide_series(file: Path) -> str:
    """Return the series of a DICOM slide's file, and "" for any other file."""
    with suppress(InvalidDicomError, BytesLengthException, EOFError, *READ_ERRORS):
        tags = ["SOPClassUID", "SeriesInstanceUID"]
        header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=tags)
        if header.get("SOPClassUID") == VLWholeSlideMicroscopyImageStorage:
            return str(header.get("SeriesInstanceUID") or file)
    return ""


def _by_series(files: Sequence[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        if series := _slide_series(file):
            groups[series].append(file)
    return groups
