"""Time the review page in Chromium, while the rest of a cohort is still being prepared.

    python benchmarks/review.py [--patients 1800 18000] [--look-s 2] [--model DIR]

Every patient is a zip of their own, with the same phantom series of 218 slices of 512 × 512 px.
The cache starts empty. The reader looks at each patient for `--look-s`, and scrolls in each plane.
A time runs from the key to the frame after the one in which the new image was drawn.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Browser, Page, sync_playwright
from subjects import phantom_series

OPENED, STEPS = 15, 30
TIMED_KEY = """async ([key, planes]) => {
    const frame = () => new Promise(requestAnimationFrame);
    const slices = () => planes.map((id) => document.getElementById(id).dataset.slice);
    const state = () => `${document.querySelector("#panel h1")?.textContent} ${slices()}`;
    const [before, start] = [state(), performance.now()];
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    do await frame(); while (state() === before || !slices().every(Boolean));
    await frame();
    return performance.now() - start;
}"""
PLANES = ["axial", "coronal", "sagittal"]


def write_cohort(folder: Path, study: Path, patients: int) -> Path:
    folder.mkdir()
    for number in range(patients):
        os.link(study, folder / f"{number}.zip")
    rows = (f"P{number},{number}.zip,{number % 2}\n" for number in range(patients))
    (folder / "cohort.csv").write_text("patient_id,path,label\n" + "".join(rows))
    return folder / "cohort.csv"


def memory_mb(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e6


def spread(times_ms: list[float]) -> str:
    return "median {:.0f} ms, 90% within {:.0f} ms, longest {:.0f} ms".format(
        *np.percentile(times_ms, [50, 90, 100])
    )


def read(page: Page, server: psutil.Process, look_s: float) -> None:
    print(f"  first patient: {page.evaluate(TIMED_KEY, ['Enter', PLANES]):.0f} ms")
    for plane in PLANES:
        steps = []
        for _ in range(STEPS):
            steps.append(page.evaluate(TIMED_KEY, ["ArrowUp", [plane]]))
            time.sleep(0.03)
        print(f"  {plane} scroll step: {spread(steps)}")
        page.keyboard.press("v")
    opening, peak_mb = [], np.zeros(3)
    for _ in range(OPENED):
        time.sleep(look_s)
        opening.append(page.evaluate(TIMED_KEY, ["Enter", PLANES]))
        chromium = [one for one in psutil.Process().children(True) if "chrom" in one.name()]
        groups = ([server], server.children(), chromium)
        peak_mb = np.maximum(peak_mb, list(map(memory_mb, groups)))
    print(f"  next patient: {spread(opening)}")
    print("  most memory: server {:.0f} MB, workers {:.0f} MB, browser {:.0f} MB".format(*peak_mb))


def measure(browser: Browser, table: Path, options: list[str], look_s: float) -> None:
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    line = [sys.executable, "-m", "mmrnet", "review", str(table), "--no-browser", *options]
    environment = os.environ | {"MMRNET_CACHE": str(table.parent / "cache")}
    start = time.perf_counter()
    server = psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
    try:
        address = server.stdout.readline().decode().strip()
        print(f"  address: {time.perf_counter() - start:.2f} s after the command")
        page.goto(address, timeout=0, wait_until="commit")
        for what, selector in (("first screen", ".card .title"), ("first picture", ".card img")):
            page.wait_for_function("(one) => document.querySelector(one)", arg=selector, timeout=0)
            print(f"  {what}: {time.perf_counter() - start:.2f} s after the command")
        read(page, server, look_s)
        print(f"  {page.inner_text('#progress')}")
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()
        page.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, nargs="+", default=[1800, 18000])
    parser.add_argument("--look-s", type=float, default=2)
    parser.add_argument("--model")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        series = phantom_series(work := Path(name), thickness_mm=1.25)
        with zipfile.ZipFile(study := work / "study.zip", "w") as archive:
            for file in series.iterdir():
                archive.write(file, file.name)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        for patients in asked.patients:
            print(f"{patients:,} patients")
            table = write_cohort(work / str(patients), study, patients)
            measure(browser, table, ["--model", asked.model] if asked.model else [], asked.look_s)
            shutil.rmtree(table.parent)


if __name__ == "__main__":
    main()
