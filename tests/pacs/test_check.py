import json
import os
import shutil
import threading
import time

import pytest
from cohorts import command
from nodes import Node, Pacs, push, study, until
from prometheus_client.parser import text_string_to_metric_families

import mmrnet
from mmrnet.pacs.folders import is_node_running, liveness_lock, locked


def figures(file):
    families = text_string_to_metric_families(file.read_text())
    return {
        (one.name, one.labels.get("state") or one.labels.get("check")): one.value
        for family in families
        for one in family.samples
    }


@pytest.fixture
def out(tmp_path, model_folder):
    (tmp_path / "root").mkdir()
    mmrnet.batch(tmp_path / "root", model_folder, tmp_path / "out")
    return tmp_path / "out"


def test_a_batch_has_no_node_and_fails_only_for_its_disk(out):
    done = command("status", out, "--check", "--min-free-gb", 0)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "All is well.")
    plain = "0 waiting, 0 done, 0 refused, 0 set aside, 0 delivered, 0 undelivered\n"
    too_much = shutil.disk_usage(out).total / 2**30
    assert command("status", out, "--min-free-gb", too_much).stdout == plain
    done = command("status", out, "--check", "--json", "--min-free-gb", too_much)
    assert (done.returncode, list(json.loads(done.stdout)["alarms"])) == (1, ["disk"])


def test_a_study_that_nobody_has_read_for_hours_fails_the_check(out):
    (out / "incoming/study").mkdir(parents=True)
    with liveness_lock(out):
        assert not mmrnet.check(out, min_free_gb=0).alarms
        os.utime(out / "incoming/study", (time.time() - 3 * 3600,) * 2)
        health = mmrnet.check(out, min_free_gb=0)
    assert list(health.alarms) == ["waiting"]
    assert "3.0 hours" in health.alarms["waiting"]


def test_checks_neither_turn_a_starting_node_away_nor_take_each_other_for_one(out):
    (out / "incoming").mkdir()
    stop = threading.Event()

    def look():
        while not stop.is_set():
            is_node_running(out)

    looker = threading.Thread(target=look)
    looker.start()
    try:
        for _ in range(200):
            assert is_node_running(out) is False
            with locked(out, wait_s=0), liveness_lock(out):
                assert is_node_running(out)
    finally:
        stop.set()
        looker.join()


def test_a_node_from_start_to_kill(model_folder, tmp_path):
    spool, file = tmp_path / "spool", tmp_path / "node.prom"
    pacs = Pacs()
    pacs.status = 0xA700
    settings = f"send-to: {pacs.address}\neligible: all\nquiet-time: 0.5\nask-archive: false"
    (tmp_path / "site.yaml").write_text(settings)
    check = ("status", spool, "--check", "--min-free-gb", 0, "--prometheus", file)
    try:
        with Node(
            model_folder, spool, tmp_path / "log", "--config", tmp_path / "site.yaml"
        ) as node:
            assert command(*check).returncode == 0
            assert figures(file)["mmrnet_node_running", None] == 1
            holed = study("holed", 24)
            push(node.port, [*study("whole"), *holed[:8], *holed[16:]])
            until(lambda: (now := mmrnet.status(spool)).held and now.undelivered)
            assert command(*check).returncode == 0

            done = command(*check, "--max-wait-hours", 0)
            assert done.returncode == 1
            assert "has been held" in done.stdout
            assert "to be delivered" in done.stdout
            found = figures(file)
            for state in ("held", "undelivered"):
                assert found["mmrnet_studies", state] == found["mmrnet_alarm", state] == 1
                assert 0 < found["mmrnet_longest_wait_seconds", state] < 600
            line, *problems = command("status", spool).stdout.splitlines()
            assert line.endswith(
                "1 done, 0 refused, 0 set aside, 0 delivered, 1 undelivered, 1 held"
            )
            assert any("A-holed held: " in problem for problem in problems)

            (model,) = mmrnet.monitor(spool, tmp_path / "report").metrics["models"].values()
            assert model["all"]["studies"] == 1
            assert command("backup", spool, "--out", tmp_path / "copy").returncode == 0
            assert mmrnet.status(tmp_path / "copy").undelivered == 1
            pacs.status = 0
            until(lambda: mmrnet.status(spool).delivered)
            node.process.kill()
            node.process.wait()
        done = command(*check)
        assert (done.returncode, "The node is not running" in done.stdout) == (1, True)
        assert figures(file)["mmrnet_node_running", None] == 0

        assert command("retract", spool).returncode == 2
        done = command("retract", spool, "--study", "A-whole")
        assert (done.returncode, done.stdout) == (0, "1 result(s) retracted.\n")
        assert "1 retracted" in command("status", spool).stdout
    finally:
        pacs.stop()
