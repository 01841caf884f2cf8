"""Headless Chromium, which can reach nothing but 127.0.0.1."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

# The browser's own bars are pages too, which triples the cost of a new window.
BARS = "InitialWebUI,SpareRendererForSitePerProcess,WebUIOmniboxAimPopup,WebUIOmniboxPopup,WebUIReloadButton"
# Our list replaces Playwright's. These would ask the network, or change how a page loads.
UNWANTED = "HttpsUpgrades,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PaintHolding"
FLAGS = [
    f"--disable-features={BARS},{UNWANTED}",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]


_running = []


@contextlib.contextmanager
def open_browser():
    """The one that is open already, if any: a start takes as long as most tests."""
    if _running:
        yield _running[0]
        return
    chromium = shutil.which("chromium")
    assert chromium, "Chromium is missing. Run scripts/setup."
    with sync_playwright() as playwright:
        _running.append(playwright.chromium.launch(executable_path=chromium, args=FLAGS))
        try:
            yield _running[0]
        finally:
            _running.pop().close()


@contextlib.contextmanager
def open_page(**options):
    """Each has its own cookies and storage."""
    with open_browser() as browser, browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        yield page
