from harness.report import page, sweeps
from tests.fake_runs import along_the_batch


def test_only_correct_steps_are_drawn_and_joined(fake_runs):
    latency, rate = sweeps.of(along_the_batch(fake_runs).rows)
    assert (latency.axis, rate.measure) == ("batch", "examples per second")
    assert [text for _, text in latency.ticks] == ["1", "6", "12"]
    eager, inductor = latency.curves
    assert [(len(curve.points), len(curve.links)) for curve in (eager, inductor)] == [(3, 2), (2, 0)]
    assert eager.points[0].y > eager.points[1].y > eager.points[2].y  # the page's y runs downwards


def test_a_page_has_the_plots_only_if_an_axis_varies(fake_runs):
    assert "Across the sweep" not in page.write([fake_runs.add()], fake_runs.reports).read_text()
    assert "eager, batch 12: " in page.write([along_the_batch(fake_runs)], fake_runs.reports).read_text()
