import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from chores import chore, wait_for
from cohorts import CHEAP, write_cohort

import mmrnet
from mmrnet.errors import RunError
from mmrnet.execution import TRAINING, Pool
from mmrnet.tables import read_table

TUNED = CHEAP | {"network.frozen": False, "training.epochs": 4, "training.batch_size": 16}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two workers on loopback, each a process of its own."""
    folder = tmp_path_factory.mktemp("dask")
    file, paths = folder / "scheduler.json", {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:

        def start(*arguments):
            line = [sys.executable, "-m", "dask", *arguments, "--host=127.0.0.1", "--no-dashboard"]
            line += [f"--scheduler-file={file}"]
            process = subprocess.Popen(line, env=os.environ | paths, cwd=folder)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def worker():
            local = ["--dashboard-address=127.0.0.1:0", f"--local-directory={folder}"]
            return start("worker", "--nthreads=1", "--no-nanny", *local)

        start("scheduler", "--port=0", "--dashboard-address=127.0.0.1:0")
        wait_for(lambda: file.exists() and file.stat().st_size)
        yield SimpleNamespace(address=str(file), workers=[worker(), worker()], add_worker=worker)


@pytest.mark.slow
def test_a_cluster_gives_the_local_results_though_a_worker_is_killed(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MMRNET_CACHE", "cache-of-the-cluster")
    (tmp_path / "in").mkdir()
    write_cohort(tmp_path / "in")
    options = {"recipe": "ct-quick", "settings": TUNED}
    with ThreadPoolExecutor() as threads:
        there = threads.submit(
            mmrnet.train, "in/cohort.csv", "there", scheduler=cluster.address, **options
        )
        victim = psutil.Process(cluster.workers[0].pid)
        wait_for(lambda: there.done() or any(tmp_path.glob("there/unfinished/final/*.progress")))
        assert victim.children()
        victim.kill()
        there.result()
    cluster.workers[0] = cluster.add_worker()
    monkeypatch.setenv("MMRNET_CACHE", "local-cache")
    mmrnet.train("in/cohort.csv", "here", **options)
    here, there = (read_table(tmp_path / name / "predictions.csv") for name in ("here", "there"))
    same = ["patient_id", "label", "split", "status"]
    assert here[same].equals(there[same])
    expected = here.set_index("path")["probability"].astype(float)
    assert there["probability"].astype(float).tolist() == pytest.approx(list(expected), abs=1e-3)

    (tmp_path / "new").mkdir()
    for path in expected.index:
        shutil.copy(path, tmp_path / "new")
    model = mmrnet.load_model("here", runtime="torch")
    run = mmrnet.batch("new", model, "batch", scheduler=cluster.address, settle_s=0)
    found = read_table(run.results)["probability"].astype(float)
    assert found.tolist() == pytest.approx(expected.sort_index().tolist(), abs=1e-5)


def test_a_worker_that_cannot_see_the_files_is_refused(cluster):
    ours_alone = Path(f"/proc/self/task/{os.getpid()}")
    pool = Pool(cluster.address, shared=[ours_alone])
    with pool, pytest.raises(RunError, match=f"cannot see {ours_alone}"):
        list(pool.map(chore, [1], TRAINING))


def test_a_task_ends_when_its_caller_is_killed(cluster, tmp_path):
    code = f"""
from pathlib import Path
from chores import chore
from mmrnet.execution import TRAINING, Pool
list(Pool({cluster.address!r}).map(chore, [Path({str(tmp_path / "pid")!r})], TRAINING))"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as caller:
        pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        caller.kill()
    assert wait_for(lambda: not psutil.pid_exists(int(pid)), 30)
