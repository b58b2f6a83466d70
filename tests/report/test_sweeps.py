from harness.report import page, sweeps
from tests.fake_runs import along_the_batch


def test_only_correct_steps_are_drawn_and_joined(fake_runs):
    (sweep,) = sweeps.of(along_the_batch(fake_runs).rows)
    latency, throughput = sweep.against_axis()
    assert (latency.x_label, throughput.y_label) == ("batch", "examples per second")
    assert latency.steps == ["1", "6", "12"]
    eager, inductor = latency.curves
    assert eager.points[0].y < eager.points[1].y < eager.points[2].y
    assert [point is None for point in inductor.points] == [False, True, False]


def test_a_page_has_the_plots_only_if_an_axis_varies(fake_runs):
    assert "Across the sweep" not in page.write([fake_runs.add()], fake_runs.reports).read_text()
    assert "eager, batch 12: " in page.write([along_the_batch(fake_runs)], fake_runs.reports).read_text()
