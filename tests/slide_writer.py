"""Small H&E-like pictures, written in the formats that scanners use."""

import json

import cv2
import numpy as np
import pydicom
import tifffile
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid

from wsi_bridge.case_finder import SlideFinder
from wsi_bridge.preprocessor import SlidePreprocessor
from wsi_bridge.recipe import SlideRecipe

GLASS = 240
STAINS = np.array([[0.65, 0.70, 0.29], [0.15, 0.88, 0.45]])
TILE_PX = 128


def section(side_px=1024, seed=0, stains=STAINS):
    """Nuclei on fibrous cytoplasm, from edge to edge."""
    rng = np.random.default_rng(seed)
    noise = cv2.GaussianBlur(rng.normal(size=(side_px, side_px, 2)).astype("f4"), (0, 0), 3)
    noise /= noise.std()
    nuclei = noise[..., 0] > 0.8
    amounts = np.dstack([1.4 * nuclei, (0.6 + 0.15 * noise[..., 1]).clip(0) * ~nuclei])
    return np.rint(GLASS * np.exp(-amounts @ stains)).astype(np.uint8)


def reduced(image, factor):
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def write_tiff(path, image, mpp=0.5, factors=(1, 4), **options):
    """A pyramid of pages: Aperio's if the name ends in .svs, and otherwise a generic one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"tile": (128, 128), "photometric": "rgb", "metadata": None, **options}
    with tifffile.TiffWriter(path) as tiff:
        for factor in factors:
            if path.suffix == ".svs":
                about = {"description": "Aperio Image Library\r\n" + (f"|MPP = {mpp}" * bool(mpp))}
            else:
                about = {"subfiletype": int(factor > 1)}
                if mpp:
                    about |= {"resolution": (1e4 / mpp / factor,) * 2, "resolutionunit": 3}
            tiff.write(reduced(image, factor), **about, **options)
    return path


def write_ome(path, image, **options):
    """Half a micron for each pixel, stated in nanometres, with its level in a sub-directory."""
    size = {f"PhysicalSize{a}{k}": v for a in "XY" for k, v in (("", 500), ("Unit", "nm"))}
    is_interleaved = not options
    options = {"tile": (128, 128), "photometric": "rgb", **options}
    full, small = (
        i if is_interleaved else np.moveaxis(i, 2, 0) for i in (image, reduced(image, 2))
    )
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(full, subifds=1, metadata=size, **options)
        tiff.write(small, subfiletype=1, **options)
    return path


def write_dicom(folder, image, mpp=0.5):
    """A file for each of two levels."""
    folder.mkdir(parents=True)
    series = generate_uid()
    for factor, kind in ((1, "ORIGINAL VOLUME NONE"), (4, "DERIVED VOLUME RESAMPLED")):
        level, data = reduced(image, factor), pydicom.Dataset()
        across = len(level) // 128
        frames = level.reshape(across, 128, across, 128, 3).swapaxes(1, 2).reshape(-1, 128, 128, 3)
        data.SOPClassUID, data.SeriesInstanceUID = VLWholeSlideMicroscopyImageStorage, series
        data.set_pixel_data(frames, "RGB", 8)
        data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        first, *rest = kind.split()
        data.ImageType = [first, "PRIMARY", *rest]
        data.DimensionOrganizationType = "TILED_FULL"
        data.TotalPixelMatrixColumns = data.TotalPixelMatrixRows = len(level)
        measures, shared = pydicom.Dataset(), pydicom.Dataset()
        measures.PixelSpacing = [mpp * factor / 1000] * 2
        shared.PixelMeasuresSequence = [measures]
        data.SharedFunctionalGroupsSequence = [shared]
        data.save_as(folder / f"{factor}.dcm", enforce_file_format=True)
    return folder / "1.dcm"


def write_outline(path, left, top, right, bottom):
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    path.write_text(json.dumps([{"type": "Feature", "geometry": geometry, "properties": {}}]))
    return path


def write_tiles(folder, count=3, name="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        cv2.imwrite(str(folder / name.format(index)), section(64, seed=index)[..., ::-1])
    return folder


find = SlideFinder().find


def preprocessor(**settings):
    """Tiles of 64 µm, so that a section of 1024 px has eight rows of eight."""
    slide = {"tile_px": TILE_PX, "image_px": 64, "stain": "none", **settings}
    return SlidePreprocessor(SlideRecipe.model_validate({"slide": slide}))


def preprocess(path, options=None, **settings):
    reader = preprocessor(**settings)
    (case,) = find(path, options or {})
    return reader.preprocess(case)
