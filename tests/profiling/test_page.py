"""The HTML page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tensmith.base.text import printable
from tests.profiling.reports import HOSTILE, hostile, report_of, sample
from tests.system import require


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program, "chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file. The test fails if the page reports an error, or asks for anything else."""
    faults, file = [], tmp_path / "page.html"
    with browser.new_page(offline=True, viewport={"width": 1280, "height": 1100}) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))

        def show(html):
            file.write_text(html, "ascii")
            page.goto(file.as_uri())
            return page

        yield show
    assert faults == []


def column(page, number):
    return page.locator(f"#calls tbody tr:visible td:nth-child({number})").all_text_contents()


def test_the_table_sorts_by_value_and_filters(show):
    page = show(sample().html())
    assert column(page, 4) == ["800.0", "100.0", "60.0"]
    cells = page.locator("#calls th:has-text('Time'), #calls td:text-is('800.0'), #calls td:text-is('40.0')")
    assert cells.count() == 3 and len({cell.bounding_box()["x"] for cell in cells.all()}) == 1
    page.click("#calls th:has-text('Time')")
    assert column(page, 4) == ["60.0", "100.0", "800.0"]
    page.click("#calls th:has-text('cycles')")
    assert column(page, 14) == ["10k", "8k", "900"]
    page.click("#calls th:has-text('Call')")
    assert column(page, 2) == ["matmul", "relu", "relu"]
    page.fill("#filter", "BIAS")
    assert column(page, 2) == ["matmul"]
    assert page.text_content("#matches") == "1 of 3 calls, 80.0% of the run"
    assert "(outside kernels)40.04.0%" in page.text_content("#calls tfoot")


def test_the_timeline_and_the_arena_are_drawn_to_scale_and_zoom_together(show):
    page = show(sample().html())
    strip = page.locator("#timeline").bounding_box()
    bar, box = page.locator("#timeline [data-call='1']").first, page.locator("#arena rect").first
    assert page.locator("#timeline rect").count() == 8
    assert bar.bounding_box()["width"] == pytest.approx(0.4 * strip["width"], abs=2)
    assert box.bounding_box()["width"] == pytest.approx(0.92 * strip["width"], abs=2)
    assert box.bounding_box()["height"] == pytest.approx(
        page.locator("#arena").bounding_box()["height"] / 3, abs=2
    )
    bar.hover()
    assert "matmul" in page.text_content("#tip") and "dense" in page.text_content("#calls tr.lit")
    page.mouse.move(strip["x"] + 0.25 * strip["width"], strip["y"] + 5)
    page.mouse.down()
    page.mouse.move(strip["x"] + 0.75 * strip["width"], strip["y"] + 5)
    page.mouse.up()
    assert bar.bounding_box()["width"] == pytest.approx(0.8 * strip["width"], rel=0.01)
    assert box.bounding_box()["width"] == pytest.approx(1.84 * strip["width"], rel=0.01)
    assert page.locator("#axis span").first.text_content() == "0.3 ms"
    page.dblclick("#timeline")
    assert page.locator("#axis span").first.text_content() == "0 ms"


def test_a_call_at_the_peak_sits_on_the_roof(show):
    page = show(report_of([(0, "fast", ("a",), 50), (1, "slow", ("b",), 500)]).html())
    roof = page.locator("#roofline .guide").bounding_box()
    fast, slow = (page.locator(f"#roofline [data-call='{call}']").bounding_box() for call in (0, 1))
    assert fast["y"] + fast["height"] / 2 == pytest.approx(roof["y"], abs=2)
    assert fast["x"] > roof["x"] + roof["width"] and slow["y"] > fast["y"] + 20


def test_names_stay_text(show):
    page = show(hostile().html())
    assert column(page, 2) == [*map(printable, HOSTILE)]
    assert page.text_content("h1") == HOSTILE[0]
    page.locator("#arena rect").hover()
    assert page.text_content("#tip").count(HOSTILE[0]) >= 3
    assert page.locator("img, [onmouseover]").count() == 0 and page.evaluate("window.hacked") is None


def test_in_a_notebook_each_report_works_in_its_own_frame(show):
    page = show(f"<p>cell</p>{sample()._repr_html_()}{hostile()._repr_html_()}{report_of([])._repr_html_()}")
    first, second, empty = page.frames[1:]
    first.click("#calls th:has-text('Time')")
    assert column(first, 4) == ["60.0", "100.0", "800.0"]
    assert second.text_content("h1") == HOSTILE[0] and column(empty, 4) == []
    assert page.locator("table, img").count() == 0


def test_a_long_loop_does_not_make_a_huge_page():
    html = report_of([(0, "step", ("body",), 1)] * 12_000).html()
    assert "first 10,000 of 12,000 launches" in html and html.count("<rect") == 20_000
