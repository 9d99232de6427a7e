"""The share of cut series that are refused as incomplete, by the fraction of the series kept.

    python benchmarks/completeness.py [STUDY_FOLDER ...]

Without folders it uses 24 of the demo's phantoms. The series that is chosen in each whole study
is cut, and offered with all the other series, with the scout only, and alone.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmrnet.ct.phantom_cohort import write_phantom_cohort
from mmrnet.dicom import choose_series, find_studies
from mmrnet.errors import IncompleteError

FRACTIONS = (0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 1.0)


def cuts(files: list[Path], fraction: float, seed: int) -> Iterator[tuple[str, list[Path]]]:
    """`files` run from the feet to the head."""
    count = max(1, round(fraction * len(files)))
    yield "top kept", files[-count:]
    yield "bottom kept", files[:count]
    yield "both ends kept", files[: count // 2] + files[len(files) - count + count // 2 :]
    yield (
        "scatter",
        [files[at] for at in np.random.default_rng(seed).permutation(len(files))[:count]],
    )


def is_refused(files: list[Path]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for number, file in enumerate(files):
            Path(folder, f"{number}.dcm").symlink_to(file.resolve())
        try:
            choose_series(find_studies(folder)[0])
        except IncompleteError:
            return True
    return False


def report(folders: list[Path]) -> None:
    refused = defaultdict(list)
    for seed, folder in enumerate(folders):
        (study,) = find_studies(folder)
        own = [Path(frame.source.path) for frame in choose_series(study).series.frames]
        stacks = {Path(frame.source.path) for one in study.series for frame in one.frames}
        companies = {
            "all series": sorted(set(study.files) - set(own)),
            "scout only": sorted(set(study.files) - stacks),
            "alone": [],
        }
        for company, others in companies.items():
            for fraction in FRACTIONS if others or company == "alone" else ():
                for cut, kept in cuts(own, fraction, seed):
                    refused[company, cut, fraction].append(is_refused(kept + others))
    print(f"{'':28}", *(f"{fraction:5.0%}" for fraction in FRACTIONS))
    for company, cut in dict.fromkeys(key[:2] for key in refused):
        shares = (np.mean(refused[company, cut, fraction]) for fraction in FRACTIONS)
        print(f"{company:12}{cut:16}", *(f"{share:5.0%}" for share in shares))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name)
        report([Path(name)])
    if not sys.argv[1:]:
        with tempfile.TemporaryDirectory() as demo:
            write_phantom_cohort(Path(demo), patients=24)
            report(sorted(Path(demo, "studies").iterdir()))
