import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from cohorts import command, usual_umask

import mmrnet
from mmrnet.ct.phantom import random_abdomen
from mmrnet.dicom import read_ct, write_nifti
from mmrnet.inference.runtime import exact_runtime
from mmrnet.model.encoder import new_encoder, save_weights
from mmrnet.model.folder import write_model
from mmrnet.storage import checksum
from mmrnet.training.device import seeded

# Loaded by every Python process that the command starts, telemetry's helpers included.
WATCH_SOCKETS = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        with open(os.environ["SOCKET_LOG"], "a") as log:
            log.write(f"{event} {arguments}\\n")
        raise OSError("no network in this test")
sys.addaudithook(watch)
open(os.environ["SOCKET_LOG"], "a").close()
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A fresh user's environment, without CI or any opt-out, in which socket use is logged."""
    home = tmp_path_factory.mktemp("home")
    (home / "sitecustomize.py").write_text(WATCH_SOCKETS)
    kept = {
        name: os.environ[name]
        for name in os.environ.keys() & {"PATH", "MMRNET_CACHE", "OMP_NUM_THREADS"}
    }
    return {**kept, "HOME": str(home), "PYTHONPATH": str(home), "SOCKET_LOG": str(home / "log")}


@pytest.fixture(scope="module")
def demo(tmp_path_factory, watched):
    folder = tmp_path_factory.mktemp("demo") / "démo run"
    done = command("demo", "--out", folder, env=watched)
    assert done.returncode == 0, done.stderr
    assert "phantoms" in done.stdout
    return folder


@pytest.fixture(scope="module")
def model(demo):
    return mmrnet.load_model(demo / "model")


def test_the_demo_learns_the_phantoms(demo):
    assert (
        json.loads((demo / "metrics.json").read_bytes())["cohorts"]["test"]["auc"]["value"] >= 0.85
    )


def roughly(value):
    """Return nested JSON whose floats may differ in their last digits, as between processes."""
    if isinstance(value, dict):
        return {key: roughly(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-6, abs=1e-9) if isinstance(value, float) else value


def test_the_demos_predictions_report_with_no_options(demo, tmp_path, check_page):
    assert command("report", demo / "predictions.csv", "--out", tmp_path).returncode == 0
    again, first = (json.loads((one / "metrics.json").read_bytes()) for one in (tmp_path, demo))
    assert again == roughly(first)
    subgroups = first["cohorts"]["test"]["subgroups"]
    assert list(subgroups) == ["site", "thickness", "sex", "T", "N", "diameter", "location"]
    text = check_page(demo / "report.html")
    for part in ("trained on phantoms", "Model card", "mean of the views", "8 epoch", "120"):
        assert part in text + (demo / "figures/flow.svg").read_text("utf-8")
    assert not re.search(r"PH\d\d\d|démo", text)


def test_predict_repeats_training_and_neither_it_nor_the_demo_uses_the_network(demo, watched):
    tested = pd.read_csv(demo / "predictions.csv").head(3)
    environment = {**watched, "MMRNET_MODEL": str(demo / "model")}
    done = command(
        "predict", *tested["path"], "--json", "--runtime=openvino-float32", env=environment
    )
    results = pd.DataFrame(map(json.loads, done.stdout.splitlines()))
    assert results["probability"].tolist() == pytest.approx(
        tested["probability"].tolist(), abs=1e-3
    )
    assert results["source"].str.contains("eries 3").all()
    assert all("phantoms" in warnings[0] for warnings in results["warnings"])
    assert Path(watched["SOCKET_LOG"]).read_text() == ""


@pytest.mark.skipif(exact_runtime() != "openvino-float32", reason="this machine predicts by torch")
def test_a_compiled_model_predicts_without_importing_torch(demo):
    study = min((demo / "studies").iterdir())
    (expected,) = mmrnet.load_model(demo).predict(study)
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = command("predict", study, "--model", demo, "--json", env=environment)
    assert json.loads(done.stdout)["probability"] == pytest.approx(expected.probability)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"openvino", "torch", "monai"} == {"openvino"}


def test_the_gate_passes_the_test_phantoms_and_the_audit_finds_no_shortcut(demo):
    assert (pd.read_csv(demo / "predictions.csv")["status"] == "ok").mean() >= 0.95
    audit = json.loads((demo / "metrics.json").read_bytes())["audit"]
    assert {"scanner", "slice thickness", "scan length"} <= {one["check"] for one in audit}
    assert not any(one["flagged"] for one in audit)


def peaks_on_the_lesion(model, studies, folder):
    """Return the share of heatmaps whose peak lies in the lesion, in the source's coordinates."""
    hits = []
    for study in studies:
        model.predict(study, out=folder / study.name)
        (file,) = (folder / study.name).glob("*-heatmap.nii.gz")
        heat, source = nibabel.load(file), read_ct(study)
        assert heat.shape == source.hu.shape
        assert heat.affine == pytest.approx(source.affine, abs=1e-3)
        peak = np.unravel_index(heat.get_fdata().argmax(), heat.shape)
        lesion = random_abdomen(np.random.default_rng([0, int(study.name[2:]) - 1]), blotchy=True)
        away_mm = (heat.affine @ [*peak, 1])[:3] * [-1, -1, 1] - lesion.lesion_xyz_mm
        hits.append(np.linalg.norm(away_mm) <= lesion.lesion_diameter_mm / 2)
    return np.mean(hits)


@pytest.mark.slow
def test_the_heatmap_peaks_on_the_lesion_and_does_not_with_random_weights(demo, model, tmp_path):
    found = pd.read_csv(demo / "predictions.csv").query("label == 1 and call == 'dMMR'")
    studies = [demo / "studies" / name for name in found["patient_id"]]
    files = {file.name: file for file in (demo / "model").glob("*.safetensors")}
    for name in [name for name in files if "encoder" in name]:
        with seeded(len(name)):
            save_weights(new_encoder(model.recipe.network, (64, 64, 1)), tmp_path / name)
        files[name] = tmp_path / name
    checksums = {name: checksum(file) for name, file in files.items()}
    manifest = model.manifest.model_copy(update={"checksums": checksums})
    write_model(manifest, files.values(), tmp_path / "random")
    random = mmrnet.load_model(tmp_path / "random", runtime="torch")
    trained = peaks_on_the_lesion(model, studies, tmp_path / "a")
    untrained = peaks_on_the_lesion(random, studies[:6], tmp_path / "b")
    print(
        f"{trained:.2f} of {len(studies)} peaks on the lesion; with random weights {untrained:.2f}"
    )
    assert untrained < 0.4 < 0.8 <= trained


@pytest.mark.slow
def test_the_papers_experiments_run_on_the_demo_cohort(demo, tmp_path):
    rows = pd.read_csv(demo / "cohort.csv").head(20)
    for column in ("path", "mask"):
        rows[column] = [demo / name for name in rows[column]]
    rows.to_csv(tmp_path / "cohort.csv", index=False)
    line = [sys.executable, Path(__file__).parents[2] / "pipelines/ct_paper.py", "roi"]
    line += [
        tmp_path / "cohort.csv",
        "--out",
        tmp_path,
        "--recipe=ct-demo",
        "--set=training.epochs=1",
    ]
    subprocess.run(line, check=True, capture_output=True)
    metrics = json.loads((tmp_path / "roi/metrics.json").read_bytes())
    assert list(metrics["cohorts"]["test"]["comparison"]["scores"]) == ["whole body", "ROI"]
    assert "phantoms" in metrics["warnings"][0]


def test_the_model_folder_holds_no_pickle_and_no_identifier(demo):
    assert {file.suffix for file in (demo / "model").iterdir()} == {".json", ".md", ".safetensors"}
    for name in ("model.json", "model_card.md"):
        assert not re.search(r"PH\d|studies|démo", (demo / "model" / name).read_text("utf-8"))


def test_only_the_model_can_be_read_by_others(demo, model, tmp_path):
    study = demo / "studies/PH001"
    (tmp_path / "labels.csv").write_text("id,label\nPH001,dMMR\n")
    with usual_umask():
        model.predict(study, out=tmp_path / "out/predicted")
        mmrnet.build_cohort(study, tmp_path / "labels.csv", tmp_path / "out/cohort.csv")
        for line in (
            ["convert", study, "--out", tmp_path / "out/converted"],
            ["inspect", study, "--picture", tmp_path / "out/views.png"],
        ):
            done = command(*line)
            assert done.returncode == 0, done.stderr
        write_model(model.manifest, model.files.values(), tmp_path / "model")
    phantoms, cache = demo / "studies", Path(os.environ["MMRNET_CACHE"])
    files = [one for top in (demo, tmp_path / "out") for one in top.rglob("*") if one.is_file()]
    files = [one for one in files if {phantoms, demo / "model"}.isdisjoint(one.parents)]
    assert {".csv", ".json", ".png", ".gz", ".dcm", ".xlsx"} <= {one.suffix for one in files}
    holding = [one for one in (*files, *cache.iterdir()) if one.stat().st_size]
    assert [one for one in holding if one.stat().st_mode & 0o077] == []
    modes = {one.stat().st_mode & 0o777 for one in (tmp_path / "model").iterdir()}
    assert (modes, (tmp_path / "model").stat().st_mode & 0o777) == ({0o644}, 0o755)


@pytest.mark.parametrize("name", ["crlm1004-abdomen", "hcc007-multiphase-study.tar.xz"])
def test_a_real_study_and_its_nifti_get_the_same_probability(model, real_data, tmp_path, name):
    study = real_data / "ct" / name
    if study.is_file():
        with tarfile.open(study) as archive:
            archive.extractall(study := tmp_path / "study", filter="data")
    write_nifti(read_ct(study), tmp_path / "ct.nii.gz")
    (dicom,), (nifti,) = model.predict(study), model.predict(tmp_path / "ct.nii.gz")
    assert (dicom.status, dicom.call) == ("out-of-domain", "indeterminate")
    assert 0 < dicom.probability < 1
    assert "Probability" not in dicom.to_text("dMMR")
    assert nifti.probability == pytest.approx(dicom.probability, abs=1e-6)
    assert nifti.views == pytest.approx(dicom.views, abs=1e-6)


def test_each_study_under_a_path_gets_a_result_and_a_refusal_stops_none(demo, tmp_path):
    for name in ("PH001", "PH002"):
        shutil.copytree(demo / "studies" / name, tmp_path / "export" / name)
    paths = tmp_path / "absent", tmp_path / "export"
    done = command(
        "predict", *paths, "--model", demo / "model", "--json", "--out", tmp_path / "out"
    )
    statuses = [json.loads(line)["status"] for line in done.stdout.splitlines()]
    assert (done.returncode, statuses) == (1, ["refused", "ok", "ok"])
    assert len(list((tmp_path / "out").glob("*.json"))) == 3


def refusal(*arguments):
    done = command("predict", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1), done.stderr
    return done.stderr


def test_no_model_is_one_line(demo, tmp_path, monkeypatch):
    monkeypatch.delenv("MMRNET_MODEL", raising=False)
    assert "MMRNET_MODEL" in refusal(demo / "studies/PH001")
    assert "has no model.json" in refusal(demo / "studies/PH001", "--model", tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("axial-1.encoder.safetensors", lambda data: data[:-1] + b"\1", "axial-1.* checksum"),
        ("coronal-1.head.safetensors", None, "coronal-1.* is missing"),
        ("model.json", lambda data: data[:200], "model.json cannot be read"),
        ("model.json", lambda data: data.replace(b'"dMMR"', b'"MSS"'), "model.json .* checksum"),
        (
            "model.json",
            lambda data: data.replace(b'format_version": ', b'format_version": 9'),
            "Upgrade",
        ),
    ],
)
def test_a_damaged_model_is_one_line(demo, tmp_path, name, damage, message):
    file = shutil.copytree(demo / "model", tmp_path / "model") / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert re.search(message, refusal(demo / "studies/PH001", "--model", tmp_path / "model"))


def test_an_empty_folder_and_an_mr_study_are_one_line_each(demo, tmp_path):
    from pydicom.data import get_testdata_file

    assert str(tmp_path) in refusal(tmp_path, "--model", demo / "model")
    shutil.copy(get_testdata_file("MR_small.dcm", download=False), tmp_path)
    assert "MR" in refusal(tmp_path, "--model", demo / "model").replace(str(tmp_path), "")
