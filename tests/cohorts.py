"""Small cohorts of NIfTI files, and a model cheap enough to train on them in a second."""

import os
import subprocess
import sys
from contextlib import contextmanager

import nibabel
import numpy as np
import pandas as pd
from scipy import ndimage

from mmrnet import load_recipe, train
from mmrnet.ct.modality import CT
from mmrnet.ct.phantom_cohort import write_phantom_cohort

CHEAP = {
    "network.name": "test_resnet",
    "network.pretrained": False,
    "training.epochs": 10,
    "training.learning_rate": 0.03,
    "training.batch_size": 1024,
    "training.images_per_patient": 4,
    "training.images_per_bag": 4,
    "head.dropout": 0,
    "split.folds": 1,
    "ct.selection.phase": "any",
    "ct.image_px": 32,
    "ct.slices_per_axis": 4,
}


CHEAP_TUMOUR = {
    "network.name": "test_resnet",
    "network.pretrained": False,
    "split.folds": 2,
    "clinical": ["age", "sex"],
    "ct.image_px": 32,
    "ct.slices_per_axis": 3,
    "ct.tumour.locator_steps": 100,
    "ct.tumour.phases": ["arterial"],
}


def lesion_centre(mask):
    """The centre of a mask file, in DICOM patient millimetres."""
    image = nibabel.load(mask)
    centre = np.argwhere(np.asarray(image.dataobj)).mean(axis=0)
    return nibabel.affines.apply_affine(image.affine, centre) * [-1, -1, 1]


def train_tumour_model(folder):
    file = write_phantom_cohort(folder, patients=30)
    table = pd.read_csv(file, dtype=str).assign(point="")
    for row in table.index[3::4]:
        centre = lesion_centre(folder / table.loc[row, "mask"])
        table.loc[row, ["mask", "point"]] = "", " ".join(f"{mm:.0f}" for mm in centre)
    table.to_csv(file, index=False)
    train(file, folder / "run", recipe="ct-tumour", settings=CHEAP_TUMOUR)


def volume(seed, brightness_hu=0):
    """A block of tissue in air, with a texture and a size of its own."""
    rng = np.random.default_rng(seed)
    hu = np.full((40, 40, 24), -1000, np.int16)
    inside = np.s_[rng.integers(2, 9) : -3, rng.integers(2, 12) : -3]
    texture = ndimage.gaussian_filter(rng.normal(size=hu[inside].shape), 2)
    hu[inside] = 40 + brightness_hu + 40 * texture / texture.std()
    return hu


def save(hu, path):
    nibabel.save(nibabel.Nifti1Image(hu, np.diag([8.0, 8, 8, 1])), path)


def write_cohort(folder, patients=40, signal_hu=80):
    """Write volumes whose brightness follows the label. Return the table, saved as cohort.csv."""
    table = pd.DataFrame({"patient_id": [f"{index:03}" for index in range(patients)]})
    table["path"] = table["patient_id"] + ".nii"
    table["label"] = np.resize(["pMMR", "dMMR"], patients)
    for index, name in enumerate(table["path"]):
        save(volume(index, signal_hu * (index % 2)), folder / name)
    table.to_csv(folder / "cohort.csv", index=False)
    return table


@contextmanager
def usual_umask():
    """Let new files be readable by everyone, as most systems do."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def ct(**settings):
    """The finder and the preprocessor of the default recipe with these changes."""
    recipe = load_recipe("mmrnet", settings)
    return CT.finder(recipe), CT.preprocessor(recipe, None)


def command(*arguments, **options):
    """Run the command as a user would."""
    line = [sys.executable, "-m", "mmrnet", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)
