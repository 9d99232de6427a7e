import os

import pytest
from cohorts import ct, save, volume

from mmrnet.errors import RunError
from mmrnet.training.cache import preprocess_once
from mmrnet.training.cache_limit import cache_in_use


def test_the_last_run_to_end_deletes_the_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRNET_CACHE", str(tmp_path / "cache"))
    finder, preprocessor = ct(**{"ct.selection.phase": "any"})
    for number in range(4):
        save(volume(0), tmp_path / f"{number}.nii")
    cases = finder.find(tmp_path, {})
    files = [preprocess_once(preprocessor, case).file for case in cases]
    for age, file in enumerate(files):
        for part in (file, file.with_suffix(".json")):
            os.utime(part, (1000 + age, 1000 + age))
    each = sum(file.stat().st_size for file in files[0].parent.iterdir()) / 4
    monkeypatch.setenv("MMRNET_CACHE_GB", str(2.5 * each / 1e9))
    with cache_in_use():
        with cache_in_use():
            preprocess_once(preprocessor, cases[0])
        assert all(file.exists() for file in files)
    assert [file.exists() for file in files] == [True, False, False, True]
    assert len(list(files[0].parent.glob("*.json"))) == 2


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("MMRNET_CACHE_GB", "50 GB")
    with pytest.raises(RunError, match="MMRNET_CACHE_GB"), cache_in_use():
        pass
