"""Time each command as a whole process, on a small input and on a very large one.

    python benchmarks/width.py studies     thin and compressed studies, with the ResNet101 model
    python benchmarks/width.py cohorts     1,800 and 18,000 tiny volumes, with a tiny network

Memory is the peak of the command and its children together. Caches of images start empty.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import psutil
import pydicom
import subjects
from pydicom.encaps import encapsulate
from pydicom.uid import JPEG2000Lossless

TINY = {
    "network.name": "test_resnet",
    "network.pretrained": False,
    "training.epochs": 2,
    "training.images_per_patient": 4,
    "training.images_per_bag": 4,
    "split.folds": 2,
    "ct.selection.phase": "any",
    "ct.image_px": 32,
    "ct.slices_per_axis": 4,
}
WARM_PREDICT = """
import sys, time, mmrnet
model = mmrnet.load_model(sys.argv[1]); model.predict(sys.argv[2])
start = time.perf_counter(); model.predict(sys.argv[2]); print(time.perf_counter() - start)"""


def measured(*arguments: object) -> str:
    """Run mmrnet, and return a table's cell with its seconds and peak memory."""
    start, peak = time.perf_counter(), 0
    line = [sys.executable, "-m", "mmrnet", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(line, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return f"{time.perf_counter() - start:.1f} s, {peak / 1e9:.1f} GB"


def compressed(series: Path) -> Path:
    folder = series.parents[1].with_name(f"{series.parents[1].name}-jpeg2000")
    if not folder.exists():
        folder.mkdir()
        for file in series.iterdir():
            image = pydicom.dcmread(file)
            frame = imagecodecs.jpeg2k_encode(image.pixel_array, codecformat="J2K", reversible=True)
            image.PixelData, image.file_meta.TransferSyntaxUID = (
                encapsulate([frame]),
                JPEG2000Lossless,
            )
            image["PixelData"].VR = "OB"
            image.save_as(folder / file.name)
    return folder


def studies(work: Path, scratch: Path) -> None:
    model = subjects.phantom_model(work)
    usual, thin = (subjects.phantom_series(work, thickness_mm=mm) for mm in (2.5, 0.25))
    measured("predict", usual, "--model", model)  # It compiles the networks.
    print("| Study | `inspect` | `convert` | `predict` | With `--out` | Python, model loaded |")
    print("|---|---|---|---|---|---|")
    for name, series in {"": usual, ", thin": thin, ", JPEG 2000": compressed(thin)}.items():
        warm_s = float(subprocess.check_output([sys.executable, "-c", WARM_PREDICT, model, series]))
        cells = [
            measured("inspect", series),
            measured("convert", series, "--out", scratch / f"{len(name)}.nii.gz"),
            measured("predict", series, "--model", model),
            measured("predict", series, "--model", model, "--out", scratch / "pictures"),
            f"{warm_s:.1f} s",
        ]
        slices = len(list(series.iterdir()))
        print(f"| {slices:,} slices{name} | {' | '.join(cells)} |", flush=True)


def write_volumes(folder: Path, patients: int, seed: int) -> Path:
    """Write blocks of tissue whose brightness leans on the label. Return the table of labels."""
    rng, lines = np.random.default_rng(seed), ["patient_id,label"]
    folder.mkdir()
    for number in range(patients):
        hu = np.full((24, 24, 12), -1000, np.int16)
        hu[2:-2, 2:-2] = rng.normal(rng.normal(40 + 20 * (number % 2), 15), 30, (20, 20, 12))
        nibabel.save(nibabel.Nifti1Image(hu, np.diag([12.0, 12, 12, 1])), folder / f"P{number}.nii")
        lines.append(f"P{number},{('pMMR', 'dMMR')[number % 2]}")
    folder.with_suffix(".csv").write_text("\n".join(lines))
    return folder.with_suffix(".csv")


def cohorts(sizes: list[int], scratch: Path) -> None:
    print("| Patients | `cohort` | `train` | `evaluate` | `calibrate` | `batch` |")
    print("|---|---|---|---|---|---|")
    first = scratch / f"{sizes[0]}-run"
    for number, patients in enumerate(sizes):
        images, table, run = (scratch / f"{patients}-{end}" for end in ("in", "cohort.csv", "run"))
        labels = write_volumes(images, patients, number)
        changes = [f"--set={key}={value}" for key, value in TINY.items()]
        cells = [
            measured("cohort", images, "--labels", labels, "--out", table),
            measured("train", table, "--out", run, "--recipe=ct-quick", *changes),
        ]
        if run != first:  # Its patients are all new to the first model.
            cells += [
                measured("evaluate", table, "--model", first, "--out", f"{run}-evaluated"),
                measured("calibrate", table, "--model", first, "--out", f"{run}-calibrated"),
                measured("batch", images, "--model", first, "--out", f"{run}-batch", "--settle=0"),
            ]
        print(f"| {patients:,} | {' | '.join(cells)} |", flush=True)
        shutil.rmtree(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["studies", "cohorts"])
    parser.add_argument("--patients", type=int, nargs="+", default=[180, 1_800, 18_000])
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MMRNET_CACHE"] = f"{scratch}/cache"
        if options.what == "studies":
            studies(options.work, Path(scratch))
        else:
            cohorts(options.patients, Path(scratch))


if __name__ == "__main__":
    main()
