"""Time mmrnet beside the plain stack, on the same study, weights and number of slices.

    python benchmarks/speed.py [ROW...] [--study SERIES_FOLDER] [--model MODEL] [--work DIR]

Both sides use the GPU if there is one. Without options it writes 512 × 512 phantom studies and
trains three ResNet101s on phantoms, which takes a quarter of an hour on two cores, once.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import subjects

import mmrnet
from mmrnet.execution import Pool
from mmrnet.gpus import gpus_gb
from mmrnet.hardware import cpu_count
from mmrnet.tables import read_cohort
from mmrnet.workflows.preprocessing import preprocess_cohort

REPEATS = 3


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(*sides: Callable[[], object]) -> list[float]:
    """Return each side's median time, after a round that warms them up."""
    rounds = [[seconds(side) for side in sides] for _ in range(REPEATS + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def process(*arguments: object) -> tuple[float, float, str]:
    """Run Python with the arguments. Return its seconds, peak memory in GB and output."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = child.stdout.read().decode()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output


def row(work: str, theirs_s: float, ours_s: float, target: str, note: str = "") -> str:
    figures = f"{theirs_s:.3g} s | {ours_s:.3g} s | {theirs_s / ours_s:.1f}x"
    return f"| {work} | {figures} | {target} | {note} |"


def command(options: argparse.Namespace) -> Iterator[str]:
    ours = ["-m", "mmrnet", "predict", options.study, "--model", options.model, "--json"]
    plain = [Path(__file__).with_name("plain_stack.py"), options.model, options.study]
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, MMRNET_CACHE=cache):
        first_s, _, output = process(*ours)
        runs = [[process(*side)[:2] for side in (plain, ours)] for _ in range(REPEATS)]
    (plain_s, plain_gb), (ours_s, ours_gb) = (
        sorted(side)[REPEATS // 2] for side in zip(*runs, strict=True)
    )
    fast, exact = json.loads(output), json.loads(process(*ours, "--runtime=torch")[2])
    moved = abs(fast["probability"] - exact["probability"])
    note = (
        f"{ours_gb:.1f} GB against {plain_gb:.1f}; {first_s:.0f} s with an empty cache; the "
        f"probability ({exact['probability']:.3f}, {exact['status']}) is {moved:.1e} from float32"
    )
    yield row("`mmrnet predict`, whole process", plain_s, ours_s, "2.5x", note)


def study(options: argparse.Namespace) -> Iterator[str]:
    from plain_stack import PlainStack

    from mmrnet.inference.runtime import exact_runtime

    model = mmrnet.load_model(options.model)
    exact = mmrnet.load_model(options.model, runtime=exact_runtime())
    engines = [name for name in ("openvino", "onnxruntime") if find_spec(name) and not gpus_gb()]
    plains = {name: PlainStack(options.model, name) for name in ("eager", *engines)}
    preprocessed = model.preprocessor.preprocess(model.finder.find(options.study, {})[0])
    ours_s, exact_s, floor_s, plain_s, *others_s = in_turns(
        lambda: model.predict(options.study),
        lambda: exact.predict(options.study),
        lambda: model.score([preprocessed]),
        *(lambda plain=plain: plain.predict(options.study) for plain in plains.values()),
    )
    note = f"the networks alone take {floor_s:.3g} s"
    yield row("One study, model loaded", plain_s, ours_s, "7x", note)
    yield row("The same, with ours in float32", plain_s, exact_s, "")
    for name, other_s in zip(engines, others_s, strict=True):
        yield row(f"The same, with theirs in {name}", other_s, ours_s, "2.5x")


def cohort(options: argparse.Namespace) -> Iterator[str]:
    from plain_stack import PlainStack

    series = [subjects.phantom_series(options.work, n) for n in range(4 * min(cpu_count(), 8))]
    plain, model = PlainStack(options.model), mmrnet.load_model(options.model)
    model.preprocessor.preprocess(model.finder.find(series[0], {})[0])
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, MMRNET_CACHE=folder):
        lines = [f"{n},{path.absolute()},{n % 2}" for n, path in enumerate(series)]
        (table := Path(folder, "cohort.csv")).write_text(
            "\n".join(["patient_id,path,label", *lines])
        )
        patients = read_cohort(table).patients
        with Pool() as pool:
            ours_s = seconds(
                lambda: preprocess_cohort(
                    patients, model.finder, model.preprocessor, pool=pool, progress=lambda *_: 0
                )
            )
        plain_s = seconds(lambda: [plain.convert_and_slice(one, Path(folder)) for one in series])
    yield row(f"Preparing {len(series)} studies", plain_s, ours_s, "8x")


def training(options: argparse.Namespace) -> Iterator[str]:
    from epochs import time_epochs

    plain_s, ours_s, about = time_epochs(options.work)
    yield row("One epoch of one ResNet101", plain_s, ours_s, "4x on a GPU; 2x with bf16", about)


def batch(options: argparse.Namespace) -> Iterator[str]:
    from plain_stack import PlainStack

    count = 256 if gpus_gb() else 12
    series = [subjects.phantom_series(options.work, number) for number in range(count)]

    def ours(studies: list[Path]) -> float:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            root, out = Path(folder, "in"), Path(folder, "out")
            for number, one in enumerate(studies):
                shutil.copytree(one, root / str(number), copy_function=os.link)
            return seconds(lambda: mmrnet.batch(root, options.model, out, settle_s=0))

    # The difference between two whole runs leaves out start-up and nothing else.
    few = count // 3
    _, few_s, all_s = ours(series[:1]), ours(series[:few]), ours(series)
    ours_s, plain = (all_s - few_s) / (count - few), PlainStack(options.model)
    (plain_s,) = in_turns(lambda: plain.predict(series[0]))
    note = f"{1 / ours_s:.2g} a second; {all_s:.0f} s for {count} with start-up"
    yield row("`batch`, for each further study", plain_s, ours_s, "20x on a GPU", note)


# Whole processes come first: a child's peak memory starts from its parent's.
ROWS = {one.__name__: one for one in (command, study, cohort, training, batch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--study", type=Path, help="a folder that holds one DICOM series")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    options.study = options.study or subjects.phantom_series(options.work)
    options.model = options.model or subjects.phantom_model(options.work)
    for name, check in mmrnet.load_model(options.model).manifest.precisions.items():
        print(f"{name}: {check}")
    print(f"{cpu_count()} cores; GPUs: {len(gpus_gb())}\n")
    print("| Work | Plain stack | mmrnet | Ratio | Target | |\n|---|---|---|---|---|---|")
    for name in options.rows or ROWS:
        for line in ROWS[name](options):
            print(line, flush=True)


if __name__ == "__main__":
    main()
