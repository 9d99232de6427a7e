"""Put the node and the batch under strain, and time them. Everything listens on 127.0.0.1.

    python benchmarks/pacs.py JOB [--studies N] [--model DIR] [--work DIR]

faults   kills at random moments, a full disk, and a PACS that is down
senders  eight senders push 200 small studies
cuts     Orthanc sends 50 studies, each cut at a random place by a pause, a refusal or a kill
year     2,000 studies through one node: its memory, its speed and what stays on disk
batch    the cost of a study, beside a warm predict
rerun    a batch over 10,000 finished studies

Without a model it trains a tiny one. That is the hardest case for `batch`: nothing hides its costs.
"""

import argparse
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import requests
from pydicom import dcmread

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "pacs"))

from cohorts import CHEAP, command, volume, write_cohort
from conftest import Orthanc
from dicom_writer import axial_affine, encode, make_slices, save
from nodes import LOOPBACK, Node, Pacs, push, study, until, venous_model
from speed import seconds
from subjects import phantom_series

import mmrnet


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
def full(disk: Path | None, node: Node, limit_bytes: int = 8192) -> Iterator[None]:
    """Fill the disk, or without one, limit the size of the node's files."""
    if disk:
        with suppress(OSError):
            (disk / "filler").write_bytes(bytes(33 * 2**20))
    else:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (limit_bytes, -1))
    yield
    if disk:
        (disk / "filler").unlink()
    else:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (-1, -1))


def faults(model: Path, work: Path, *, studies: int = 20) -> None:
    kills, seed = studies, random.randrange(10_000)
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
    require(cited == {12} and len(pacs.reports()) == len(names), "whole results, and no others")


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


def staging_study(number: int, rng: random.Random) -> tuple[list, set[str]]:
    """Return a study's images in the order of their sending, and the UIDs of its venous ones."""
    hu = volume(1000 + number, 80 * (number % 2)).repeat(2, axis=2)
    tags = {"PatientID": f"cut{number}", "AccessionNumber": f"A{number}"}
    series = partial(make_slices, affine=axial_affine((8, 8, 4)), **tags)
    scout = series(hu[..., :1], SeriesNumber=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    arterial = series(hu[..., ::-1], SeriesNumber=2, SeriesDescription="Arterial")
    venous = series(hu, SeriesNumber=3, SeriesDescription="Portal venous")
    images = scout + arterial * (rng.random() < 0.5) + venous[:: rng.choice((1, -1))]
    return images, {image.SOPInstanceUID for image in venous}


def cuts(model: Path, work: Path, *, studies: int = 50) -> None:
    """Orthanc keeps every object, so at the end it shows each call that was ever made."""
    seed = random.randrange(10_000)
    rng, spool = random.Random(seed), work / "spool"
    (folder := work / "orthanc").mkdir()
    model = venous_model(model, work / "venous")
    loaded = mmrnet.load_model(model, runtime="torch")
    orthanc = Orthanc(shutil.which("Orthanc") or "/usr/sbin/Orthanc", folder)
    options = ["--quiet-time", 0.5, "--keep-hours", 0, "--runtime", "torch", "--eligible", "all"]
    options += ["--port", orthanc.node_port, "--send-to", orthanc.address]
    wholes, kinds, held = {}, Counter[str](), 0

    def forward(ids: list[str]) -> bool:
        with suppress(requests.HTTPError):
            return bool(orthanc.call("POST", "/modalities/mmrnet/store", json=ids))
        return False

    def settle() -> None:
        until(lambda: not (now := mmrnet.status(spool)).waiting and not now.undelivered)

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        orthanc.start()
        stack.callback(orthanc.stop)
        node = stack.enter_context(Node(model, spool, work / "log", *options))
        for number in range(studies):
            images, venous = staging_study(number, rng)
            files = save(images, work / "in" / str(number))
            wholes[images[0].PatientID] = loaded.predict(files[0].parent)[0], venous
            ids = [orthanc.call("POST", "/instances", data=f.read_bytes())["ID"] for f in files]
            cut, kind = rng.randrange(1, len(ids) - 1), ("paused", "refused", "killed")[number % 3]
            kinds[kind] += 1
            require(forward(ids[:cut]), "the first part is taken")
            if kind == "refused":
                with full(None, node, limit_bytes=1024):
                    require(not forward(ids[cut:]), "an image is refused")
            elif kind == "killed":
                sending = pool.submit(forward, ids[cut:-1])
                time.sleep(rng.uniform(0, 0.05 if number % 2 else 1))
                node.process.kill()
                node.process.wait()
                sending.result()
                node = stack.enter_context(Node(model, spool, work / "log", *options))
            settle()
            held += mmrnet.status(spool).held
            require(forward(ids[rng.choice((0, cut)) :]), "the rest is taken")
            settle()
        wrong = single = 0
        for name, (whole, venous) in wholes.items():
            reports = orthanc.instances(PatientID=name, Modality="SR")
            captures = orthanc.instances(PatientID=name, Modality="OT")
            single += len(reports) == 1
            wrong += sum(cited_images(report) != venous for report in reports)
            call = f"Predicted {whole.call}"
            headlines = [one["ImageComments"].splitlines()[0] for one in captures]
            wrong += sum(line != call for line in headlines if line.startswith("Predicted"))
    calls = Counter(f"{whole.call} ({whole.status})" for whole, _ in wholes.values())
    table(
        {
            "Studies (seed)": f"{studies} ({seed})",
            **{f"Cut and {kind}": count for kind, count in kinds.items()},
            "Held while cut": held,
            "Calls of the whole studies": ", ".join(f"{n} {call}" for call, n in calls.items()),
            "Objects ever stored that differ from the whole study's": wrong,
            "With exactly one result at the end": single,
        }
    )
    require(not wrong and single == studies, "one result for each study, from all of it")


def cited_images(report: dict) -> set[str]:
    return {
        image["ReferencedSOPInstanceUID"]
        for item in report.get("CurrentRequestedProcedureEvidenceSequence", ())
        for series in item["ReferencedSeriesSequence"]
        for image in series["ReferencedSOPSequence"]
    }


def year(model: Path, work: Path, *, studies: int = 2000, rounds: int = 10) -> None:
    pacs, spool, size = Pacs(), work / "spool", studies // rounds
    options = ("--quiet-time", 0.5, "--keep-hours", 0, "--runtime", "torch", "--eligible", "all")
    print("| Studies | Node, MB | Workers, MB | Seconds a study | On disk, kB a study |")
    print("|---|---|---|---|---|")
    memory = []
    with ExitStack() as stack:
        stack.callback(pacs.stop)
        node = Node(model, spool, work / "log", *options, "--send-to", pacs.address)
        process = psutil.Process(stack.enter_context(node).process.pid)
        for done in range(size, size * rounds + 1, size):
            began = time.monotonic()
            for number in range(done - size, done):
                require(set(push(node.port, study(f"y{number}"))) == {0}, "every image is taken")
                pacs.objects.clear()
            while any(spool.glob("incoming/*")) or any(spool.glob("outbox/*")):
                require(time.monotonic() < began + 120 + 5 * size, "the node keeps up")
                time.sleep(0.2)
                pacs.objects.clear()
            each_s = (time.monotonic() - began) / size
            own, *workers = (
                one.memory_info().rss / 2**20 for one in (process, *process.children())
            )
            kilobytes = sum(one.stat().st_blocks for one in spool.glob("[!.]*")) * 0.512 / done
            memory.append(own + sum(workers))
            print(f"| {done} | {own:.0f} | {sum(workers):.0f} | {each_s:.2f} | {kilobytes:.1f} |")
    require(mmrnet.status(spool).delivered == done, "every result is delivered")
    require(memory[-1] < 1.05 * max(memory[: rounds // 2]), "flat memory")
    require(kilobytes < 20, "under 20 kB a study")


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
    every: tuple[Callable, ...] = (faults, senders, cuts, year, batch, rerun)
    jobs = {job.__name__: job for job in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--studies", type=int, help="How many, in place of the usual number.")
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
        size = {"studies": arguments.studies} if arguments.studies else {}
        jobs[arguments.job](model, work, **size)


if __name__ == "__main__":
    main()
