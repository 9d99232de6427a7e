import os

import nibabel
import numpy as np
import pytest
from PIL import Image

import mmrnet
from mmrnet.ct.case_finder import CtFinder
from mmrnet.ct.tumour.preprocessor import TumourPreprocessor
from mmrnet.errors import RunError
from mmrnet.model.recipe import load_recipe
from mmrnet.review import planes, store
from mmrnet.review.doubts import doubts_about, usual_ranges
from mmrnet.review.reading import prepare
from mmrnet.review.records import Card, Measured, Setup, Work, request_for
from mmrnet.review.redaction import Redactor


def test_a_message_keeps_its_sense_and_loses_every_path_and_name(tmp_path):
    study, mask = tmp_path / "O'Brien Pat", tmp_path / "masks of MSI" / "Pat 1.nii.gz"
    (study / "MSI high").mkdir(parents=True)
    (study / "MSI high" / "Pat 2.dcm").touch()
    message = (
        f"Series 2 of study 0a1b2c3d in {study} is refused: {study}/MSI high/Pat 2.dcm is cut. "
        f"{mask} has segments 1 'Pat MSI', 2 'liver'. Pat 2.dcm isn't in the 'mask' column."
    )
    assert Redactor(study, [mask]).text(message) == (
        "Series 2 of this study is refused: a file is cut. "
        "the annotation file has segments 1 '…', 2 'liver'. a file isn't in the 'mask' column."
    )


def test_a_coarse_layer_is_outlined_at_its_place_in_the_scan():
    affine = np.diag([-4.0, -4, 5, 1])
    affine[:3, 3] = -20, -40, 10
    layer = planes.layer_on(np.diag([-1.0, -1, 5, 1]), np.ones((1, 2, 3)), affine)
    (ring,) = planes.outlines(layer, 0, 2)
    assert [ring.min(axis=0).tolist(), ring.max(axis=0).tolist()] == [[18, 38], [30, 46]]
    assert planes.outlines(layer, 0, 3) == []


def test_a_cards_close_ups_are_the_images_that_the_networks_get(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRNET_CACHE", str(tmp_path / "cache"))
    x, y, z = np.indices((64, 56, 30))
    mask = np.hypot(np.hypot((x - 22) / 1.6, y - 31 + (x - 22) / 2), z - 12 + (y - 31) / 2) < 6
    hu = np.where(np.hypot(x - 32, y - 28) < 26, 3 * x + 2 * y + 4 * z - 160 + 90 * mask, -1000)
    for name, voxels in (("scan.nii", hu), ("mask.nii", mask)):
        image = nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([2, -2, 3, 1]))
        nibabel.save(image, tmp_path / name)
    settings = {"ct.slices_per_axis": 1, "ct.image_px": 224, "ct.tumour.radiomics": False}
    recipe = load_recipe("ct-tumour", {**settings, "ct.tumour.phases": []})
    request = request_for(tmp_path / "scan.nii", {"mask": str(tmp_path / "mask.nii")}, "")
    stored = prepare(Setup("", recipe.model_dump(mode="json")), Work("card", request), None)
    shown = np.array(Image.open(stored.file(stored.card(None).picture)).convert("L"), float)
    reader = TumourPreprocessor(recipe)
    (case,) = CtFinder(recipe).find(request.path, dict(request.options))
    read = np.hstack(
        [bag.images[0, ..., 0] for bag in reader.bags(reader.preprocess(case)).values()]
    )
    assert abs(shown[224:] - read).mean() < 1


def test_only_a_study_far_from_the_others_is_an_outlier():
    lengths = [400, 410, 420, 430, 440, 450, 460, 560, 150]
    cards = [Card(measures=(Measured(mm, "the length", " mm", 2.2, True),)) for mm in lengths]
    found = [doubts_about(card, usual_ranges(cards)) for card in cards]
    assert found == [[]] * 8 + [
        [("Outlier", "The length is 150 mm; the cohort's median is 430 mm.")]
    ]


def test_a_changed_study_is_read_again_and_old_volumes_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MMRNET_CACHE_GB", "0.000015")
    (source := tmp_path / "scan.nii").write_text("one")
    stored = [store.Stored.start(f"k{number}", [source]) for number in range(20)]
    assert store.Stored.current("k0") == stored[0]
    source.write_text("other")
    assert store.Stored.current("k0") != stored[0]
    for number, one in enumerate(stored):
        one.volume.write_bytes(bytes(1000))
        os.utime(one.volume, (number, number))
    assert not store.make_room(1000, is_needed=False)
    assert store.make_room(1000, is_needed=True)
    assert [one.volume.exists() for one in stored] == [False] * 6 + [True] * 14


def test_what_is_neither_a_table_nor_a_run_is_refused(tmp_path):
    with pytest.raises(RunError, match="does not exist"):
        mmrnet.serve_review(tmp_path / "cohort.csv")
    with pytest.raises(RunError, match="not a finished run"):
        mmrnet.serve_review(tmp_path, open_browser=False)
