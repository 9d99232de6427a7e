import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from nodes import Pacs
from pydicom import dcmread

import mmrnet
from mmrnet.errors import RunError

STORED = Path(__file__).parents[1] / "stored" / "version-1.tar.xz"
# Dies at the last statement of the migration, with all the others made.
KILLED_MIGRATION = """
import os, pathlib, sqlite3
from mmrnet.pacs.ledger.studies import Ledger

def connect(*arguments, plain=sqlite3.connect, **options):
    db = plain(*arguments, **options)
    db.execute("PRAGMA cache_size = 1")
    db.set_trace_callback(lambda text: "user_version =" in text and os.kill(os.getpid(), 9))
    return db

sqlite3.connect = connect
Ledger(pathlib.Path("batch"))
"""


@pytest.fixture
def pacs(tmp_path, monkeypatch):
    """A PACS, and in the working folder a batch of format 1 that owes it one result."""
    with tarfile.open(STORED) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    server = Pacs()
    yield server
    server.stop()


def run(pacs, out="batch"):
    return mmrnet.batch("empty", "run", out, send_to=pacs.address, eligible="all")


def change(script):
    with closing(sqlite3.connect("batch/ledger.sqlite")) as db:
        db.executescript(script)


def contents():
    return {one: one.read_bytes() for one in Path("batch").rglob("[!.]*") if one.is_file()}


def overwrite(file, start, size):
    with file.open("r+b") as stream:
        stream.seek(start)
        stream.write(b"\xa5" * size)


LOSSES = {
    "missing": lambda file: file.unlink(),
    "no bytes": lambda file: file.write_bytes(b""),
    "no rows": lambda file: change("DELETE FROM studies; DELETE FROM deliveries"),
    "no table": lambda file: change("DROP TABLE deliveries"),
    "cut short": lambda file: os.truncate(file, 8192),
    "bad header": lambda file: overwrite(file, 0, 64),
    "bad page": lambda file: overwrite(file, 4 * 4096, 4096),
}


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_ledger_is_refused_and_nothing_is_touched(pacs, loss, is_migrated):
    if is_migrated:
        mmrnet.batch("empty", "run", "batch")
    LOSSES[loss](Path("batch/ledger.sqlite"))
    before = contents()
    with pytest.raises(RunError, match="from a backup"):
        run(pacs)
    for reading in (lambda: mmrnet.status("batch"), lambda: mmrnet.backup("batch", "copy")):
        with pytest.raises(RunError):
            reading()
    assert (contents(), pacs.objects) == (before, {})


def test_a_killed_migration_loses_nothing_and_a_pruned_result_can_be_withdrawn(pacs):
    owed = {dcmread(file).SOPInstanceUID for file in Path("batch").glob("outbox/*/*")}
    killed = subprocess.run([sys.executable, "-c", KILLED_MIGRATION], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert (run(pacs).status.delivered, set(pacs.objects)) == (1, owed)
    assert list(Path("batch/outbox").iterdir()) == []
    pacs.objects.clear()
    assert (run(pacs).status.delivered, pacs.objects) == (1, {})

    with pytest.raises(RunError, match="no results of model"):
        mmrnet.retract("batch", model="0123")
    pacs.stop()
    assert mmrnet.retract("batch", model="run").unsent == 1
    pacs.start()
    run(pacs)
    [note] = (one for one in pacs.objects.values() if one.Modality == "KO")
    assert {
        one.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for one in note.ContentSequence
    } == owed


def test_status_leaves_a_format_1_ledger_as_it_is(pacs):
    before = contents()
    assert (mmrnet.status("batch").undelivered, contents()) == (1, before)


def test_a_result_that_is_retracted_before_it_goes_never_goes(pacs):
    mmrnet.retract("batch", model="run")
    run(pacs)
    assert pacs.current() == {}


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_backup_delivers_what_its_folder_owed(pacs, is_migrated):
    if is_migrated:
        mmrnet.batch("empty", "run", "batch")
    copy = mmrnet.backup("batch", "copy")
    with pytest.raises(RunError, match="overwrites nothing"):
        mmrnet.backup("batch", "copy")
    shutil.rmtree("batch")
    assert copy.stat().st_mode & 0o077 == 0
    assert (run(pacs, copy).status.delivered, list(pacs.current())) == (1, ["sample"])
