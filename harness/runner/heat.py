"""One model's heat: its snapshot, and the cached steps that lead from there to each backend's artefact."""

import math
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.core import digest
from harness.core.backend import Form, Settings
from harness.core.errors import BadInput, Failure, Stage
from harness.core.rows import Row
from harness.runner.plan import Entrant, Plan
from harness.runner.rivals import BackendSpec
from harness.runner.survey import BackendFacts, Survey
from harness.runner.workers import Crew, Worker
from harness.store.cache import Cache, Entry

# A short --timeout is meant for compilers, and should not cut off loading the model or working out its reference.
_LEAST_PATIENCE_S = 60.0
INPUTS = 8
_LARGE_EXAMPLE = 1_000_000  # values; such a model is slow in float64, and gets half as many inputs
_HARNESS = Path(__file__).parents[1]
# Our own code that decides what a cache entry holds.
_MAKERS = ("core", "data", "export", "handover", "sources", "verify", "worker")


class Heat:
    """Making one runs the model on its example, and raises `BadInput` if it cannot."""

    def __init__(self, plan: Plan, entrant: Entrant, crew: Crew, survey: Survey, platform: dict[str, Any]) -> None:
        self.plan, self.entrant, self.crew, self.survey = plan, entrant, crew, survey
        self.title, self.spec = entrant.title, entrant.model
        self.backends = [one for one in entrant.backends if one.by_name or self._can_feed(one)]
        self.baseline_metric: float | None = None
        self.cache = Cache(plan.cache)
        self._machine: str = platform["machine"]["name"]
        self._folder = Path(tempfile.mkdtemp(dir=crew.scratch))
        self._failures: dict[str, Failure] = {}  # for this run only: an export fails once for all that read it
        self._settings = Settings(device=survey.device, threads=entrant.threads, precision=plan.precision)
        usable = not survey.backends[entrant.backends[0].name].unavailable
        taken = self._take_in(self._settings if usable else replace(self._settings, device="cpu"))
        self._settings = replace(self._settings, shapes=(taken["shapes"],))
        self.call_s: float = taken["call_s"]
        large = sum(map(math.prod, taken["shapes"])) > _LARGE_EXAMPLE
        self.inputs = plan.inputs or (INPUTS // 2 if large else INPUTS)
        self.intake = taken
        ours = digest.of_sources(_HARNESS / room for room in _MAKERS)
        self._digest = digest.of(taken["digest"], asdict(self._settings), platform, ours)

    def _can_feed(self, backend: BackendSpec) -> bool:
        return self.spec.kind != "onnx" or self.survey.backends[backend.name].reads == "onnx"

    def facts(self, backend: BackendSpec) -> BackendFacts:
        facts = self.survey.backends[backend.name]
        if facts.unavailable or self._can_feed(backend):
            return facts
        return BackendFacts("It needs a PyTorch model, and cannot read an ONNX file.")

    def worker(self, log: Path, *role: str, python: str | None = None) -> Worker:
        return Worker(self.crew, log, *role, threads=self.entrant.threads, python=python)

    def _take_in(self, settings: Settings) -> dict[str, Any]:
        patience = max(self.plan.timeout_s, _LEAST_PATIENCE_S)
        try:
            with self.worker(self.log("intake")) as worker:
                return worker.ask("take_in", "load", patience, job=self.job(settings))
        except Failure as failure:
            name = self.spec.name if self.spec.kind == "live" else self.spec.file or self.spec.name
            raise BadInput(f"cannot use {name}: {failure.reason}") from failure

    def job(self, settings: Settings | None = None) -> dict[str, Any]:
        return {"spec": asdict(self.spec), "settings": asdict(settings or self._settings), "folder": str(self._folder)}

    def log(self, step: str) -> Path:
        return self._folder / f"{digest.of(step)[:10]}.log"

    def row(self, backend: str, **fields: Any) -> Row:
        settings = self._settings
        batch, size = self.intake["batch"], self.intake["size"]
        axes = (self.spec.name, backend, settings.device, settings.precision, f"b{batch}" if batch else None, size)
        return Row(
            case="/".join([*filter(None, axes), f"t{settings.threads}"]),
            model=self.spec.name,
            heat=self.entrant.heat,
            backend=backend,
            device=settings.device,
            precision=settings.precision,
            batch=batch,
            size=size,
            threads=settings.threads,
            machine=self._machine,
            tolerance=self.entrant.tolerance,
            **fields,
        )

    def key(self, step: str, *parts: Any) -> str:
        return f"{step}-{digest.of(self._digest, *parts)}"

    def reference_key(self) -> str:
        return self.key("reference", self.inputs, self.entrant.tolerance, self.intake["album"])

    def build_key(self, backend: BackendSpec) -> str:
        facts = self.survey.backends[backend.name]
        return self.key("build", backend.recipe, facts.version, facts.digest)

    def _cached(
        self,
        key: str,
        action: str,
        stage: Stage,
        timeout_s: float,
        log: Path,
        python: str | None = None,
        **arguments: Any,
    ) -> Entry:
        def make(folder: Path) -> dict[str, Any]:
            with self.worker(log, python=python) as worker:
                cost = worker.ask(
                    action, stage, timeout_s, measure=True, job=self.job(), folder=str(folder), **arguments
                )
                return {
                    "seconds": cost["seconds"],
                    "memory_mb": max(cost["peak_mb"], worker.tree_peak_mb) - cost["idle_mb"],
                }

        if key in self._failures:
            raise self._failures[key]
        try:
            return self.cache.fetch(key, make)
        except Failure as failure:
            self._failures[key] = failure
            raise

    def reference(self) -> Entry:
        patience = max(self.plan.timeout_s, _LEAST_PATIENCE_S)
        asked: dict[str, Any] = {"inputs": self.inputs, "tolerance": self.entrant.tolerance}
        return self._cached(self.reference_key(), "reference", "verify", patience, self.log("reference"), **asked)

    def export(self, form: Form) -> Entry:
        return self._cached(self.key(form), "export", "export", self.plan.timeout_s, self.log(form), form=form)

    def build(self, backend: BackendSpec, export: Entry | None, log: Path) -> Entry:
        asked: dict[str, Any] = {"name": backend.recipe, "export": export and str(export.folder)}
        key = self.build_key(backend)
        return self._cached(key, "build", "compile", self.plan.timeout_s, log, backend.python, **asked)
