import cv2
import numpy as np
import pytest
from slide_writer import STAINS, preprocess, section, write_tiff

from wsi_bridge.stain import REFERENCE_AMOUNTS, REFERENCE_STAINS, fit_macenko

OTHER_STAINS = np.array([[0.45, 0.6, 0.3], [0.35, 1.2, 0.55]])


def test_the_fit_finds_the_stains_that_made_the_tile():
    fitted = fit_macenko(section(256, stains=OTHER_STAINS)[None])
    lengths = np.linalg.norm(OTHER_STAINS, axis=1)
    np.testing.assert_allclose(fitted.stains, OTHER_STAINS.T / lengths, atol=0.01)
    assert fitted.amounts[0] == pytest.approx(1.4 * lengths[0], rel=0.03)


def test_normalising_equals_unmixing_scaling_and_mixing():
    tile = section(64)
    fitted = fit_macenko(tile[None])
    amounts = np.linalg.lstsq(fitted.stains, -np.log(tile.reshape(-1, 3).T / 240))[0]
    density = REFERENCE_STAINS @ (amounts * (REFERENCE_AMOUNTS / fitted.amounts)[:, None])
    expected = np.minimum(240 * np.exp(-density), 255).T.reshape(tile.shape)
    np.testing.assert_allclose(fitted(tile[None])[0], expected, atol=0.6)


def test_two_laboratories_look_alike_afterwards(tmp_path):
    paths = [
        write_tiff(tmp_path / f"{index}.svs", section(512, stains=stains))
        for index, stains in enumerate([STAINS, OTHER_STAINS])
    ]
    before, after = (
        cv2.absdiff(*(preprocess(path, stain=stain).pixels.ravel() for path in paths)).mean()
        for stain in ("none", "macenko")
    )
    assert after < before / 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("colour", [255, 240, (238, 232, 236), (200, 120, 170), 0])
def test_a_flat_tile_stays_flat_and_as_light_or_dark(colour):
    tiles = np.full((2, 32, 32, 3), colour, np.uint8)
    for fitted in (fit_macenko(tiles), fit_macenko(section(64)[None]), fit_macenko(tiles[:0])):
        result = fitted(tiles)
        assert (result == result[0, 0, 0]).all()
        assert (result.min() > 220) == (tiles.min() > 220)
