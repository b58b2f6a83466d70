"""One field of the schema gives the flag, the keyword, the suite file's key, resume and the reference page."""

import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import fields, replace

import pytest

import harness
from harness import launch
from harness.core.model_spec import ModelSpec
from harness.core.paths import ROOT
from harness.runner.options import run_options, schema
from harness.runner.storing import resume

NEW_FIELDS = {
    "class RunFields:\n": (
        '    warm_up_s: float = option("to warm up", values.seconds, name="warm_up", accepts=float, default=2)\n'
    ),
    "class ConfigFields:\n": '    notes: str | None = option("a file of notes", values.existing, has_paths=True)\n',
}
# Prints the options that each way of asking gives. Nothing is run.
ASKS = """
import inspect, json, pathlib, sys
import harness
from harness import launch
from harness.cli.main import main
from harness.runner.storing import resume

class Started(BaseException):
    pass

def start(self, progress, command):
    raise Started(self.options, command)

def started(ask):
    try:
        ask()
    except Started as stop:
        return stop.args

launch.Launch.start = start
run, outcomes = sys.argv[1], {}
asks = {
    "default": lambda: main(["run"]),
    "flag": lambda: main(["run", "--warm-up=3", "--notes", "notes.txt"]),
    "keyword": lambda: harness.run(warm_up=4, notes="notes.txt"),
    "suite": lambda: harness.run(suite="own/suite.toml", warm_up=5, results=pathlib.Path(run).parent),
    "resume": lambda: main(["run", "--resume", run]),
}
for name, ask in asks.items():
    options, outcomes[f"{name}'s command"] = started(ask)
    outcomes[name] = options.warm_up_s, options.configs[0].notes
    if name == "suite":
        pathlib.Path(run, "resume.json").write_text(resume._resume_file(options, {}))
outcomes["changed"] = main(["run", "--resume", run, "--warm-up=6"])
outcomes["signature"] = str(inspect.signature(harness.run))
print(json.dumps(outcomes))
"""


def test_one_new_field_reaches_flag_keyword_suite_file_and_resume(fake_runs, tmp_path):
    home = tmp_path / "checkout"
    shutil.copytree(ROOT / "harness", home / "harness")
    source = home / "harness/runner/options/schema.py"
    for line, field in NEW_FIELDS.items():
        source.write_text(source.read_text().replace(line, line + field))
    (home / "own").mkdir()
    (home / "own/suite.toml").write_text('[[models]]\nmodel = "fcos"\nnotes = "../notes.txt"')
    (notes := home / "notes.txt").touch()
    folder = fake_runs.add(finished=False).folder

    done = subprocess.run([sys.executable, "-c", ASKS, folder], cwd=home, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert [outcomes[way] for way in ("default", "flag", "keyword")] == [[2, None], [3, str(notes)], [4, str(notes)]]
    assert outcomes["suite"] == [5, str(home / "own/../notes.txt")]
    assert outcomes["resume"] == [5, str(notes)]
    assert str(tmp_path) not in (folder / "resume.json").read_text()
    assert outcomes["changed"] == 2
    assert "--warm-up is not what it was started with" in done.stderr
    assert outcomes["keyword's command"] == ["torchderby", "run", "--notes", "notes.txt", "--warm-up", "4"]
    assert "warm_up: float = 2" in outcomes["signature"]


def test_each_option_is_declared_where_it_can_take_effect():
    assert {option.attribute for option in schema.LOADER.values()} <= {field.name for field in fields(ModelSpec)}
    assert {name for name, option in schema.OPTIONS.items() if option.may_change_on_resume} <= schema.RUN_WIDE.keys()
    assert {name for name, option in schema.OPTIONS.items() if option.axis} <= schema.PER_MODEL.keys()


def test_help_shows_the_keywords():
    parameters = inspect.signature(harness.run).parameters
    assert list(parameters)[:2] == ["models", "inputs"]
    assert parameters.keys() == {"models", *schema.taken_by("run")}
    assert (parameters["timeout"].default, parameters["cache"].default) == (1200, None)
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    explicit, implicit = run_options.make(verb="run", **defaults), run_options.make(verb="run")
    assert replace(explicit, user_arguments={}) == replace(implicit, user_arguments={})
    assert "other stage takes longer than this (default: 1200)" in harness.run.__doc__


@pytest.mark.parametrize(("keyword", "said"), [("backend", "did you mean 'backends'"), ("slowdown", "'slowdown'")])
def test_an_unknown_keyword_is_named(keyword, said):
    with pytest.raises(TypeError, match=said):
        harness.run("resnet50", **{keyword: None})


def test_keywords_are_recorded_as_the_command_that_does_the_same():
    keywords = {"models": ["fcos", "a.py"], "batch": [1, 6], "quick": True, "dynamic": False, "timeout": 1200.0}
    keywords |= {"backends": ("tvm", "eager"), "options": {"tvm": {"trials": 8}}}
    assert " ".join(schema.as_arguments(schema.supplied("run", keywords)).words("run")) == (
        "torchderby run fcos a.py --backend tvm --backend eager --option tvm.trials=8 --batch 1,6 --quick"
    )


def test_the_environment_overrides_a_default_and_a_flag_overrides_both(monkeypatch):
    monkeypatch.setenv("TORCHDERBY_CACHE_LIMIT", "3GB")
    assert run_options.make(verb="run").cache_limit_mb == 3000
    assert run_options.make(verb="run", cache_limit="1GB").cache_limit_mb == 1000
    monkeypatch.setenv("TORCHDERBY_CACHE_LIMIT", "much")
    with pytest.raises(harness.BadInput, match=r"\$TORCHDERBY_CACHE_LIMIT 'much'"):
        run_options.make(verb="run")


def test_a_resumed_run_has_the_same_options_but_for_those_that_may_change(fake_runs, sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    folder = fake_runs.add(finished=False).folder
    arguments = {"models": ["yolov7", "tiny.py"], "size": "64x96,32x32", "options": ["tvm.trials=8"], "score": 0.5}
    first = run_options.make(verb="run", results=folder.parent, timeout=7, resolve="2%", cache="kept", **arguments)
    (folder / resume.NAME).write_text(resume._resume_file(first, {}))
    monkeypatch.chdir(folder)

    def resumed(**more):
        return replace(launch.prepare("run", {"resume": folder, **more}).options, user_arguments=first.user_arguments)

    assert resumed() == resumed(**arguments) == first
    assert resumed(timeout=1200, memory_limit="1GB") == replace(first, timeout_s=1200, memory_limit_mb=1000)
    with pytest.raises(harness.BadInput, match="--resolve is not what it was started with"):
        resumed(resolve="3%")
