from cohorts import command
from dicom_writer import save
from nodes import study

from mmrnet.tables import read_table


def test_series_with_study_uids_of_their_own_get_one_result(tmp_path, model_folder):
    images = study("parted", 20, FrameOfReferenceUID="1.2.3")
    for one in images[10:]:
        one.update({"StudyInstanceUID": "1.2.4", "SeriesInstanceUID": "1.2.5", "SeriesNumber": 3})
    save(images[:10], tmp_path / "archive" / "lower")
    save(images[10:], tmp_path / "archive" / "upper")
    line = ["batch", tmp_path / "archive", "--model", model_folder, "--out", tmp_path / "out"]
    command(*line, "--runtime", "torch", "--settle", 0.5, timeout=300)
    (source,) = read_table(tmp_path / "out" / "results.csv")["source"]
    assert source.startswith("series 2+3 (axial, 20 ")
