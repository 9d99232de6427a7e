"""What every command owes its user when things go wrong."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from chores import wait_for
from cohorts import CHEAP, command, write_cohort


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("cohort . --labels absent.csv", 1, "absent.csv"),
        ("cohort . --labels file --out file/cohort.csv", 1, "file is a file"),
        ("train absent.csv --out run", 1, "absent.csv"),
        ("train file --out file", 1, "Give a folder"),
        ("train file --out run --set epochs", 2, "KEY=VALUE"),
        ("train file --out run --set seed=1 --set seed=2", 2, "both '1' and '2'"),
        ("train file --out run --out=other", 2, "--out is given more than once"),
        ("report file --out run --band 0 1 --band 0 2", 2, "--band is given more than once"),
        ("train-tumour file --out a --mpp 1 --mpp 2", 2, "--mpp is given more than once"),
        ("train absent.csv --out run --set seed=1 --set seed=1", 1, "absent.csv"),
        ("calibrate file --out file/new", 1, "cannot be written"),
        ("evaluate file --out run --runtime fast", 2, "--runtime"),
        ("report absent.csv --out report", 1, "absent.csv"),
        ("convert absent --out a.nii", 1, "absent"),
        ("status absent", 1, "no ledger"),
        ("doctor --model absent", 1, "no folder absent"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(line, status, message, tmp_path):
    (tmp_path / "file").write_text("mine")
    done = command(*line.split(), cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"file": "mine"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "pacs_batch.py --root a --out b --send-to A@h:1 --send-to B@h:2",
            "--send-to is given more",
        ),
        ("pacs_batch.py --root a --out b --pull-from A@h:1", "only one of --pull-from and --root"),
        ("cross_tissue.py a --out b --out c", "--out is given more"),
        ("ct_paper.py roi a --out b --set seed=1 --set seed=2", "both '1' and '2'"),
    ],
)
def test_a_script_drops_no_repeated_option(line, message, tmp_path):
    script, *arguments = line.split()
    whole = [sys.executable, Path(__file__).parents[2] / "pipelines" / script, *arguments]
    done = subprocess.run(whole, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_ctrl_c_stops_training_quietly(tmp_path):
    write_cohort(tmp_path)
    line = [sys.executable, "-m", "mmrnet", "train", "cohort.csv", "--out=run", "--recipe=ct-quick"]
    line += [f"--set={key}={value}" for key, value in CHEAP.items()]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": as_in_a_terminal}
    with subprocess.Popen(line, cwd=tmp_path, **options) as process:
        wait_for((tmp_path / "run/.lock").exists)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith("Stopped.\n")
    assert process.returncode == 130


def test_a_missing_extra_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['SimpleITK'] = None")
    (tmp_path / "ct.mha").write_text("ObjectType = Image")
    done = command("inspect", tmp_path / "ct.mha", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "'nrrd' extra" in done.stderr) == (1, True)


@pytest.fixture
def sample(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_doctor_shows_the_precision_that_a_model_runs_in(sample):
    done = command("doctor", "--model", sample / "run")
    assert done.returncode == 0, done.stderr
    findings = dict(
        line.strip().split(": ", 1) for line in done.stdout.splitlines() if ": " in line
    )
    usable = [one for one in findings["Runtimes"].split(", ") if "16" not in one]
    assert findings["ct precision in use"] in usable
    assert findings["JPEG-LS"] == "yes"


def test_a_model_with_8_bit_weights_runs_in_float32_without_vnni(sample):
    done = command(
        *("predict", "001.nii", "--model=run", "--json"),
        cwd=sample,
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
    )
    recorded = json.loads((sample / "recorded.json").read_bytes())["001.nii"]
    assert json.loads(done.stdout)["views"] == pytest.approx(recorded["views"], abs=1e-5)
