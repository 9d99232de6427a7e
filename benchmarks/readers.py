"""Set our CT reader beside dcm2niix, SimpleITK, MONAI and dicom2nifti.

    python benchmarks/readers.py cases --rivals DIR [--dcm2niix FILE] [--data DIR]
    python benchmarks/readers.py speed [--dcm2niix FILE] [--data DIR]

docs/background/readers-compared.md says how to install the rivals and how results are classed.
"""

import argparse
import importlib
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom import uid
from reader_cases import Case, generated, real, save
from scipy.ndimage import map_coordinates

from mmrnet.dicom import read_ct, write_nifti

VERDICTS = ["right", "refused", "wrong, warned", "silently wrong", "crashed"]
SLIPS = (LookupError, AttributeError, TypeError, ArithmeticError, NameError, AssertionError)


@contextmanager
def noting_errors(out: Path) -> Iterator[None]:
    """Go on after an error, so that one bad series does not cost a tool the others."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        (out / ("crashed" if isinstance(error, SLIPS) else "refused")).touch()


def with_mmrnet(folder: Path, out: Path) -> None:
    volume = read_ct(folder)
    write_nifti(volume, out / "0.nii")
    for warning in volume.warnings:
        print("Warning:", warning)


def with_dcm2niix(folder: Path, out: Path) -> None:
    os.execvp(os.environ["DCM2NIIX"], ["dcm2niix", "-b", "n", "-z", "n", "-o", out, folder])


def with_simpleitk(folder: Path, out: Path) -> None:
    import SimpleITK

    reader = SimpleITK.ImageSeriesReader
    for place, (inner, _, files) in enumerate(os.walk(folder)):
        for number, series in enumerate(reader.GetGDCMSeriesIDs(inner) if files else ()):
            names = reader.GetGDCMSeriesFileNames(inner, series)
            with noting_errors(out):
                image = SimpleITK.ReadImage(names if len(names) > 1 else names[0])
                SimpleITK.WriteImage(image, out / f"{place}-{number}.nii")


def with_monai(folder: Path, out: Path) -> None:
    from monai.transforms import LoadImage

    for place, (inner, _, files) in enumerate(os.walk(folder)):
        if not files:
            continue
        with noting_errors(out):
            image = LoadImage()(inner if len(files) > 1 else Path(inner, files[0]))
            volume = nibabel.Nifti1Image(image.numpy(), image.affine.numpy())
            nibabel.save(volume, out / f"{place}.nii")


def with_dicom2nifti(folder: Path, out: Path) -> None:
    import dicom2nifti

    dicom2nifti.convert_directory(str(folder), str(out), compression=False)


READERS = {
    "mmrnet": (with_mmrnet, ["cv2", "imagecodecs"]),
    "dcm2niix": (with_dcm2niix, []),
    "SimpleITK": (with_simpleitk, ["SimpleITK"]),
    "MONAI": (with_monai, ["monai.transforms", "itk"]),
    "dicom2nifti": (with_dicom2nifti, ["dicom2nifti"]),
}


def attempt(tool: str, folder: Path, out: Path) -> None:
    with (out / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with noting_errors(out):
        READERS[tool][0](folder, out)


def run_tool(tool: str, folders: list[Path], work: Path) -> None:
    """Import the tool once, then give each case a process of its own."""
    for name in READERS[tool][1]:
        module = importlib.import_module(name)
        if name == "itk":  # It loads its parts on first use, which takes seconds.
            _ = module.ImageSeriesReader, module.GDCMImageIO, module.PyBuffer
    for number, folder in enumerate(folders):
        out = work / tool / str(number)
        out.mkdir(parents=True)
        child = multiprocessing.get_context("fork").Process(
            target=attempt, args=(tool, folder, out)
        )
        child.start()
        child.join(60)
        child.kill()
        child.join()
        (out / "status").write_text(str(child.exitcode))


def is_right(file: Path, case: Case) -> bool:
    """Tell whether every true slice is found, at its place, in this volume."""
    image = nibabel.squeeze_image(nibabel.load(file))
    if image.ndim not in (3, 4) or image.get_data_dtype().kind not in "iuf":
        return False
    hu = np.maximum(image.get_fdata(dtype=np.float32), -1024).reshape(*image.shape[:3], -1)
    errors = []
    for points, expected in case.truth:
        voxels = nibabel.affines.apply_affine(np.linalg.inv(image.affine), points)
        if (voxels < -1).any() or (voxels > hu.shape[:3]).any():
            return False
        found = [map_coordinates(one.T, voxels.T, order=1, mode="nearest") for one in hu.T]
        errors.append(np.abs(np.array(found) - expected).mean(axis=1))
    return bool(np.max(errors, axis=0).min() <= case.tolerance_hu)


def verdict(out: Path, case: Case) -> str:
    status, volumes = int((out / "status").read_text()), sorted(out.glob("*.nii"))
    if any(is_right(file, case) for file in volumes):
        return "right"
    if status < 0 or (out / "crashed").exists():
        return "crashed"
    if not volumes:
        return "refused"
    log = (out / "log").read_text(errors="replace")
    warned = status or re.search("warn|error|unable|missing|more than one", log, re.IGNORECASE)
    return "wrong, warned" if warned else "silently wrong"


def table(head: list[str], rows: list[list]) -> None:
    for cells in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print()


def compare(options: argparse.Namespace, work: Path) -> None:
    cases = [*generated(work), *(real(options.data, work) if options.data.is_dir() else ())]
    for tool in READERS:
        arguments = (tool, [case.folder for case in cases], work)
        worker = multiprocessing.get_context("spawn").Process(target=run_tool, args=arguments)
        worker.start()
        worker.join()
        sys.path.append(str(options.rivals))  # Not before our own reader has run.
        if worker.exitcode:
            sys.exit(f"{tool} did not start: see docs/background/readers-compared.md")
    found = {
        tool: [verdict(work / tool / str(n), case) for n, case in enumerate(cases)]
        for tool in READERS
    }
    counts = [Counter(verdicts) for verdicts in found.values()]
    table(["Result", *READERS], [[name, *(count[name] for count in counts)] for name in VERDICTS])
    names = [case.name + " †" * case.must_refuse for case in cases]
    table(["Case", *READERS], list(zip(names, *found.values(), strict=True)))


def median_seconds(*jobs, repeats: int = 3) -> list[float]:
    """Time the jobs in turn, after one untimed round."""
    times = [[] for _ in jobs]
    for _ in range(repeats + 1):
        for job, own in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def speed(options: argparse.Namespace, work: Path) -> None:
    import SimpleITK

    def itk(folder: Path) -> None:
        SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))

    def ours_to_file(folder: Path) -> None:
        write_nifti(read_ct(folder), work / "ours.nii.gz")

    def dcm2niix(*arguments: object) -> None:
        subprocess.run([os.environ["DCM2NIIX"], *map(str, arguments)], capture_output=True)

    def theirs_to_file(folder: Path) -> None:
        dcm2niix("-z", "y", "-b", "n", "-w", 1, "-f", "theirs", "-o", work, folder)

    source = sorted((options.data / "crlm1004-abdomen").iterdir())
    (start_up,) = median_seconds(partial(dcm2niix, "-v"))
    plain = uid.ExplicitVRLittleEndian
    compressed = [uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless]
    rows = []
    for syntax, count in [(plain, 41), (plain, 300), *((syntax, 41) for syntax in compressed)]:
        slices = [pydicom.dcmread(source[z % len(source)]) for z in range(count)]
        for z, one in enumerate(slices):
            one.ImagePositionPatient[2], one.InstanceNumber = z * 1.25, z + 1
            one.SOPInstanceUID = uid.generate_uid()
        folder = work / f"{syntax}-{count}"
        save(slices, folder, syntax=syntax)
        jobs = (partial(job, folder) for job in (read_ct, itk, ours_to_file, theirs_to_file))
        memory, rival, file, rival_file = median_seconds(*jobs)
        rival_file -= start_up
        row = [f"{count} slices, {syntax.keyword}", f"{memory:.3f}", f"{rival:.3f}"]
        row += [f"{rival / memory:.1f}×", f"{file:.3f}"]
        ours, theirs = work / "ours.nii.gz", work / "theirs.nii.gz"
        if theirs.exists():
            sizes = f"{ours.stat().st_size / 1e6:.1f} / {theirs.stat().st_size / 1e6:.1f}"
            rows.append([*row, f"{rival_file:.3f}", f"{rival_file / file:.1f}×", sizes])
            theirs.unlink()
        else:
            rows.append([*row, "refused", "", ""])
    memory = ["To memory, s", "SimpleITK, s", "Gain"]
    table(["Series", *memory, "To .nii.gz, s", "dcm2niix, s", "Gain", "MB, ours / theirs"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cases", "speed"])
    parser.add_argument("--rivals", type=Path, default=Path("rivals"))
    parser.add_argument("--dcm2niix", default="dcm2niix")
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ct"))
    parser.add_argument("--work", type=Path, help="a new folder in which to keep cases and logs")
    options = parser.parse_args()
    program = Path(shutil.which(options.dcm2niix) or sys.exit("dcm2niix was not found"))
    os.environ["DCM2NIIX"] = str(program)
    os.environ["PATH"] += f"{os.pathsep}{program.parent}"  # For pigz, if it lies beside it.
    with tempfile.TemporaryDirectory() as work, warnings.catch_warnings(action="ignore"):
        {"cases": compare, "speed": speed}[options.what](options, options.work or Path(work))


if __name__ == "__main__":
    main()
