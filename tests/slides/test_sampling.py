import math
from fractions import Fraction

import numpy as np
import pytest
from slide_writer import (
    TILE_PX,
    find,
    preprocess,
    preprocessor,
    reduced,
    section,
    write_outline,
    write_tiff,
)

from mmrnet.errors import ImageError, RecipeError
from wsi_bridge.sampling import decision_weights, sample_iteratively, sample_spread
from wsi_bridge.slide import open_slide
from wsi_bridge.tiling import Stage, sample_tiles, tile_grid
from wsi_bridge.whole_slides import sample_slides

IMAGE = section()
CELLS = np.argwhere(np.ones((40, 40)))


def test_spread_sampling_covers_the_tissue_and_reads_only_what_it_needs():
    asked = []

    def score(indices):
        asked.extend(indices)
        return np.where(indices % 7, 1, np.nan)

    chosen = sample_spread(CELLS, score, 100)
    assert len(set(chosen)) == 100
    assert [index for index in asked if index % 7] == list(chosen)
    in_each_block = np.histogram2d(*CELLS[chosen].T, bins=4)[0]
    assert 3 <= in_each_block.min() <= in_each_block.max() <= 9


def test_iterative_sampling_follows_equation_12():
    rng = np.random.default_rng(0)
    scores = np.where(rng.random(len(CELLS)) < 0.3, np.nan, rng.random(len(CELLS)))
    scores[[5, 800]] = 1
    left, expected = list(np.flatnonzero(~np.isnan(scores))), []
    while left:
        expected.append(max(left, key=scores.__getitem__))
        left = [index for index in left if math.dist(CELLS[index], CELLS[expected[-1]]) >= 3]
    for count in (20, 1000):
        chosen = sample_iteratively(CELLS, scores.__getitem__, count, 3)
        assert sorted(chosen) == sorted(expected[:count])


def test_weights_follow_equation_15():
    shares = [Fraction(n, 40) for n in range(41)]
    middle = [(math.floor(10 * x) + math.ceil(10 * x)) / 2 / 10 for x in shares]
    omega = [0.01] * 20 + middle[20:40] + [0.95]
    np.testing.assert_allclose(decision_weights(np.array(shares, np.float32)), np.exp(omega))


def test_outlines_blank_filter_and_weigh_tiles_by_equations_9_to_13(tmp_path):
    path = write_tiff(tmp_path / "a.svs", IMAGE)
    # In the top row it covers 5%, all and 75% of three tiles.
    outline = write_outline(tmp_path / "a.geojson", 122, -9, 351, 127)
    reader = preprocessor(tumour={"required": True, "min_score": 0.1, "mask": True})
    (case,) = find(path, {})
    bag = reader.bags(reader.preprocess(case))["tiles"]
    assert outline in case.files
    assert bag.positions.tolist() == [[128, 0], [256, 0]]
    expected = reduced(IMAGE[:128, 256:384], 2)
    expected[:, 48:] = 255
    np.testing.assert_array_equal(bag.images[1], expected)
    by_hand = (0.2 * math.exp(0.95) + 0.9 * math.exp(0.75)) / (math.exp(0.95) + math.exp(0.75))
    assert np.average([0.2, 0.9], weights=bag.weights) == pytest.approx(by_hand)


class NucleusFinder:
    """A segmenter that needs no training: dark pixels are tumour."""

    mpp, stain = 1.0, "none"

    def __call__(self, tiles, mpp):
        return (tiles[..., 0] < 150).astype(np.float32)


@pytest.mark.parametrize("sampling", ["spread", "iterative"])
def test_a_segmenters_pixels_give_the_score_of_equations_9_to_11(tmp_path, sampling):
    tumour = {"min_score": 0.2, "mask": True}
    config = preprocessor(sampling=sampling, tumour=tumour).config
    with open_slide(write_tiff(tmp_path / "a.svs", IMAGE)) as slide:
        cut = sample_tiles(slide, tile_grid(slide, config), config, 4, NucleusFinder())
    assert len(cut.tiles) == 4
    for (x, y), tile, score in zip(cut.stages[Stage.SAMPLED], cut.tiles, cut.scores, strict=True):
        raw = reduced(IMAGE[y : y + TILE_PX, x : x + TILE_PX], 2)
        assert 0.2 < score == pytest.approx(np.mean(raw[..., 0] < 150))
        np.testing.assert_array_equal(tile, np.where(raw[..., :1] < 150, raw, 255))


def test_a_slide_without_tumour_is_refused_with_the_counts(tmp_path):
    path = write_tiff(tmp_path / "a.svs", IMAGE)
    config = preprocessor().config
    with open_slide(path) as slide, pytest.raises(ImageError, match=r"64 sharp, 0 tumour"):
        sample_tiles(slide, tile_grid(slide, config), config, 4, NucleusFinder())
    elsewhere = write_outline(tmp_path / "other.geojson", 2000, 2000, 3000, 3000)
    with pytest.raises(ImageError, match="64 free of ink, 0 inside the outlines"):
        preprocess(path, {"outlines": str(elsewhere)})


def test_a_recipe_that_needs_a_finder_says_how_to_get_one_before_reading(tmp_path):
    (tmp_path / "a.svs").touch()
    with pytest.raises(ImageError, match=r"mmrnet train-tumour.*slide.tumour.required=false"):
        preprocess(tmp_path / "a.svs", tumour={"required": True})
    with pytest.raises(RecipeError, match="no file"):
        preprocessor(tumour={"finder": tmp_path / "absent.safetensors"})


def test_the_same_tiles_come_each_time_and_the_stages_place_them(tmp_path):
    reader = preprocessor(max_tiles=12)
    (case,) = find(write_tiff(tmp_path / "a.svs", IMAGE), {})
    preprocessed, (slide,) = reader.preprocess(case), sample_slides(case, reader.config, None, [])
    stages = slide.sample.stages
    assert [len(corners) for corners in stages.values()] == [64, 64, 64, 12, 12, 12]
    np.testing.assert_array_equal(stages[Stage.SAMPLED], preprocessed.geometry.corners_xy)
    assert reader.bags(preprocessed)["tiles"].weights is None
    drawn = reader.draw(preprocessed, "tiles", 24, np.random.default_rng(0))
    assert np.unique(drawn, axis=0, return_counts=True)[1].tolist() == [2] * 12
