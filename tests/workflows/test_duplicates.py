"""One study under two ids is one patient, whichever of its images each id has."""

import tarfile

import nibabel
import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP, ct, write_cohort
from dicom_writer import abdomen, write_series
from scipy import ndimage

import mmrnet
from mmrnet.model.duplicates import MAX_IDS, StudySignature, same_study
from mmrnet.progress import silent
from mmrnet.tables import read_cohort
from mmrnet.workflows.preprocessing import pool_for, preprocess_cohort


def anatomy(seed):
    """Fat and organs in a pattern of their own, on 1.5 × 1.5 × 2.5 mm voxels."""
    rng = np.random.default_rng(seed)
    pattern = ndimage.gaussian_filter(rng.normal(size=(160, 128, 72)), (5, 5, 5))
    hu = np.full(pattern.shape, -1000.0)
    hu[16:-16, 16:-16] = np.where(pattern > 0, 60, -100)[16:-16, 16:-16]
    affine = np.diag([-1.5, -1.5, 2.5, 1])
    affine[:3, 3] = 121, 97, -300
    return nibabel.Nifti1Image(hu, affine)


def saved(image, file, *, enhancement=1.0, noise_hu=10):
    hu = image.get_fdata()
    hu = np.where(hu > 0, hu * enhancement, hu)
    hu = hu + np.random.default_rng(len(file.name)).normal(0, noise_hu, hu.shape)
    nibabel.save(nibabel.Nifti1Image(hu.astype(np.int16), image.affine), file)
    return file


def thick(image):
    hu = image.get_fdata().reshape(160, 128, -1, 2).mean(axis=-1)
    halves = np.diag([1.0, 1, 2, 1])
    halves[2, 3] = 0.5
    return nibabel.Nifti1Image(hu, image.affine @ halves)


def signature(path, **options):
    finder, preprocessor = ct(**{"ct.selection.phase": "any"})
    return preprocessor.preprocess(*finder.find(path, options)).signature


def test_other_phases_and_reconstructions_are_known_without_uids(tmp_path):
    image = anatomy(0)
    files = [
        saved(image, tmp_path / "venous.nii"),
        saved(image.slicer[:, :, 20:], tmp_path / "upper-arterial.nii", enhancement=3),
        saved(thick(image), tmp_path / "thick.nii", noise_hu=4),
        saved(
            image.slicer[9:-9, 5:].as_reoriented([[0, -1], [1, -1], [2, -1]]), tmp_path / "f.nii"
        ),
        *(saved(anatomy(seed), tmp_path / f"other{seed}.nii") for seed in (1, 2)),
    ]
    found = same_study(list(enumerate(map(signature, files))))
    assert [found[n] for n in range(6)] == [{0, 1, 2, 3} - {n} for n in range(4)] + [set(), set()]


def test_two_real_phases_match_and_other_patients_do_not(real_data, tmp_path):
    with tarfile.open(real_data / "ct" / "hcc007-multiphase-study.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    phases = [signature(tmp_path, series=number) for number in ("4.1", "4.3")]
    hosts = [signature(file) for file in sorted((real_data / "ct" / "hosts").iterdir())]
    found = same_study([(n, StudySignature(slabs=s.slabs)) for n, s in enumerate(phases + hosts)])
    assert [found[n] for n in range(8)] == [{1}, {0}, *[set()] * 6]


def test_a_uid_that_very_many_share_joins_nobody(caplog):
    constant = [(n, StudySignature(uids=("constant", f"own{n // 2}"))) for n in range(MAX_IDS + 1)]
    assert same_study(constant)[0] == {1}
    assert "share a UID" in caplog.text


def test_two_parts_of_a_study_are_one_patient_through_the_whole(tmp_path):
    image = anatomy(0)
    parts = {"a": image.slicer[:, :, :50], "b": image.slicer[:, :, 22:], "c": image}
    for name, part in parts.items():
        saved(part, tmp_path / f"{name}.nii", enhancement=2)
    rows = "".join(f"{name},{name}.nii,pMMR\n" for name in parts)
    (tmp_path / "cohort.csv").write_text(f"patient_id,path,label\n{rows}d,absent.nii,dMMR\n")
    patients = read_cohort(tmp_path / "cohort.csv").patients
    finder, preprocessor = ct(**{"ct.selection.phase": "any"})
    with pool_for(patients, tmp_path, None) as pool:
        usable = preprocess_cohort(patients, finder, preprocessor, pool=pool, progress=silent)
    assert len(usable.patients) == 1


def test_train_keeps_one_id_of_a_study_and_evaluate_knows_its_other_series(tmp_path):
    table = write_cohort(tmp_path).assign(split=["train"] * 30 + ["test"] * 10)
    for name, phase in ("a", "portal venous"), ("b", "arterial"), ("c", "delayed"):
        write_series(tmp_path / name, *abdomen(phase), PatientID=name, StudyInstanceUID="2.25.77")
    saved(anatomy(0), tmp_path / "d.nii")
    saved(thick(anatomy(0)), tmp_path / "e.nii")
    saved(anatomy(0), tmp_path / "f.nii", enhancement=2)
    rows = {"a": "train", "b": "test", "d.nii": "train", "e.nii": "test", "c": "", "f.nii": ""}
    extra = pd.DataFrame(
        {"patient_id": name[0], "path": name, "label": "pMMR", "split": split}
        for name, split in rows.items()
    )
    pd.concat([table, extra[:4]]).to_csv(tmp_path / "first.csv", index=False)
    run = mmrnet.train(tmp_path / "first.csv", tmp_path / "run", recipe="ct-quick", settings=CHEAP)
    assert pd.read_csv(run.folder / "excluded.csv")["patient_id"].tolist() == ["b", "e"]

    pd.concat([table[30:], extra[4:]]).drop(columns="split").to_csv(tmp_path / "later.csv")
    later = mmrnet.evaluate(tmp_path / "later.csv", run.folder, tmp_path / "later")
    left_out = pd.read_csv(later.folder / "excluded.csv")
    assert left_out["patient_id"].tolist() == ["c", "f"]
    assert left_out["reason"].str.contains("The model was made with").all()
    assert "2.25.77" not in (run.folder / "model" / "model.json").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_random_hashes_never_match_and_noisy_copies_always_do(seed):
    rng = np.random.default_rng(seed)
    bits = rng.random((400, 3, 256)) < 0.5
    bits = np.concatenate([bits, bits[:200] ^ (rng.random((200, 3, 256)) < 0.2)])
    hashes = [{n: np.packbits(slab).tobytes().hex() for n, slab in enumerate(one)} for one in bits]
    found = same_study([(n, StudySignature(slabs=slabs)) for n, slabs in enumerate(hashes)])
    assert {n: others for n, others in found.items() if others and n < 400} == {
        n: {400 + n} for n in range(200)
    }
