"""The worker in which a case's backend is loaded. It is replaced for each trial of timing."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.core import records
from harness.core.errors import Failure
from harness.core.protocol import LoadBackend, LoadCost, Reply, Request, WarmUp
from harness.core.recipes import EXPORT_REPORT, ExportReport
from harness.results.cache import Artefact
from harness.runner.planning.cases import Case
from harness.runner.processes.workers import Worker, WorkerPool


@dataclass
class Artefacts:
    """What a case has been given so far. Each is None if its backend needs none."""

    reference: Artefact | None = None
    export: Artefact | None = None
    build: Artefact | None = None
    export_report: ExportReport | None = None  # None also for an ONNX file of the user's, which no exporter wrote

    def add_export(self, export: Artefact | None) -> None:
        self.export = export
        if export and (file := export.folder / EXPORT_REPORT).exists():
            self.export_report = records.parse(ExportReport, json.loads(file.read_bytes()))


def folder_of(artefact: Artefact | None) -> Path | None:
    return artefact.folder if artefact else None


class BackendProcess:
    """It runs only while it is answering a request. `discard_build` removes its build from the cache."""

    def __init__(
        self, case: Case, artefacts: Artefacts, pool: WorkerPool, timeout_s: float, discard_build: Callable[[], None]
    ) -> None:
        self._case, self._artefacts, self._pool = case, artefacts, pool
        self._timeout_s, self._discard_build = timeout_s, discard_build
        self._worker: Worker | None = None

    @property
    def worker(self) -> Worker | None:
        """None unless one is alive."""
        return self._worker if self._worker and self._worker.alive else None

    def start(self) -> Worker:
        self.stop()
        self._worker = self._pool.start(self._case.log, interpreter=self._case.interpreter())
        return self._worker

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def call(self, request: Request[Reply]) -> Reply:
        assert self._worker is not None
        reply = self._worker.call(request, self._timeout_s)
        self._worker.pause()
        return reply

    def load(self) -> LoadCost:
        case, artefacts = self._case, self._artefacts
        assert artefacts.reference is not None
        request = LoadBackend(
            job=case.job,
            backend=case.source,
            reference=artefacts.reference.folder,
            export=folder_of(artefacts.export),
            build=folder_of(artefacts.build),
            file_fit=case.model.info.file_fits.get(case.backend.file or ""),
        )
        try:
            return self.call(request)
        except Failure:
            if artefacts.build:  # it may be damaged, and a failure must not come out of the cache again
                self._discard_build()
            raise

    def warm_up(self, deferred: bool) -> None:
        """Make a worker that has just loaded ready for timing."""
        self.call(WarmUp(deferred))
