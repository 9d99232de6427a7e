"""The geometry and the rules between the locator's logits and the images of a tumour."""

import numpy as np
import pydicom
import pytest
import torch
from cohorts import ct, save, volume
from scipy import ndimage

from mmrnet.ct.phantom_cohort import write_phantom_cohort
from mmrnet.ct.slices import turn
from mmrnet.ct.steps import Scan
from mmrnet.ct.tumour import candidates, grids
from mmrnet.ct.tumour.logits import tumour_logits
from mmrnet.ct.tumour.network import UNKNOWN, Locator, dice_and_cross_entropy
from mmrnet.ct.tumour.phases import aligned
from mmrnet.ct.tumour.views import through_tumour, tumour_images
from mmrnet.errors import ImageError
from mmrnet.model.encoder import save_weights
from mmrnet.training.muon import Muon


def grid(spacing_xyz, shape_zyx):
    """An LPS scan of zeros, and the RAS position [z, y, x, 3] of each voxel."""
    affine = np.diag([*np.multiply(spacing_xyz, [-1, -1, 1]), 1.0])
    affine[:3, 3] = 70, 60, -50
    ras = np.moveaxis(np.indices(shape_zyx)[::-1], 0, -1) @ affine[:3, :3].T + affine[:3, 3]
    return Scan(voxels=np.zeros(shape_zyx), affine=affine, name="scan"), ras


def logits_of(*balls):
    scan, ras = grid((2, 2, 2), (50, 60, 70))
    depth = [radius - np.linalg.norm(ras - centre, axis=-1) for centre, radius in balls]
    return Scan(
        voxels=np.max([np.full(ras.shape[:3], -9), *depth], axis=0), affine=scan.affine, name=""
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_ball_keeps_its_size_in_the_images_whatever_the_spacing(seed):
    rng = np.random.default_rng(seed)
    spacing = rng.uniform(0.6, 1.5), rng.uniform(0.6, 1.5), rng.uniform(1, 3)
    scan, ras = grid(spacing, (90, 150, 150))
    centre, radius_mm = rng.uniform(-5, 5, 3) + np.array([30, 20, -10]), rng.uniform(10, 20)
    inside = np.linalg.norm(ras - centre, axis=-1) < radius_mm
    crop = grids.around(
        Scan(voxels=255 * inside.astype("u1"), affine=scan.affine, name=""), centre, 45, 0
    )
    assert grids.centre_of(crop) == pytest.approx(centre, abs=0.3)
    assert grids.diameter_mm(crop) == pytest.approx(2 * radius_mm, rel=0.02)
    grey = np.maximum(crop.voxels, 100)
    for axis in ("axial", "coronal", "sagittal"):
        planes = through_tumour(crop.voxels, axis, np.array([0.5]))
        (image,), (dimmed,) = tumour_images(
            grey, crop.voxels, crop.affine, axis, planes, field_mm=80, image_px=160
        )
        area_mm2 = np.count_nonzero(image[..., 0] > 177) / 4
        assert area_mm2 == pytest.approx(np.pi * radius_mm**2, rel=0.07)
        assert (image[0, 0], dimmed[0, 0], dimmed[80, 80]) == (100, 25, 255)


def test_the_eight_orientations_differ_and_each_can_be_undone():
    image = np.arange(9).reshape(3, 3)
    assert len({turn(image, number).tobytes() for number in range(8)}) == 8
    for number in range(10):
        assert (turn(turn(image, number), number, back=True) == image).all()


def test_one_finding_is_the_tumour_and_none_or_two_are_refused():
    first, second, speck = ((30, 20, -10), 18), ((-30, -20, 10), 16), ((0, 40, 30), 4)
    found = candidates.candidates(logits_of(first, speck), 40)
    outline = candidates.only_tumour(found, 2, "scan").outline
    assert grids.centre_of(outline) == pytest.approx(first[0], abs=0.5)
    assert grids.diameter_mm(outline) == pytest.approx(36, abs=1)
    for balls, code in (
        ([], "no-tumour"),
        ([speck], "no-tumour"),
        ([first, second], "several-tumours"),
    ):
        with pytest.raises(ImageError, match="--point") as refusal:
            candidates.only_tumour(candidates.candidates(logits_of(*balls), 40), 2, "scan")
        assert refusal.value.code == code
    assert "30 20 10" in str(refusal.value)  # The second one, in DICOM's coordinates.


@pytest.mark.parametrize(
    ("scores", "warnings"),
    [((8, 3), 1), ((4, 3), 1), ((8, 1), 0), ((3, 1), 0), ((8, 5), None), ((3, 1.8), None)],
)
def test_a_clear_finding_is_rivalled_only_by_a_clear_one_and_a_faint_one_by_any(scores, warnings):
    (region,) = candidates.candidates(logits_of(((0, 0, 0), 18)), 40)
    found = [candidates.Candidate(score, region.probability) for score in scores]
    if warnings is None:
        with pytest.raises(ImageError, match="2 possible tumours"):
            candidates.only_tumour(found, 2, "scan")
    else:
        assert candidates.only_tumour(found, 2, "scan") is found[0]
        assert len(candidates.passed_over(found, 2)) == warnings


def test_a_click_chooses_its_own_finding_and_not_the_strongest():
    found = candidates.candidates(logits_of(((30, 20, -10), 18), ((-30, -20, 10), 8)), 40)
    clicked = candidates.at_point(found, np.array([-28, -18, 12]), 40)
    assert grids.centre_of(clicked.outline) == pytest.approx((-30, -20, 10), abs=0.5)
    assert candidates.at_point(found, np.array([0, -40, -40]), 40) is None


def test_a_sure_speck_beside_the_tumour_is_neither_found_nor_clicked():
    logits = logits_of(((30, 20, -10), 18), ((30, 20, 14), 3))
    logits.voxels[31:][logits.voxels[31:] > 0] = 50
    (found,) = candidates.candidates(logits, 40)
    assert grids.centre_of(found.outline) == pytest.approx((30, 20, -10), abs=0.5)


def test_a_phase_is_shifted_back_by_its_anatomy_and_must_cover_the_tumour():
    scan, _ = grid((2, 2, 4), (40, 70, 70))
    anatomy = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(40, 70, 70)), 2) > 0
    venous, arterial = np.where(anatomy, 100, -100), np.where(anatomy, 250, -100)
    start, size = np.array([12, 20, 20]), np.array([16, 30, 30])
    crop = grids.cropped(Scan(voxels=venous, affine=scan.affine, name=""), start, size)
    breathed = Scan(voxels=np.roll(arterial, (3, -2, 1), (0, 1, 2)), affine=scan.affine, name="")
    outline = np.ones(size, bool)
    assert aligned(breathed, crop, outline) == pytest.approx(arterial[12:28, 20:50, 20:50])
    upper = grids.cropped(breathed, np.array([20, 0, 0]), np.array([20, 70, 70]))
    assert aligned(upper, crop, outline) is None


def test_a_corrected_further_phase_makes_another_run(tmp_path):
    write_phantom_cohort(tmp_path, patients=2)
    study = min((tmp_path / "studies").iterdir())
    finder, preprocessor = ct(**{"ct.focus": "tumour", "ct.tumour.phases": "arterial"})
    before = preprocessor.survey.preprocess(finder.find(study, {})[0])
    image = pydicom.dcmread(file := sorted((study / "SE2").iterdir())[9])
    image.PixelData = (image.pixel_array + 1).tobytes()
    image.save_as(file)
    after = preprocessor.survey.preprocess(finder.find(study, {})[0])
    assert np.array_equal(before.pixels, after.pixels)
    assert before.extras_hash != after.extras_hash


def test_a_marked_tumour_is_known_again_in_another_crop_of_its_scan(tmp_path):
    finder, preprocessor = ct(**{"ct.focus": "tumour", "ct.selection.phase": "any"})
    mask, hashes = np.zeros((40, 40, 24), np.uint8), []
    mask[20:26, 20:25, 10:14] = 1
    for name, seed, start in (("whole", 0, 0), ("cropped", 0, 13), ("other", 1, 0)):
        save(volume(seed)[start:], scan := tmp_path / f"{name}.nii")
        save(mask[start:], marked := tmp_path / f"{name}-mask.nii")
        (case,) = finder.find(scan, {"mask": str(marked)})
        hashes.append({*preprocessor.survey.preprocess(case).source_hashes})
    assert [len(hashes[0] & other) for other in hashes] == [2, 1, 0]


def test_the_locator_answers_for_the_voxels_that_it_is_shown():
    """A change to one cell moves that cell's logits the most, so no axis is swapped on the way."""
    torch.manual_seed(0)
    network, grey = Locator().eval(), torch.full((1, 24, 36, 48), 100, dtype=torch.uint8)
    changed = grey.clone()
    changed[0, 3:6, 15:18, 36:39] = 255
    with torch.no_grad():
        moved = (network(changed) - network(grey)).abs()[0]
    assert np.unravel_index(int(moved.argmax()), moved.shape) == pytest.approx((4, 16, 37), abs=5)


def test_compiled_locators_give_the_mean_of_torchs_logits_at_any_size(tmp_path):
    torch.manual_seed(0)
    locators, files = [Locator().eval() for _ in "ab"], [tmp_path / name for name in "ab"]
    for locator, file in zip(locators, files, strict=True):
        save_weights(locator, file)
    for shape in ((12, 36, 24), (25, 7, 40)):
        grey = np.random.default_rng(0).integers(0, 256, shape, np.uint8) >> np.uint8(shape[0] % 5)
        padded = torch.from_numpy(np.pad(grey, [(0, -side % 12) for side in shape]))[None]
        expected = sum(one(padded)[0].detach().numpy() for one in locators) / 2
        found = tumour_logits(files, grey)
        np.testing.assert_allclose(found, expected[tuple(map(slice, shape))], atol=1e-4)


def test_what_lies_near_a_click_costs_nothing():
    targets = torch.zeros(1, 6, 6, 6)
    targets[0, :3] = UNKNOWN
    logits = torch.randn(1, 6, 6, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    dice_and_cross_entropy(logits, targets).backward()
    assert not logits.grad[0, :3].any()
    assert (logits.grad[0, 3:] > 0).all()


def test_muon_steps_as_torchs_own_does_and_resumes():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(12, 5), torch.nn.Linear(12, 5)
    theirs.load_state_dict(ours.state_dict())
    start, inputs = ours.weight.detach().clone(), torch.randn(30, 12)
    optimizer = Muon(ours.parameters(), 0.01, weight_decay=0.1)
    references = [
        torch.optim.Muon([theirs.weight], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.bias], 0.01, weight_decay=0.1),
    ]
    for _ in range(3):
        for layer, steppers in ((ours, [optimizer]), (theirs, references)):
            layer.zero_grad()
            layer(inputs).square().mean().backward()
            for stepper in steppers:
                stepper.step()
        state, optimizer = optimizer.state_dict(), Muon(ours.parameters(), 0.01)
        optimizer.load_state_dict(state)
    # Torch orthogonalises in bfloat16.
    assert (ours.weight - theirs.weight).norm() < 0.05 * (ours.weight - start).norm()
    assert ours.bias.tolist() == pytest.approx(theirs.bias.tolist(), abs=1e-4)
