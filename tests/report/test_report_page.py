"""The report's page, in headless Chromium."""

import shutil
from dataclasses import replace

import pytest
from paths import HELPERS
from run_folders import HOSTILE, MODEL_SAMPLE, cell, failing, finding, hostile_run, large_run, script_of, write_run

from opparity._report import html
from opparity._store.details import open_details

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium"),
    pytest.mark.xdist_group("browser"),
]
ABS = finding("abs")


@pytest.fixture(scope="module")
def context():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        expect.set_options(timeout=60_000)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"], offline=True)
        browser.close()


@pytest.fixture
def show(context, tmp_path):
    """Every test also checks that the page asks for nothing, logs nothing and raises nothing."""
    page, trouble, file = context.new_page(), [], tmp_path / "page.html"
    page.set_default_timeout(120_000)
    page.on("request", lambda request: request.url.startswith(file.as_uri()) or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))

    def opened(run, address=""):
        file.write_text(html.render(run), encoding="utf-8")
        page.goto(file.as_uri() + address)
        return page

    yield opened
    page.close()
    assert trouble == []


@pytest.fixture
def small(tmp_path):
    operators = {
        "neg": [cell(checks=["forward", "gradient"]), cell("unsupported", 4, "int8", reason="no kernel for int8")],
        "abs": [*failing(ABS), cell(checks=["gradient"]), cell("known", 2, "int8", reason="on the list")],
        "sum": [cell(), cell("inconclusive", 3, reason="rounding decides")],
        "cos": failing(finding("cos", severity="edge"), finding("cos", symptom="crash")),
    }
    return open_details([write_run(tmp_path / "run", operators)])


def matrix(page):
    return page.evaluate("[...document.querySelectorAll('.grid tr')].map(r => [...r.cells].map(c => c.textContent))")


def test_the_matrix_and_its_filters(show, small):
    page = show(small)
    assert matrix(page) == [
        ["operator", "float32", "int8"],
        ["cos", "‼ 20", ""],
        ["abs", "✕ 10", "k"],
        ["neg", "✓", "∅"],
        ["sum", "✓*", ""],
    ]
    page.select_option("#check", "gradient")
    assert matrix(page)[1:] == [["neg", "✓", "∅"], ["abs", "✓", ""]]
    page.select_option("#check", "")
    page.select_option("#columns", "check")
    page.select_option("#dtype", "float32")
    page.fill("#operator", "ABS")
    assert matrix(page) == [["operator", "forward", "gradient"], ["abs", "✕ 10", "✓"]]
    page.select_option("#status", "crash")
    expect(page.locator("#row-count")).to_have_text("No operator matches.")


def test_a_cell_gives_its_reasons(show, small):
    page = show(small)
    for name, reason in [
        ("neg, int8", "no kernel"),
        ("sum, float32", "rounding decides"),
        ("abs, int8", "on the list"),
    ]:
        page.get_by_label(name).click()
        expect(page.get_by_role("dialog")).to_contain_text(reason)
        page.keyboard.press("Escape")
        expect(page.get_by_label(name)).to_be_focused()


def test_from_a_cell_to_a_copied_repro_by_keyboard(show, small):
    page = show(small)
    page.focus("#columns")
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    shown = page.locator(f"#finding-{ABS.id}")
    expect(shown.locator("summary")).to_be_focused()
    expect(shown.locator(".cross")).to_have_count(2)
    heights = [
        shown.locator(mark).first.bounding_box()["y"] for mark in (".cross >> nth=1", ".cross", ".limit", ".dot")
    ]
    assert heights == sorted(heights), "from the top: NaN, a wrong element, the envelope, an exact element"
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(shown.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == script_of(ABS)


def test_the_error_is_plotted_along_an_axis_beside_its_diagnosis(show, tmp_path):
    named = replace(ABS, diagnosis="only the last 5 elements")
    page = show(open_details([write_run(tmp_path / "run", {"abs": failing(named)})]))
    expect(page.locator(".finding")).to_contain_text(named.diagnosis)
    page.select_option(".finding .order", label="axis 0")
    expect(page.locator(".finding .plot")).to_contain_text("index on axis 0")
    expect(page.locator(".finding .cross")).to_have_count(1)


def test_markup_stays_text(show, tmp_path):
    run, model = open_details([hostile_run(tmp_path / "run")]), open_details([MODEL_SAMPLE])
    path = tuple(replace(stop, op=HOSTILE, module=HOSTILE, source=HOSTILE, remark=HOSTILE) for stop in model.path)
    page = show(replace(run, path=path, result=replace(run.result, stale=(HOSTILE,))))
    page.click(".grid tbody th button")
    places = ["h1", ".op", ".message", ".repro", "#notes", "#stale", ".stops", "#model svg", ".grid thead", "#cell"]
    assert [place for place in places if HOSTILE[:70] not in page.text_content(place)] == []
    assert page.evaluate("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_a_large_run_stays_usable_on_a_phone(show, tmp_path):
    run = open_details([large_run(tmp_path / "run")])
    last = run.findings[-1]
    assert (run.result.cases > 100_000, len(run.rows), len(run.findings)) == (True, 830, 300)
    page = show(run, f"#finding-{last.id}")
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator(f"#finding-{last.id} svg")).to_be_visible()
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("document.querySelectorAll('*').length") < 20_000
    page.fill("#finding-search", "operator_777")
    expect(page.locator(".finding:visible")).to_have_count(1)
    page.click(".grid .more")
    expect(page.locator(".grid tbody tr")).to_have_count(830)
    page.fill("#operator", "operator_123")
    page.click(".grid .unsupported")
    expect(page.locator("#cell")).to_contain_text("no kernel for bool in operator 123")


def test_error_along_a_model(show):
    page = show(open_details([MODEL_SAMPLE]))
    expect(page.locator("#model .dot")).to_have_count(25)
    expect(page.locator("#model .label")).to_have_text("block3.act")
    page.locator("#model .reach").nth(15).click()
    expect(page.locator(".stops tr:focus")).to_contain_text("0.0044")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast(show, small, scheme):
    page = show(small)
    page.emulate_media(color_scheme=scheme)
    pairs = page.evaluate("""[...document.querySelectorAll('.badge, .quiet, h1, .grid tbody button')].map(element => {
        let back = element;
        while (getComputedStyle(back).backgroundColor.endsWith(', 0)')) back = back.parentElement;
        return [getComputedStyle(element).color, getComputedStyle(back).backgroundColor].map(c => c.match(/\\d+/g));
    })""")

    def light(colour):
        parts = [((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
        return 0.2126 * parts[0] + 0.7152 * parts[1] + 0.0722 * parts[2] + 0.05

    assert min(max(map(light, pair)) / min(map(light, pair)) for pair in pairs) >= 4.5
    assert (light(pairs[0][1]) > 0.5) == (scheme == "light")


def test_two_models_stand_side_by_side_and_fit_1200_pixels(show, command, tmp_path):
    (tmp_path / "port.py").write_text(
        f"import sys; sys.path.insert(0, {str(HELPERS)!r})\nfrom two_models import *\n"
        "reference = Original()\nfn = spoiled(Port(reference), {'a_long_name_for_the_blocks.1.act': 'activation'})\n"
        "make_inputs = lambda: (IDS,)\n"
    )
    assert command("locate", "port.py", "--out", "out", _OPPARITY_CONFIRMING="1").returncode == 1
    page = show(open_details([tmp_path / "out"]))
    page.set_viewport_size({"width": 1200, "height": 800})
    row = page.locator("#model tbody tr:has(.fail)")
    expect(row).to_contain_text("layers.1.gelu")
    expect(row).to_contain_text("a_long_name_for_the_blocks.1.act")
    expect(page.locator("#model path.so-far")).to_have_count(1)
    assert page.locator("#model .stops").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert row.locator(".remark").bounding_box()["x"] + row.locator(".remark").bounding_box()["width"] <= 1200
