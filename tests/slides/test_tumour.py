import json
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from slide_writer import find, preprocessor, section, write_outline, write_tiff

import wsi_bridge
from mmrnet.errors import ImageError, ModelError, RecipeError, RunError
from wsi_bridge.phantom import write_slide
from wsi_bridge.tumour import load_finder, read_outlines

TINY = {"network": "test_resnet", "pretrained": False, "tile_px": 32, "batch_size": 8}
QUICK = {**TINY, "learning_rate": 0.01, "epochs": 3}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Networks this small gain nothing from threads, which crawl on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


def feature(coordinates, name=None, *, kind="Polygon", role="annotation"):
    named = {"classification": {"name": name, "color": [200, 0, 0]}} if name else {}
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": {"objectType": role, **named},
    }


def outlined(folder, document):
    (folder / "a.geojson").write_text(json.dumps(document))
    return read_outlines(folder / "a.geojson")


def tumour_at(outlines, *points_xy):
    mask = outlines.mask((0, 0), 1000, 1000)
    return [bool(mask[y, x]) for x, y in points_xy]


@pytest.mark.parametrize("name", ["Tumor", "tumour", "Cancer", "Tumor: Positive", None])
@pytest.mark.parametrize("wrapped", [True, False])
def test_outlines_keep_holes_and_every_part(tmp_path, name, wrapped):
    parts = [[square(100, 100, 400), square(200, 200, 100)], [square(700, 100, 100)]]
    features = [feature(parts, name, kind="MultiPolygon"), feature([5, 5], "Other", kind="Point")]
    collection = {"type": "FeatureCollection", "features": features}
    outlines = outlined(tmp_path, collection if wrapped else features)
    found = tumour_at(outlines, (150, 150), (250, 250), (750, 150), (150, 750))
    assert found == [True, False, True, False]


def test_a_smaller_area_of_another_class_is_cut_out_and_a_larger_one_is_not(tmp_path):
    features = [
        feature([square(200, 200, 100)], "Necrosis"),
        feature([square(100, 100, 400)], "Tumor"),
        feature([square(0, 0, 1000)], "Region*"),
        feature([square(700, 700, 100)]),
        feature([square(400, 400, 20)], "Immune cells", role="cell"),
    ]
    found = tumour_at(outlined(tmp_path, features), (150, 150), (250, 250), (750, 750), (410, 410))
    assert found == [True, False, False, True]


def test_a_mask_is_placed_and_scaled_as_asked(tmp_path):
    outlines = outlined(tmp_path, feature([square(90_000, 40_000, 5000)], "Tumor"))
    mask = outlines.mask((89_744, 41_000), 1024, 64)
    assert not mask[:, :15].any()
    assert mask[:, 16:].all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<xml/>", "not GeoJSON"),
        ("[1, 2]", "not GeoJSON"),
        (json.dumps(feature([[[0, 0], [1, float("nan")], [2, 0]]])), "damaged"),
        (json.dumps(feature([[0, 0], [1, 1]])), "damaged"),
        ('{"type": "FeatureCollection", "features": []}', "no area"),
        (json.dumps(feature([square(0, 0, 9)], "Non-tumor")), "Non-tumor, and none is plainly"),
    ],
)
def test_bad_outlines_are_refused_by_name(tmp_path, text, message):
    (tmp_path / "bad.geojson").write_text(text)
    with pytest.raises(ImageError, match=f"bad.geojson.*{message}"):
        read_outlines(tmp_path / "bad.geojson")


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for seed, mpp in enumerate([2, 2, 1, 2]):
        path = folder / f"{seed}.tif"
        outline = path.with_suffix(".geojson")
        write_slide(path, positive=seed % 2, seed=seed, mpp=mpp, side_um=1024, outline=outline)
    return folder


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    """A whole phantom as one image of 4 µm/px, and its tumour."""
    path = tmp_path_factory.mktemp("unseen") / "a.tif"
    outline = path.with_suffix(".geojson")
    write_slide(path, positive=True, seed=9, mpp=2, side_um=1024, outline=outline)
    with wsi_bridge.open_slide(path) as slide:
        return slide.thumbnail(256), read_outlines(outline).mask((0, 0), 512, 256)


@pytest.fixture
def classes(tmp_path, unseen):
    """Tiles of stroma and of tumour, from two slides."""
    image = Image.fromarray(unseen[0])
    for name, top in (("stroma", 26), ("lesion", 120)):
        for index in range(8):
            file = tmp_path / "classes" / name / f"slide{index % 2}" / f"{index}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            image.crop((96 + 4 * index, top, 128 + 4 * index, top + 32)).save(file)
    return tmp_path / "classes"


def is_seen(path, finder):
    """Tell whether a model with this finder would know the slide for one of the finder's."""
    outlines = write_outline(finder.with_name("all.json"), 0, 0, 9999, 9999)
    reader = preprocessor(mpp=2, tumour={"finder": finder})
    preprocessed = reader.preprocess(*find(path, {"outlines": str(outlines)}))
    return not reader.seen.isdisjoint(preprocessed.source_hashes)


def dice(found, truth):
    return 2 * (found * truth).sum() / (found.sum() + truth.sum())


def test_a_segmenter_from_outlines_finds_the_tumour_of_another_slide(slides, unseen, tmp_path):
    out = tmp_path / "finder.safetensors"
    finder = wsi_bridge.train_tumour(slides, out, tile_um=128, **QUICK)
    held = finder.card.held_out
    assert (finder.mpp, finder.card.kind, finder.card.phantom) == (4, "fcn", True)
    assert (held["split_by"], held["groups"]) == ("slide", 1)
    assert held["dice"] > 0.8
    assert str(slides).encode() not in out.read_bytes()
    assert finder.card.all_slides_known
    assert is_seen(shutil.copy(slides / "2.tif", tmp_path / "renamed.tif"), out)
    assert not is_seen(write_tiff(tmp_path / "2.tif", section(), mpp=1), out)

    image, truth = unseen
    (found,) = finder(image[None, :200], 4)
    assert set(np.unique(found)) == {0, 1}
    assert dice(found, truth[:200]) > 0.8
    finer = image[:200].repeat(2, axis=0).repeat(2, axis=1)
    assert dice(finder(finer[None], 2)[0, ::2, ::2], found) > 0.97
    assert dice(load_finder(out, runtime="torch")(image[None, :200], 4)[0], found) > 0.99
    assert finder(image[None, 120:136, 120:136], 4).all()
    assert finder(image[None][:0], 4).shape == (0, 256, 256)


def test_deeplab_learns_from_masks_and_asks_which_value_is_tumour(unseen, tmp_path):
    image, truth = unseen
    for part, pixels in (("images", image), ("masks", np.uint8(1 + truth))):
        (tmp_path / part).mkdir()
        for turn in range(2):
            Image.fromarray(np.rot90(pixels, turn)).save(tmp_path / part / f"{turn}.png")
    out, options = tmp_path / "f.safetensors", {"kind": "deeplabv3", "mpp": 4, **QUICK}
    with pytest.raises(RecipeError, match="classes 1, 2 is tumour"):
        wsi_bridge.train_tumour(tmp_path, out, **options)
    finder = wsi_bridge.train_tumour(tmp_path, out, tumour=["2"], tile_um=128, **options)
    assert finder.card.held_out["split_by"] == "image"
    assert finder.card.held_out["dice"] > 0.8

    with pytest.raises(RecipeError, match="nat_test gives no map"):
        wsi_bridge.train_tumour(
            tmp_path, out, tumour=["2"], overwrite=True, **options | {"network": "nat_test"}
        )
    (tmp_path / "masks" / "1.png").unlink()
    with pytest.raises(ImageError, match=r"no mask.*1\.png"):
        wsi_bridge.train_tumour(tmp_path, out, overwrite=True, **options)


def test_a_finder_from_tiles_knows_their_slides_and_patients_by_name(classes, tmp_path):
    for folder in classes.iterdir():
        (folder / "slide0").rename(folder / "TCGA-AA-0001-01Z-00-DX1")
        (folder / "slide1").rename(folder / "H21-4400")
    out = tmp_path / "f.safetensors"
    wsi_bridge.train_tumour(classes, out, mpp=4, tumour=["lesion"], **QUICK)
    assert not re.search(b"(?i)TCGA|H21-4400", out.read_bytes())
    expected = {"TCGA-AA-0001-01Z-00-DX2.svs": True, "TCGA-AA-0002-01Z-00-DX1.svs": False}
    expected |= {"h21-4400.svs": True, "H21-4401.svs": False}
    image = section()
    assert {n: is_seen(write_tiff(tmp_path / n, image, mpp=1), out) for n in expected} == expected
    assert "could not be checked" not in preprocessor(tumour={"finder": out}).description

    card = load_finder(out).card.model_dump_json(exclude={"seen", "all_slides_known"})
    save_file(load_file(out), tmp_path / "unrecorded.safetensors", {"tumour_finder": card})
    reader = preprocessor(tumour={"finder": tmp_path / "unrecorded.safetensors"})
    assert not reader.seen
    assert "could not be checked" in reader.description


def test_nothing_about_class_folders_is_guessed(classes, tmp_path):
    out = tmp_path / "f.safetensors"
    with pytest.raises(ImageError, match="--mpp"):
        wsi_bridge.train_tumour(classes, out, tumour=["lesion"], **QUICK)
    with pytest.raises(RecipeError, match=r"lesion, stroma is tumour.*--tumour"):
        wsi_bridge.train_tumour(classes, out, mpp=4, **QUICK)
    with pytest.raises(RecipeError, match="needs masks"):
        wsi_bridge.train_tumour(classes, out, mpp=4, tumour=["lesion"], kind="fcn", **QUICK)
    shutil.rmtree(classes / "lesion" / "slide1")
    with pytest.raises(ImageError, match="at least two slides"):
        wsi_bridge.train_tumour(classes, out, mpp=4, tumour=["lesion"], **QUICK)
    (classes / "stroma" / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(ImageError, match=r"cut\.png cannot be read"):
        wsi_bridge.train_tumour(classes, out, mpp=4, tumour=["lesion"], **QUICK)
    assert not out.exists()


def test_a_stopped_run_resumes_to_the_same_file_and_none_is_overwritten(
    classes, tmp_path, monkeypatch
):
    monkeypatch.setattr("mmrnet.training.trainer.CHECKPOINT_EVERY_S", 0)
    options = {**QUICK, "mpp": 4, "tumour": ["lesion"], "epochs": 12, "stain": "macenko"}
    unbroken, out = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    card = wsi_bridge.train_tumour(classes, unbroken, **options).card
    assert (card.stain, card.held_out["tiles"], card.held_out["accuracy"]) == ("macenko", 8, 1)

    def stop(stage, done, total):
        if stage.startswith("Training") and done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wsi_bridge.train_tumour(classes, out, progress=stop, **options)
    assert not out.exists()
    steps = []
    wsi_bridge.train_tumour(classes, out, progress=lambda *step: steps.append(step), **options)
    assert steps[0] == ("Training the finder", 3, 12)
    assert out.read_bytes() == unbroken.read_bytes()
    with pytest.raises(RunError, match="--overwrite"):
        wsi_bridge.train_tumour(classes, out, **options)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A classifier saved as timm saves one for the hub, and that folder."""
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3).eval()
    torch.nn.init.normal_(model.fc.weight, std=3)
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0, 0, 0), "std": (1, 1, 1)}
    folder = tmp_path_factory.mktemp("published")
    names = {"label_names": ["STR", "TUM", "ADI"]}
    timm.models._hub.save_for_hf(model, folder, model_config=names, safe_serialization=True)
    return model, folder


def test_an_imported_classifier_gives_its_own_probabilities(published, tmp_path):
    model, folder = published
    out = tmp_path / "f.safetensors"
    wsi_bridge.import_tumour(f"local-dir:{folder}", out, mpp=2)
    finder = pickle.loads(pickle.dumps(load_finder(out, runtime="openvino-float32")))
    assert (finder.tile_px, finder.card.tumour) == (32, ("TUM",))

    rng = np.random.default_rng(0)
    tiles = np.uint8(rng.random((4, 32, 32, 3)) * rng.integers(256, size=(4, 1, 1, 3)))
    with torch.no_grad():
        expected = model(torch.tensor(tiles).permute(0, 3, 1, 2) / 255).softmax(1)[:, 1].numpy()
    assert np.ptp(expected) > 0.01
    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(lambda tile: finder(tile[None], 2), tiles)))
    assert (found.shape, found.dtype) == ((4, 1, 1), np.float32)
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-4)
    mosaic = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
    assert finder(mosaic[None], 2).item() == pytest.approx(expected.mean(), abs=1e-4)


def test_a_weights_file_needs_its_tumour_output_and_its_own_network(published, tmp_path):
    out, options = tmp_path / "f.safetensors", {"weights": published[1] / "model.safetensors"}
    with pytest.raises(RecipeError, match="0, 1, 2 is tumour"):
        wsi_bridge.import_tumour("test_resnet", out, mpp=1, **options)
    with pytest.raises(RecipeError, match="not a whole timm resnet10t"):
        wsi_bridge.import_tumour("resnet10t", out, mpp=1, tumour=["1"], **options)
    finder = wsi_bridge.import_tumour("test_resnet", out, mpp=1, tumour=["0", "1"], **options)
    assert finder.card.is_tumour == [True, True, False]


def test_other_files_are_not_taken_for_finders(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "plain.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "plain.safetensors").read_bytes()[:-1])
    for name in ("plain", "cut", "absent"):
        with pytest.raises(ModelError, match=f"{name}.*mmrnet train-tumour"):
            load_finder(tmp_path / f"{name}.safetensors")


def test_the_command_trains_on_real_tissue_classes(real_data, tmp_path):
    command = [Path(sys.executable).with_name("mmrnet"), "train-tumour", "--mpp", "0.5"]
    command += ["--out", tmp_path / "f.safetensors"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 2
    command += [real_data / "tiles" / "tissue-classes", "--no-pretrained", "--epochs", "1"]
    command += ["--network", "test_resnet", "--tile-px", "56"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "56 px at 2 µm/px" in done.stdout
    assert "Tumour class: TUM.\nOn 14 tiles" in done.stdout
    assert "may be too high" in done.stderr
