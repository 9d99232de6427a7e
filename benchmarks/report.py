"""Time `mmrnet report`, as a whole process, on tables with eight subgroup columns."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def table(patients: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    labels = (rng.random(patients) < 0.25).astype(int)
    categories = {f"kind{n}": rng.choice([*"abcd"[:n], ""], patients) for n in (1, 2, 3, 4)}
    return pd.DataFrame(
        {
            "patient_id": [f"P{number}" for number in range(patients)],
            "label": labels,
            "split": rng.choice(["internal", "external"], patients),
            "probability": 1 / (1 + np.exp(1.5 - 1.5 * labels - rng.normal(size=patients))),
            **categories,
            **{f"measure{n}": rng.lognormal(size=patients).round(2) for n in range(4)},
        }
    )


if __name__ == "__main__":
    print("| Patients | Seconds |\n|---|---|")
    for count in (2_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            frame, file = table(count), Path(folder) / "table.csv"
            frame.to_csv(file, index=False)
            line = [sys.executable, "-m", "mmrnet", "report", file, "--out", folder]
            line += [f"--subgroup={name}" for name in frame.columns[4:]]
            start = time.perf_counter()
            subprocess.run(line, check=True, capture_output=True)
            print(f"| {count:,} | {time.perf_counter() - start:.1f} |")
