import re

import numpy as np
import pytest
from cohorts import ct
from dicom_writer import abdomen, make_slices, save


@pytest.mark.parametrize("is_feet_first", [False, True])
def test_a_slice_is_named_after_the_image_that_shows_the_same(tmp_path, is_feet_first):
    hu, affine = abdomen(slices=40, step_mm=2.0)
    hu[48:56, 20:28, 30:32] = 240
    slices = make_slices(hu, affine, SeriesNumber=7)
    for index, one in enumerate(slices):
        one.InstanceNumber = 140 - index if is_feet_first else 101 + index
    save(slices, tmp_path)
    finder, preprocessor = ct(**{"ct.image_px": 64})
    preprocessed = preprocessor.preprocess(*finder.find(tmp_path, {}))
    assert len(preprocessed.image_names) == len(preprocessed.pixels) < 40
    name = preprocessed.image_names[np.argmax(preprocessed.pixels.sum(axis=(1, 2)))]
    number = int(re.fullmatch(r"series 7, image (\d+)", name)[1])
    assert number in [one.InstanceNumber for one in slices[30:32]]
