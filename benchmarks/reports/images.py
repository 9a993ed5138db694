"""Take the screenshots in docs/images again, from real reports in Chromium."""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

import memfit
from benchmarks import ROOT
from benchmarks.running import Lines, Options
from memfit.core.result import Result

_WIDTH, _MARGIN = 990, 12


def _shoot(browser: Browser, result: Result, file: Path, first: str, last: str, scheme: str = "light") -> str:
    """From the top of one element to the bottom of another."""
    tab = browser.new_page(viewport={"width": _WIDTH, "height": 600}, color_scheme=scheme, device_scale_factor=1.5)
    with tempfile.TemporaryDirectory() as folder:
        tab.goto(result.save_html(Path(folder) / "page.html").as_uri())
    top, bottom = tab.locator(first).bounding_box(), tab.locator(last).bounding_box()
    height = bottom["y"] + bottom["height"] - top["y"] + 2 * _MARGIN
    shot = tab.screenshot(full_page=True, clip={"x": 0, "y": top["y"] - _MARGIN, "width": _WIDTH, "height": height})
    Image.open(io.BytesIO(shot)).convert("RGB").quantize(256).save(file, optimize=True)
    return f"Wrote {file}"


def run(options: Options) -> Lines:
    images = ROOT / ("out" if options.quick else "docs") / "images"
    report = memfit.estimate("llama-3.2-1b", "rtx-4090", batch=2, seq=4096, precision="bf16")
    lists = {"seq": [2048, 4096, 8192], "attention": ["eager", "windowed", "dense"]}
    sweep = memfit.estimate("longformer-base", "t4", batch=1, global_tokens="1%", extend_positions=True, **lists)
    images.mkdir(parents=True, exist_ok=True)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for scheme in ("light", "dark"):
            yield _shoot(browser, report, images / f"report-{scheme}.png", "h1", "figure", scheme)
        yield _shoot(browser, sweep, images / "longformer.png", "section:has(figure) >> nth=0", "figure >> nth=1")
