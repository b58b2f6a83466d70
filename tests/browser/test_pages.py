import os
import re
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.report import page, site
from harness.results import runs
from tests.fake_runs import along_the_batch

pytestmark = pytest.mark.browser

TESTS = Path(__file__).parents[1]
MARKUP = "=<img src=x onerror=alert(1)><script>alert(1)</script>" + "_long" * 12
# The least contrast of any text with what lies behind it, as WCAG defines it.
CONTRAST = """() => {
  const linear = (v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .reduce((sum, v, i) => sum + linear(v / 255) * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll("main :not(title)")]
    .filter((node) => node.firstChild?.nodeValue?.trim());
  return Math.min(...texts.map((node) => {
    const ratio = light(getComputedStyle(node)[node.tagName === "text" ? "fill" : "color"]) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""
# The texts in charts that are under 10 pixels high, or that stick out of their panel.
ILLEGIBLE_CHART_TEXTS = """() => [...document.querySelectorAll(".chart text")].filter((text) => {
  const box = text.getBoundingClientRect();
  const panel = text.closest(".chart").getBoundingClientRect();
  const size = parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a;
  return size < 9.9 || box.left < panel.left || box.right > panel.right || box.bottom > panel.bottom;
}).map((text) => text.textContent)"""


@pytest.fixture(scope="module")
def detections(shared_sandbox):
    """Return the page of a real check of a detector, with a backend that moves its boxes."""
    moving = shared_sandbox.write(
        "moving.py", "def compile(module, inputs):\n    return lambda x: module(x.roll(9, -1))"
    )
    folder, _ = shared_sandbox.race("check", "yolov7", "--size=160x160", "--inputs=2", backends=[moving], status=1)
    return shared_sandbox.folder / "reports" / folder.name / "index.html"


@pytest.fixture(scope="module")
def pages(shared_fake_runs, detections):
    fake_runs = shared_fake_runs
    for day in range(8):
        times = {"inductor": 12 if day > 4 else 10, "onnxruntime": 9, "tvm": "failed" if day == 5 else 1100}
        run = fake_runs.add(
            times, pace=1 + day % 3 / 10, packages={"torch": f"2.{14 + (day > 4)}"}, rows={"tvm": {"log": "log"}}
        )
        (run.folder / "log").write_text("the last words")
    fake_runs.add(model="busy")
    for ms in (40, 100, 330):
        disturbed = fake_runs.add_disturbed({"inductor": ms}, model="busy", plan={"max_latency_ms": 50})
    there = fake_runs.add({"onnxruntime": 25}, machine={"name": "there", "cpu": "Slide rule"})
    rows = {"tvm": {"reason": MARKUP, "log": "log"}}
    hostile = fake_runs.add({MARKUP: 5, "tvm": "failed"}, model=MARKUP, rows=rows, warnings=[MARKUP])
    (hostile.folder / "log").write_text(MARKUP)
    shutil.copytree(TESTS / "fixtures" / "runs", fake_runs.results, dirs_exist_ok=True)
    shutil.copytree(TESTS / "released" / "data" / "explained", fake_runs.results / "explained")
    swept = along_the_batch(fake_runs)
    limited = replace(swept, manifest=replace(swept.manifest, plan=replace(swept.manifest.plan, max_latency_ms=30)))
    assert site.publish(fake_runs.results, fake_runs.reports, print, private=True).warnings == []
    stored = {name: runs.read(fake_runs.results / name).id for name in ("format-1", "format-2", "explained")}
    return {
        "index": fake_runs.reports / "index.html",
        "run": fake_runs.reports / fake_runs.runs[5].id / "index.html",
        "changes": fake_runs.reports / fake_runs.runs[5].id / "changes.html",
        "history": fake_runs.reports / page.history_path("here", "net/inductor/t2"),
        "disturbed-history": fake_runs.reports / page.history_path("here", "busy/inductor/t2"),
        "disturbed-run": fake_runs.reports / disturbed.id / "index.html",
        "side-by-side": page.write([fake_runs.runs[7], there], fake_runs.reports),
        "sweep": page.write([swept], fake_runs.reports / "apart"),
        "decision": page.write([limited], fake_runs.reports / "limited"),
        "detections": detections,
        "markup": fake_runs.reports / hostile.id / "index.html",
    } | {name: fake_runs.reports / run_id / "index.html" for name, run_id in stored.items()}


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "install Chromium (apt install chromium), or name it in CHROMIUM"
    with sync_playwright() as playwright:  # Playwright switches the browser's background networking off
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(chromium, pages):
    """Return a function that opens a page. The test fails if the page logs, opens a dialog or fetches a resource."""
    trouble = []
    contexts = []

    def opened(name, width=1280, **settings):
        contexts.append(chromium.new_context(viewport={"width": width, "height": 800}, offline=True, **settings))
        tab = contexts[-1].new_page()
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda what: trouble.append(what))
        tab.on(
            "request",
            lambda request: (
                request.is_navigation_request() or request.url.startswith("data:") or trouble.append(request)
            ),
        )
        tab.goto(pages[name].as_uri())
        return tab

    yield opened
    for context in contexts:
        context.close()
    assert not trouble


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
@pytest.mark.parametrize(
    "name",
    [
        "index",
        "run",
        "changes",
        "history",
        "disturbed-history",
        "disturbed-run",
        "side-by-side",
        "markup",
        "format-1",
        "format-2",
        "explained",
        "sweep",
        "decision",
        "detections",
    ],
)
def test_a_page_fits_and_can_be_read(visit, name, width, scheme, tmp_path):
    tab = visit(name, width, color_scheme=scheme)
    tab.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path), f"{name}-{scheme}.png"), full_page=True)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert tab.evaluate(CONTRAST) >= 4.5
    assert tab.evaluate(ILLEGIBLE_CHART_TEXTS) == []
    paper = tab.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")


def test_the_answer_is_on_a_phones_first_screen_even_without_scripts(visit):
    answer = visit("run", 360, java_script_enabled=False).locator(".answer")
    expect(answer).to_be_in_viewport(ratio=1)
    expect(answer).to_contain_text("onnxruntime is fastest and correct")


def test_the_keyboard_reaches_a_log_from_the_grid(visit):
    tab = visit("run")
    for _ in range(15):
        tab.keyboard.press("Tab")
        if "! failed" in (focus := tab.locator(":focus")).inner_text() and focus.get_attribute("href"):
            break
    assert focus.evaluate("node => getComputedStyle(node).outlineStyle") == "solid"
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("the last words")).to_be_in_viewport()
    expect(tab.locator(":target")).to_contain_text("It fell over.")


def test_tables_sort_by_value_and_filter(visit):
    tab = visit("run")
    table = tab.get_by_role("region", name="All figures")
    backends = table.locator("tbody tr:visible a")
    button = table.get_by_role("button", name="Median")
    button.press("Enter")
    expect(backends).to_have_text(["onnxruntime", "inductor", "eager", "tvm"])
    button.press("Space")
    expect(backends).to_have_text(["eager", "inductor", "onnxruntime", "tvm"])  # a row without a value stays last
    tab.get_by_label("Filter: All figures").fill("FASTER ind")
    expect(backends).to_have_text(["inductor"])


def test_the_site_can_be_walked(visit):
    tab = visit("index")
    tab.get_by_role("link", name="Regression: 1 broke, 1 slower").click()
    expect(tab.get_by_text("net on inductor is slower")).to_be_visible()
    tab.get_by_role("link", name="20260106").click()
    with tab.expect_navigation():
        tab.get_by_role("link", name="All runs").click()
    tab.get_by_role("link", name="net/tvm/t2").click()
    expect(tab.get_by_role("row", name="2026-01-06")).to_contain_text("! failed")


def test_markup_stays_text(visit):
    for name in ("markup", "index"):
        tab = visit(name)
        assert (tab.locator("img").count(), tab.locator("script").count()) == (0, 1)
        assert MARKUP in tab.locator("main").inner_text()


def test_a_history_names_its_step_draws_it_and_leads_to_the_comparison(visit):
    tab = visit("history")
    expect(tab.locator(".answer")).to_contain_text("Got slower on 2026-01-06")
    dots = tab.get_by_role("img", name="time of a call").locator("[clip-path] > use[style*='--blue']")
    heights = [-dot.bounding_box()["y"] for dot in dots.all()]
    assert len(heights) == 8 and max(heights[:5]) < min(heights[5:])
    tab.get_by_role("link", name="See the comparison").click()
    expect(tab.get_by_text("net on inductor is slower")).to_be_visible()


def test_a_detectors_boxes_are_drawn_whether_it_is_right_or_wrong(visit):
    tab = visit("detections")
    right = tab.locator("figure.boxes", has_text="yolov7 on eager")
    expect(right.locator("image")).to_be_visible()
    detected, expected = (right.locator(f"rect.{name}") for name in ("detected", "expected"))
    assert detected.count() == expected.count() > 0
    assert detected.first.bounding_box() == pytest.approx(expected.first.bounding_box(), abs=4)
    wrong = tab.locator(".detail", has_text="yolov7 on moving")
    expect(wrong.locator("rect.missing, rect.moved").first).to_be_visible()
    expect(wrong).to_contain_text(
        "torchderby explain yolov7 --device cpu --inputs 2 --size 160x160 --backend moving.py"
    )


def test_a_row_from_explain_shows_its_layer_and_its_profile(visit):
    tab = visit("explained")
    expect(tab.locator(".diagnosis", has_text="layers.py:11")).to_be_visible()
    tab.get_by_text("Time per operator").first.click()
    expect(tab.get_by_role("row", name="conv2d").first).to_be_visible()


def test_a_sweep_has_a_marker_with_a_tooltip_for_each_correct_step(visit):
    latency = visit("sweep").get_by_role("img", name="median call (ms) against batch")
    steps = [text.partition(":")[0] for text in latency.locator("use > title").all_text_contents()]
    assert steps == ["eager, batch 1", "eager, batch 6", "eager, batch 12", "inductor, batch 1", "inductor, batch 12"]


def test_a_screen_reader_gets_the_values_in_a_chart(visit):
    speedups = visit("run").get_by_role("img", name="speed-up over eager")
    expect(speedups).to_have_accessible_name(re.compile(r"onnxruntime: 2\.\d\d× \(.*\), faster\. inductor: "))


@pytest.mark.parametrize(
    ("name", "table", "text"), [("run", "All figures", "net onnxruntime"), ("index", "Runs", "run of net")]
)
def test_rows_keep_their_names_when_a_phone_scrolls_a_table(visit, name, table, text):
    region = visit(name, 360).get_by_role("region", name=table)
    heading = region.get_by_role("rowheader", name=text).first
    heading.scroll_into_view_if_needed()
    assert region.evaluate("node => node.scrollLeft = node.scrollWidth - node.clientWidth") > 0
    expect(heading).to_be_in_viewport(ratio=0.95)


@pytest.fixture
def hosted(chromium, pages):
    """Yield a tab and the site's address in a subfolder of a local server. Requests to other hosts fail."""
    reports = pages["index"].parent
    handler = partial(SimpleHTTPRequestHandler, directory=reports.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, chromium.new_context() as context:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"http://127.0.0.1:{server.server_port}/"
        context.route(lambda url: not url.startswith(host), lambda route: route.abort())
        yield context.new_page(), f"{host}{reports.name}/"
        server.shutdown()


def test_every_link_of_a_site_in_a_folder_stays_inside(hosted, fake_runs, pages):
    tab, root = hosted
    run = fake_runs.add({"tvm": "failed"}, rows={"tvm": {"log": "log"}}, id="20270101T000000Z-abcdef")
    copied_run = replace(run, folder=pages["index"].parents[1] / "results" / run.id)
    shutil.copytree(run.folder, copied_run.folder)
    withheld = page.write([copied_run], pages["index"].parent)  # this page links to its log in results/
    for path in (pages["index"], pages["run"], pages["changes"], pages["history"], withheld):
        tab.goto(root + path.relative_to(pages["index"].parent).as_posix().removesuffix("index.html"))
        links = {link.partition("#")[0] for link in tab.eval_on_selector_all("a", "all => all.map(a => a.href)")}
        assert f"{root}index.html" in links or path == pages["index"]
        assert [link for link in links if not (link.startswith(root) and tab.request.get(link).ok)] == []


def test_a_download_is_named_for_its_run(hosted, pages):
    tab, root = hosted
    tab.goto(f"{root}{pages['run'].parent.name}/")
    with tab.expect_download() as download:
        tab.get_by_role("link", name="CSV").click()
    assert download.value.suggested_filename == f"{pages['run'].parent.name}-cases.csv"


def test_asv_leads_back_when_its_scripts_cannot_be_fetched(hosted):
    tab, root = hosted
    tab.goto(f"{root}asv/", wait_until="commit")
    tab.get_by_role("link", name="The history of each case").click()
    expect(tab.get_by_role("heading", name="History of each case")).to_be_in_viewport()


def test_disturbed_runs_are_marked_and_conclude_nothing(visit):
    tab = visit("disturbed-history", 390)
    expect(tab.locator(".answer")).to_contain_text("Could not tell")
    marks = tab.get_by_role("img", name="time of a call").locator("use > title")
    assert marks.all_text_contents() == ["disturbed timing"] * 3
    expect(visit("disturbed-run", 390).locator(".answer").first).to_contain_text("Could not tell")
    card = visit("index", 390).locator(".answer", has_text="busy")
    expect(card).to_contain_text(re.compile(r"95% interval.*Measured 2026-01-09.*too disturbed", re.DOTALL))


def test_a_lasting_slowdown_still_needs_attention(visit):
    tab = visit("index", 390)
    tab.get_by_role("link", name="need attention").click()
    tab.locator(".problems + details summary").click()  # The stored runs of older formats have newer problems.
    tab.get_by_role("link", name="net on inductor: slower than its last good time").click()
    expect(tab.locator(".answer")).to_contain_text(re.compile("Got slower on 2026-01-06.*On 2026-01-08", re.DOTALL))


def test_a_sweeps_dots_are_labelled_and_its_table_has_the_p90(visit):
    tab = visit("decision", 390)
    labels = tab.get_by_role("img", name="examples per second against p90").locator("text").all_text_contents()
    assert {"eager b1", "eager b6", "eager b12", "inductor b1", "inductor b12"} <= set(labels)
    table = tab.get_by_role("region", name="Settings for")
    expect(table.get_by_role("columnheader", name="p90")).to_be_attached()
    expect(table.get_by_role("row", name="chosen")).to_contain_text("inductor, fp32, batch 1,")


def test_a_table_says_when_it_has_more_columns(visit):
    tab = visit("run", 390)
    hint = tab.locator(".more-columns:has(+ [aria-label='All figures'])")
    expect(hint).to_have_text(re.compile(r"Scroll for \d+ more columns"))
    expect(visit("changes", 1280).locator(".more-columns:visible")).to_have_count(0)


def test_a_filter_still_applies_after_back(visit):
    tab = visit("index")
    rows = tab.get_by_role("region", name="Runs").locator("tbody tr:visible")
    tab.get_by_label("Filter: Runs").fill("busy")
    rows.first.get_by_role("link").first.click()
    tab.go_back()
    tab.wait_for_load_state()
    expect(tab.get_by_label("Filter: Runs")).to_have_value("busy")
    expect(rows).to_have_count(4)


def test_the_labels_of_boxes_can_be_read(visit):
    figure = visit("detections", 390).locator("figure.boxes", has_text="yolov7 on eager")
    expect(figure).to_contain_text(re.compile(r"boxes were compared, and all of them matched"))
    places = [label.bounding_box() for label in figure.locator("text").all()]
    assert places and min(place["height"] for place in places) >= 14
