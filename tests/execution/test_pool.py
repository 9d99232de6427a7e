import os
import subprocess
import sys

import psutil
import pytest
from chores import chore, wait_for

from mmrnet import hardware
from mmrnet.errors import ImageError, RunError
from mmrnet.execution import READING, SCORING, TRAINING, Lost, Pool, Resources

QUICK = Resources(cores=1, memory_gb=0.1, min_tasks=7)
needs_two_cores = pytest.mark.skipif(hardware.cpu_count() < 2, reason="needs two cores")


@needs_two_cores
def test_a_large_job_runs_in_workers_and_keeps_its_order_while_a_small_one_stays():
    naps = [0.02 + 0.001 * (index % 7) for index in range(40)]
    with Pool() as pool:
        assert {pid for _, pid in pool.map(chore, range(6), QUICK)} == {os.getpid()}
        items, pids = zip(*pool.map(chore, naps, QUICK), strict=True)
    assert list(items) == naps
    others = set(pids)
    assert len(others) >= 2
    assert not any(map(psutil.pid_exists, others))


def test_a_lost_process_costs_only_its_own_item_and_a_refusal_comes_through(tmp_path):
    items = [1, "killed", tmp_path / "hung", 2]
    with Pool() as pool:
        answers = [answer for _, answer in pool.isolated(chore, items, QUICK, limit_s=lambda _: 1)]
        assert answers[1:3] == [
            Lost("was killed, probably for lack of memory", is_killed=True),
            Lost("gave no answer within 1 s"),
        ]
        assert (answers[0][0], answers[3][0]) == (1, 2)
        with pytest.raises(ImageError, match="a refusal"):
            list(pool.isolated(chore, ["refused"], QUICK))


@needs_two_cores
def test_work_that_needs_every_answer_names_the_loss():
    with Pool() as pool, pytest.raises(RunError, match="lack of memory"):
        list(pool.map(chore, [0.05] * 6 + ["killed"], QUICK))


def test_a_worker_ends_with_its_parent(tmp_path):
    code = f"""
from pathlib import Path
from chores import chore
from mmrnet.execution import TRAINING, Pool
list(Pool().isolated(chore, [Path({str(tmp_path / "pid")!r})], TRAINING))"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as parent:
        pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        child = psutil.Process(int(pid))
        parent.kill()
    assert wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("resources", "cores", "memory_gb", "gpus_gb", "expected"),
    [
        (READING, 16, 128, {}, [("1", "")] * 16),
        (READING, 16, 7, {}, [("8", "")] * 2),
        (SCORING, 2, 2, {}, [("2", "")]),
        (SCORING, 8, 64, {"0": 7}, [("4", "0")] * 2),
        (SCORING, 8, 64, {"2": 80, "5": 80}, [("2", "2"), ("2", "5")] * 2),
        (READING, 64, 512, {"0": 2}, [("1", "")] * 64),
        (READING, 4, 64, {"0": 80}, [("1", "0")] * 4),
        (SCORING, 64, 512, {"0": 2}, [("4", "")] * 16),
        (SCORING, 8, 64, {"0": 12, "1": 4}, [("2", "0"), ("2", "1"), ("2", "0"), ("2", "0")]),
        (TRAINING, 64, 512, {}, [("64", "")]),
    ],
)
def test_processes_share_the_cores_memory_and_gpus(resources, cores, memory_gb, gpus_gb, expected):
    found = resources.environments(cores, memory_gb, gpus_gb)
    assert [(one["MMRNET_THREADS"], one["CUDA_VISIBLE_DEVICES"]) for one in found] == expected


@needs_two_cores
@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "100000 100000", "memory.max": "1000000"},
        {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "1000000"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/a/b/memory.limit_in_bytes": "1000000",
        },
    ],
)
def test_the_limits_of_a_container_or_service_are_kept(files, tmp_path, monkeypatch):
    for name, text in (files | {"own": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUP", tmp_path / "own")
    assert (hardware.cpu_count(), hardware.memory_bytes()) == (1, 1_000_000)
