"""Put the node and the batch under strain, and time them. Everything listens on 127.0.0.1.

    python benchmarks/pacs.py faults|senders|receive|batch|rerun [--model DIR] [--work DIR]

faults   kills at random moments, a full disk, and a PACS that is down
senders  eight senders push 200 small studies
receive  DCMTK's storescu sends to the node and to storescp
batch    the cost of a study, beside a warm predict
rerun    a batch over 10,000 finished studies

Without a model it trains a tiny one. That is the hardest case for `batch`: nothing hides its costs.
"""

import argparse
import os
import random
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from pydicom import dcmread

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from cohorts import CHEAP, command, write_cohort
from dicom_writer import encode, make_slices, noise_volume, save
from nodes import LOOPBACK, Node, Pacs, push, study, until
from speed import seconds
from subjects import phantom_series

import mmrnet

NEVER = ("--quiet-time", 3600)


def dcmtk(name: str) -> str:
    """Find a DCMTK program, and not pynetdicom's of the same name beside this Python."""
    folders = [one for one in os.get_exec_path() if Path(one) != Path(sys.executable).parent]
    return shutil.which(name, path=os.pathsep.join(folders)) or sys.exit("Install DCMTK.")


def table(figures: dict[str, object]) -> None:
    print("| Measure | Value |\n|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {value} |")


def require(condition: object, what: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {what}")


@contextmanager
def small_disk(folder: Path) -> Iterator[bool]:
    """Mount 32 MB on a folder, and yield whether that is allowed here."""
    folder.mkdir()
    line = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", str(folder)]
    is_mounted = subprocess.run(line, capture_output=True, check=False).returncode == 0
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def full(disk: Path | None, node: Node) -> Iterator[None]:
    """Fill the disk, or without one, limit the size of the node's files."""
    if disk:
        with suppress(OSError):
            (disk / "filler").write_bytes(bytes(33 * 2**20))
    else:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (8192, -1))
    yield
    if disk:
        (disk / "filler").unlink()
    else:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (-1, -1))


def faults(model: Path, work: Path, *, kills: int = 20) -> None:
    seed = random.randrange(10_000)
    rng, pacs, spool = random.Random(seed), Pacs(), work / "disk" / "spool"
    options = ("--quiet-time", 0.3, "--runtime", "torch", "--send-to", pacs.address)
    start = partial(Node, model, spool, work / "log", *options, "--eligible", "all")
    unsent: list = []
    names, refusals, first_result_s = [], [], 0.0

    def feed(port: int, name: str = "") -> None:
        """Send a new study, and like a scanner, whatever was not acknowledged before."""
        if name:
            names.append(name)
            unsent.extend(study(name))
        statuses = push(port, unsent, timeout_s=2) if unsent else []
        refusals.extend(status for status in statuses if status)
        unsent[:] = [one for one, status in zip(unsent, statuses, strict=True) if status != 0]

    with small_disk(work / "disk") as is_mounted, ThreadPoolExecutor(1) as pool:
        try:
            with start() as node:
                began = time.monotonic()
                feed(node.port, "first")
                until(pacs.reports)
                first_result_s = time.monotonic() - began
                pacs.stop()
                feed(node.port, "before-full")
                with full(work / "disk" if is_mounted else None, node):
                    feed(node.port, "while-full")
                    time.sleep(2)
            for number in range(kills):
                if number == kills // 3:
                    pacs.start()
                with start(start_new_session=True) as node:
                    feeding = pool.submit(feed, node.port, f"kill{number}")
                    if number % 5 == 3:  # Most kills would otherwise fall before any scoring.
                        until(lambda: " ok." in (log := node.log.read_text()) or "domain." in log)
                    time.sleep(rng.uniform(0, 0.5))
                    (os.killpg if number % 2 else os.kill)(node.process.pid, 9)
                    feeding.result()
            with start() as node:
                feed(node.port)
                until(lambda: not (now := mmrnet.status(spool)).waiting and not now.undelivered)
            end = mmrnet.status(spool)
        finally:
            pacs.stop()
    current = pacs.current()
    whole = [name for name in names if len(current.get(name, ())) == 1]
    cited = {
        len(item.ReferencedSeriesSequence[0].ReferencedSOPSequence)
        for name in whole
        for item in current[name][0].get("CurrentRequestedProcedureEvidenceSequence", ())
    }
    table(
        {
            "Kills (seed)": f"{kills} ({seed})",
            "Full disk": "tmpfs" if is_mounted else "RLIMIT_FSIZE",
            "Images refused as out of resources": refusals.count(0xA700),
            "Studies acknowledged": len(names),
            "With exactly one current result at the PACS": len(whole),
            "Results that a later one replaced": len(pacs.reports()) - len(current),
            "Undelivered, set aside": f"{end.undelivered}, {end.set_aside}",
            "First result after a start": f"{first_result_s:.1f} s",
        }
    )
    require(whole == names and not unsent and 0xA700 in refusals, "one result for each study")
    require(cited == {12} and len(pacs.objects) == 2 * len(pacs.reports()), "whole results")


def senders(model: Path, work: Path, *, studies: int = 200) -> None:
    for number in range(studies):
        save(study(f"s{number}", 10), work / "in" / str(number))
    memory: list[tuple[float, float]] = []
    with Node(model, work / "spool", work / "log", "--quiet-time", 2) as node:
        process = psutil.Process(node.process.pid)

        def send(number: int) -> int:
            line = [dcmtk("storescu"), LOOPBACK, str(node.port), "+sd", work / "in" / str(number)]
            return subprocess.run(line, check=False, timeout=100).returncode

        def measure() -> None:
            megabytes = [one.memory_info().rss / 2**20 for one in (process, *process.children())]
            memory.append((megabytes[0], sum(megabytes[1:])))

        def finished() -> bool:
            time.sleep(0.5)
            if (now := mmrnet.status(node.spool)).done >= 16:
                measure()
            return now.done == studies and not now.waiting

        began, failures = time.monotonic(), 0
        with ThreadPoolExecutor(8) as pool:
            for code in pool.map(send, range(studies)):
                failures += code != 0
                measure()
        received_s, kept = time.monotonic() - began, len(list(node.spool.glob("incoming/*/*")))
        until(finished)
    node_mb = ", ".join(f"{memory[n - 1][0]:.0f}" for n in (20, studies // 2, studies, 0))
    table(
        {
            "Images sent, kept": f"{10 * studies}, {kept}",
            "Studies with an answer": mmrnet.status(node.spool).done,
            "Receiving, and all": f"{received_s:.1f} s, {time.monotonic() - began:.1f} s",
            "Node's MB after 20, 100 and 200 studies, and at the end": node_mb,
            "Scorer's MB, early and last": f"{memory[studies][1]:.0f}, {memory[-1][1]:.0f}",
        }
    )
    require(not failures and kept == 10 * studies, "no image lost")


def receive(model: Path, work: Path, *, images: int = 300) -> None:
    save(make_slices(noise_volume((512, 512, images))), work / "in")

    def storescu(port: int, env: dict) -> None:
        line = [dcmtk("storescu"), LOOPBACK, str(port), "+sd", work / "in"]
        subprocess.run(line, check=True, env=env, timeout=100)

    def storescp(env: dict) -> float:
        # It cannot be told an address, so it is handed a connection, as inetd would.
        with socket.create_server((LOOPBACK, 0)) as server, ThreadPoolExecutor(1) as pool:
            server.settimeout(30)
            timing = pool.submit(seconds, partial(storescu, server.getsockname()[1], env))
            with server.accept()[0] as link, tempfile.TemporaryDirectory(dir=work) as folder:
                line = [dcmtk("storescp"), "--inetd", "-q", "-od", folder]
                subprocess.run(line, stdin=link, stdout=link, env=env, cwd=work, timeout=100)
                require(len(list(Path(folder).iterdir())) == images, "storescp took all")
                return timing.result()

    def ours(env: dict) -> float:
        os.sync()
        took_s = seconds(partial(storescu, node.port, env))
        require(len(files := list(node.spool.glob("incoming/*/*"))) == images, "we took all")
        for file in files:
            file.unlink()
        return took_s

    print("| 512 × 512 images a second | storescp, no fsync | mmrnet serve | Ratio |")
    print("|---|---|---|---|")
    with Node(model, work / "spool", work / "log", *NEVER) as node:
        plain = {name: text for name, text in os.environ.items() if name != "TCP_NODELAY"}
        tuned = plain | {"TCP_NODELAY": "1"}
        for name, env, repeats in (("its defaults", plain, 1), ("TCP_NODELAY=1", tuned, 5)):
            theirs, own = (
                images / statistics.median(receiver(env) for _ in range(repeats))
                for receiver in (storescp, ours)
            )
            print(f"| DCMTK with {name} | {theirs:.0f} | {own:.0f} | {own / theirs:.2f} |")


def batch(model: Path, work: Path, *, studies: int = 12) -> None:
    images = [dcmread(file) for file in sorted(phantom_series(work).iterdir())]
    for number in range(studies):
        for image in images:
            image.PatientID = f"P{number}"
        save(images, work / "in" / str(number))
    loaded, times = mmrnet.load_model(model), []
    warm = [seconds(partial(loaded.predict, one)) for one in sorted((work / "in").iterdir())]

    def note(stage: str, done: int, total: int) -> None:
        times.append(time.perf_counter())

    run = mmrnet.batch(work / "in", loaded, work / "out", settle_s=0, progress=note)
    require(run.status.done == studies, "every study scored")
    # The first of each stage waits for the process, or for its libraries.
    finding, scoring = times[:studies], times[studies + 1 :]
    each_s = sum((stage[-1] - stage[0]) / (len(stage) - 1) for stage in (finding, scoring))
    table(
        {
            "Warm predict, a study": f"{statistics.mean(warm[2:]):.3f} s",
            "Batch, a study": f"{each_s:.3f} s",
            "Ratio": f"{each_s / statistics.mean(warm[2:]):.2f}",
        }
    )


def rerun(model: Path, work: Path, *, studies: int = 10_000, files: int = 3) -> None:
    """The studies are quick to finish, being MR. A rerun opens none, whatever they are."""
    image = encode(study("P00000", 1, Modality="MR", SOPClassUID="1.2.840.10008.5.1.4.1.1.4")[0])

    def add(number: int) -> None:
        (folder := work / "in" / f"{number:05}").mkdir(parents=True)
        (folder / "0.dcm").write_bytes(image.replace(b"P00000", b"P%05d" % number))
        for copy in range(1, files):
            (folder / f"{copy}.dcm").hardlink_to(folder / "0.dcm")

    def run(new: int) -> float:
        began = time.monotonic()
        line = ("batch", work / "in", "--model", model, "--out", work / "out", "--settle", 0)
        require(f": {new} new" in command(*line, timeout=600).stdout, f"{new} new")
        return time.monotonic() - began

    for number in range(studies):
        add(number)
    figures = {f"First run, {studies:,} studies of {files} files": run(studies), "Rerun": run(0)}
    add(studies)
    table({name: f"{s:.1f} s" for name, s in (figures | {"With one new study": run(1)}).items()})


def main() -> None:
    jobs: dict[str, Callable] = {j.__name__: j for j in (faults, senders, receive, batch, rerun)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--work", type=Path, help="Where to make the temporary folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        work, model = Path(name), arguments.model
        if not model:
            write_cohort(work)
            mmrnet.train(
                work / "cohort.csv", model := work / "run", recipe="ct-quick", settings=CHEAP
            )
        jobs[arguments.job](model, work)


if __name__ == "__main__":
    main()
