import json
import shutil
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from feature_writer import clam, grid, npy, pt, stamp, trident
from PIL import Image
from sklearn.metrics import roc_auc_score

import mmrnet
from mmrnet.errors import RecipeError
from mmrnet.model.domain_gate import feature_moments, fit_gate
from mmrnet.model.head_factory import new_head
from wsi_bridge.feature_files import open_features
from wsi_bridge.modality import SLIDES

WIDTH = 32
USUAL = 2 * np.random.default_rng(0).normal(size=WIDTH)


def bag(seed, positive=False, count=40):
    features = USUAL + np.random.default_rng([1, seed]).normal(size=(count, WIDTH))
    features[::4, :8] += 2 * positive
    return features.astype(np.float32)


def read(path, recipe="slide-msi", **settings):
    recipe = SLIDES.adapted(mmrnet.load_recipe(recipe, settings), [path])
    (case,) = SLIDES.finder(recipe).find(path, {})
    return SLIDES.preprocessor(recipe, None).preprocess(case)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Patient 0 has two slides, and patient 41's file is a shuffled copy of patient 39's."""
    folder = tmp_path_factory.mktemp("features")
    (export := folder / "export").mkdir()
    ids = [f"TCGA-AA-{n:04}" for n in range(42)]
    for n, name in enumerate(ids[:41]):
        trident(export / f"{name}-01Z-00-DX1.h5", bag(n, n % 2, 20 + n))
    trident(export / f"{ids[0]}-01Z-00-DX2.h5", bag(100))
    stamp(export / f"{ids[41]}-01Z-00-DX1.h5", bag(39, True, 59)[::-1])
    Image.new("RGB", (64, 64)).save(export / "thumbnail.jpg")
    labels = pd.DataFrame({"patient_id": ids, "msi": ["MSS", "MSI-H"] * 21})
    labels.to_csv(folder / "labels.csv", index=False)
    mmrnet.build_cohort(export, folder / "labels.csv", folder / "cohort.csv")
    settings = {"split.folds": 2, "split.test_fraction": 0.3}
    return mmrnet.train(folder / "cohort.csv", folder / "run", settings=settings).folder


@pytest.fixture(scope="module")
def model(run):
    return mmrnet.load_model(run)


def test_a_model_of_features_holds_no_encoder_and_records_its_own(run, model):
    assert [file for file in (run / "model").iterdir() if "encoder" in file.name] == []
    made = model.recipe.slide.features
    assert (made.width, made.encoder, made.tile_um) == (WIDTH, "uni_v1", 128)
    tested = pd.read_csv(run / "predictions.csv").groupby("label")["probability"]
    assert tested.min()[1] > tested.max()[0]


def test_a_shuffled_copy_in_half_precision_is_one_patient(run):
    excluded = pd.read_csv(run / "excluded.csv")
    assert excluded["patient_id"].tolist() == ["TCGA-AA-0041"]
    assert "same images as TCGA-AA-0039" in excluded["reason"][0]


def test_evaluation_leaves_out_the_models_patients_and_repeats_the_test(run, tmp_path):
    mmrnet.evaluate(run.parent / "cohort.csv", model=run, out=tmp_path)
    before, after = (
        pd.read_csv(one / "predictions.csv").sort_values("patient_id") for one in (run, tmp_path)
    )
    assert after["patient_id"].tolist() == before["patient_id"].tolist()
    np.testing.assert_allclose(after["probability"], before["probability"], atol=1e-5)


def test_every_format_gives_the_same_answer(model, tmp_path):
    features = bag(200, True).astype(np.float16).astype(np.float32)
    named = [
        stamp(tmp_path / "a.h5", features, "mahmood-uni-77ffbca1-02627079"),
        trident(tmp_path / "b.h5", features),
    ]
    unnamed = [
        clam(tmp_path / "c.h5", features),
        pt(tmp_path / "clam.pt", torch.tensor(features, requires_grad=True)),
        pt(tmp_path / "old.pt", torch.tensor(features)[None], _use_new_zipfile_serialization=False),
        pt(tmp_path / "trident.pt", np.asfortranarray(features)),
        npy(tmp_path / "d.npy", features.astype(">f8")),
    ]
    results = [model.predict(file)[0] for file in named + unnamed]
    assert {(one.status, one.probability) for one in results} == {("ok", results[0].probability)}
    codes = [[warning.code for warning in one.warnings] for one in results]
    assert codes == [[]] * 2 + [["encoder-unknown"]] * 5


def test_tiles_keep_their_places_in_the_heatmap(model, tmp_path):
    features = bag(201)
    features[::4, :8] += 6
    model.predict(clam(tmp_path / "a.h5", features), out=tmp_path)
    (file,) = tmp_path.glob("*.geojson")
    tiles = json.loads(file.read_text())["features"]
    tiles.sort(key=lambda tile: -tile["properties"]["measurements"]["mmrnet score"])
    rings = np.array([tile["geometry"]["coordinates"][0] for tile in tiles[:10]])
    assert sorted(rings[:, 0].tolist()) == sorted(grid(40, 512)[::4].tolist())
    assert (rings[:, 2] - rings[:, 0] == 512).all()
    assert len(list(tmp_path.glob("*-heatmap.png"))) == 1


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return shutil.os.mkdir, (str(self.folder / "sprung"),)


def h5_with(file, **datasets):
    with h5py.File(file, "w") as h5:
        for name, value in datasets.items():
            if isinstance(value, dict):
                h5.create_dataset(name, dtype="f4", **value)
            else:
                h5[name] = value
    return file


def cut(file):
    file.write_bytes(file.read_bytes()[:-300])
    return file


def with_nan():
    features = bag(0, count=5000)
    features[-1, -1] = np.nan
    return features


BAD = {
    "virchow2.h5": (lambda f: trident(f, bag(0), "virchow2"), "unlike-features", "from uni_v1"),
    "coarse.h5": (lambda f: stamp(f, bag(0), tile_um=256.0), "unlike-features", "256 µm"),
    "narrow.npy": (lambda f: npy(f, bag(0)[:, 1:]), "unlike-features", "31 features"),
    "titan.h5": (lambda f: trident(f, bag(0)[0], None), "unlike-features", "each slide"),
    "tile.png": (lambda f: Image.new("RGB", (64, 64)).save(f), "unlike-features", "no images"),
    "nan.npy": (lambda f: npy(f, with_nan()), "not-finite", "NaN"),
    "empty.h5": (lambda f: trident(f, bag(0)[:0]), "no-tissue", "no tiles"),
    "empty.pt": (lambda f: pt(f, bag(0)[:0]), "no-tissue", "no tiles"),
    "zeros.npy": (lambda f: npy(f, 0 * bag(0)), "no-tissue", "only zeros"),
    "pixels.npy": (lambda f: npy(f, np.ones((9, WIDTH), "u1")), "unreadable", "uint8"),
    "objects.npy": (lambda f: npy(f, np.array([Trap(f.parent)])), "unreadable", "objects"),
    "objects.pt": (lambda f: pt(f, np.array([1.0, None])), "unreadable", "objects.pt"),
    "code.pt": (lambda f: pt(f, Trap(f.parent)), "unreadable", "pickled code"),
    "dictionary.pt": (lambda f: pt(f, {"a": torch.ones(2)}), "unreadable", "one plain tensor"),
    "huge.pt": (lambda f: pt(f, torch.ones(1).expand(10**10, WIDTH)), "too-large", "limits"),
    "huge.h5": (lambda f: h5_with(f, feats={"shape": (10**10, WIDTH)}), "too-large", "limits"),
    "tiling.h5": (lambda f: h5_with(f, coords=grid(9, 1)), "unreadable", "no dataset"),
    "coords.h5": (lambda f: h5_with(f, feats=bag(0), coords=grid(9, 1)), "unreadable", "'coords'"),
    "link.h5": (
        lambda f: h5_with(f, feats=h5py.ExternalLink(stamp(f.with_stem("a"), bag(0)), "feats")),
        "unreadable",
        "stored in this file",
    ),
    "cut.h5": (lambda f: cut(stamp(f, bag(0))), "unreadable", "cannot be read"),
    "cut.pt": (lambda f: cut(pt(f, torch.ones(99))), "unreadable", "cannot be read"),
    "header.npy": (
        lambda f: f.write_bytes(b"\x93NUMPY\1\0\2\0{\n"),
        "unreadable",
        "cannot be read",
    ),
    "header.pt": (lambda f: f.write_bytes(b"\x80\2J\0"), "unreadable", "cannot be read"),
    "cut.npy": (lambda f: cut(npy(f, bag(0))), "unreadable", "cannot be read"),
}


@pytest.mark.parametrize("name", BAD)
def test_an_unfit_file_is_refused_with_its_cause(model, tmp_path, name):
    write, code, words = BAD[name]
    write(tmp_path / name)
    (result,) = model.predict(tmp_path / name)
    assert (result.status, result.reason.code) == ("refused", code)
    assert words in result.reason
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("change", [lambda rows: rows[:, ::-1], lambda rows: rows / 10])
def test_the_gate_declines_unnamed_features_of_another_kind(model, tmp_path, change):
    (result,) = model.predict(npy(tmp_path / "a.npy", change(bag(202))))
    assert result.reason.code == "out-of-domain"


def test_the_gate_knows_another_encoder_whose_features_lie_near():
    rng = np.random.default_rng(0)
    ours, other = rng.normal(size=(2, 8, 256))

    def moments(encoder):
        tissue = rng.normal(size=8) + rng.normal(size=(30, 8))
        return {"tiles": feature_moments(tissue @ encoder + rng.normal(size=(30, 256)))}

    gate = fit_gate([], [moments(ours) for _ in range(50)], {}, precomputed=True)
    assert gate.rejection_reason([], moments(ours), {}) is None
    reason = gate.rejection_reason([], moments(other), {})
    assert reason.endswith("images: the features seem to come from another encoder.")


@pytest.mark.parametrize(
    ("sizes", "spreads", "low", "high"), [((4, 80), (1, 1), 0.4, 0.6), ((30, 30), (1, 1.3), 0.9, 1)]
)
def test_the_default_head_sees_the_tiles_spread_and_not_their_number(sizes, spreads, low, high):
    rng, labels = np.random.default_rng(0), np.arange(1600) % 2
    bags = [USUAL + spreads[y] * rng.normal(size=(sizes[y], WIDTH)) for y in labels]
    head = new_head(mmrnet.load_recipe("slide-features"), WIDTH)
    summaries = np.array([head.summary(one) for one in bags[:400]])
    head.solve(summaries, labels[:400], np.ones(400), np.zeros(400))
    head = head.saved()
    scores = [head.view_score(head.image_logits(one.astype("f4"))) for one in bags[400:]]
    assert low <= roc_auc_score(labels[400:], scores) <= high


def test_a_model_of_images_refuses_features_and_their_thumbnails(tmp_path):
    stamp(tmp_path / "a.h5", bag(0))
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg")
    with pytest.raises(mmrnet.MmrnetError, match="holds features, and the model takes images"):
        SLIDES.finder(mmrnet.load_recipe("slide-msi")).find(tmp_path, {})


def test_a_cohort_of_two_encoders_is_refused(tmp_path):
    files = [stamp(tmp_path / "a.h5", bag(0)), trident(tmp_path / "b.h5", bag(1))]
    facts = [read(one).facts for one in [*files, stamp(tmp_path / "c.h5", bag(2), "conch")]]
    recipe = SLIDES.adapted(mmrnet.load_recipe("slide-msi"), files)
    SLIDES.preprocessor(recipe, None).check_cohort(facts[:2])
    with pytest.raises(RecipeError, match=r"1 with 32 features .* conch.*features.encoder=uni"):
        SLIDES.preprocessor(recipe, None).check_cohort(facts)


def test_clams_two_encoders_of_one_width_are_told_apart(tmp_path):
    signed = bag(0, count=400)
    files = [clam(tmp_path / "uni.h5", signed), clam(tmp_path / "resnet.h5", signed.clip(min=0))]
    recipe = SLIDES.adapted(mmrnet.load_recipe("slide-msi"), files)
    with pytest.raises(RecipeError, match=r"never negative.*features.sign=mixed"):
        SLIDES.preprocessor(recipe, None).check_cohort([read(one).facts for one in files])
    with pytest.raises(mmrnet.MmrnetError, match=r"resnet.h5 holds .*never negative"):
        read(files[1], **{"slide.features.sign": "mixed"})


@pytest.mark.parametrize(("name", "prefix"), [("P1", "features_"), ("TCGA-AA-0001-01Z-00-DX1", "")])
def test_two_extractions_of_a_slide_are_not_two_slides(tmp_path, name, prefix):
    finder = SLIDES.finder(mmrnet.load_recipe("slide-features"))
    for encoder in ("hoptimus0", "gigapath"):
        (folder := tmp_path / (prefix + encoder)).mkdir()
        npy(folder / f"{name}.npy", bag(0))
    assert finder.find(tmp_path, {})
    npy(folder / f"{name}.npy", bag(1, count=41))
    with pytest.raises(mmrnet.MmrnetError, match="Give the folder of one encoder"):
        finder.find(tmp_path, {})


@pytest.mark.parametrize(
    ("folder", "features"), [("features_gigapath", bag(0)), ("slide_features_titan", bag(0)[0])]
)
def test_trident_names_the_encoder_through_its_output_folder(tmp_path, folder, features):
    with h5py.File(trident(tmp_path / "a.h5", features, None), "a") as h5:
        h5["coords"].attrs["savetodir"] = "job/20x_256px_0px_overlap"
        h5["features"].attrs["savetodir"] = f"job/20x_256px_0px_overlap/{folder}"
    assert read(tmp_path / "a.h5").facts["encoder"] == folder.rpartition("_")[2]


@pytest.mark.parametrize("version", ["1.0.3", "1.1.1"])
def test_stamp_1_has_one_name_and_no_coordinates_on_the_slide(tmp_path, version):
    file = h5_with(tmp_path / "a.h5", feats=bag(0), coords=grid(40, 224), augmented=[False] * 40)
    with h5py.File(file, "a") as h5:
        h5.attrs["extractor"] = f"STAMP-extract-{version}_mahmood-uni-56ef09b4"
    with open_features(file) as found:
        assert (found.encoder, found.is_in_level_0_px) == ("stamp1-mahmood-uni", False)


def test_a_foundation_models_recipe_refuses_another_encoders_files(tmp_path):
    file = trident(tmp_path / "a.h5", bag(0), "hoptimus0")
    assert read(file, "slide-h-optimus-0").facts["encoder"] == "hoptimus0"
    with pytest.raises(mmrnet.MmrnetError, match="takes features from gigapath"):
        read(file, "slide-prov-gigapath")


def test_a_tiny_bag_and_a_model_without_an_encoders_name_give_warnings(tmp_path):
    case = read(trident(tmp_path / "a.h5", bag(0)[:1]), **{"slide.features.width": WIDTH})
    assert [warning.code for warning in case.warnings] == ["encoder-unknown", "few-tiles"]


def test_the_gate_shows_the_length_of_short_vectors(model, tmp_path):
    features = np.full((20, WIDTH), 0.25 / WIDTH**0.5)
    assert "vector is 0.25," in model.predict(npy(tmp_path / "a.npy", features))[0].reason


def test_an_array_beside_ct_volumes_does_not_make_them_slides(tmp_path):
    npy(tmp_path / "P1.npy", bag(0))
    assert SLIDES.recognises(tmp_path)
    (tmp_path / "P1.nii.gz").touch()
    assert not SLIDES.recognises(tmp_path)


def test_a_patients_slides_share_the_sample_without_padding_or_clams_copy(tmp_path):
    for name in ("h5_files", "pt_files", "patches"):
        (tmp_path / name).mkdir()
    for name, features in {"DX1": bag(0, count=30), "DX2": bag(1, count=90)}.items():
        name = f"TCGA-AA-0001-01Z-00-{name}"
        clam(
            tmp_path / "h5_files" / f"{name}.h5",
            np.pad(features, [(0, 100 - len(features)), (0, 0)]),
        )
        pt(tmp_path / "pt_files" / f"{name}.pt", torch.tensor(features))
        h5_with(tmp_path / "patches" / f"{name}.h5", coords=grid(100, 512))
        h5_with(tmp_path / "h5_files" / f"{name}_patches.h5", coords=grid(100, 512))
    case = read(tmp_path, **{"slide.features.max_tiles": 40})
    assert np.bincount(case.geometry.files).tolist() == [10, 30]
    assert case.pixels.any(axis=1).all()
    assert (case.facts["tiles"], len(case.warnings)) == (120, 2)


def test_a_large_file_is_sampled_evenly_in_less_memory_than_it_takes(tmp_path):
    features = np.random.default_rng(0).random((50_000, 512), np.float32)
    features[:, 0] = np.arange(50_000)
    file = h5_with(tmp_path / "a.h5", features=features, coords=grid(50_000, 1))
    tracemalloc.start()
    case = read(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < features.nbytes / 2
    rows = case.pixels[:, 0].astype(int)
    assert len(set(rows)) == 4096
    assert rows.mean() == pytest.approx(25_000, abs=700)
    np.testing.assert_array_equal(case.geometry.corners_xy, grid(50_000, 1)[rows])
