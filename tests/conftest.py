import os
import shutil
from pathlib import Path

import pytest

from mmrnet.hardware import tune_process

tune_process()
SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MMRNET_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tumour_run(tmp_path_factory):
    """A `ct-tumour` run on DICOM phantoms, trained once for all workers. Do not write into it.

    Its folder lies beside `cohort.csv`, `studies/` and `masks/`. It reads the arterial phase too,
    and the facts `age` and `sex`. Every fourth patient has a point in place of a mask.
    """
    from cohorts import train_tumour_model
    from filelock import FileLock

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "tumour"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "run" / "run.json").exists():
            train_tumour_model(folder)
    return folder / "run"


@pytest.fixture(scope="session")
def located_phantom(tumour_run):
    """The study and the mask of a phantom that the small tumour model answers unaided."""
    import mmrnet

    model, folder = mmrnet.load_model(tumour_run, runtime="torch"), tumour_run.parent
    studies = sorted((folder / "studies").iterdir())
    study = next(one for one in studies if model.predict(one)[0].status == "ok")
    return study, folder / "masks" / f"{study.name}.nii.gz"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where the public data is present, a test that needs it may not skip for any reason."""
    report = yield
    if report.skipped and SHARED_DATA.is_dir() and "real_data" in getattr(item, "fixturenames", ()):
        report.outcome = "failed"
        report.longrepr = f"The public data is present, but this test skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def program():
    """Find a program that a test needs. Without it the test skips, except in CI."""

    def find(name):
        found = shutil.which(name)
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return found

    return find


@pytest.fixture
def check_page(program):
    """Open a report in Chromium, check it on a screen and in print, and return its text."""
    from playwright.sync_api import sync_playwright

    def check(file):
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
            requests, faults = [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: faults.append(message.text))
            page.goto(file.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
            assert faults == []
            widths = page.eval_on_selector_all("img", "all => all.map(one => one.naturalWidth)")
            assert min(widths) > 100
            assert page.locator("script, b").count() == 0
            for media, width in (("screen", 400), ("print", 672)):  # A phone; A4 less its margins.
                page.emulate_media(media=media)
                page.set_viewport_size({"width": width, "height": 900})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.pdf().startswith(b"%PDF")
            return page.inner_text("body")

    return check
