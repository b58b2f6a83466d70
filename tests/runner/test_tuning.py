"""`tune` with scripted workers: its final run, its examples and resuming it."""

import json

import pytest

from harness.cli.main import main
from harness.core import protocol
from harness.report import tuning
from harness.results import runs
from harness.runner.progress import Progress
from harness.runner.storing.opening import Interrupted


def tune(fake, **more):
    (data := fake.folder / "data.npz").touch()
    flags = {"data": data, "tolerance": 0.1, "precision": "int8", "int8_method": "static", "calibration": "mean"}
    return fake.run("onnxruntime", verb="tune", **flags, **more)


def script(fake, int8_ms=4):
    """ONNX Runtime takes 10 ms in fp32. Its int8 is right only if the first layer is kept."""
    fake.script("eager", 20)
    fake.in_int8 = lambda mix: {"ms": int8_ms, "verdicts": () if mix.keeps("first") else ["wrong"]}


def test_the_result_is_timed_beside_fp32_and_judged_on_its_own_examples(fake):
    script(fake)
    result = tune(fake)
    assert list(result.rows) == ["eager in fp32", "onnxruntime in fp32", "onnxruntime"]
    assert result.rows["onnxruntime"].keep_float == "first"
    assert tuning.answer(result.run).sentence.startswith(
        "onnxruntime in int8 (static, mean ranges, 1 module in fp32) is the fastest build that is ok, 2."
    )
    assert runs.read(result.run.folder).manifest.tuning == result.run.manifest.tuning
    loads = [request.job for _, request in fake.sent(protocol.LoadBackend)]
    steps = [job.tuning for job in loads]
    assert steps == sorted(steps) and {job.settings.mix.keep_float for job in loads if job.tuning == "verdict"} == {
        (),
        ("first",),
    }
    assert [request.job.settings.precision for _, request in fake.sent(protocol.Export)] == ["fp32", "int8", "int8"]


def test_if_nothing_beats_fp32_the_run_is_an_ordinary_one_in_fp32(fake):
    script(fake, int8_ms=11)
    result = tune(fake)
    assert [(row.label, row.precision, row.rank) for row in result.run.rows] == [
        ("eager", "fp32", 2),
        ("onnxruntime", "fp32", 1),
    ]
    assert tuning.answer(result.run).headline == "No gain over fp32 was shown"


def test_a_tuned_run_is_compared_and_published_like_any_other(fake, capsys):
    script(fake)
    tune(fake)
    script(fake, int8_ms=6)
    tune(fake)
    results = f"--results={fake.folder / 'results'}"
    assert main(["compare", "previous", "latest", results, "--json"]) == 1
    changes = json.loads(capsys.readouterr().out)["changes"]
    assert [change["case"].count("keep-float=first") for change in changes if change["change"] == "slower"] == [1]
    assert main(["publish", results, f"--reports={fake.folder / 'site'}"]) == 0


def test_a_candidate_that_fails_is_reported_and_the_search_goes_on(fake):
    fake.in_int8 = lambda mix: {"raises": {protocol.Build: fake.failure("compile")}}
    result = tune(fake)
    assert "onnxruntime in int8 (static, mean ranges) failed at compile: It fell over." in result.warnings
    assert {row.status for row in result.run.rows} == {"ok"}


def test_a_resumed_search_repeats_no_attempt(fake):
    class Impatient(Progress):
        def attempted(self, number, attempt):
            if number == 2:
                raise KeyboardInterrupt

    script(fake)
    with pytest.raises(Interrupted) as stopped:
        tune(fake, watcher=Impatient())
    result = tune(fake, resumed=runs.read(stopped.value.run.folder))
    searched = [
        request.job.settings.mix for _, request in fake.sent(protocol.LoadBackend) if request.job.tuning == "search"
    ]
    assert [mix.keep_float for mix in searched] == [("first",)]
    assert tuning.beats_fp32(result.run) and len(result.run.manifest.tuning.attempts) == 4
