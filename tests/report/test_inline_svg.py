"""The charts on the pages."""

import re
import sys

import matplotlib

from harness.report import charts, page, sweeps
from harness.report.inline_svg import PageCharts
from tests.fake_runs import along_the_batch


def without_ids(svg):
    return re.sub(r"\b[a-zA-Z]\w{10}(?=[\")])", "ID", svg)


def test_a_chart_does_not_depend_on_the_charts_before_it(fake_runs):
    run = fake_runs.add({"tvm": 900}, trials=3)
    (sweep,) = sweeps.of(along_the_batch(fake_runs).rows)
    page_charts = PageCharts()
    for chart in (
        charts.throughput_against_p90([charts.Point("a", 2, 50), charts.Point("b", 300, 10)], limit_ms=5),
        charts.speedups(run.rows, run.rows),
        charts.memory(run.rows),
        charts.calls(run.rows, run.samples),
        charts.costs(run.rows),
        *sweep.against_axis(),
    ):
        assert without_ids(page_charts.svg(chart)) == without_ids(PageCharts().svg(chart))


def test_a_page_is_the_same_whatever_the_users_matplotlib_settings(fake_runs):
    run = fake_runs.add(trials=3)
    html = page.write([run], fake_runs.reports).read_text()
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9, "axes.grid": True}):
        assert page.write([run], fake_runs.reports).read_text() == html
        assert matplotlib.rcParams["lines.linewidth"] == 9


def test_every_colour_of_a_chart_comes_from_the_style_sheet(fake_runs):
    style, _, body = page.write([along_the_batch(fake_runs)], fake_runs.reports).read_text().partition("</head>")
    assert not re.findall(r"(?:fill|stroke): #\w+", body)
    names = set(re.findall(r"var\((--\w+)\)", body))
    assert names and all(style.count(f"{name}:") == 2 for name in names)  # for light mode and for dark mode


def test_an_error_of_zero_or_infinity_is_drawn(fake_runs):
    run = fake_runs.add(trials=3, rows={"eager": {"error": 0.0}, "inductor": {"error": float("inf")}})
    assert PageCharts().svg(charts.errors(run.rows)).count("<use") == 2


def test_without_matplotlib_a_page_has_everything_but_the_charts(fake_runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    html = page.write([fake_runs.add()], fake_runs.reports).read_text()
    assert "<svg" not in html
    assert all(text in html for text in ("This chart needs matplotlib", "inductor is fastest", "pays off after"))
