import pickle

import nibabel
import numpy as np
import pytest
from dicom_writer import abdomen, make_slices, save

from mmrnet.codes import Caution, Reason
from mmrnet.dicom import read_ct
from mmrnet.dicom.annotations.mask_files import read_mask
from mmrnet.errors import ImageError

HU, AFFINE = abdomen(slices=12)


def series(keep=range(12), **tags):
    def write(folder):
        slices = make_slices(HU, AFFINE, **tags)
        return save([slices[index] for index in keep], folder)

    return write


def nifti(values, affine):
    return lambda folder: nibabel.save(nibabel.Nifti1Image(values, affine), folder / "ct.nii")


def truncated(folder):
    file = series()(folder)[4]
    file.write_bytes(file.read_bytes()[:-100])


def two_patients(folder):
    for name in "AB":
        series(PatientID=name)(folder / name)


@pytest.mark.parametrize(
    ("write", "code"),
    [
        (lambda folder: None, Reason.NOT_FOUND),
        (truncated, Reason.UNREADABLE),
        (lambda folder: (folder / "ct.nii").write_text("text"), Reason.UNREADABLE),
        (series(Modality="MR"), Reason.NOT_CT),
        (series(RescaleType="MGML"), Reason.NOT_CT),
        (nifti((HU > 500).astype(np.uint8), AFFINE), Reason.NOT_CT),
        (series(SeriesDescription="Iodine map"), Reason.NO_USABLE_SERIES),
        (series(keep=[0, 1, 2, 9, 10, 11]), Reason.INCOMPLETE),
        (series(ImagePositionPatient=None), Reason.GEOMETRY),
        (nifti(HU, np.eye(4)), Reason.GEOMETRY),
        (series(Rows=9000), Reason.TOO_LARGE),
        (two_patients, Reason.AMBIGUOUS),
    ],
)
def test_a_refusal_has_the_code_of_its_cause(tmp_path, write, code):
    write(tmp_path)
    with pytest.raises(ImageError) as refusal:
        read_ct(tmp_path)
    assert pickle.loads(pickle.dumps(refusal.value)).code == code


@pytest.mark.parametrize(
    ("write", "code"),
    [
        (series(keep=[0, 1, 2, 4, 5, 6]), Caution.RESAMPLED),
        (series(keep=[0, 1, 2, 3, 3]), Caution.IMAGES_SKIPPED),
        (series(LossyImageCompression="01"), Caution.LOSSY),
        (series(SeriesDescription="MonoE 70keV"), Caution.PIXEL_VALUES),
        (series(ImageType=["DERIVED", "SECONDARY"]), Caution.SERIES_CHOICE),
        (series(keep=[5]), Caution.MAY_BE_INCOMPLETE),
    ],
)
def test_a_warning_has_the_code_of_its_cause(tmp_path, write, code):
    write(tmp_path)
    warnings = pickle.loads(pickle.dumps(read_ct(tmp_path).warnings))
    assert [warning.code for warning in warnings] == [code]


def test_a_scan_given_as_a_mask_is_a_fault_of_the_annotation(tmp_path):
    nifti(HU, AFFINE)(tmp_path)
    with pytest.raises(ImageError) as refusal:
        read_mask(tmp_path / "ct.nii", None, np.eye(4))
    assert refusal.value.code == Reason.ANNOTATION
