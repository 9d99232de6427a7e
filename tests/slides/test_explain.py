import json

import matplotlib
import numpy as np
import pytest
from PIL import Image
from slide_writer import find

from mmrnet.model.cases import Evidence
from wsi_bridge.modality import SLIDES
from wsi_bridge.phantom import write_slide
from wsi_bridge.preprocessor import SlidePreprocessor
from wsi_bridge.recipe import SlideConfig, SlideRecipe

PREPROCESSOR = SlidePreprocessor(SlideRecipe(slide=SlideConfig(mpp=2, tile_px=64, image_px=64)))


def explained(path, out, score):
    (case,) = find(path, {})
    preprocessed = PREPROCESSOR.preprocess(case)
    scores = np.float32(score(preprocessed.geometry))
    evidence = Evidence(
        scores={"tiles": scores}, maps=None, positive="", notice="For research use."
    )
    SLIDES.write_heatmaps(PREPROCESSOR, case, preprocessed, evidence, out / "case.svs-1")
    return preprocessed, scores


def notice(file):
    with Image.open(file) as picture:
        return picture.info["Disclaimer"]


@pytest.fixture(scope="module")
def top_right(tmp_path_factory):
    """The outputs for a phantom whose tiles score 1 in the top right quarter and 0 elsewhere."""
    folder = tmp_path_factory.mktemp("explain")
    write_slide(folder / "a.tif", positive=True, seed=0, mpp=1, side_um=1024, ink=True)
    out = folder / "out"
    return out, *explained(
        folder / "a.tif", out, lambda at: (at.corners_xy[:, 0] >= 512) & (at.corners_xy[:, 1] < 512)
    )


def test_a_slide_gets_three_pictures_that_say_research_use_and_phantom(top_right):
    out = top_right[0]
    pictures = {f"case.svs-1-{name}.png" for name in ("heatmap", "filters", "top-tiles")}
    assert {file.name for file in out.iterdir()} == {*pictures, "case.svs-1.geojson"}
    for name in pictures:
        assert "research use" in notice(out / name)
        assert "phantom" in notice(out / name)


def test_the_heatmap_puts_high_scores_where_their_tiles_lie(top_right):
    with Image.open(top_right[0] / "case.svs-1-heatmap.png") as picture:
        pixels = np.asarray(picture.convert("RGB"), int)

    def centre_yx(score):
        colour = matplotlib.colormaps["viridis"](score, bytes=True)[:3]
        return np.median(np.argwhere(abs(pixels - colour).max(axis=2) < 55), axis=0)

    down, right = centre_yx(1.0) - centre_yx(0.0)
    assert down < -100
    assert right > 100


def test_geojson_has_a_closed_square_with_its_score_for_each_tile(top_right):
    out, preprocessed, scores = top_right
    features = json.loads((out / "case.svs-1.geojson").read_text())["features"]
    assert len(features) == len(scores) > 10
    for feature, (x, y), score in zip(
        features, preprocessed.geometry.corners_xy, scores, strict=True
    ):
        square = [[x, y], [x + 128, y], [x + 128, y + 128], [x, y + 128], [x, y]]
        assert feature["geometry"] == {"type": "Polygon", "coordinates": [square]}
        assert feature["properties"]["objectType"] == "tile"
        assert feature["properties"]["measurements"]["mmrnet score"] == score
        assert "research use" in feature["properties"]["metadata"]["mmrnet"]


def test_each_of_a_patients_slides_gets_its_own_tiles(tmp_path):
    for seed in (1, 2):
        name = f"slides/TCGA-AA-0001-01Z-00-DX{seed}.tif"
        write_slide(tmp_path / name, positive=True, seed=seed, mpp=2, side_um=768)
    explained(tmp_path / "slides", tmp_path, lambda tiles: tiles.files)
    for index in (0, 1):
        text = (tmp_path / f"case.svs-1-slide{index + 1}.geojson").read_text()
        found = [one["properties"]["measurements"] for one in json.loads(text)["features"]]
        assert {one["mmrnet score"] for one in found} == {index}


def test_ready_cut_tiles_get_only_their_top_tiles_best_first(tmp_path):
    (tmp_path / "tiles").mkdir()
    for index, colour in enumerate([(200, 0, 0), (0, 0, 200)]):
        tile = Image.new("RGB", (64, 64), colour)
        tile.putpixel((0, 0), (255, 255, 255))
        tile.save(tmp_path / "tiles" / f"${index}$.png")
    explained(tmp_path / "tiles", tmp_path / "out", lambda tiles: tiles.files)
    (file,) = (tmp_path / "out").iterdir()
    assert (file.name, notice(file)) == ("case.svs-1-top-tiles.png", "For research use.")
    with Image.open(file) as picture:
        pixels = np.asarray(picture.convert("RGB"))
    red_x, blue_x = (
        np.argwhere((pixels == colour).all(axis=2))[:, 1].mean()
        for colour in [(200, 0, 0), (0, 0, 200)]
    )
    assert blue_x < red_x
