"""Running a review, and using its page as a reader does."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from playwright.sync_api import expect

import mmrnet
from mmrnet.tables import read_table

PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)

# The mean place of a canvas's brightest grey pixels, away from the text at its edges.
_BRIGHTEST = """async (canvas) => {
    await new Promise(requestAnimationFrame);
    const { width, height } = canvas, box = canvas.getBoundingClientRect();
    const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data;
    let [level, x, y, count] = [0, 0, 0, 0];
    for (let row = 30; row < height - 30; row++)
    for (let column = 40; column < width - 40; column++) {
        const own = pixels[4 * (row * width + column)];
        if (own > level) [level, x, y, count] = [own, 0, 0, 0];
        if (own === level) [x, y, count] = [x + column + 0.5, y + row + 0.5, count + 1];
    }
    return [level, box.left + x / count, box.top + y / count];
}"""


@contextmanager
def served(source, **options):
    """Yield the address of a review that runs in this process."""
    stop, address = threading.Event(), Future()
    options |= {"open_browser": False, "announce": address.set_result, "stop": stop}
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(mmrnet.serve_review, source, reader="A. Reader", **options)
        try:
            yield address.result(10)
        finally:
            stop.set()
            running.result()


def visit(page, address):
    """Open the gallery, and wait until every study is prepared."""
    page.goto(address)
    expect(page.locator("#progress")).to_contain_text("checked")
    expect(page.locator("#progress")).not_to_contain_text("Prepared")


def open_patient(page, patient):
    if page.locator("#viewer").is_visible():
        page.keyboard.press("Escape")
    page.fill("#search", patient)
    expect(page.locator(".card .name b")).to_have_text([patient])
    page.click(".card")
    expect(page.locator("#panel h1")).to_have_text(patient)


def wait_for_planes(page):
    expect(page.locator("canvas[data-slice]:not([data-slice=''])")).to_have_count(3)


def brightest(page, plane):
    """Return the grey level and the place on the screen of a plane's brightest spot."""
    level, *place = page.locator(f"#{plane}").evaluate(_BRIGHTEST)
    return level, place


def corrections(table):
    return read_table(table.with_suffix(".corrections.csv"))


def last_point(table):
    return np.array(corrections(table)["value"].iloc[-1].split(), float)


@contextmanager
def saving(page):
    """Surround an action that saves a correction, and wait until the page shows its result."""
    with (
        page.expect_response(lambda one: "/patients/" in one.url and one.request.method == "GET"),
        page.expect_response(lambda one: one.request.method == "POST") as answer,
    ):
        yield
    assert answer.value.ok, answer.value.text()
    expect(page.locator("#saved")).to_contain_text("Saved at")
