"""The review page in Chromium, from a first look at a cohort to the errors of its run."""

import http.client
import json
import os
import shutil
import subprocess
import sys
import webbrowser
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import nibabel
import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP_TUMOUR, lesion_centre
from dicom_writer import abdomen, write_series
from playwright.sync_api import expect
from reviewing import (
    brightest,
    corrections,
    last_point,
    open_patient,
    saving,
    served,
    visit,
    wait_for_planes,
)
from scipy.spatial.transform import Rotation
from slide_writer import section, write_tiff, write_tiles

import mmrnet
from mmrnet.review.server import _browser_at
from mmrnet.tables import read_table

VOXEL_MM = np.array([2.0, 2.0, 3.0])
SHAPE = np.array([56, 48, 16])
BEAD_LPS_MM = np.array([21.0, -13.0, 7.5])  # To the left, to the front and towards the head.
# The directions of the rows, the columns and the stack, in LPS.
AXES = {
    "prone": np.diag([-1, -1, 1]),
    "feet-first": np.diag([-1, 1, -1]),
    "tilted": np.array([[1, 0, 0], [0, np.cos(0.35), np.sin(0.35)], [0, 0, 1]]).T,
    "oblique-nifti": Rotation.from_euler("z", 100, degrees=True).as_matrix() * [1, -1, 1],
}
HOSTILE = "<img src=x onerror=alert(1)>\"'&"
SECRETS = ("dMMR", "pMMR", "Erin", "Example", "19570203", "export")


def bead_scan(axes):
    """Return a soft cylinder with a dense bead at `BEAD_LPS_MM`, and its RAS affine."""
    steps = axes * VOXEL_MM
    origin = -steps @ (SHAPE - 1) / 2
    places = np.moveaxis(np.indices(SHAPE), 0, -1) @ steps.T + origin
    bead = 1200 * np.exp(-np.square(places - BEAD_LPS_MM).sum(axis=-1) / 30)
    hu = np.where(np.hypot(places[..., 0], places[..., 1]) < 42, 40 + bead, -1000)
    affine = np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(steps, origin)
    return np.rint(hu).astype(np.int16), affine


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The table and the address of a review of scans, slides, and studies that cannot be read."""
    table = tmp_path_factory.mktemp("mixed") / "cohort.csv"
    export = table.parent / "export of Erin Example dMMR"
    paths = {name: export / name for name in AXES}
    for name in list(AXES)[:3]:
        write_series(paths[name], *bead_scan(AXES[name]), SeriesDescription="Erin dMMR Abdomen")
    paths["oblique-nifti"] = export / "Erin pMMR.nii"
    nibabel.save(nibabel.Nifti1Image(*bead_scan(AXES["oblique-nifti"])), paths["oblique-nifti"])
    paths["masked"], (hu, affine) = paths["oblique-nifti"], bead_scan(AXES["oblique-nifti"])
    nibabel.save(nibabel.Nifti1Image(np.uint8(hu > 400), affine), mask := export / "dMMR.nii")
    paths |= {"slide": export / "Erin dMMR.tif", "tiles": export / "pMMR", HOSTILE: export / "gone"}
    write_tiff(paths["slide"], section())
    write_tiles(paths["tiles"])
    paths["with-damage"] = export / "damaged"
    file = write_series(paths["with-damage"] / "Erin Example", *abdomen())[3]
    os.truncate(file.rename(file.with_name("Erin dMMR.dcm")), 3000)
    paths["zero-bytes"] = export / "Example dMMR.nii.gz"
    paths["zero-bytes"].touch()
    rows = {"patient_id": list(paths), "path": list(paths.values()), "name": "Erin Example"}
    rows["mask"] = [mask if name == "masked" else "" for name in paths]
    pd.DataFrame(rows).assign(label=np.resize(["dMMR", "pMMR"], len(paths))).to_csv(table)
    with served(table) as address:
        yield table, address


def test_the_gallery_puts_refusals_first_and_is_told_no_name_label_or_path(page, mixed):
    answers = []
    page.on("response", lambda response: answers.append(response))
    page.set_viewport_size({"width": 1366, "height": 1000})
    visit(page, mixed[1])
    expect(page.locator(".card .name b").first).to_have_text(HOSTILE)
    expect(page.locator(".card").first).to_contain_text("This study does not exist")
    expect(page.locator(".card", has_text="prone")).to_contain_text("Series 2: … Abdomen")
    expect(page.locator(".card", has_text="prone")).to_contain_text("covers 48 mm")
    page.select_option("#show", "Refused")
    expect(page.locator(".card .name b")).to_have_text([HOSTILE, "with-damage", "zero-bytes"])
    page.select_option("#show", "All")
    for patient in (HOSTILE, "with-damage", "zero-bytes", "prone", "oblique-nifti", "slide"):
        open_patient(page, patient)
        expect(page.get_by_text("Reading the study")).to_be_hidden()
    expect(page.locator("figcaption")).to_have_text(
        ["Slide 1 of 1: 4 kept tiles", "4 of the 4 kept tiles"]
    )
    page.wait_for_function("() => [...document.images].every((one) => one.naturalWidth > 100)")
    sent = "".join(one.text() for one in answers if "json" in one.headers["content-type"])
    assert "Abdomen" in sent
    assert [word for word in (*SECRETS, mixed[0].parent.name) if word in sent] == []


@pytest.mark.parametrize("position", AXES)
def test_a_click_on_a_bead_lands_within_a_voxel_of_it(page, mixed, position):
    table, address = mixed
    page.goto(address)
    open_patient(page, position)
    wait_for_planes(page)
    page.keyboard.press("5")
    page.keyboard.press("o")
    axial, levels = page.locator("#axial"), []
    first = int(axial.get_attribute("data-slice"))
    axial.hover()
    for step in range(1, 7):
        levels.append(brightest(page, "axial")[0])
        page.mouse.wheel(0, -100)
        expect(axial).to_have_attribute("data-slice", str(first + step))
    for _ in range(6 - np.argmax(levels)):
        page.keyboard.press("ArrowDown")
    expect(axial).to_have_attribute("data-slice", str(first + np.argmax(levels)))
    # On the screen, the patient's left is on the right, and the front and the head are up or left.
    for plane, sides, towards in (
        ("axial", "RLAP", [1, -1]),
        ("coronal", "RLHF", [1, -1]),
        ("sagittal", "APHF", [-1, -1]),
    ):
        canvas = page.locator(f"#{plane}")
        while (spot := brightest(page, plane))[0] < 150:  # The linked plane is on its way.
            page.wait_for_timeout(20)
        box = canvas.bounding_box()
        middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        assert np.sign(np.subtract(spot[1], middle)).tolist() == towards
        assert "".join(one[0] for one in canvas.get_attribute("data-sides").split()) == sides
        with saving(page):
            page.mouse.click(*spot[1])
        assert (abs(last_point(table) - BEAD_LPS_MM) <= VOXEL_MM).all()


def test_a_stray_click_changes_nothing_and_only_a_key_replaces_a_mask(page, mixed):
    sent = []
    page.on("request", lambda one: one.method == "POST" and sent.append(one.post_data_json))
    page.goto(mixed[1])
    open_patient(page, "masked")
    wait_for_planes(page)
    page.click("#axial")
    expect(page.locator("#hint")).to_contain_text("This study keeps its mask")
    with saving(page):
        page.keyboard.press("m")
    expect(page.locator("#panel")).not_to_contain_text("The table's mask")
    wait_for_planes(page)
    for target in ("#axial", "[data-command=done]"):  # The second half of a double click.
        page.hover(target)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
    with saving(page):
        page.keyboard.press("z")
    expect(page.locator("#hint")).to_have_text("Undone for masked: tumour clicked.")
    expect(page.locator("#panel")).to_contain_text("The table's mask")
    assert [one["action"] for one in sent] == ["point", "undo"]


def test_the_browser_is_given_a_private_file_and_not_the_token(browser, mixed, monkeypatch):
    given = Future()
    monkeypatch.setattr(webbrowser, "open", given.set_result)
    with _browser_at(mixed[1]), browser.new_page() as page:
        file = urlsplit(given.result(10))
        assert (file.scheme, Path(file.path).stat().st_mode & 0o777) == ("file", 0o600)
        page.goto(file.geturl(), wait_until="commit")
        expect(page.locator("#mode")).to_have_text("Labels are hidden")


def test_a_correction_that_cannot_be_saved_says_so(page, mixed):
    table, address = mixed
    page.goto(address)
    open_patient(page, "prone")
    wait_for_planes(page)
    page.locator("#axial").click(position={"x": 15, "y": 100})
    expect(page.locator("#hint")).to_have_text("Not saved. That place is outside the body.")
    lock = table.with_name(".cohort.corrections.csv.lock")
    lock.unlink(missing_ok=True)
    lock.mkdir()
    page.keyboard.press("x")
    page.keyboard.press("1")
    expect(page.locator("#errors")).to_contain_text("A correction of patient prone was not saved")
    expect(page.locator("#saved")).to_have_text("Not saved")
    lock.rmdir()


def test_only_requests_with_the_token_from_the_page_itself_are_answered(mixed):
    table, address = mixed[0], urlsplit(mixed[1])

    def status(path, body=None, **headers):
        connection = http.client.HTTPConnection(address.hostname, address.port, timeout=60)
        headers = {"Content-Type": "application/json", **headers}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            return response.status

    page, correct = address.path, f"{address.path}patients/0/corrections"
    assert address.hostname == "127.0.0.1"
    assert [status(page), status(page, Host="localhost:9")] == [200, 200]  # The second is a tunnel.
    assert {status(one) for one in ("/", "/cohort", "/static/main.js", f"{page[:-2]}/")} == {403}
    assert status(page, Host="example.org") == 400
    for origin in ("http://example.org", "http://127.0.0.1:9", "null"):
        assert status(correct, {"action": "checked"}, Origin=origin) == 403
    assert status(correct, {"action": "point", "voxel": [1, 2]}) == 400
    assert status(correct, {"action": "series", "text": "../x"}) == 422
    elsewhere = (
        "static/../server.py",
        "pictures/../cohort.csv",
        "pictures/0/0.jpg",
        "planes/0/0/0",
    )
    for path in (*elsewhere, "patients/99", "patients/0/heatmap"):
        assert status(page + path) == 404
    assert status(f"{page}cards?number=0") == 200
    saved = table.with_suffix(".corrections.csv")
    assert not saved.exists() or HOSTILE not in corrections(table)["patient_id"].tolist()


@contextmanager
def command_until_killed(table):
    line = [
        sys.executable,
        "-m",
        "mmrnet",
        "review",
        table,
        "--no-browser",
        "--reader",
        "B. Reader",
    ]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def test_corrections_outlast_a_kill_and_take_effect_in_training(page, tmp_path):
    table, rows = tmp_path / "cohort.csv", []
    for number in range(20):
        hu, affine = bead_scan(np.eye(3))
        hu += np.random.default_rng(number).integers(-60, 60, hu.shape, np.int16)
        if number:
            nibabel.save(nibabel.Nifti1Image(hu, affine), path := tmp_path / f"{number}.nii")
        else:
            path = tmp_path / "two-series"
            write_series(path / "2", hu, affine, SeriesDescription="portal venous")
            write_series(path / "3", hu + 5, affine, SeriesNumber=3, SeriesDescription="arterial")
        split = "test" if number < 6 else "train"
        rows.append((f"P{number:02}", path, number % 2, split, "21 -13 7.5"))
    pd.DataFrame(rows, columns=["patient_id", "path", "label", "split", "point"]).to_csv(table)

    with command_until_killed(table) as address:
        page.goto(address)
        open_patient(page, "P00")
        expect(page.locator(".series", has_text="In use")).to_contain_text("Series 2")
        page.keyboard.press("s")
        with saving(page):
            page.get_by_text("Use this series").click()
        other_tab = page.context.new_page()
        other_tab.goto(address)
        open_patient(other_tab, "P01")
        wait_for_planes(other_tab)
        with saving(other_tab):
            for key in ["Shift+ArrowLeft"] * 10 + ["m"]:  # 30 mm to the patient's right.
                other_tab.keyboard.press(key)
        for patient, keys in (("P02", ["x7"]), ("P03", ["x1", "z"])):
            open_patient(page, patient)
            for action in keys:
                with saving(page):
                    page.keyboard.type(action)
    page.keyboard.press("x")
    page.keyboard.press("1")
    expect(page.locator("#errors")).to_contain_text(
        "patient P03 was not saved. The server does not"
    )
    saved = corrections(table)
    assert saved["action"].tolist() == ["series", "point", "exclude", "exclude", "undo"]
    assert set(saved["who"]) == {"B. Reader"}

    with served(table) as address:
        page.goto(address)
        for show, patients in (("Corrected", ["P00", "P01"]), ("Excluded", ["P02"])):
            page.select_option("#show", show)
            expect(page.locator(".card .name b")).to_have_text(patients)
        expect(page.locator(".card")).to_contain_text("poor image quality")

    settings = {**CHEAP_TUMOUR, "clinical": [], "ct.tumour.phases": [], "ct.selection.phase": "any"}
    settings |= {"ct.tumour.locator_steps": 1, "ct.tumour.radiomics": False, "gate": False}
    run = mmrnet.train(table, tmp_path / "run", recipe="ct-tumour", settings=settings).folder
    tested = read_table(run / "predictions.csv").set_index("patient_id")
    assert sorted(tested.index) == ["P00", "P01", "P03", "P04", "P05"]
    assert tested["source"]["P00"].startswith("series 3")
    read_at = np.array(tested["tumour_point"]["P01"].split(), float)
    assert (abs(read_at - (BEAD_LPS_MM - [30, 0, 0])) <= VOXEL_MM).all()
    assert "poor image quality" in read_table(run / "excluded.csv")["reason"].item()


def test_a_runs_worst_error_comes_first_with_its_heatmap_and_a_proposal(
    page, tumour_run, located_phantom, tmp_path
):
    run = shutil.copytree(tumour_run, tmp_path / "run")
    tested = pd.read_csv(run / "predictions.csv", dtype={"patient_id": str})
    tested = tested[tested["status"] == "ok"]
    located, mask = located_phantom
    rows = pd.read_csv(tumour_run.parent / "cohort.csv", dtype=str)
    rows = rows[rows["patient_id"].isin([*tested["patient_id"], located.name])]
    rows.loc[rows["patient_id"] == located.name, ["mask", "point"]] = None
    rows.to_csv(table := tmp_path / "cohort.csv", index=False)
    for folder in ("studies", "masks"):
        (tmp_path / folder).symlink_to(tumour_run.parent / folder)
    is_wrong = tested["call"] == tested["label"].map({0: "dMMR", 1: "pMMR"})
    ranked = tested.assign(wrong=is_wrong, error=abs(tested["label"] - tested["probability"]))
    ranked = ranked.sort_values(["wrong", "error"], ascending=False, kind="stable")

    with served(run) as address:
        page.goto(address)
        worst = ranked.iloc[0]
        expect(page.locator(".card .name b").first).to_have_text(worst["patient_id"])
        page.select_option("#subgroup", label="sex: F")
        women = rows["patient_id"][rows["sex"] == "F"]
        expect(page.locator("#count")).to_have_text(f"{len(women)} shown")
        page.select_option("#subgroup", label="Everyone")
        open_patient(page, worst["patient_id"])
        panel = page.locator("#panel")
        expect(panel).to_contain_text(f"Probability of dMMR: {worst['probability']:.2f}")
        expect(panel).to_contain_text(f"Label {['pMMR', 'dMMR'][worst['label']]}")
        expect(panel).to_contain_text(f"coronal{worst['view_coronal']:.2f}")

        open_patient(page, located.name)
        expect(panel).to_contain_text("Colour shows the evidence for dMMR")
        page.keyboard.press("o")
        has_colour = """() => axial.getContext("2d").getImageData(40, 40, 560, 560).data
            .some((value, at, all) => at % 4 === 0 && value !== all[at + 2])"""
        page.wait_for_function(has_colour)
        page.click("#axial")  # Here it saves nothing.
        with saving(page):
            page.keyboard.press("a")
    assert np.linalg.norm(last_point(table) - lesion_centre(mask)) < 25
    assert corrections(table)[["action", "scores_seen_in"]].to_numpy().tolist() == [
        ["proposal", "./run"]
    ]
