import pytest
from cohorts import usual_umask

from mmrnet.storage import atomic_write


def test_a_file_is_out_of_others_reach_from_its_first_byte(tmp_path):
    target = tmp_path / "cohort.csv"
    with usual_umask():
        target.write_text("old")
        with atomic_write(target) as draft:
            assert draft.parent.stat().st_mode & 0o077 == 0
            draft.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)
    assert list(tmp_path.iterdir()) == [target]


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "model") as draft:
        draft.mkdir()
        (draft / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []
