"""The main path, against the scripted workers of conftest.py."""

import itertools
import typing

import pytest

from harness import BadInput
from harness.core import protocol
from harness.core.errors import ErrorReport, UnsupportedVersion
from harness.core.protocol import Build, BuildReference, Export, LoadBackend, LoadModel, TakeTurn, Verify
from harness.results import runs
from harness.runner.storing import opening, resume
from harness.runner.timing import timing_plan

STAGES = LoadModel, BuildReference, Export, Build, LoadBackend, Verify


def statuses(result):
    return {label: row.status for label, row in result.rows.items()}


def test_each_case_goes_through_the_stages_that_it_needs_and_shares_what_it_can(fake):
    fake.run("onnxruntime", "tvm", verb="check")
    assert [(backend, type(request)) for backend, request in fake.sent(*STAGES, TakeTurn)] == [
        *[(None, LoadModel), (None, BuildReference), ("eager", LoadBackend), ("eager", Verify)],
        *[(None, Export), ("onnxruntime", Build), ("onnxruntime", LoadBackend), ("onnxruntime", Verify)],
        *[("tvm", Build), ("tvm", LoadBackend), ("tvm", Verify)],
    ]
    assert not any(worker.alive for worker in fake.workers)


def test_a_run_stores_times_verdicts_and_costs(fake):
    fake.script("eager", 20)
    result = fake.run("onnxruntime")
    stored = runs.read(result.run.folder)
    eager, ort = result.rows["eager"], result.rows["onnxruntime"]
    assert (stored.manifest.finished, stored.rows, result.warnings) == (True, [eager, ort], "")
    assert (ort.speedup, ort.verdict, ort.rank, eager.rank) == (pytest.approx(2, rel=0.01), "faster", 1, 2)
    assert (ort.build_s, ort.build_memory_mb, ort.run_memory_mb, eager.build_s) == (4, 300, 100, 0.75)
    assert (set(stored.samples), list(stored.control_samples)) == ({eager.case, ort.case}, ["resnet50/matrix"])


def test_timing_that_cannot_reach_its_goal_ends_with_the_budget(fake):
    fake.script("onnxruntime", (10 * fake.noise.lognormvariate(0, 0.3) for _ in itertools.count()))
    result = fake.run("onnxruntime", resolve="0.1%", budget=30)
    assert 20 < fake.clock.now < 45
    assert "not the ±0.10% that --resolve asks for" in result.warnings


def test_a_second_run_takes_all_from_the_cache_until_a_version_changes(fake):
    assert not fake.run("tvm", verb="check").rows["tvm"].cached
    assert fake.run("tvm", verb="check").rows["tvm"].cached
    assert not fake.sent(BuildReference, Export, Build)
    fake.packages = {"torch": "2.1"}
    fake.run("tvm", verb="check")
    assert len(fake.sent(BuildReference, Export, Build)) == 3


@pytest.mark.parametrize("request_type", [Build, LoadBackend, Verify, TakeTurn, protocol.Recheck])
def test_a_failure_at_any_stage_costs_one_row(fake, request_type):
    fake.script("tvm", raises={request_type: fake.failure(request_type.stage, "crash")})
    result = fake.run("tvm", "onnxruntime", quick=True)
    row = result.rows["tvm"]
    assert statuses(result) == {"eager": "ok", "tvm": "failed", "onnxruntime": "ok"}
    assert (row.stage, row.symptom, row.latency_ms) == (request_type.stage, "crash", None)
    assert "It fell over." in result.run.read_file(row.log)
    assert result.rows["onnxruntime"].speedup == pytest.approx(1, rel=0.02)


def test_an_export_fails_once_for_all_that_read_it_and_is_tried_again_in_the_next_run(fake):
    fake.raises = {Export: fake.failure("export")}
    for _ in range(2):
        result = fake.run("tvm", "onnxruntime", verb="check")
        assert statuses(result) == {"eager": "ok", "tvm": "failed", "onnxruntime": "failed"}
        assert len(fake.sent(Export)) == 1


def test_a_build_that_does_not_load_is_not_taken_from_the_cache_again(fake):
    fake.script("tvm", raises={LoadBackend: fake.failure("load")})
    fake.run("tvm", verb="check")
    fake.script("tvm")
    assert (fake.run("tvm", verb="check").rows["tvm"].status, len(fake.sent(Build))) == ("ok", 1)


def test_what_is_wrong_gets_no_time_even_if_that_shows_only_after_timing(fake):
    fake.script("tvm", verdicts=["wrong"])
    fake.script("openvino", rechecks=["ok", "wrong"])
    fake.script("onnxruntime", verdicts=["unverified"])
    result = fake.run("tvm", "openvino", "onnxruntime", quick=True)
    assert statuses(result) == {"eager": "ok", "tvm": "wrong", "openvino": "wrong", "onnxruntime": "unverified"}
    assert [label for label, row in result.rows.items() if row.latency_ms] == ["eager", "onnxruntime"]
    assert "tvm" not in dict(fake.sent(TakeTurn))


def test_a_backend_that_only_builds_or_cannot_run_is_never_loaded(fake):
    fake.script("tvm", info={"runs": False})
    fake.script("openvino", info={"unavailable": "Install it."})
    result = fake.run("tvm", "openvino", quick=True)
    assert statuses(result) == {"eager": "ok", "tvm": "built", "openvino": "unavailable"}
    assert set(dict(fake.sent(LoadBackend))) == {"eager"}


@pytest.mark.parametrize("request_type", [protocol.DescribeBackend, LoadBackend, TakeTurn])
def test_a_missing_private_interface_is_no_failure_of_the_compiler(fake, request_type):
    wrapped = RuntimeError("the compiler failed")
    wrapped.__context__ = UnsupportedVersion("torchderby does not support torch 9")
    fake.script("inductor", raises={request_type: ErrorReport.of(wrapped).at("run")})
    row = fake.run("inductor", quick=True).rows["inductor"]
    assert (row.status, row.cause, row.stage) == ("unavailable", "unsupported-version", None)
    assert row.reason == "torchderby does not support torch 9"


def test_a_baseline_that_lacks_the_precision_runs_in_fp32(fake):
    declined = protocol.Declined(precision="fp16", dynamic=False, reason="It has no fp16.")
    fake.script("eager", 20, info={"declined": [declined]})
    result = fake.run("openvino", precision="fp16", quick=True)
    assert statuses(result) == {"eager in fp32": "ok", "eager": "unavailable", "openvino": "ok"}
    assert result.rows["openvino"].baseline == result.rows["eager in fp32"].case


def test_with_dynamic_one_build_serves_every_batch(fake):
    result = fake.run("tvm", verb="check", batch="1,2,4", dynamic=True)
    ((_, build),) = fake.sent(Build)
    assert [shapes[0][0] for shapes in build.job.settings.shapes] == [2, 1, 4]
    assert [(row.batch, row.cached) for row in result.run.rows if row.backend == "tvm"] == [
        (n, False) for n in (1, 2, 4)
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_data_of_several_shapes_gets_one_build_and_one_row(fake, dynamic):
    fake.data_shapes = (((1, 3, 4, 8),), ((1, 3, 16, 8),))
    (data := fake.folder / "data.npz").touch()
    rows = fake.run("tvm", verb="check", data=data, dynamic=dynamic).run.rows
    ((_, build),) = fake.sent(Build)
    assert build.job.settings.shapes == (((1, 3, 8, 8),), *fake.data_shapes)
    assert [(row.scope.inputs[0].least[2], row.scope.inputs[0].most[2]) for row in rows] == [(4, 16)] * 2


def test_a_backend_for_one_shape_points_to_dim_if_the_data_has_several(fake):
    fake.data_shapes = (((1, 3, 4, 8),),)
    declined = [protocol.Declined(precision="fp32", dynamic=True, reason="It takes one shape.")]
    fake.script("tvm", info={"declined": declined})
    row = fake.run("tvm", verb="check").rows["tvm"]
    assert row.status == "unavailable" and "--dim" in row.reason


def test_dynamic_is_refused_if_the_data_has_one_shape(fake):
    (data := fake.folder / "data.npz").touch()
    with pytest.raises(BadInput, match="all of its examples have the same shape"):
        fake.run("tvm", data=data, dynamic=True)


def test_a_model_that_does_not_load_is_bad_input_and_nothing_is_stored(fake):
    fake.raises = {LoadModel: fake.failure("load")}
    with pytest.raises(BadInput, match="cannot use resnet50: It fell over"):
        fake.run("tvm")
    assert not (fake.folder / "results").exists()


def test_an_interrupted_run_is_resumed_without_the_rows_that_are_settled(fake):
    fake.script("openvino", verdicts=["wrong"])
    fake.script("tvm", raises={protocol.Recheck: KeyboardInterrupt()})
    with pytest.raises(opening.Interrupted) as raised:
        fake.run("openvino", "tvm")
    stopped = runs.read(raised.value.run.folder)
    assert (stopped.manifest.cut_short, stopped.rows[-1].verdict) == (["resnet50"], None)
    fake.script("tvm", 5)
    result = fake.run("openvino", "tvm", resumed=stopped)
    assert (fake.sent(Verify), set(dict(fake.sent(protocol.Recheck)))) == ([], {"eager", "tvm"})
    assert (result.run.manifest.cut_short, result.rows["tvm"].speedup) == ([], pytest.approx(2, rel=0.01))


def test_each_request_has_one_handler_that_gives_its_reply():
    from harness.subgraphs.extractor import Extractor
    from harness.subgraphs.subgraph_runner import SubgraphRunner
    from harness.worker.service import Service

    handled = [
        (request, typing.get_type_hints(handler)["return"])
        for service in (Service, Extractor, SubgraphRunner)
        for request, handler in vars(service)["answer"].dispatcher.registry.items()
        if request is not object
    ]
    requests = set(protocol.Request.__subclasses__()) - {protocol.TakeControlTurn}
    assert sorted(handled, key=str) == sorted(
        ((request, protocol.reply_type(request)) for request in requests), key=str
    )


@pytest.mark.parametrize(
    ("symptom", "verb", "kept"),
    [
        ("error", "run", ["eager", "inductor", "tvm"]),
        ("timeout", "run", []),  # The other cases are timed again, in the same rounds.
        ("out_of_memory", "run", []),
        ("timeout", "check", ["eager", "inductor"]),
    ],
)
def test_what_ran_out_of_time_or_memory_is_tried_again(fake_runs, symptom, verb, kept):
    run = fake_runs.add({"tvm": "failed"}, trials=3, rows={"tvm": {"symptom": symptom}}, kind=verb, finished=False)
    assert [row.backend for row in resume.settled(run)] == kept


@pytest.mark.parametrize(("symptom", "builds"), [("error", 1), ("timeout", 2), ("out_of_memory", 2)])
def test_a_build_that_hit_a_limit_beside_another_is_tried_again_alone(fake, symptom, builds):
    fake.script("tvm", info={"times_kernels": False}, raises={Build: fake.failure("compile", symptom)})
    fake.script("openvino", info={"times_kernels": False})
    fake.script("onnxruntime", info={"times_kernels": True})
    result = fake.run("onnxruntime", "tvm", "openvino", verb="check")
    assert statuses(result) == {"eager": "ok", "onnxruntime": "ok", "tvm": "failed", "openvino": "ok"}
    sent = [(backend, type(request)) for backend, request in fake.sent(Export, Build, Verify)]
    assert (sent[0], set(sent[1:3])) == ((None, Export), {("tvm", Build), ("openvino", Build)})
    assert sent[3:6] == [("eager", Verify), ("onnxruntime", Build), ("onnxruntime", Verify)]
    assert (sent.count(("tvm", Build)), sent.count((None, Export))) == (builds, 1)


def trials(result):
    return {label: len({call.process for call in result.run.samples[row.case]}) for label, row in result.rows.items()}


def scattered(fake, ms, scatter):
    return (ms * fake.noise.lognormvariate(0, scatter) for _ in itertools.count())


def test_a_backend_whose_interval_is_narrow_enough_is_left_out_of_later_trials(fake):
    fake.script("tvm", 3)
    fake.script("openvino", scattered(fake, 10, 0.2))
    result = fake.run("tvm", "openvino")
    counts = trials(result)
    assert 3 <= counts["tvm"] < counts["openvino"] == counts["eager"]
    assert (result.rows["tvm"].speedup, result.rows["tvm"].rank) == (pytest.approx(10 / 3, rel=0.01), 1)


@pytest.mark.parametrize(
    ("times", "flags", "widest"),
    [((5, 2), {}, 0.05), ((5, 5), {}, 0.023), ((10, 2), {}, 0.023), ((5, 2), {"budget": 600}, 0.023)],
    ids=["far apart", "like another backend", "like the baseline", "a larger budget"],
)
def test_only_a_close_result_needs_a_narrow_interval(fake, monkeypatch, times, flags, widest):
    monkeypatch.setattr(timing_plan, "_SHORT_S", 0)
    fake.script("tvm", scattered(fake, times[0], 0.13))
    fake.script("openvino", times[1])
    row = fake.run("tvm", "openvino", **flags).rows["tvm"]
    assert widest / 2.2 < row.speedup_high / row.speedup - 1 <= 1.1 * widest


def test_every_interval_is_made_narrow_while_that_is_cheap(fake, monkeypatch):
    monkeypatch.setattr(timing_plan, "_SHORT_S", 30)  # A scripted worker takes a second to start.
    fake.script("tvm", scattered(fake, 5, 0.13))
    row = fake.run("tvm").rows["tvm"]
    assert (row.speedup_high / row.speedup - 1 <= 0.023, fake.clock.now < 40) == (True, True)
