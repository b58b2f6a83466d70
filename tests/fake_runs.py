import math
import random
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

from harness.core.manifest import FORMAT_VERSION
from harness.core.rows import Row, Sample, by_case
from harness.core.scope import Scope
from harness.results import migrations, old_wording, runs
from harness.runner.timing import ranking
from harness.runner.timing.pairs import Pairs

MACHINE = {
    "name": "here",
    "cpu": "Abacus",
    "vector_extensions": ["avx2"],
    "cpus": 2,
    "gpu": None,
    "architecture": "x86_64",
    "cpu_features": "f",
    "memory_gb": 16.0,
    "system": "Linux",
    "python": "3.11.7",
}


def manifest_of(model, backends, day=0, identity=None, **changes):
    """Of a finished run. `changes` replace keys of run.json; one that is a dict is merged into what is there."""
    started = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
    planned = {"name": model, "file": f"{model}.py", "summary": None, "weights": "own"}
    planned |= {"digest": "d", "inputs": ["float32[1, 3, 8, 8]"], "inputs_digest": "i"} | (identity or {})
    stored = {
        "format_version": FORMAT_VERSION,
        "id": f"{started:%Y%m%dT%H%M%SZ}-abcdef",
        "started": started.isoformat(),
        "finished": True,
        "kind": "run",
        "command": ["torchderby", "run", f"{model}.py"],
        "seed": 0,
        "warnings": [],
        "warning_notes": [],
        "plan": {
            "models": [planned],
            "backends": [{"name": name, "version": None} for name in backends],
            "device": "cpu",
            "precision": "fp32",
            "yardstick": 1,
            "threads": 2,
            "timeout_s": 1200.0,
            "quick": False,
            "budget_s": 90.0,
        },
        "machine": MACHINE,
        "packages": {"torch": "2.14.1", "numpy": "2.4.0"},
        "torch": {"commit": "a" * 40},
    }
    for key, value in changes.items():
        stored[key] = stored.get(key, {}) | value if isinstance(value, dict) else value
    if stored["command"]:
        stored.setdefault("arguments", asdict(old_wording.arguments(stored["command"])))
    stored["warning_notes"] = stored["warning_notes"] or [{"text": text} for text in stored["warnings"]]
    return migrations.to_manifest(stored)


class FakeRuns:
    """Simulated runs, one a day, whose true times are known. Speed varies between rounds and between processes."""

    def __init__(self, folder):
        self.results, self.reports, self.runs = folder / "results", folder / "reports", []
        self._random = random.Random(0)

    def _samples(self, model, times, pace, trials, scatter):
        gauss, samples = self._random.gauss, []
        for process in range(trials):
            state, offsets = gauss(0, 0.08), {case: gauss(0, scatter) for case in times}
            for number in range(10 * process, 10 * process + 10):
                now = pace * math.exp(state + gauss(0, 0.04))
                for case, ms in times.items():
                    duration = int(1e6 * ms * now * math.exp(offsets[case] + gauss(0, 0.02)))
                    samples.append(Sample(f"{model}/{case}", process, number, 0, 0, duration))
        return samples

    def add(self, times=None, pace=1.0, model="net", yardstick=True, trials=8, rows=None, scatter=0.008, **changes):
        """`times` holds each backend's milliseconds or status; `rows` change its row.

        `scatter` is that of each backend's time between processes. `changes` go to `manifest_of`.
        """
        times = {"eager": 20, "inductor": 10} | (times or {})
        manifest = manifest_of(model, times, len(self.runs), **changes)
        threads = manifest.plan.threads
        timed = {f"{name}/t{threads}": ms for name, ms in times.items() if not isinstance(ms, str)}
        samples = self._samples(model, timed | {"matrix": 4, "python": 3}, pace, trials, scatter)
        axes = {"device": "cpu", "precision": "fp32", "batch": 1, "size": "8x8", "machine": manifest.machine.name}
        costs = {"build_memory_mb": 300.0, "run_memory_mb": 100.0, "error": 1e-7, "error_budget": 4e-6}
        costs["scope"] = Scope(inputs=[])
        made = [
            Row(case=f"{model}/{name}/t{threads}", model=model, backend=name, threads=threads, status="ok", **axes)
            for name in times
        ]
        pairs = Pairs(calls := by_case(samples), work=dict.fromkeys(calls))
        scores = ranking.score([row for row in made if row.case[len(model) + 1 :] in timed], made[0], pairs, True, ())
        run = runs.Run(self.results / manifest.id, manifest)
        run.save_manifest()
        for row in made:
            fields = {"status": times[row.backend], "stage": "compile", "symptom": "error", "reason": "It fell over."}
            fields["public_reason"] = "It raised Error."
            if row.case in scores:
                fields = vars(scores[row.case]) | costs | {"build_s": 0.1 if row.backend == "eager" else 30.1}
            run.put(replace(row, **fields | (rows or {}).get(row.backend, {})))
        ours = [one for one in samples if one.case not in scores] if yardstick else []
        run.put_samples([one for one in samples if one.case in scores], ours)
        self.runs.append(run)
        return run

    def add_disturbed(self, times=None, **changes):
        """Add a run whose timing other programs disturbed."""
        withheld = dict.fromkeys(("rank", "speedup", "speedup_low", "speedup_high")) | {"verdict": "unclear"}
        return self.add(times, rows=dict.fromkeys(["eager", "inductor", *(times or ())], withheld), **changes)


def along_the_batch(fake_runs):
    """A sweep, in memory only. Inductor is wrong at its middle batch."""
    run = fake_runs.add(model="swept")
    rows = [
        replace(
            row,
            case=f"{row.case}/b{batch}",
            batch=batch,
            latency_ms=row.latency_ms * batch**0.5,
            p90_ms=row.p90_ms * batch**0.5,
            examples_per_s=row.examples_per_s * batch**0.5,
        )
        for row in run.rows
        for batch in (12, 1, 6)
    ]
    run.rows = [replace(row, status="wrong") if (row.backend, row.batch) == ("inductor", 6) else row for row in rows]
    return run
