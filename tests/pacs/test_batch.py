import json
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from chores import FAULTY_DECODERS
from cohorts import command
from dicom_writer import save
from nodes import Pacs, study
from PIL import Image
from pydicom import Dataset, uid

import mmrnet
from mmrnet.errors import RunError
from mmrnet.model.folder import write_model
from mmrnet.tables import read_table

ANSWERS = {"ok", "out-of-domain"}
# Stands in for faulty decoders, in any Python process that has it on its path.


def rows(out):
    return read_table(out / "results.csv").set_index("patient_id", drop=False)


def facts(root):
    return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in root.rglob("*")}


def not_ct(name):
    return study(name, 2, Modality="MR", SOPClassUID=uid.MRImageStorage)


@pytest.fixture(scope="module")
def first(tmp_path_factory, model_folder):
    """Two runs at once over a fresh archive, while the PACS stores results but reports failure."""
    folder = tmp_path_factory.mktemp("batch")
    root, out = folder / "archive", folder / "out"
    code = Dataset()
    code.CodeValue, code.CodingSchemeDesignator, code.CodeMeaning = "CTCAP", "99X", "Staging"
    save(study("listed"), root / "Example^Erin")
    save(study("coded", ProcedureCodeSequence=[code]), root / "coded")
    save(study("described", StudyDescription="Colon staging")[:10], root / "described")
    save(study("colic", StudyDescription="Renal colic"), root / "colic")
    split = study("split")
    save(split[:6], root / "split-1")
    save(split[6:], root / "split-2")
    save(not_ct("mr"), root / "mr")
    [ruined] = save(study("ruined", 1), root / "ruined")
    ruined.write_bytes(ruined.read_bytes()[:400])
    (root / "notes").mkdir()
    (root / "notes" / "readme.txt").write_text("Exported on Monday.")
    (folder / "list.txt").write_text("A-listed\nA-mr\n")
    rules = [f"accessions={folder / 'list.txt'}", "code=CTCAP", "description=colon"]
    before = facts(root)
    with closing(SimpleNamespace(close=(pacs := Pacs()).stop)):
        pacs.status = 0xA700
        line = ["batch", root, "--model", model_folder, "--out", out, "--runtime", "torch"]
        line += ["--settle", 0.5, "--send-to", pacs.address, *(f"--eligible={r}" for r in rules)]
        with ThreadPoolExecutor() as pool:
            runs = list(pool.map(lambda _: command(*line, timeout=300), range(2)))
        assert facts(root) == before
        yield SimpleNamespace(
            root=root,
            out=out,
            pacs=pacs,
            runs=runs,
            rules=rules,
            table=rows(out),
            status=mmrnet.status(out),
            patients={one.PatientID for one in pacs.objects.values()},
        )


def test_every_study_has_a_row_and_two_runs_do_none_twice(first):
    table = first.table
    assert len(table) == 7
    assert set(table.loc[["listed", "coded", "described", "colic", "split"], "status"]) <= ANSWERS
    assert list(table.loc[["mr", ""], "status"]) == ["refused", "refused"]
    assert "ruined" in table.loc["", "reason"]
    assert table.loc["listed", "accession"] == "A-listed"
    assert table.loc["listed", "study_uid"] == study("listed")[0].StudyInstanceUID
    assert sorted(run.stdout.split(": ")[1][:5] for run in first.runs) == ["0 new", "7 new"]


def test_logs_name_nobody_and_results_are_private(first):
    for run in first.runs:
        assert "Erin" not in run.stdout + run.stderr
        assert "19570203" not in run.stdout + run.stderr
    assert [p for p in (first.out, *first.out.rglob("*")) if p.stat().st_mode & 0o077] == []


def test_only_eligible_results_go_and_a_resend_makes_no_duplicate(first, model_folder):
    assert first.patients == {"listed", "coded", "described"}
    assert [run.returncode for run in first.runs] == [1, 1]
    assert (first.status.undelivered, first.status.done, first.status.refused) == (3, 5, 2)
    first.pacs.status = 0
    run = mmrnet.batch(
        first.root, model_folder, first.out, send_to=first.pacs.address, eligible=first.rules
    )
    assert (run.scored, run.unsent, run.status.delivered) == (0, 0, 3)
    assert len(first.pacs.objects) == 6


def test_a_rerun_exits_0_and_loads_no_torch(first, model_folder):
    line = ["batch", first.root, "--model", model_folder, "--out", first.out]
    run = command(*line, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert (run.returncode, ": 0 new" in run.stdout) == (0, True)
    assert "pandas" in run.stderr
    assert "torch" not in run.stderr
    shown = json.loads(command("status", first.out, "--json").stdout)
    assert (shown["waiting"], shown["done"], shown["refused"]) == (0, 5, 2)


def test_changed_and_newly_eligible_studies_are_done_again(first, model_folder):
    series = first.pacs.reports("described")[0].CurrentRequestedProcedureEvidenceSequence[0]
    tags = {"SeriesInstanceUID": series.ReferencedSeriesSequence[0].SeriesInstanceUID}
    late = study("described", StudyDescription="Colon staging", **tags)[10:]
    save(late, first.root / "described", name="late{}.dcm")
    next((first.root / "coded").iterdir()).touch()
    shutil.rmtree(first.root / "ruined")
    save(study("mended"), first.root / "ruined")
    first.pacs.status = 0
    model = mmrnet.load_model(model_folder, runtime="torch")
    rules = [*first.rules, "description=colic"]
    run = mmrnet.batch(
        first.root, model, first.out, send_to=first.pacs.address, eligible=rules, settle_s=0.1
    )
    assert (run.scored, len(rows(first.out))) == (4, 7)
    counts = {name: len(first.pacs.reports(name)) for name in ("described", "coded", "colic")}
    assert counts == {"described": 2, "coded": 1, "colic": 1}
    assert {len(reports) for reports in first.pacs.current().values()} == {1}


def test_a_new_model_sends_nothing_again_unless_asked(first, model_folder, tmp_path):
    manifest = mmrnet.load_model(model_folder).manifest.model_copy(update={"fingerprints": ()})
    write_model(manifest, model_folder.glob("*.safetensors"), tmp_path / "model")
    model = mmrnet.load_model(tmp_path / "model", runtime="torch")
    first.pacs.status, before = 0, len(first.pacs.reports("listed"))
    for resend in (False, True):
        options = {"send_to": first.pacs.address, "eligible": first.rules[0], "resend": resend}
        run = mmrnet.batch(first.root / "Example^Erin", model, first.out, settle_s=0, **options)
        assert (run.scored, len(first.pacs.reports("listed"))) == (1, before + resend)
    assert rows(first.out).loc["listed", "model"] == model.id
    assert len(first.pacs.current()["listed"]) == 1


@pytest.mark.slow
def test_a_slide_model_gives_rows_and_no_dicom_and_follows_subtypes(first, tmp_path):
    lines = ["patient_id,path,label,subtype"]
    for number in range(40):
        (tmp_path / "tiles" / f"p{number}").mkdir(parents=True)
        tile = np.random.default_rng(number).integers(60, 160 + 80 * (number % 2), (64, 64, 3))
        Image.fromarray(tile.astype(np.uint8)).save(tmp_path / "tiles" / f"p{number}" / "1.png")
        lines.append(f"p{number},tiles/p{number},{('MSS', 'MSI-H')[number % 2]},common")
    (tmp_path / "cohort.csv").write_text("\n".join(lines))
    settings = {"training.epochs": 8, "decision.rule": "double", "decision.by": "subtype"}
    mmrnet.train(tmp_path / "cohort.csv", tmp_path / "run", recipe="slide-demo", settings=settings)
    model = mmrnet.load_model(tmp_path / "run", runtime="torch")
    options = {"send_to": first.pacs.address, "eligible": "all", "settle_s": 0, "subtype": {}}
    run = mmrnet.batch(tmp_path / "tiles", model, tmp_path / "out", **options)
    assert (run.status.done, run.status.delivered, run.status.undelivered) == (40, 0, 0)
    expected = model.predict(tmp_path / "tiles" / "p3")[0]
    row = read_table(run.results).set_index("path").loc[expected.path]
    assert float(row["probability"]) == pytest.approx(expected.probability, abs=1e-4)

    (tmp_path / "subtypes.csv").write_text("patient_id,subtype\np3,rare\n")
    line = ["batch", tmp_path / "tiles", "--model", tmp_path / "run", "--out", tmp_path / "out"]
    line += ["--settle", 0, "--runtime", "torch", "--subtypes", tmp_path / "subtypes.csv"]
    assert ": 1 new" in command(*line).stdout
    reasons = read_table(run.results).set_index("path")["reason"]
    assert "'rare' has no cut-offs" in reasons[expected.path]


def test_a_study_that_is_being_copied_is_left_for_the_next_run(tmp_path, model_folder):
    [file] = save(not_ct("slow"), tmp_path / "in" / "slow")[:1]
    done = threading.Event()

    def copy():
        while not done.wait(0.02):
            (file.parent / ".partial").write_bytes(os.urandom(8))

    with ThreadPoolExecutor() as pool:
        pool.submit(copy)
        try:
            run = mmrnet.batch(tmp_path / "in", model_folder, tmp_path / "out", settle_s=1)
        finally:
            done.set()
    assert (run.scored, run.status.waiting, len(rows(tmp_path / "out"))) == (0, 1, 0)


@pytest.mark.slow
def test_a_decoder_that_crashes_or_hangs_sets_its_study_aside(tmp_path, model_folder, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(FAULTY_DECODERS)
    monkeypatch.syspath_prepend(tmp_path / "site")
    for name, syntax in {"crash": uid.JPEGLSLossless, "hang": uid.JPEG2000Lossless}.items():
        images = study(name, 4)
        save(images, tmp_path / "in" / name, syntax=syntax)
        save(images[:1], tmp_path / "in" / name, name="copy")  # So pixels are read to find it.
    [ruined] = save(study("later", 1), tmp_path / "in" / "later")
    ruined.write_bytes(ruined.read_bytes()[:400])
    options = {"settle_s": 0, "time_limit_s": 1}
    run = mmrnet.batch(tmp_path / "in", model_folder, tmp_path / "out", **options)
    crash, hang, later = run.status.problems
    assert (crash.state, hang.state, later.state) == ("set-aside", "set-aside", "refused")
    assert ("status 134" in crash.reason, "no answer" in hang.reason) == (True, True)
    assert mmrnet.batch(tmp_path / "in", model_folder, tmp_path / "out", **options).scored == 0
    line = ["batch", tmp_path / "in", "--model", model_folder, "--out", tmp_path / "out"]
    run = command(*line, "--settle", 0, "--runtime", "torch", "--retry")  # Its decoders are sound.
    assert (": 2 new" in run.stdout, mmrnet.status(tmp_path / "out").set_aside) == (True, 0)


def test_a_study_whose_worker_is_killed_is_tried_again_but_not_for_ever(
    tmp_path, model_folder, monkeypatch
):
    (tmp_path / "site").mkdir()
    code = FAULTY_DECODERS.replace("os._exit(134)", "os.kill(os.getpid(), 9)")
    (tmp_path / "site" / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path / "site")
    images = study("killed", 4)
    save(images, tmp_path / "in" / "killed", syntax=uid.JPEGLSLossless)
    save(images[:1], tmp_path / "in" / "killed", name="copy")
    runs = [
        mmrnet.batch(tmp_path / "in", model_folder, tmp_path / "out", settle_s=0) for _ in range(4)
    ]
    assert [(len(run.held), run.status.set_aside) for run in runs] == [(1, 0)] * 3 + [(0, 1)]
    assert [run.status.problems[0].reason_code for run in runs] == ["worker-lost"] * 4


def test_a_newer_ledger_and_an_output_within_the_input_are_refused(tmp_path, model_folder):
    (tmp_path / "in").mkdir()
    assert mmrnet.batch(tmp_path / "in", model_folder, tmp_path / "out").scored == 0
    with closing(sqlite3.connect(tmp_path / "out" / "ledger.sqlite")) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(RunError, match=r"format version 3.*Upgrade"):
        mmrnet.batch(tmp_path / "in", model_folder, tmp_path / "out")
    with pytest.raises(RunError, match="only read"):
        mmrnet.batch(tmp_path / "in", model_folder, tmp_path / "in" / "out")


@pytest.mark.parametrize("rule", ["everyone", "code=", "description=(", "description=colon|"])
def test_a_doubtful_rule_of_eligibility_is_refused(tmp_path, rule):
    with pytest.raises(ValueError, match=r"no rule|no regular|every description"):
        mmrnet.batch(tmp_path, None, tmp_path.parent / "out", eligible=rule)


def test_a_folder_with_someone_elses_files_is_left_alone(tmp_path, model_folder):
    (tmp_path / "out" / "outbox" / "mine").mkdir(parents=True)
    (tmp_path / "root").mkdir()
    with pytest.raises(RunError, match="did not make"):
        mmrnet.batch(tmp_path / "root", model_folder, tmp_path / "out")


@pytest.mark.slow
def test_a_corrected_patient_id_replaces_the_result_and_an_unsent_one_says_so(
    tmp_path, model_folder
):
    root, out, images = tmp_path / "root", tmp_path / "out", study("wrong", 14)
    model = mmrnet.load_model(model_folder, runtime="torch")
    with closing(SimpleNamespace(close=(pacs := Pacs()).stop)):
        options = {"send_to": pacs.address, "settle_s": 0}
        for name in ("wrong", "right"):
            for image in images:
                image.PatientID = name
            files = save(images, root / "study")
            mmrnet.batch(root, model, out, eligible=["all"], **options)
        assert (list(pacs.current()), list(rows(out).index)) == (["right"], ["right"])
        files[-1].unlink()
        mmrnet.batch(root, model, out, eligible=["code=NONE"], **options)
        assert rows(out).loc["right", "delivery"] == "an earlier result is delivered"
        shutil.rmtree(root / "study")
        assert mmrnet.batch(root, model, out, eligible=["all"], **options).needs_images == [
            root / "study"
        ]
