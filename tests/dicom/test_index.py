import os
import sqlite3
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from dicom_writer import assert_same, make_slices, noise_volume, save, write_series

from mmrnet.dicom import find_studies, find_study, iter_studies, read_ct
from mmrnet.dicom.reading import index
from mmrnet.errors import ImageError

VOLUMES = {name: noise_volume(seed=seed) for seed, name in enumerate(["P1", "P2", "P3"])}
# Counts what a script opens and lists under its first argument, as Python itself reports it.
WATCHED = """
import collections, sys
from mmrnet.dicom import *
seen = collections.Counter()
sys.addaudithook(lambda event, args: seen.update([event] * (sys.argv[1] in str(args[:1]))))
"""


@pytest.fixture
def flat(tmp_path):
    slices = [one for name, hu in VOLUMES.items() for one in make_slices(hu, PatientID=name)]
    save(slices, tmp_path / "Example Erin")
    os.utime(tmp_path / "Example Erin", (1e9, 1e9))
    return tmp_path / "Example Erin"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "index"


@pytest.fixture
def large(monkeypatch, cache):
    """Let 8 files count as many, on one core."""
    monkeypatch.setattr(index, "MANY_FILES", 8)
    monkeypatch.setenv("MMRNET_THREADS", "1")


def indexed(path):
    """Return the studies, and how many headers had to be read."""
    totals = {}
    studies = list(iter_studies(path, progress=lambda stage, _, n: totals.update({stage: n})))
    return studies, totals["Reading headers"]


def assert_right(studies):
    assert [study.patient_id for study in studies] == list(VOLUMES)
    for study in studies:
        assert_same(read_ct(study), VOLUMES[study.patient_id])


def test_the_index_gives_the_studies_and_the_damage_that_memory_does(flat, request):
    (flat / "IM0012.dcm").write_bytes((flat / "IM0012.dcm").read_bytes()[:500])
    (flat / "notes \udcff.txt").write_text("stray")
    with zipfile.ZipFile(flat / "more.zip", "w") as archive:
        for file in write_series(flat.parent / "z", VOLUMES["P1"], PatientID="P4", slope=0.5):
            archive.write(file, file.name)
    expected = find_studies(flat)
    assert [study.series[0].damaged for study in expected] == [False, True, False, False]
    request.getfixturevalue("large")
    assert indexed(flat) == (expected, 33)
    assert indexed(flat) == (expected, 1)  # A damaged file is always tried again.


def test_a_second_run_reads_only_what_changed(flat, large, cache):
    assert indexed(flat)[1] == 24
    file = flat / "IM0001.dcm"
    file.write_bytes(file.read_bytes().replace(b"P1", b"P9", 1))
    (flat / "IM0024.dcm").unlink()
    studies, read = indexed(flat)
    assert (read, [study.series[0].slices for study in studies]) == (1, [7, 8, 7, 1])
    (database,) = cache.iterdir()
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("SELECT count(*) FROM known").fetchone() == (23,)
    assert not any(word in database.read_bytes() for word in (b"Example", b"19570203"))


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"junk" * 999, lambda b: b[:9000], lambda b: b.replace(b"-1024.0", b"-1000.0")],
)
def test_a_damaged_cache_is_passed_over_and_made_again(flat, large, cache, damage):
    find_studies(flat)
    (database,) = cache.iterdir()
    database.write_bytes(damage(database.read_bytes()))
    assert_right(find_studies(flat))
    find_studies(flat)
    assert indexed(flat)[1] == 0


def test_a_cache_that_cannot_be_made_is_done_without(flat, large, cache):
    cache.parent.write_text("a file in its place")
    assert_right(find_studies(flat))


def test_small_inputs_and_lone_studies_leave_nothing_and_old_indexes_go(flat, cache, request):
    find_studies(flat)
    assert not cache.exists()
    request.getfixturevalue("large")
    find_studies(flat)
    os.utime(next(cache.iterdir()), (1e9, 1e9))
    write_series(flat.parent / "one", VOLUMES["P1"])
    assert_same(read_ct(flat.parent / "one"), VOLUMES["P1"])
    assert not list(cache.iterdir())


def test_unguarded_scripts_index_at_once_with_worker_processes(flat, cache):
    script = flat.parent / "script.py"
    script.write_text(
        "from mmrnet.dicom import find_studies\n"
        "from mmrnet.dicom.reading import index\nindex.MANY_FILES = 8\n"
        f"print([s.series[0].slices for s in find_studies({flat.name!r})])"
    )
    command = [sys.executable, script]
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda _: subprocess.check_output(command, cwd=flat.parent), range(2))
    assert [run.strip() for run in runs] == [b"[8, 8, 8]"] * 2


def test_threads_share_one_listing_of_a_flat_folder(flat):
    code = f"""{WATCHED}
from concurrent.futures import ThreadPoolExecutor
found = ThreadPoolExecutor(4).map(lambda key: find_study(sys.argv[1], key), sys.argv[2:] * 3)
print(*[study.patient_id for study in found][:3], seen["os.listdir"], seen["open"])"""
    keys = [study.key for study in find_studies(flat)]
    said = subprocess.check_output([sys.executable, "-c", code, flat, *keys], text=True)
    assert said == "P1 P2 P3 1 24\n"


def test_find_study_sees_changed_and_new_files(flat, large):
    first = find_studies(flat)[0]
    assert find_study(flat, first.study_uid) == first
    for file in first.files:
        file.write_bytes(file.read_bytes().replace(b"-1024", b"-1000"))
    assert_same(read_ct(find_study(flat, first.key)), VOLUMES["P1"] + 24)
    write_series(flat / "late", VOLUMES["P2"], PatientID="P1", SeriesNumber=3)
    assert [series.id for series in find_study(flat, first.key).series] == ["2", "3"]


def test_an_absent_or_ambiguous_study_is_refused(flat):
    first = find_studies(flat)[0]
    with pytest.raises(ImageError, match=f"no study 'absent'.*{first.key}"):
        find_study(flat, "absent")
    write_series(flat / "b", VOLUMES["P2"], PatientID="P7", StudyInstanceUID=first.study_uid)
    with pytest.raises(ImageError, match="2 studies with the UID"):
        find_study(flat, first.study_uid)
