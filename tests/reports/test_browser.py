"""Pages in real Chromium."""

import dataclasses
import io
from itertools import combinations

import pytest
from PIL import Image, ImageStat

import memfit
from memfit.core.units import GIB, format_bytes
from memfit.reports.html import save_page
from memfit.reports.view import STEP_TIME, WHOLE_DEVICE, Limit, OnPage, Plot, Point, Report, Series

pytestmark = pytest.mark.slow

MARKUP = "</title></svg><script>alert(1)</script><img src=x onerror=alert(2)>&amp;$x^2$\"'"


@pytest.fixture(scope="module")
def page(forecast, tmp_path_factory):
    return forecast.save_html(tmp_path_factory.mktemp("page") / "a.html")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 1100), ("light", 360), ("dark", 360)])
def test_a_page_suits_the_theme_and_the_screen(visit, page, scheme, width):
    tab = visit(page, color_scheme=scheme, viewport={"width": width, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    brightness = ImageStat.Stat(Image.open(io.BytesIO(tab.screenshot())).convert("L")).median[0]
    assert brightness > 200 if scheme == "light" else brightness < 55
    [chart] = tab.locator("svg:visible").all()
    label = chart.locator("text", has_text="activations")
    assert label.bounding_box()["height"] >= 10
    ink = label.evaluate("label => getComputedStyle(label).fill")
    assert ink == ("rgb(0, 0, 0)" if scheme == "light" else "rgb(255, 255, 255)")


def test_the_chart_shows_the_kinds_the_phases_and_the_limit(visit, page, forecast):
    tab = visit(page)
    labels = tab.locator("svg:visible text").all_text_contents()
    assert {"weights", "optimizer state", "gradients", "activations", "cache", "forward", "backward"} <= set(labels)
    assert "the limit of t4, 260.00 MiB" in labels
    hints = tab.locator("svg:visible .column title").all_text_contents()
    assert any(f"{format_bytes(forecast.peak_allocated_bytes)} allocated" in hint for hint in hints)


def test_a_phone_shows_the_whole_of_each_table_of_a_forecast(visit, page):
    tab = visit(page, viewport={"width": 360, "height": 700})
    assert set(tab.locator(".scrolls").evaluate_all("all => all.map(e => e.scrollWidth - e.clientWidth)")) == {0}


@pytest.mark.parametrize("width", [1000, 360])
def test_the_labels_of_close_limits_and_marks_do_not_overlap(visit, tmp_path, width):
    points = tuple(Point(2 + n / 100, 4 * GIB, label=f"card {n}") for n in range(3))
    limits = tuple(Limit(f"card {n}", int(size * GIB)) for n, size in enumerate((14.56, 15.76, 15.88)))
    plot = Plot("a", STEP_TIME, WHOLE_DEVICE, (Series("b", (Point(1, GIB), *points, Point(3, 60 * GIB))),), limits)
    save_page(file := tmp_path / "a.html", Report("c", [OnPage((plot,))]))
    labels = visit(file, viewport={"width": width, "height": 700}).locator("svg:visible text", has_text="card")
    boxes = [label.bounding_box() for label in labels.all()]
    assert len(boxes) == 6
    for a, b in combinations(boxes, 2):
        gaps = (max(a[at] - b[at] - b[size], b[at] - a[at] - a[size]) for at, size in (("x", "width"), ("y", "height")))
        assert max(gaps) > -3  # A text's box is taller than its letters.


def test_without_its_style_sheet_a_chart_gives_way_to_advice(visit, page):
    tab = visit(page)
    assert "Trust this notebook" not in tab.inner_text("main") and tab.locator("figure").is_visible()
    tab.locator(".memfit > style").evaluate("sheet => sheet.remove()")  # As an untrusted notebook does.
    assert "Trust this notebook" in tab.inner_text("main") and not tab.locator("figure").is_visible()


def test_the_drilldown_opens_from_the_model_to_a_tensor(visit, page):
    tab = visit(page)
    table = tab.locator("details:has(> summary:has-text('wte'))").last
    weight = table.locator(".leaf", has_text="weights, float32[512, 64]")
    assert not weight.is_visible()
    table.locator("summary").click()
    assert weight.is_visible() and "128.00 KiB" in weight.inner_text()


def test_names_of_models_and_modules_stay_text(visit, forecast, tmp_path):
    tensors = tuple(dataclasses.replace(each, module=MARKUP, line=MARKUP) for each in forecast.live_tensors)
    marked = dataclasses.replace(
        forecast,
        job=dataclasses.replace(forecast.job, model=MARKUP),
        device=dataclasses.replace(forecast.device, name=MARKUP),
        bytes_by_module={MARKUP: 1},
        live_tensors=tensors,
        warnings=(f"{MARKUP}\x1b[31m\u202e\udcff",),
    )
    tab = visit(marked.save_html(tmp_path / "a.html"))
    assert tab.locator("script, img").count() == 0 and tab.title().endswith(MARKUP)
    for place in ("h1", ".verdict", "td", "summary", "small", "svg text"):
        assert any(MARKUP in words for words in tab.locator(place).all_text_contents()), place
    assert tab.locator(".urgent li").inner_text() == rf"{MARKUP}\x1b[31m\u202e\udcff"


def test_a_logs_lines_stay_text(visit, run, tmp_path):
    (log := tmp_path / "log.txt").write_text(
        "Traceback (most recent call last):\n"
        '  File "/src/<img>.py", line 3, in forward\n    go()\n'
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
        "14.56 GiB of which 1.00 GiB is free.\n"
    )
    status, out, _ = run("explain", log, "--html", file := tmp_path / "a.html")
    tab = visit(file)
    assert status == 0 and "<img>.py" in out and "<img>.py" in tab.inner_text("main")
    assert tab.locator("img").count() == 0


def test_a_notebooks_output_leaves_its_surroundings_alone(visit, forecast, tmp_path):
    around = "<h1>a</h1><table><tr><td class=figure>b</td></tr></table><svg><path d='M0 0h9'/></svg>"
    styles = []
    for output in ("", forecast._repr_html_() * 2):
        (file := tmp_path / f"{len(output)}.html").write_text(f"<meta charset=utf-8>{around}{output}", "utf-8")
        tab = visit(file)
        read = "e => ['font', 'padding', 'text-align', 'stroke-linejoin'].map(k => getComputedStyle(e)[k])"
        styles.append([tab.locator(name).first.evaluate(read) for name in ("body", "h1", "td", "path")])
    assert styles[0] == styles[1] and tab.locator(".memfit svg:visible").count() == 2


@pytest.mark.parametrize(
    "layout", [{"parallel": "fsdp", "devices": 64}, {"parallel": "pipeline", "devices": 16, "grad_accum": 64}]
)
def test_the_page_of_a_70b_model_is_small_and_needs_nothing(visit, tmp_path, layout):
    forecast = memfit.estimate("llama-3.1-70b", "h100-80gb", batch=1, seq=2048, precision="bf16", **layout)
    file = forecast.save_html(tmp_path / "a.html")
    assert file.stat().st_size < 3_000_000
    assert "h100-80gb" in visit(file).inner_text(".verdict")
