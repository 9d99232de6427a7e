import cv2
import numpy as np
import pytest
from slide_writer import GLASS, TILE_PX, preprocess, reduced, section, write_tiff

from mmrnet.errors import ImageError
from wsi_bridge.tissue import eosin_amount, map_tissue

IMAGE = section()
PENS = {
    "green": (50, 170, 130),
    "blue": (40, 110, 200),
    "navy": (50, 60, 170),
    "black": (70, 70, 70),
    "red": (225, 60, 70),
}
foregrounds = pytest.mark.parametrize("foreground", ["colour", "eosin"])


def columns(preprocessed):
    return set(preprocessed.geometry.corners_xy[:, 0] // TILE_PX)


@foregrounds
@pytest.mark.parametrize("pen", PENS)
def test_no_tile_is_taken_under_ink(tmp_path, pen, foreground):
    image = IMAGE.copy()
    image[:, 440:580] = image[:, 440:580] * (np.array(PENS[pen]) / GLASS)
    preprocessed = preprocess(write_tiff(tmp_path / "a.svs", image), foreground=foreground)
    assert columns(preprocessed) == {0, 1, 2, 5, 6, 7}


@foregrounds
@pytest.mark.parametrize("colour", [0, 255, GLASS, (214, 210, 200)])
def test_glass_and_unscanned_areas_are_background(tmp_path, colour, foreground):
    image = IMAGE.copy()
    image[:, 320 if colour == 0 else 256 :] = colour
    assert columns(preprocess(write_tiff(tmp_path / "a.svs", image), foreground=foreground)) == {
        0,
        1,
    }


@pytest.mark.parametrize(
    "stains",
    [
        [[0.35, 0.4, 0.2], [0.05, 0.25, 0.12]],
        [[1.1, 1.3, 0.6], [0.4, 1.8, 0.9]],
        [[0.6, 0.7, 0.45], [0.1, 1.1, 0.95]],
        [[0.8, 0.7, 0.25], [0.45, 0.7, 0.25]],
    ],
    ids=["faded", "dark", "brick red", "bluish"],
)
def test_another_laboratorys_stain_is_not_ink(tmp_path, stains):
    path = write_tiff(tmp_path / "a.svs", section(512, stains=np.array(stains)))
    assert len(preprocess(path).pixels) == 16


@pytest.mark.parametrize(
    ("image", "reason", "code"),
    [
        (np.full_like(IMAGE, GLASS), "64 on the grid, 0 with tissue, 0 free of ink", "no-tissue"),
        (
            cv2.GaussianBlur(IMAGE, (0, 0), 10),
            "64 free of ink, 64 read, 0 sharp.*out of focus",
            "blurred",
        ),
        (
            (IMAGE[..., :1] < 150) * np.uint8([200, 20, 220]),
            "0 with tissue.*fluorescence",
            "not-brightfield",
        ),
    ],
    ids=["blank", "blurred", "fluorescence"],
)
def test_a_refusal_counts_the_tiles_left_by_each_filter(tmp_path, image, reason, code):
    with pytest.raises(ImageError, match=reason) as refusal:
        preprocess(write_tiff(tmp_path / "a.svs", image))
    assert refusal.value.code == code


def test_blurred_tiles_are_dropped_and_said(tmp_path):
    image = cv2.GaussianBlur(IMAGE, (0, 0), 10)
    image[:, :256] = IMAGE[:, :256]
    preprocessed = preprocess(write_tiff(tmp_path / "a.svs", image))
    assert columns(preprocessed) == {0, 1}
    assert preprocessed.warnings == ("a.svs is mostly blurred.",)
    assert preprocessed.warnings[0].code == "blurred"


def test_deconvolution_recovers_the_eosin_of_equation_6():
    haematoxylin, eosin = np.array([[0.6442, 0.7166, 0.2668], [0.0928, 0.9541, 0.2831]])
    density = np.array([eosin, haematoxylin, 0.7 * haematoxylin + 0.4 * eosin])
    np.testing.assert_allclose(eosin_amount(density), [1, 0, 0.4], atol=1e-6)


# Model-labelled points (x, y).
@foregrounds
@pytest.mark.parametrize(
    ("name", "shrink", "ink", "tissue"),
    [
        ("high-nuclei-score-red-pen-level1", 4, [(280, 40), (290, 190)], [(100, 400), (450, 150)]),
        ("histolab_tcga-green-pen", 4, [(400, 50), (300, 300), (250, 560)], [(600, 300)]),
        ("histolab_tcga-red-pen", 4, [(80, 250), (40, 10)], [(350, 300), (300, 130)]),
        ("histolab_wsi-blue-pen", 1, [(160, 68), (158, 108)], [(100, 20), (85, 70)]),
        ("no-tissue-green-pen", 4, [(256, 256), (450, 60)], []),
        ("no-tissue-red-pen", 4, [(130, 130), (250, 280), (450, 400), (150, 440)], []),
    ],
)
def test_real_ink_is_told_from_tissue(real_data, name, shrink, ink, tissue, foreground):
    image = cv2.imread(str(real_data / "thumbnails" / f"{name}.png"))[..., ::-1]
    found = map_tissue(reduced(image, shrink), foreground)
    assert all(found.ink[y // shrink, x // shrink] for x, y in ink)
    assert all(found.tissue[y // shrink, x // shrink] for x, y in tissue)
    assert tissue or found.tissue.mean() < 0.05
