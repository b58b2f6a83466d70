"""Run the whole pipeline in this process, with scripted workers and a fake clock that only they advance."""

import itertools
import json
import os
import random
from dataclasses import dataclass, field, replace
from functools import singledispatchmethod
from types import SimpleNamespace

import pytest

from harness import pipeline
from harness.core import protocol, recipes, records
from harness.core.errors import Failure
from harness.core.manifest import TorchInfo
from harness.core.scope import InputRange, Scope
from harness.core.tuning import LayerHarm
from harness.core.verdict import Verdict
from harness.runner import progress
from harness.runner.host import conditions, machine
from harness.runner.options import run_options
from harness.runner.preparing import stages
from harness.runner.processes.workers import WorkerPool
from harness.runner.timing import control_process, timing_loop

COST = protocol.Cost(seconds=2.0, peak_mb=500.0, idle_mb=200.0)


class Clock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@dataclass
class Script:
    """How a backend behaves. Each iterable gives one value after another, and `raises` is by the request's class."""

    ms: object = 10  # the time of a call in each turn
    compiles: object = ()  # the number of compilations in each series of rounds
    verdicts: object = ()  # the verdicts to give first; after them the verdict is "ok"
    rechecks: object = ()
    raises: dict = field(default_factory=dict)
    info: dict = field(default_factory=dict)
    recipes: tuple = ()  # the recipes that come before the plain recipe
    by_recipe: dict = field(default_factory=dict)  # the script that a recipe has instead, by its name
    device_ms: float = 9.0
    first_call_s: float = 0.1
    work: tuple = ()  # how much longer than `ms` a call takes on each of the user's examples
    remembers: bool = False

    def __post_init__(self):
        self.ms = itertools.repeat(self.ms) if isinstance(self.ms, int | float) else iter(self.ms)
        self.compiles, self.verdicts, self.rechecks = iter(self.compiles), iter(self.verdicts), iter(self.rechecks)


def verdict(status):
    return Verdict(status=status, reason=None if status == "ok" else "It differs.", error=1e-7, error_budget=1e-6)


def through_json(value):
    return records.parse(type(value), json.loads(records.dumps(value)))


class FakeWorker:
    tree_peak_mb = 0.0
    pid = os.getpid()

    def __init__(self, machine, log):
        self.machine, self.log, self.alive, self.backend = machine, log, True, None
        self.recipe = self.own_script = None
        machine.clock.sleep(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.alive = False

    def pause(self):
        pass

    def held_mb(self):
        return 0.0

    def pids(self):
        return [self.pid]

    @property
    def script(self):
        script = self.own_script or self.machine.scripts.get(self.backend) or Script()
        return script.by_recipe.get(self.recipe, script)

    def call(self, request, timeout_s):
        assert self.alive
        request, named = through_json(request), getattr(request, "backend", self.backend)
        self.backend = getattr(named, "name", named)
        if job := getattr(request, "job", None):
            self.recipe = recipes.name_of(job.settings.recipe)
            if self.machine.in_int8 and job.settings.precision == "int8":
                self.own_script = Script(**self.machine.in_int8(job.settings.mix))
        self.machine.requests.append((self.backend, request))
        if error := (self.script.raises | self.machine.raises).get(type(request)):
            self.close()
            raise error
        reply = self.answer(request)
        assert type(reply) is protocol.reply_type(type(request))
        return through_json(reply)

    @singledispatchmethod
    def answer(self, request):
        raise NotImplementedError(request)

    @answer.register
    def _(self, request: protocol.DescribeEnvironment):
        gpu = "Abacus" if self.machine.gpu else None
        torch = TorchInfo(gpu=gpu, gpu_mb=80_000, cuda="13", commit="abc")
        return protocol.Environment(torch=torch, gpu_uuid="a" if gpu else None, packages=self.machine.packages)

    @answer.register
    def _(self, request: protocol.DescribeBackend):
        reads = "onnx" if self.backend in ("onnxruntime", "openvino", "tvm") else "module"
        listed = protocol.RecipeList(precision="fp32", chained=False, recipes=[*self.script.recipes, ()])
        info = protocol.BackendInfo(version="1", reads=reads, builds=reads == "onnx", recipes=[listed])
        return replace(info, **self.script.info)

    @answer.register
    def _(self, request: protocol.LoadModel):
        batch = request.job.spec.batch or 1
        request.job.snapshot_file.write_text("weights")
        return protocol.ModelInfo(
            program=request.job.program,
            data_shapes=self.machine.data_shapes,
            scope=Scope(inputs=[InputRange("x", "float32", [batch, 3, 8, 8], [batch, 3, 8, 8])]),
            **{"shapes": ((batch, 3, 8, 8),), "batch": batch, "size": "8x8", "precision": "fp32", "cannot_run": None},
            **{"peak_mb": 300, "libraries": []},
            **{"takes_images": True, "takes_integers": False},
            **{"cache_digest": f"c{batch}", "digest": "d", "inputs": [], "inputs_digest": "i", "data_digest": None},
            **{name: [] for name in ("options", "notes", "remarks", "warnings", "code_files", "read_files")},
        )

    @answer.register
    def _(self, request: protocol.BuildReference | protocol.Export | protocol.Build):
        (request.folder / "content").write_text("made")
        if isinstance(request, protocol.Export) and self.machine.export_report and not request.plain:
            (request.folder / recipes.EXPORT_REPORT).write_text(records.dumps(self.machine.export_report))
        return COST

    @answer.register
    def _(self, request: protocol.MeasureLayers):
        harms = {"first": 0.9, "second": 0.06, "third": 0.04}
        return protocol.LayerHarms(
            [LayerHarm(module=name, harm=harm, overflows=False, ms=1) for name, harm in harms.items()]
        )

    @answer.register
    def _(self, request: protocol.LoadBackend):
        return protocol.LoadCost(seconds=0.5, idle_mb=200.0)

    @answer.register
    def _(self, request: protocol.Verify):
        return protocol.Verification(
            verdict=verdict(next(self.script.verdicts, "ok")),
            **{"inputs_compared": 8, "graph_breaks": None, "recompilations": None, "cuda_graph": None},
            **{
                "timing": protocol.TimingSetup(),
                "mix": [1] * len(self.script.work),
                "remembers": self.script.remembers,
                "comparable_calls": 4,
                "build_shape_s": 0,
                "first_call_s": self.script.first_call_s,
                "call_s": 0.01,
                "compile_s": 0.25,
                "peak_mb": 300,
            },
        )

    @answer.register
    def _(self, request: protocol.WarmUp):
        return protocol.Done()

    compared = 0

    def timed_call(self, ms):
        started, duration = self.machine.clock.now, ms * self.machine.noise.gauss(1, 0.005) / 1e3
        self.machine.clock.sleep(duration)
        return int(1e9 * started), int(1e9 * duration)

    @answer.register
    def _(self, request: protocol.TakeTurn):
        ms = next(self.script.ms)
        self.compared += len(request.compared)
        work = [self.script.work[batch] for batch in request.batches] or [1] * request.calls
        return protocol.TimedTurn(calls=[self.timed_call(ms * factor) for factor in work], cpu=None)

    @answer.register
    def _(self, request: protocol.TakeControlTurn):
        return protocol.ControlTurn(calls=[{"matrix": self.timed_call(4)} for _ in range(request.calls)], cpu=None)

    @answer.register
    def _(self, request: protocol.CountCompilations):
        return protocol.Count(next(self.script.compiles, 0))

    @answer.register
    def _(self, request: protocol.TimeOnGpu):
        return protocol.GpuTimes(device_ns=[int(1e6 * self.script.device_ms)], host_ns=[30_000_000])

    @answer.register
    def _(self, request: protocol.Recheck):
        status = next(self.script.rechecks, "ok")
        return protocol.Rechecked(None if status == "ok" else verdict(status), self.compared)


class FakeMachine:
    """`loads` are the cores that other programs take in each span of time that is watched."""

    def __init__(self, folder):
        self.folder, self.clock, self.noise = folder, Clock(), random.Random(0)
        self.scripts, self.raises, self.requests, self.workers = {}, {}, [], []
        self.gpu, self.packages, self.loads = False, {"torch": "2.0"}, iter(())
        self.export_report, self.data_shapes = None, ()
        self.in_int8 = None  # a function from a mix to the fields of its `Script`

    def script(self, backend, *arguments, by_recipe=None, **behaviour):
        others = {name: Script(**fields) for name, fields in (by_recipe or {}).items()}
        self.scripts[backend] = Script(*arguments, by_recipe=others, **behaviour)

    def start(self, log, role="backend", interpreter=None):
        self.workers.append(FakeWorker(self, log))
        return self.workers[-1]

    def counters(self):
        while True:
            yield conditions.Counters()
            yield conditions.Counters(wall_s=10, others_s=10 * next(self.loads, 0))

    def run(self, *backends, verb="run", resumed=None, watcher=None, **flags):
        """Return the stored run, with its rows by label and its warnings as one text."""
        places = {name: self.folder / name for name in ("results", "reports", "cache")}
        options = run_options.make(verb=verb, backends=backends, threads=2, **places | {"models": "resnet50"} | flags)
        self.requests.clear()
        run = pipeline.execute(options, watcher or progress.Progress(), None, resumed)
        rows = {row.label: row for row in run.rows}
        return SimpleNamespace(run=run, rows=rows, warnings=" ".join(run.manifest.warnings))

    def sent(self, *kinds):
        return [(backend, request) for backend, request in self.requests if isinstance(request, kinds)]

    @staticmethod
    def failure(stage, symptom="error"):
        return Failure(stage, symptom, "It fell over.")


@pytest.fixture
def fake(tmp_path, monkeypatch):
    return scripted(tmp_path, monkeypatch)


def scripted(folder, monkeypatch):
    fake = FakeMachine(folder)
    counters = fake.counters()
    monkeypatch.setattr(WorkerPool, "start", lambda _, *arguments, **more: fake.start(*arguments, **more))
    monkeypatch.setattr(WorkerPool, "preload", lambda *_, **__: None)
    monkeypatch.setattr(conditions, "_read", lambda _: next(counters))
    monkeypatch.setattr(machine, "usable_cpus", lambda: [0, 1])
    monkeypatch.setattr(machine, "usable_threads", lambda: 2)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("secrets.randbits", lambda _: 0)
    for module in (conditions, control_process, stages, timing_loop):
        monkeypatch.setattr(module, "time", fake.clock)
    return fake
