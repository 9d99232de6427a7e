"""Time how fast a node receives 512 × 512 images from DCMTK's storescu, beside another version.

    python benchmarks/receiving.py [--against TREE] [--senders 4] [--model DIR] [--work DIR]

TREE is another version's source, as from `git archive COMMIT | tar -x -C TREE`. Each version runs
as `mmrnet serve` on 127.0.0.1, and they take turns. Without --model, the other version trains a
tiny one, which is never used. Give --work on the kind of disk that the spool will be on.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from dicom_writer import make_slices, noise_volume, save
from nodes import LOOPBACK, Node

ROOT = Path(__file__).resolve().parents[1]
TRAIN = """
import pathlib, sys, cohorts, mmrnet
cohorts.write_cohort(work := pathlib.Path(sys.argv[1]))
mmrnet.train(work / "cohort.csv", work / "run", recipe="ct-quick", settings=cohorts.CHEAP)
"""


def within(tree: Path) -> dict:
    """Return the options that make a Python process use a tree's code."""
    return {"cwd": tree, "env": os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'tests'}"}}


def receive(node: Node, folders: list[Path], *, no_delay: bool) -> tuple[float, float]:
    """Send the folders at once. Return images a second, and the node's processor ms an image."""
    # pynetdicom puts a program of the same name beside this Python.
    path = [one for one in os.get_exec_path() if Path(one) != Path(sys.executable).parent]
    storescu = shutil.which("storescu", path=os.pathsep.join(path)) or sys.exit("Install DCMTK.")
    env = os.environ | {"TCP_NODELAY": str(int(no_delay))}
    process = psutil.Process(node.process.pid)
    os.sync()
    used_s, began = sum(process.cpu_times()[:2]), time.perf_counter()
    line = [storescu, LOOPBACK, str(node.port), "+sd"]
    senders = [subprocess.Popen([*line, folder], env=env) for folder in folders]
    try:
        codes = [one.wait(120) for one in senders]
    finally:
        for one in senders:
            one.kill()
    took_s, used_s = time.perf_counter() - began, sum(process.cpu_times()[:2]) - used_s
    files = list(node.spool.glob("incoming/*/*"))
    if any(codes) or len(files) != sum(len(list(folder.iterdir())) for folder in folders):
        sys.exit("FAILED: not every image was stored.")
    # ext4 is slow to make files just after others were deleted, which would burden the next turn.
    for file in files:
        os.truncate(file, 0)
    aside = Path(tempfile.mkdtemp(dir=node.spool.parent))
    for folder in {file.parent for file in files}:
        folder.rename(aside / folder.name)
    return len(files) / took_s, 1000 * used_s / len(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, metavar="TREE")
    parser.add_argument("--senders", type=int, default=4)
    parser.add_argument("--images", type=int, default=250, help="For each sender.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--work", type=Path, help="Where to make the temporary folder.")
    given = parser.parse_args()
    trees = ({"other": given.against.resolve()} if given.against else {}) | {"this": ROOT}
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=given.work))).resolve()
        model = given.model.resolve() if given.model else work / "run"
        if not given.model:
            oldest = within(next(iter(trees.values())))
            subprocess.run([sys.executable, "-c", TRAIN, work], check=True, timeout=600, **oldest)
        volume = noise_volume((512, 512, given.images))
        folders = [work / f"sender{number}" for number in range(given.senders)]
        for folder in folders:
            save(make_slices(volume, PatientID=folder.name), folder)
        nodes = {
            name: stack.enter_context(
                Node(model, work / name, work / f"{name}.log", "--quiet-time", 3600, **within(tree))
            )
            for name, tree in trees.items()
        }
        print("| storescu | Version | Images a second (range) | Processor ms an image | Ratio |")
        print("|---|---|---|---|---|")
        for setting, no_delay in (("its defaults", False), ("TCP_NODELAY=1", True)):
            rounds = [
                [receive(node, folders, no_delay=no_delay) for node in nodes.values()]
                for _ in range(given.repeats)
            ]
            first = statistics.median(one[0][0] for one in rounds)
            for name, runs in zip(nodes, zip(*rounds, strict=True), strict=True):
                rates, costs_ms = zip(*runs, strict=True)
                rate = statistics.median(rates)
                print(
                    f"| {setting} | {name} | {rate:.0f} ({min(rates):.0f} to {max(rates):.0f}) "
                    f"| {statistics.median(costs_ms):.2f} | {rate / first:.2f} |"
                )


if __name__ == "__main__":
    main()
