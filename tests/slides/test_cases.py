import json

import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image
from safetensors.numpy import save_file
from slide_writer import (
    find,
    preprocess,
    preprocessor,
    section,
    write_outline,
    write_tiff,
    write_tiles,
)

from mmrnet import load_recipe
from mmrnet.errors import ImageError, RecipeError
from mmrnet.execution import Pool
from mmrnet.progress import silent
from mmrnet.tables import read_cohort
from mmrnet.workflows.cohort_building import build_cohort
from mmrnet.workflows.preprocessing import preprocess_cohort
from wsi_bridge.case_finder import SlideFinder
from wsi_bridge.modality import SLIDES
from wsi_bridge.preprocessor import SlidePreprocessor

DOWNLOAD = {
    "TCGA-A6-0001-01Z-00-DX1": 512,
    "TCGA-A6-0001-01Z-00-DX2": 256,
    "TCGA-A6-0001-01A-01-TS1": 256,
    "TCGA-A6-0001-11Z-00-DX1": 256,
    "TCGA-3L-0002-01Z-00-DX1": 256,
    "TCGA-3L-0003-01A-01-BS1": 256,
    "TCGA-3L-0004-01Z-00-DX1": 256,
}


@pytest.fixture
def download(tmp_path):
    for index, (name, side_px) in enumerate(DOWNLOAD.items()):
        write_tiff(tmp_path / f"gdc/uuid{index}/{name}.ab12.svs", section(side_px, index))
    return tmp_path / "gdc"


def test_a_patients_diagnostic_slides_are_one_case_sampled_by_area(download):
    reader = preprocessor(max_tiles=10)
    cases = {case.identifiers["patient_id"]: case for case in find(download, {})}
    preprocessed = reader.preprocess(cases["TCGA-A6-0001"])
    assert preprocessed.geometry.files.tolist() == [0] * 8 + [1] * 2
    assert sum("is left out" in warning for warning in preprocessed.warnings) == 2
    with pytest.raises(ImageError, match="frozen section"):
        reader.preprocess(cases["TCGA-3L-0003"])
    named = preprocess(next(download.glob("*/*BS1*")))
    assert len(named.pixels) == 4
    assert "frozen section" in named.warnings[0]
    assert named.warnings[0].code == "not-diagnostic"


def test_one_damaged_slide_of_a_patient_is_a_warning(download):
    next(download.glob("uuid0/*")).write_text("not a slide")
    reader = preprocessor()
    preprocessed = reader.preprocess(find(download, {})[0])
    assert preprocessed.geometry.files.tolist() == [1] * 4
    assert any("cannot be read" in warning for warning in preprocessed.warnings)


def test_a_tcga_download_becomes_a_cohort_with_sites(download, tmp_path):
    rows = ["A6-0001,MSI-H", "3L-0002,MSS", "3L-0003,MSS", "3L-0004,MSS", "3L-0004,MSI-H"]
    (tmp_path / "labels.csv").write_text("patient,msi\n" + "".join(f"TCGA-{r}\n" for r in rows))
    out = tmp_path / "cohort.csv"
    built = build_cohort(download, tmp_path / "labels.csv", out, recipe=preprocessor().recipe)
    assert built.excluded == {"not a diagnostic tumour slide": 3, "conflicting labels": 1}
    assert pd.read_csv(out).site.tolist() == ["3L", "A6", "A6"]
    usable = preprocess_cohort(
        read_cohort(out).patients, SlideFinder(), preprocessor(), pool=Pool(), progress=silent
    )
    assert [len(cases) for cases in usable.images] == [1, 2]


def test_a_cohort_gives_each_slide_its_scale_and_outlines_and_outlasts_a_bad_one(tmp_path):
    rows = ["patient_id,path,label,mpp,outlines"]
    for index in range(30):
        write_tiff(tmp_path / f"{index}.svs", section(256, index), mpp=None)
        rows.append(f"P{index},{index}.svs,{'MSS' if index % 2 else 'MSI-H'},0.5,left.geojson")
    write_outline(tmp_path / "left.geojson", 0, 0, 128, 256)
    (tmp_path / "7.svs").write_bytes(b"")
    (tmp_path / "cohort.csv").write_text("\n".join(rows))
    usable = preprocess_cohort(
        read_cohort(tmp_path / "cohort.csv").patients,
        SlideFinder(),
        preprocessor(),
        pool=Pool(),
        progress=silent,
    )
    assert [patient.id for patient, _ in usable.refused] == ["P7"]
    assert [len(cases[0].details.geometry.files) for cases in usable.images] == [2] * 29
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".svs")]


def test_a_mirax_slide_owns_its_folder(tmp_path):
    (tmp_path / "a.mrxs").touch()
    write_tiles(tmp_path / "a", count=1)
    (tmp_path / "a" / "Slidedat.ini").touch()
    (case,) = find(tmp_path, {})
    assert {file.name for file in case.files} == {"a.mrxs", "Slidedat.ini", "0.png"}


def test_slides_and_tiles_are_recognised_and_ct_with_a_screenshot_is_not(download, tmp_path):
    tiles = write_tiles(tmp_path / "tiles")
    assert all(map(SLIDES.recognises, (download, tiles)))
    (tiles / "IM1").write_bytes(bytes(128) + b"DICM")
    assert not SLIDES.recognises(tiles)


@pytest.mark.parametrize("name", ["{}.png", "{}.tif"])
def test_ready_cut_tiles_are_used_as_they_are(tmp_path, name):
    (write_tiles(tmp_path, 5, name) / name.format("broken")).touch()
    preprocessed = preprocess(tmp_path, stain="macenko", tumour={"required": True})
    np.testing.assert_array_equal(preprocessed.pixels, [section(64, seed) for seed in range(5)])
    assert "Skipped 1" in preprocessed.warnings[0]
    assert len(preprocess(tmp_path, max_tiles=2).pixels) == 2


def test_real_ready_cut_tiles_are_one_case_for_each_patient(real_data):
    folder = real_data / "tiles" / "msi-colorectal"
    cases = find(folder, {})
    assert (len(cases), sum(len(case.files) for case in cases)) == (230, 2340)
    assert preprocess(folder / "TCGA-3L-AA1B", image_px=224).pixels.shape == (7, 224, 224, 3)


def trained_on(paths, **settings):
    facts = [preprocess(path, **settings).facts for path in paths]
    return SlidePreprocessor(preprocessor(**settings).recipe_for(facts))


def prepared_by(model, path, **options):
    return model.preprocess(SlideFinder().find(path, options)[0])


@pytest.fixture
def inputs(tmp_path):
    return write_tiles(tmp_path / "tiles"), write_tiff(tmp_path / "a.svs", section(512))


def test_a_model_of_ready_cut_tiles_takes_slides_only_once_it_knows_how_they_were_cut(inputs):
    tiles, slide = inputs
    model = trained_on([tiles])
    assert len(prepared_by(model, tiles).pixels) == 3
    with pytest.raises(ImageError, match=r"slide.ready_cut.mpp.*slide.ready_cut.stain"):
        prepared_by(model, slide)
    with pytest.raises(ImageError, match="cannot be cut to match"):
        model.bags(preprocess(slide))
    told = prepared_by(trained_on([tiles], ready_cut={"mpp": 2, "stain": "macenko"}), slide)
    assert told.geometry.sides_px.tolist() == [256] * 4  # 64 px of 2 µm, on a scan at 0.5.
    assert told.facts["stain"] == "macenko"


def test_a_model_of_slides_takes_only_tiles_of_its_own_size(inputs):
    tiles, slide = inputs
    model = trained_on([slide])
    assert len(prepared_by(model, tiles, mpp="1").pixels) == 3
    with pytest.raises(ImageError, match="--mpp"):
        prepared_by(model, tiles)
    with pytest.raises(ImageError, match=r"Tiles of 32 µm.*64 µm"):
        prepared_by(model, tiles, mpp="0.5")


def test_a_cohort_may_mix_slides_and_tiles_only_if_they_are_alike(inputs):
    for stated in ({}, {"mpp": 2, "stain": "none"}, {"mpp": 1, "stain": "macenko"}):
        with pytest.raises(RecipeError, match="mixes unlike tiles"):
            trained_on(inputs, ready_cut=stated)
    assert trained_on(inputs, ready_cut={"mpp": 1, "stain": "none"}).config.ready_cut.used


def test_a_model_carries_its_finder_and_the_cache_key_follows_its_bytes(tmp_path):
    finder, carried = tmp_path / "mine.safetensors", tmp_path / "tumour-finder.safetensors"
    card = {"kind": "classifier", "blueprint": {}, "classes": ["other", "tumour"], "mpp": 1}
    card |= {"tumour": ["tumour"], "tile_px": 32, "stain": "none"}
    about = {"tumour_finder": json.dumps(card)}
    save_file({"weight": np.zeros(1)}, finder, about)
    training = preprocessor(tumour={"finder": finder})
    assert training.assets == {carried.name: finder}
    assert str(tmp_path) not in training.recipe_for([]).model_dump_json()
    finder.rename(carried)
    assert SlidePreprocessor(training.recipe, tmp_path).settings == training.settings
    save_file({"weight": np.ones(1)}, carried, about)
    assert SlidePreprocessor(training.recipe, tmp_path).settings != training.settings


def test_ready_cut_tiles_of_normal_tissue_are_left_out(tmp_path):
    for number, sample in enumerate(("01Z-00-DX1", "11A-01-TS1", "01A-01-TS1")):
        pixels = np.random.default_rng(number).integers(80, 220, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"TCGA-AA-0001-{sample}.png")
    slides = SlidePreprocessor(load_recipe("slide-msi"))
    preprocessed = slides.preprocess(*find(tmp_path, {}))
    assert len(preprocessed.pixels) == 2
    assert "normal tissue by their barcode, and are left out" in " ".join(preprocessed.warnings)


def test_a_speck_on_a_whole_slide_is_refused_and_a_crop_of_it_is_not(tmp_path):
    image = np.full((1536, 1536, 3), 240, np.uint8)
    image[256:384, 256:512] = section(256)[:128]
    with pytest.raises(ImageError, match=r"144 on the grid.*Only 2 could be sampled"):
        preprocess(write_tiff(tmp_path / "speck.svs", image))
    assert len(preprocess(write_tiff(tmp_path / "crop.svs", image[:640, :640])).pixels) == 2
