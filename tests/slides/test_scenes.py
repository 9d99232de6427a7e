import json

import numpy as np
import pytest
import tifffile
from slide_writer import find, preprocess, preprocessor, reduced, section, write_ome, write_outline

from mmrnet.errors import ImageError
from wsi_bridge.explain import explain
from wsi_bridge.tumour.datasets import find_dataset

FIRST, SECOND = section(512, seed=1), section(768, seed=2)[:512]


def write_scenes(path, *images):
    """Each image is its pixels, its name and its µm/px."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for pixels, name, mpp in images:
            size = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(pixels, photometric="rgb", metadata={"Name": name, **size})
    return path


@pytest.fixture
def two(tmp_path):
    return write_scenes(tmp_path / "a.ome.tif", (FIRST, "a #1", 0.5), (SECOND, "a #2", 0.5))


def test_every_scene_is_read_and_no_label_overview_or_reduced_copy(tmp_path):
    path = write_scenes(
        tmp_path / "a.ome.tif",
        (section(1024), "macro image", 0.5),
        (FIRST, "label-free #1", 0.5),
        (section(300)[:200], "unnamed label", None),
        (section(400)[:150], "whole glass", 30),
        (SECOND, "a #2", 0.5),
        (reduced(SECOND, 2), "a #3", 1),
    )
    preprocessed = preprocess(path)
    assert preprocessed.source == "a.ome.tif scene 1 (16 tiles) + a.ome.tif scene 2 (24 tiles)"
    assert not preprocessed.warnings
    assert len(np.unique(np.column_stack(preprocessed.geometry[:2]), axis=0)) == 40
    alone = [
        preprocess(write_ome(tmp_path / "b.ome.tif", image)).pixels for image in (FIRST, SECOND)
    ]
    np.testing.assert_allclose(preprocessed.pixels, np.concatenate(alone), atol=1)


def test_scenes_of_one_shape_keep_their_own_resolutions(tmp_path):
    scenes = (FIRST, "20x", 0.5), (FIRST[::-1], "40x", 0.25), (FIRST[:320, :320], "small", 0.5)
    layout = preprocess(write_scenes(tmp_path / "a.ome.tif", *scenes)).geometry
    assert layout.files.tolist() == [0] * 16 + [1] * 4 + [2] * 4


def test_each_scene_gets_its_own_pictures(two, tmp_path):
    reader = preprocessor()
    (case,) = find(two, {})
    explain(case, reader.preprocess(case), {"tiles": np.zeros(40)}, tmp_path / "r", reader)
    for number, tiles in (1, 16), (2, 24):
        assert (tmp_path / f"r-slide{number}-heatmap.png").exists()
        objects = json.loads((tmp_path / f"r-slide{number}.geojson").read_bytes())
        assert len(objects["features"]) == tiles


def test_outlines_must_name_their_scene(two, tmp_path):
    outlines = write_outline(tmp_path / "a.geojson", 512, 0, 768, 512)
    with pytest.raises(ImageError, match=r"2 scenes.*a\.ome\.scene1\.geojson"):
        preprocess(two)
    outlines.rename(tmp_path / "a.scene2.geojson")
    preprocessed = preprocess(two)
    assert preprocessed.source == "a.ome.tif scene 2 (8 tiles within outlines)"
    assert "scene 1 has no outlines" in preprocessed.warnings[0]
    (item,) = find_dataset(tmp_path, mpp=None, tile_um=None, tumour=()).items
    assert item.scene == 2
