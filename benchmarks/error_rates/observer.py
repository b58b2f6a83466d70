"""The harness's own workers and turns against a bare loop in another process, in the same shuffled rounds."""

import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from benchmarks.error_rates.steps import Once
from harness import pipeline
from harness.backends.export import files
from harness.core.protocol import TakeTurn
from harness.core.rows import Sample
from harness.models.restoring import fresh_workload
from harness.results.cache import Cache
from harness.results.stats import intervals, schedule
from harness.runner.host import machine
from harness.runner.host.lock import MachineLock
from harness.runner.options import run_options
from harness.runner.planning import plan
from harness.runner.preparing.outcomes import Verified
from harness.runner.preparing.stages import Stages
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

_BACKENDS = ("eager", "inductor", "onnxruntime", "tvm")
_MODELS = ("resnet50", "proxylessnas")
# A call of this takes microseconds, so the harness's share of it can be seen.
_TINY = "import torch\n\ndef build():\n    return torch.nn.Linear(16, 16).eval(), (torch.randn(1, 16),)\n"
_TRIALS = (4, 12)
_ROUNDS = 20
_HALF_WIDTH = 0.03
_BARE_WARM_S = 0.12  # far longer than the harness's, so that a warm-up which is too short would show


def _trial(verified: Verified, command: list[str], pool: WorkerPool, trial: int, rounds: int) -> list[Sample]:
    turn, samples = schedule.turn_for(verified.verification.call_s), []
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=pool.environment) as bare:

        def bare_turn() -> list[tuple[int, int]]:
            assert bare.stdin and bare.stdout
            bare.send_signal(signal.SIGCONT)
            print(json.dumps([_BARE_WARM_S, turn.calls]), file=bare.stdin, flush=True)
            ticks = json.loads(bare.stdout.readline())
            bare.send_signal(signal.SIGSTOP)
            return [(start, end - start) for start, end in itertools.pairwise(ticks)]

        request = TakeTurn(warm_s=turn.warm_s, calls=turn.calls, cpu=None)
        sides = {"bare": bare_turn, "harness": lambda: verified.process.call(request).calls}
        try:
            assert bare.stdin and bare.stdout
            print(json.dumps([0, 1]), file=bare.stdin, flush=True)  # it loads while the worker does
            verified.process.stop()
            verified.process.start()
            verified.process.load()
            verified.process.warm_up(verified.verification.timing)
            bare.stdout.readline()
            bare.send_signal(signal.SIGSTOP)
            for number, side in ((n, side) for n in range(rounds) for side in random.sample(list(sides), 2)):
                samples += [Sample(side, trial, number, n, *call) for n, call in enumerate(sides[side]())]
        finally:
            bare.kill()
    return samples


def _race(model: str, backend: str, narrow: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, WorkerPool(machine.usable_threads()) as pool:
        folder = Path(name)
        made = run_options.make(verb="run", models=model, backends=backend, results=name, reports=name, device="cpu")
        loaded = plan.load_models(plan.survey_machine(made, pool, Progress()), pool, Progress())
        ((*_, case),) = loaded.cases.values()
        with MachineLock(made.lock, Progress()).timing():
            verified = pipeline.prepare(case, Stages(pool, Cache(made.cache), Progress(), loaded))
            assert isinstance(verified, Verified) and verified.verification.verdict.status == "ok", verified

            workload = fresh_workload(case.job)
            torch.save((workload.module.eval(), *workload.inputs), folder / "model.pt", pickle_module=cloudpickle)
            built, export = verified.artefacts.build, verified.artefacts.export
            onnx = files.path_of("onnx", export.folder) if export else ""
            arguments = backend, made.threads, folder / "model.pt", onnx, built.folder if built else ""
            command = [sys.executable, str(Path(__file__).with_name("bare.py")), *map(str, arguments)]

            samples: list[Sample] = []
            for trial in range(_TRIALS[1]):
                samples += _trial(verified, command, pool, trial, _ROUNDS if narrow else 5)
                ours, bare = ([sample for sample in samples if sample.case == side] for side in ("harness", "bare"))
                ratio = intervals.speedup(ours, bare)
                if ratio and trial + 1 >= _TRIALS[0] and (ratio.half_width <= _HALF_WIDTH or not narrow):
                    break
    assert ratio is not None
    times = {"harness_ms": intervals.percentile_ms(ours, 50), "bare_ms": intervals.percentile_ms(bare, 50)}
    return {"ratio": ratio.ratio, "low": ratio.low, "high": ratio.high, **times}


def measure(folder: Path, once: Once) -> Iterator[str]:
    (tiny := folder / "tiny.py").write_text(_TINY)
    lines = [f"| Backend | {' | '.join(_MODELS)} | Added to a call |"]
    for backend in _BACKENDS:
        found = [once(f"observer-{model}-{backend}", partial(_race, model, backend, True)) for model in _MODELS]
        cells = [f"{one['ratio']:.3f} ({one['low']:.3f} to {one['high']:.3f})" for one in found]
        small = once(f"observer-tiny-{backend}", partial(_race, str(tiny), backend, False))
        lines.append(f"| {backend} | {' | '.join(cells)} | {1e3 * (small['harness_ms'] - small['bare_ms']):.1f} µs |")
    yield from lines
