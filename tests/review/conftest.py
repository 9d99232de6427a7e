import pytest
from playwright.sync_api import sync_playwright
from reviewing import PATIENCE_MS


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program("chromium"), args=["--disable-gpu", "--disable-webgl"]
        )


@pytest.fixture
def page(browser):
    """A page that must raise no error, break no policy, and ask no other server for anything."""
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        context.set_default_timeout(PATIENCE_MS)
        faults, addresses = [], []
        context.on("weberror", lambda fault: faults.append(fault.error.message))
        context.on("console", lambda one: one.type == "error" and faults.append(one.text))
        context.on("request", lambda request: addresses.append(request.url))
        yield context.new_page()
    assert [one for one in faults if not one.startswith("Failed to load resource")] == []
    assert all(one.startswith("http://127.0.0.1:") for one in addresses)
