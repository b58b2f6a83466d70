"""The command that a run's output ends with."""

import shlex
from dataclasses import replace

import pytest

from harness.cli import parsers
from harness.report import next_steps
from harness.runner.options import run_options, schema


def parsed(typed):
    """Return the arguments that the command's own parser reads from this line."""
    _, verb, *words = shlex.split(typed)
    flags = vars(parsers.build()[1][verb].parse_intermixed_args(words))
    return schema.as_arguments(schema.supplied(verb, {name: flags[name] for name in flags.keys() - {"json", "log"}}))


def advised(run, typed):
    """The commands, each of which the program must accept."""
    commands = [line.partition(": torchderby ")[2] for line in next_steps.advice(run, parsed(typed))]
    for name, *words in map(shlex.split, commands):
        parsers.build()[1][name].parse_intermixed_args(words)
    return commands


def test_an_unclear_verdict_comes_with_the_command_that_settles_it(fake_runs):
    unclear = {"verdict": "unclear", "speedup": 1.05, "speedup_low": 0.97, "speedup_high": 1.13}
    run = fake_runs.add({"tvm": 10}, rows={"tvm": unclear})
    (command,) = advised(run, "torchderby run 'my net.py' --budget 5 --resolve=9% --backend tvm")
    same, _, budget = command.rpartition(" --budget ")
    assert same == "run 'my net.py' --backend tvm --resolve 2.3%" and int(budget) >= 600
    (line,) = next_steps.advice(run, parsed("torchderby run a.py"))
    assert f"in up to {int(budget) // 60} min: " in line


@pytest.mark.parametrize(
    ("given", "flags", "advice", "data"),
    [(24, "--images photos", "give --images about 1,200", "--images photos"), (None, "", "give --data", "--data PATH")],
)
def test_too_few_examples_come_with_the_number_that_would_decide(fake_runs, given, flags, advice, data):
    few = {"status": "unverified", "examples_needed": 1200, "examples_given": given, "verdict": None}
    run = fake_runs.add({"tvm": 15, "openvino": 20}, rows={"tvm": few})
    typed = f"torchderby run net.py {flags} --backend tvm --backend openvino"
    assert advice in next_steps.advice(run, parsed(typed))[0]
    (command,) = advised(run, typed)
    assert data in command and "--backend tvm" in command and "openvino" not in command


def test_only_the_models_and_backends_that_are_in_doubt_are_timed_again(fake_runs):
    run = fake_runs.add({"tvm": 15}, model="fcos")
    other = fake_runs.add({"tvm": 10, "openvino": 15}, model="yolov7")
    tie = {"rank": 1, "vs_fastest": 0.98, "vs_fastest_low": 0.93, "vs_fastest_high": 1.03}
    run.rows += [replace(row, **tie) if row.backend == "tvm" else row for row in other.rows]
    run.samples.update(other.samples)
    run.manifest.plan.models.extend(other.manifest.plan.models)
    (command,) = advised(run, "torchderby run --suite detection --option openvino.a=1 --option tvm.b=2")
    assert command.startswith("run yolov7 --option tvm.b=2 --backend inductor --backend tvm --resolve ")
    (command,) = advised(run, "torchderby run --suite all.toml")
    assert command.startswith("run --suite all.toml --backend inductor --backend tvm --resolve ")


@pytest.mark.parametrize(
    ("backend", "typed", "wanted"),
    [
        ("tvm", "run --json a.py dir/net.py --budget 5 --quick", "explain dir/net.py --quick --backend tvm"),
        ("mine", "check net.py --backend tvm --backend=x/mine.py", "explain net.py --backend x/mine.py"),
        ("tvm@next", "run net.py --backend tvm --backend tvm@~/next", "explain net.py --backend 'tvm@~/next'"),
        ("tvm", "run --suite all.toml --batch 4,1", "explain --suite all.toml --batch 1 --backend tvm"),
        (
            "tvm:stock",
            "run net.py --option inductor.freezing=false --option tvm.cuda_graph=false",
            "explain net.py --option tvm.cuda_graph=false --backend tvm:stock",
        ),
    ],
)
def test_a_failure_comes_with_explain_for_that_row_alone(fake_runs, backend, typed, wanted):
    explain, in_parts = advised(fake_runs.add({backend: "failed"}), f"torchderby {typed}")
    assert explain == wanted
    assert in_parts.replace(" --budget 5", "") == f"{wanted.replace('explain', 'run')} --partial"


@pytest.mark.parametrize("fields", [{"precision": "int8"}, {"end_to_end": True}, {"program": "onnx-file"}])
def test_partial_is_not_suggested_where_it_would_be_refused(fake_runs, fields):
    run = fake_runs.add({"tvm": "failed"}, rows={"tvm": fields})
    assert "--partial" not in str(next_steps.advice(run, parsed("torchderby run net.py")))


def test_a_dynamic_build_is_explained_with_all_its_shapes(fake_runs):
    row = replace((run := fake_runs.add()).rows[1], dynamic=True)
    assert "--batch 1,4 --dynamic" in next_steps.explain(run, parsed("torchderby run net --batch 1,4 --dynamic"), row)


@pytest.mark.parametrize(
    ("changes", "typed", "wanted"),
    [
        ({}, "run net.py --results old", "save {id} net inductor deploy --results old"),
        ({"identity": {"weights": "synthetic"}}, "run net", "report {id} --figures png"),
        ({"kind": "check"}, "check net.py --backend tvm", "run net.py --backend tvm"),
        ({"plan": {"quick": True}}, "run --quick net.py", "run net.py"),
        ({"kind": "calibrate"}, "calibrate net.py --slowdown 2% --backend tvm", "run net.py"),
    ],
)
def test_a_success_comes_with_the_next_step(fake_runs, changes, typed, wanted):
    run = fake_runs.add(**changes)
    assert advised(run, f"torchderby {typed}") == [wanted.format(id=run.id)]


@pytest.mark.parametrize(
    ("new_version", "now", "suggested"),
    [("2.15.0+cu130", 15, True), ("2.15.0", "wrong", True), ("2.15.0", 10, False), ("2.14.1", 15, False)],
)
def test_compare_suggests_bisect_for_a_regression_with_another_version(fake_runs, command, new_version, now, suggested):
    fake_runs.add(rows={"inductor": {"version": "2.14.1+cu130"}})
    fake_runs.add({"inductor": now}, rows={"inductor": {"version": new_version}})
    out = command("compare", "previous", "latest", status=int(now != 10)).out
    assert ("torchderby bisect net.py --backend inductor --good 2.14.1 --bad 2.15.0\n" in out) == suggested
    assert ("bisect" in out.replace(str(fake_runs.results), "")) == suggested


def test_no_more_timing_is_suggested_than_is_practical(fake_runs):
    unclear = {"verdict": "unclear", "speedup": 1.02, "speedup_low": 0.5, "speedup_high": 2.1}
    run = fake_runs.add({"tvm": 20}, rows={"tvm": unclear})
    calls = run.samples["net/tvm/t2"]
    calls[-1] = calls[-1]._replace(started_ns=90 * 10**9)
    lines = next_steps.advice(run, parsed("torchderby run net.py"))
    assert "More timing is not advised for net on tvm" in lines[0] and "--budget" not in str(lines)


SUITE = """
backends = ["skew.py", "onnxruntime"]
options = { onnxruntime = { enable_mem_pattern = false } }

[[models]]
model = "resnet50"

[[models]]
model = "net.py"
weights = "weights.pt"
batch = [1, 4]
"""


@pytest.mark.parametrize(("backend", "flags"), [("skew", ""), ("onnxruntime", "--batch 1,2")])
def test_a_command_for_a_suites_case_is_accepted(fake_runs, tmp_path, monkeypatch, backend, flags):
    (folder := tmp_path / "our suites").mkdir()
    files = {"ours.toml": SUITE, "net.py": "def build(): ...", "skew.py": "def compile(): ...", "weights.pt": ""}
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    run = fake_runs.add({backend: "wrong"})
    command, _ = advised(run, f"torchderby check --suite 'our suites/ours.toml' {flags}")
    typed = vars(parsers.build()[1]["explain"].parse_intermixed_args(shlex.split(command)[1:]))
    arguments = schema.supplied("explain", {name: typed[name] for name in typed.keys() - {"json", "log"}})
    (config,) = run_options.make(verb="explain", **arguments).configs
    assert (config.model.name, config.model.batch, config.model.weights) == ("net", 1, str(folder / "weights.pt"))
    assert [spec.name for spec in config.backends] == ["eager", backend]


def test_an_option_that_only_another_model_uses_is_left_out(fake_runs):
    run = fake_runs.add({"tvm": "failed"}, identity={"options": {"classes": 3}})
    assert advised(run, "torchderby run net.py fcos --score 0.3 --classes 3") == [
        "explain net.py --classes 3 --backend tvm",
        "run net.py --classes 3 --backend tvm --partial",
    ]


def test_save_is_suggested_into_a_folder_that_is_free(fake_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deploy" / ".saving-0123abcd").mkdir(parents=True)
    assert advised(run := fake_runs.add(), "torchderby run net.py")[0].endswith(" deploy")
    (tmp_path / "deploy" / "run.py").touch()
    assert advised(run, "torchderby run net.py")[0].endswith(" deploy-2")
