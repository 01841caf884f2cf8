"""Writes the pictures in docs/images from the built-in recording. Usage: python tests/take_screenshots.py"""

import io

import httpx
from PIL import Image
from playwright.sync_api import expect
from support import ROOT
from support.browser import open_page
from support.dashboard import replay_dashboard
from support.processes import Rig

IMAGES = ROOT / "docs/images"
WIDTH = 1280


def save(page, name, last):
    """Down to the end of `last`. A palette makes the file much smaller."""
    page.mouse.move(0, 0)
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    box = last.bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 11}
    picture = Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")
    palette = picture.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=4, dither=Image.Dither.NONE)
    palette.save(IMAGES / name, optimize=True)


def most_crowded_incident(address):
    ids = [row["span_id"] for row in httpx.get(f"{address}api/incidents").json()["rows"]]
    return max(ids, key=lambda key: len(httpx.get(f"{address}api/incident?id={key}").json()["holders"]))


def main():
    IMAGES.mkdir(exist_ok=True)
    with Rig() as rig, open_page(viewport={"width": WIDTH, "height": 1200}, device_scale_factor=1.5) as page:
        address = replay_dashboard(rig)
        page.goto(address)
        expect(page.locator(".headline.bad")).to_be_visible()
        save(page, "timeline.png", page.locator(".card"))
        page.goto(f"{address}#/incident?id={most_crowded_incident(address)}")
        expect(page.locator(".curve canvas")).to_be_visible()
        save(page, "incident.png", page.locator(".card", has=page.locator(".curve")))


if __name__ == "__main__":
    main()
