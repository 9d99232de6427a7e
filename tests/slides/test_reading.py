import tracemalloc

import cv2
import numpy as np
import openslide
import psutil
import pytest
import tifffile
from slide_writer import (
    find,
    preprocess,
    reduced,
    section,
    write_dicom,
    write_ome,
    write_tiff,
)

from mmrnet.errors import ImageError
from wsi_bridge.slide import open_slide

IMAGE = section(512)
WRITERS = {
    "svs": lambda to: write_tiff(to / "a.svs", IMAGE, compression="jpeg"),
    "svs jpeg 2000": lambda to: write_tiff(to / "a.svs", IMAGE, compression=33005),
    "tiff": lambda to: write_tiff(to / "a.tif", IMAGE, compression="zlib"),
    "tiff in strips": lambda to: write_tiff(
        to / "a.tif", np.tile(IMAGE, (3, 1, 1))[:, :500], factors=[1], tile=None, rowsperstrip=48
    ),
    "ome": lambda to: write_ome(to / "a.ome.tif", IMAGE),
    "ome in planes": lambda to: write_ome(to / "a.ome.tif", IMAGE, planarconfig="separate"),
    "ome in channels": lambda to: write_ome(to / "a.ome.tif", IMAGE, photometric="minisblack"),
    "dicom": lambda to: write_dicom(to / "a", IMAGE),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_pixels(tmp_path, kind):
    with open_slide(WRITERS[kind](tmp_path)) as slide:
        full = slide.read_tiles([(100, 60)], 200, 200)[0]
        small = slide.read_tiles([(100, 60)], 200, 50)[0]
        assert slide.mpp == pytest.approx(0.5)
        assert max(slide.thumbnail(100).shape) == 100
    expected = IMAGE[60:260, 100:300]
    tolerance = 6 if kind == "svs" else 0.5
    assert cv2.absdiff(full, expected).mean() < tolerance
    assert cv2.absdiff(small, reduced(expected, 4)).mean() < 1.5 * tolerance
    (case,) = find(tmp_path, {})
    assert len(case.files) == (2 if kind == "dicom" else 1)


@pytest.mark.parametrize("factors", [(1,), (1, 2, 4), (1, 4, 16)])
def test_a_40x_scan_gives_the_tiles_of_a_20x_scan(tmp_path, factors):
    fine = cv2.resize(IMAGE, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    at_20x = preprocess(write_tiff(tmp_path / "20.svs", IMAGE))
    at_40x = preprocess(write_tiff(tmp_path / "40.svs", fine, 0.25, factors))
    assert at_40x.pixels.shape == (16, 64, 64, 3)
    np.testing.assert_allclose(at_40x.pixels, at_20x.pixels, atol=1)
    np.testing.assert_array_equal(at_40x.geometry.corners_xy, 2 * at_20x.geometry.corners_xy)
    np.testing.assert_array_equal(at_40x.geometry.sides_px, 2 * at_20x.geometry.sides_px)


@pytest.mark.parametrize(("mpp", "found"), [(None, "no resolution"), (25_400 / 72, "352.8 µm/px")])
def test_an_unusable_resolution_is_refused_until_one_is_given(tmp_path, mpp, found):
    path = write_tiff(tmp_path / "case_007.tif", IMAGE, mpp)
    with pytest.raises(
        ImageError, match=rf"case_007.tif records {found}.*'mpp' column.*--mpp"
    ) as e:
        preprocess(path)
    assert e.value.code == "resolution"
    assert len(preprocess(path, {"mpp": "0,5"}).pixels) == 16


def test_a_given_resolution_overrides_the_file_and_is_checked(tmp_path):
    path = write_tiff(tmp_path / "a.svs", IMAGE)
    assert len(preprocess(path, {"mpp": "0.25"}).pixels) == 4
    for text, reason in {"20x": "such as 0.5", "40": "was given 40", "8": "too coarse"}.items():
        with pytest.raises(ImageError, match=reason):
            preprocess(path, {"mpp": text})


def test_what_was_not_scanned_is_white(tmp_path):
    image = np.dstack([IMAGE, np.full((512, 512), 255, np.uint8)])
    image[:, 256:] = 0
    transparent = write_tiff(tmp_path / "a.tif", image, extrasamples=["unassalpha"])
    for path, x in ((transparent, 256), (write_dicom(tmp_path / "b", IMAGE), 512)):
        with open_slide(path) as slide:
            tile = slide.read_tiles([(x - 32, 0)], 64, 64)[0]
        assert (tile[:, 32:] == 255).all()
        np.testing.assert_array_equal(tile[:, :32], IMAGE[:64, x - 32 : x])


@pytest.mark.parametrize("kept_share", [0, 0.00001, 0.0001, 0.001, 0.5])
def test_a_damaged_file_is_refused_by_name_and_closed(tmp_path, kept_share):
    path = write_tiff(tmp_path / "cut.svs", IMAGE)
    path.write_bytes(path.read_bytes()[: int(kept_share * path.stat().st_size)])
    with pytest.raises(ImageError, match=r"cut\.svs cannot be read"):
        preprocess(path)
    assert not [file for file in psutil.Process().open_files() if file.path == str(path)]


def test_sixteen_bit_channels_are_not_taken_for_a_stain(tmp_path):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, np.ones((4, 256, 256), np.uint16), photometric="minisblack")
    with pytest.raises(ImageError, match="not a brightfield scan"):
        preprocess(path)


def test_memory_does_not_follow_a_slide_that_has_no_pyramid(tmp_path):
    side_px, path = 8192, tmp_path / "a.svs"
    encoded = cv2.imencode(".png", IMAGE[..., ::-1])[1].tobytes()
    layout = {"shape": (side_px, side_px, 3), "dtype": "u1", "tile": (512, 512), "metadata": None}
    tiles = iter([encoded] * 256)
    tifffile.imwrite(path, tiles, **layout, compression="png", description="Aperio|MPP = 0.5")
    tracemalloc.start()
    preprocessed = preprocess(path, max_tiles=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(preprocessed.pixels) == 8
    assert peak < side_px**2 * 3 / 2


@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs", "fluorescence.ndpi"]
)
def test_real_pixels_equal_openslides(real_data, name):
    path = real_data / "slides" / name
    with open_slide(path, 0.5) as slide, openslide.OpenSlide(path) as reference:
        expected = np.array(reference.read_region((900, 1000), 0, (300, 300)))[..., :3]
        np.testing.assert_allclose(slide.read_tiles([(900, 1000)], 300, 300)[0], expected, atol=1)


@pytest.mark.parametrize(
    ("name", "options", "mpp"),
    [
        ("CMU-1-Small-Region.svs", {}, 0.499),
        ("OS-1-detail.ome.tif", {}, 0.227),
        ("tcga-cr-7395-01a-01-ts1.svs", {"mpp": "0.5"}, 0.5),
    ],
)
def test_real_slides_give_tiles(real_data, name, options, mpp):
    preprocessed = preprocess(real_data / "slides" / name, options, max_tiles=9, stain="macenko")
    assert preprocessed.facts["mpp"] == pytest.approx(mpp, abs=0.001)
    assert preprocessed.pixels.shape == (9, 64, 64, 3)
    assert not preprocessed.phantom


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("tcga-cr-7395-01a-01-ts1.svs", "records no resolution"),
        ("implausible-mpp.tif", "records 1000 µm/px"),
        ("fluorescence.ndpi", "0 with tissue.*fluorescence"),
        ("dicom-no-tissue.dcm", "0 with tissue"),
    ],
)
def test_real_slides_that_cannot_be_scored_say_why(real_data, name, reason):
    with pytest.raises(ImageError, match=reason):
        preprocess(real_data / "slides" / name)
