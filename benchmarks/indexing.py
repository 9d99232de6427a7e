"""Time the indexing of many files, and measure its peak memory, on a first and a second run.

    python benchmarks/indexing.py [--files 10000 100000] [--layout flat|nested|zips]

Each study has 500 files, with tiny images and the header of a real scanner if its data is there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import psutil
import pydicom
from reader_cases import encode, ramp

STUDY_FILES = 500
REAL = Path("../shared/data/ct/crlm1004-abdomen/1-01.dcm")
JOB = """
import sys
from mmrnet.dicom import iter_studies
totals = {}
studies = iter_studies(sys.argv[1], progress=lambda stage, _, n: totals.update({stage: n}))
print(sum(one.slices for study in studies for one in study.series if not one.problem))
print(totals["Reading headers"])
"""


def write_export(root: Path, studies: int, layout: str) -> None:
    one = pydicom.dcmread(REAL) if REAL.exists() else ramp([0])[0]
    one.Rows, one.Columns, one.PixelData = 8, 8, bytes(128)
    one.PatientID = "9.87654321"  # Each study puts its own number in place of this one.
    one.StudyInstanceUID, one.SeriesInstanceUID = "1.9.87654321", "2.9.87654321"
    templates = []
    for z in range(STUDY_FILES):
        one.ImagePositionPatient, one.InstanceNumber = [0, 0, z], z + 1
        one.SOPInstanceUID = f"3.9.87654321.{z}"
        templates.append(encode(one))
    for study in range(studies):
        folder = root / str(study) if layout == "nested" else root
        folder.mkdir(parents=True, exist_ok=True)
        number = b"9.%d" % (10**7 + study)
        files = {f"{study}-{z}": t.replace(b"9.87654321", number) for z, t in enumerate(templates)}
        if layout == "zips":
            with zipfile.ZipFile(root / f"{study}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                for name, data in files.items():
                    archive.writestr(name, data)
        else:
            for name, data in files.items():
                (folder / name).write_bytes(data)


def run(root: Path, cache: Path, files: int) -> str:
    start = time.perf_counter()
    child = psutil.Popen(
        [sys.executable, "-c", JOB, root],
        stdout=subprocess.PIPE,
        env=os.environ | {"MMRNET_CACHE": str(cache)},
    )
    own = together = 0
    while child.poll() is None:
        try:
            sizes = [one.memory_info().rss for one in (child, *child.children(recursive=True))]
        except psutil.NoSuchProcess:
            continue
        own, together = max(own, sizes[0]), max(together, sum(sizes))
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    slices, read = map(int, child.stdout.read().split())
    if slices != files:
        sys.exit(f"found {slices} slices of {files}")
    size = sum(file.stat().st_size for file in cache.rglob("*.sqlite"))
    return f"{read:,} | {seconds:.1f} | {own / 1e6:.0f} | {together / 1e6:.0f} | {size / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--layout", choices=["flat", "nested", "zips"], default="flat")
    options = parser.parse_args()
    print("| Files | Run | Headers read | Seconds | Peak MB | With workers, MB | Cache, MB |")
    print("|---" * 7 + "|")
    for studies in (files // STUDY_FILES for files in options.files):
        with tempfile.TemporaryDirectory() as work:
            root, cache, files = Path(work, "export"), Path(work, "cache"), studies * STUDY_FILES
            write_export(root, studies, options.layout)
            for name in ("first", "second"):
                print(f"| {files:,} | {name} | {run(root, cache, files)} |", flush=True)


if __name__ == "__main__":
    main()
