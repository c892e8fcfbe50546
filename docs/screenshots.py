"""Takes the docs' images of reports, in Chromium: `python docs/screenshots.py runs/demo runs/study/credit.html`.

A run's folder gives its curves, its health and the README's GIF. A comparison's page gives its curves, under its name.
"""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

import worldloop

IMAGES = Path(__file__).with_name("images")
STYLE = """
h1, #recipes, #rewards, #comparison, #scores, .turn ~ .turn, .legend input { display: none }
main { padding: 4px 16px 12px } h2 { margin-top: 12px } .list { max-height: 270px }
"""
LEARNING = "#health, figure:nth-child(n + 5) { display: none }"
HEALTH = "#curves, figure:nth-child(n + 9) { display: none }"
CURVES = "h2, #health, #episodes, figure:nth-child(n + 4) { display: none } .charts { grid: auto / repeat(3, 1fr) }"


def shoot(page: Page, report: Path, name: str, style: str, episodes: str | None = None) -> None:
    """Shows the latest set of episodes whose name has `episodes`."""
    page.goto(report.resolve().as_uri())
    if episodes:
        sets = page.locator("#episodes select").first
        labels = [label for label in sets.locator("option").all_inner_texts() if f"{episodes} (" in label]
        sets.select_option(label=max(labels))
    page.add_style_tag(content=STYLE + style)
    picture = Image.open(io.BytesIO(page.locator("main").screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.FASTOCTREE).save(IMAGES / f"{name}.png", optimize=True)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1180, "height": 400})
        for path in map(Path, sys.argv[1:]):
            if path.is_dir():
                shoot(page, path / "report.html", "report", LEARNING, "test")
                shoot(page, path / "report.html", "health", HEALTH, "with advantages")
                worldloop.save_gif(worldloop.evaluate("frozenlake", path, episodes=8).episodes, IMAGES / "demo.gif")
            else:
                shoot(page, path, path.stem, CURVES)
