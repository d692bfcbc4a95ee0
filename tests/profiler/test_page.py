"""The page in real Chromium, with the network off. The captures are SYNTHETIC."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from npu_tts.profiler.page import lanes
from npu_tts.profiler.readers import read_capture
from npu_tts.profiler.report import build
from tests.profiler.helpers import invoke
from tests.profiler.synthetic import Synthetic, speech

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!--&amp;`x`"
PIXEL = """([x, y]) => {
    const canvas = document.getElementById("timeline");
    const [r, g, b] = canvas.getContext("2d").getImageData(x * canvas.width, y, 1, 1).data;
    return `rgb(${r}, ${g}, ${b})`;
}"""
HOST, DEVICE = 44, 96  # the height of each lane in the canvas


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not path:
        pytest.skip("Chromium is not on the PATH, and CHROMIUM does not name it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    page, faults, path = browser.new_page(offline=True), [], tmp_path / "page.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.on("request", lambda request: faults.append(request.url) if request.url != path.as_uri() else None)

    def shown(*args):
        invoke(*args, "--html", path)
        page.goto(path.as_uri())
        return page

    yield shown
    page.close()
    assert not faults


def hover(page, share, height):
    canvas = page.locator("#timeline")
    canvas.hover(position={"x": share * canvas.bounding_box()["width"], "y": height})
    return page.locator("#detail").text_content()


@pytest.mark.heavy
def test_the_timeline_shows_the_host_ahead_of_the_device(show, tmp_path):
    with Synthetic(tmp_path / "a") as capture:
        capture.range("stage:talker", 0, 200_000)
        capture.range("stage:device wait", 200_000, 1_000_000)
        capture.replay(1000, 1, 399_500, [("MatMulV2", 400_000)])
    page = show("report", tmp_path / "a")
    row = page.locator("tr", has=page.locator("i"), has_text="talker")
    assert row.locator("td").all_text_contents() == ["talker", "0.200", "0.400", "1", "0", "60.0%"]
    talker = row.locator("i").evaluate("chip => getComputedStyle(chip).backgroundColor")
    places = (0.15, HOST), (0.75, DEVICE), (0.75, HOST), (0.15, DEVICE)
    assert [page.evaluate(PIXEL, place) == talker for place in places] == [True, True, False, False]
    bar = page.locator(".bar div").first
    assert bar.locator("span").first.bounding_box()["width"] == pytest.approx(0.6 * bar.bounding_box()["width"], abs=1)
    assert hover(page, 0.6, DEVICE) == "aclnnMatMulV2_MatMulV2AiCore_MatMulV2, in talker: 400.00 us from 400.00 us"
    assert hover(page, 0.6, HOST).startswith("device wait: 800.00 us")

    view = page.locator("#range")
    page.get_by_text("Zoom in").click()
    assert view.text_content() == "250.00 us to 750.00 us"
    page.locator("#timeline").press("ArrowRight")
    assert view.text_content() == "350.00 us to 850.00 us"
    hover(page, 0.1, HOST)
    page.mouse.down()
    hover(page, 0.95, HOST)
    page.mouse.up()
    assert view.text_content() == "0.00 us to 500.00 us"
    page.get_by_text("Fit").click()
    assert view.text_content() == "0.00 us to 1.000 ms"
    page.set_viewport_size({"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.heavy
def test_names_stay_text(show, tmp_path):
    with Synthetic(folder := tmp_path / "<b>a") as capture:
        capture.range(f"stage:{MARKUP}", 0, 1000)
        capture.note("engine", 0, model=MARKUP, operators=[{"operator": MARKUP, "form": MARKUP, "reason": MARKUP}])
        capture.eager(MARKUP, 10, 100, 800, core="AI_CPU")
    page = show("report", folder)
    assert page.locator("td").all_text_contents().count(MARKUP) == 6
    assert f", in {MARKUP}:" in hover(page, 0.5, DEVICE)
    assert page.locator(".bar span").first.get_attribute("title") == MARKUP
    assert (page.locator("img, td b").count(), page.title()) == (0, "npu-tts profile")
    assert show("diff", folder, folder).locator("img, td b").count() == 0


@pytest.mark.heavy
def test_the_page_of_a_diff_draws_both_runs_to_one_scale(show, tmp_path):
    for name, layers in (("a", 10), ("b", 20)):
        with Synthetic(tmp_path / name) as capture:
            speech(capture, frames=4, layers=layers)
    page = show("diff", tmp_path / "a", tmp_path / "b")
    a, b = (span.bounding_box()["width"] for span in page.get_by_title("code predictor").all())
    assert b / a == pytest.approx(2, rel=0.02)


def test_a_long_lane_is_merged_and_keeps_every_kernel_and_its_busy_time(tmp_path, monkeypatch):
    monkeypatch.setattr(lanes, "MOST_BLOCKS", 50)
    with Synthetic(tmp_path) as synthetic:
        speech(synthetic)
    report, attribution = build(capture := read_capture(tmp_path))
    device = lanes.lanes(capture, attribution)["lanes"][1]
    assert len(device["start"]) <= 50 < sum(device["count"]) == report["kernel_count"]
    busy = sum(length * fill for length, fill in zip(device["length"], device["fill"], strict=True))
    assert busy == pytest.approx(report["busy_ns"] / 1e3, rel=0.01)
