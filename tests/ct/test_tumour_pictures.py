import numpy as np
import pytest
from PIL import Image

import mmrnet
from mmrnet.ct import CtConfig, preparation
from mmrnet.ct.explanation import tumour_heat
from mmrnet.ct.preprocessor import VolumeGeometry
from mmrnet.ct.steps import Scan
from mmrnet.ct.tumour import grids
from mmrnet.ct.tumour.overview import OUTLINE_RGB, whole_planes
from mmrnet.ct.tumour.preprocessor import TumourPreprocessor
from mmrnet.model.cases import Preprocessed


@pytest.mark.parametrize("seed", range(4))
def test_heat_that_equals_the_images_lands_on_the_voxels_that_they_show(seed):
    rng = np.random.default_rng(seed)
    spacing_zyx = rng.uniform(0.8, 2.5, 3)
    shape = 2 * np.ceil(rng.uniform(40, 60, 3) / spacing_zyx).astype(int) + 1
    places = (np.moveaxis(np.indices(shape), 0, -1) - shape // 2) * spacing_zyx
    grey = (128 + places @ rng.choice([-1.0, 0.7], 3)).clip(0, 255)
    outline = np.linalg.norm(places - rng.uniform(-8, 8, 3), axis=-1) < 20
    affine = np.diag([*spacing_zyx[::-1], 1])
    preprocessed = Preprocessed(
        pixels=np.array([255 * outline, grey, grey]).round().astype(np.uint8),
        geometry=VolumeGeometry(affine, affine, shape[::-1]),
        source="",
    )
    settings = {"ct.slices_per_axis": "all", "ct.tumour.phases": "arterial"}
    preprocessor = TumourPreprocessor(mmrnet.load_recipe("ct-tumour", settings))
    bags = preprocessor.bags(preprocessed)
    heats = {view: bag.shown[..., 0].astype(np.float32) for view, bag in bags.items()}
    heat = tumour_heat(preprocessed, bags, heats, preprocessor.field_mm)
    assert heat[outline] == pytest.approx(grey[outline], abs=1.5)
    assert heat[0, 0, 0] == 0


def test_the_overview_shows_a_left_front_upper_tumour_on_those_sides_and_outlines_it():
    hu = np.zeros((30, 40, 50), np.int16)
    hu[22:28, 4:12, 38:46] = 200
    scan = Scan(voxels=hu, affine=np.diag([-2.0, -2, 3, 1]), name="")
    crop = grids.cropped(scan, np.array([18, -3, 30]), np.array([15, 20, 25]))
    outline = Scan(voxels=crop.voxels == 200, affine=crop.affine, name="")
    planes = whole_planes(scan, outline, (0, 200))
    is_low_and_right = {"axial": [0, 1], "coronal": [0, 1], "sagittal": [0, 0]}
    for axis, plane in planes.items():
        assert np.array_equal(plane[..., 0], plane[..., 1])
        middle = np.argwhere(plane[..., 1]).mean(axis=0)
        assert (middle > len(plane) / 2).tolist() == is_low_and_right[axis]


def test_the_transforms_do_not_pass_off_the_body_as_the_tumour():
    with pytest.raises(ValueError, match=r"ct\.focus=tumour"):
        preparation(CtConfig(focus="tumour"))


def test_inspect_outlines_the_tumour_only_if_a_mask_or_a_model_shows_it(
    tumour_run, located_phantom, tmp_path
):
    (study, mask), file = located_phantom, tmp_path / "views.png"
    recipe, model = mmrnet.load_recipe("ct-tumour"), mmrnet.load_model(tumour_run)

    def is_outlined(*how, **marks):
        (found,) = mmrnet.inspect(study, **marks)
        found.save_picture(file, *how)
        top = np.asarray(Image.open(file))[:600, :, :3].astype(int)
        return (abs(top - OUTLINE_RGB).max(axis=-1) < 10).sum() > 100

    assert not is_outlined(recipe)
    assert is_outlined(recipe, mask=mask)
    assert is_outlined(model.recipe, model.folder)
