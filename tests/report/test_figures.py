"""`harness.plot` and `report --figures`."""

import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from PIL import Image

import harness
from tests.fake_runs import along_the_batch


@pytest.fixture(autouse=True)
def no_window():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def frame_of(run):
    """Return the run's rows as the table that `harness.run` returns."""
    frame = pd.DataFrame(map(asdict, run.rows))
    frame.attrs["folder"] = str(run.folder)
    return frame


def test_speedups_are_drawn_at_their_values_and_only_if_correct(fake_runs):
    run = fake_runs.add({"fast": 1, "failing": "failed"}, rows={"fast": {"status": "unverified"}})
    inductor = run.rows[1]
    for rows in (frame_of(run), pd.read_parquet(run.folder / "cases.parquet").assign(mine=1), run.folder):
        (axes,) = harness.plot(rows).axes
        dot, _grid, baseline = (list(line.get_xdata()) for line in axes.lines)
        assert dot == [inductor.speedup_low, inductor.speedup, inductor.speedup_high]
        assert baseline[:2] == [1, 1]
        assert [text.get_text().split()[0] for text in axes.texts][:2] == ["net", "inductor"]


def test_calls_are_those_of_the_rows_that_are_given(fake_runs):
    rows = frame_of(run := fake_runs.add())
    (axes,) = harness.plot(rows[rows.backend == "inductor"], kind="calls").axes
    (histogram,) = axes.collections
    bars = [path.get_extents() for path in histogram.get_paths()]
    times = [call.duration_ns / 1e6 for call in run.samples[run.rows[1].case]]
    counts = [sum(bar.x0 <= time < bar.x1 for time in times) for bar in bars]
    assert sum(counts) == len(times) and min(counts) > 0
    assert np.argmax(counts) == np.argmax([bar.height for bar in bars])
    assert axes.texts[-1].get_text().endswith("80 calls")


def test_the_speedups_of_any_number_of_models_share_a_panel(fake_runs):
    rows = frame_of(fake_runs.add(trials=3))
    many = pd.concat(rows.assign(model=f"net{number}", case=f"{number}" + rows.case) for number in range(49))
    (axes,) = harness.plot(many).axes
    assert sum(text.get_fontweight() == "bold" for text in axes.texts) == 49


def test_a_sweep_sets_latency_against_throughput_and_skips_a_wrong_step(fake_runs):
    run = along_the_batch(fake_runs)
    eager, inductor = harness.plot(frame_of(run), kind="sweep").axes[0].lines
    assert eager.get_xdata() * np.array(eager.get_ydata()) / 1e3 == pytest.approx([1, 6, 12], rel=0.01)
    assert list(np.isnan(inductor.get_ydata())) == [False, True, False]


def test_a_history_shows_a_step_and_not_the_machines_speed(fake_runs):
    for day in range(6):
        fake_runs.add({"inductor": 13 if day >= 3 else 10}, pace=1 + day % 2 / 2, trials=4)
    _, axes = harness.plot("latest", kind="history", results=fake_runs.results).axes
    adjusted = np.array(axes.lines[0].get_ydata())
    assert adjusted / adjusted[0] == pytest.approx([1, 1, 1, 1.3, 1.3, 1.3], rel=0.04)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda rows: rows, "speedup", "did you mean 'speedups'"),
        (lambda rows: rows, "sweep", "not a sweep"),
        (lambda rows: rows[:0], "speedups", "no row has a speed-up"),
        (lambda rows: pd.concat([rows, rows]), "speedups", "several runs"),
        (lambda rows: rows[["backend"]], "speedups", "not a table of torchderby's rows"),
        (lambda rows: pd.DataFrame(rows.to_dict()), "calls", "give its id or folder"),
    ],
)
def test_what_cannot_be_drawn_is_refused_and_leaves_no_figure(fake_runs, change, kind, message):
    with pytest.raises(harness.BadInput, match=message):
        harness.plot(change(frame_of(fake_runs.add(trials=3))), kind=kind)
    assert not pyplot.get_fignums()


def test_report_writes_the_figures_that_apply_and_publish_removes_them_with_the_run(fake_runs, command):
    fake_runs.add(trials=3)
    run = fake_runs.add(trials=3)
    files = list(map(Path, command.json("report", "--figures", "png, PDF")["figures"]))
    assert [file.name for file in files] == [
        f"{kind}.{extension}" for kind in ("speedups", "calls", "history") for extension in ("png", "pdf")
    ]
    assert Image.open(files[0]).width > 1000 and files[1].read_bytes().startswith(b"%PDF")
    assert "not one of png, pdf, svg" in command("report", "--figures", "jpeg", status=2).err

    files[0].write_text("mine")
    assert "was not written by torchderby" in command("report", "--figures", "png", status=2).err
    shutil.rmtree(run.folder)
    command("publish")
    assert [file.read_text() for file in files[0].parent.iterdir()] == ["mine"]
