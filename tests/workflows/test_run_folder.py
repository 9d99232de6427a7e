import numpy as np

from mmrnet.tables import Fold
from mmrnet.training.jobs import Job
from mmrnet.workflows.run_folder import WORK, claim


def test_a_run_that_was_interrupted_in_format_1_keeps_its_feature_moments(tmp_path):
    folder, moments = tmp_path / WORK / "final", np.arange(6.0).reshape(2, 3)
    folder.mkdir(parents=True)
    (folder.parent / "started.json").write_text('{"format_version": 1, "key": "same"}')
    with (folder / "axial-1.looks").open("wb") as stream:
        np.save(stream, moments)
    assert not claim(tmp_path, "same", [], overwrite=False)
    fold = Fold(fit=np.array([0]), held_out=np.array([1]))
    job = Job(folder=folder, view="axial", number=0, fold=fold, unseen=[1], seed=0)
    np.testing.assert_array_equal(job.moments(0), moments)
