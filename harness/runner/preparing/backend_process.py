"""Manage the worker in which a case's backend is loaded. The worker is replaced for each trial of timing."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.core import records
from harness.core.errors import Failure
from harness.core.protocol import LoadBackend, LoadCost, Reply, Request, TimingSetup, WarmUp
from harness.core.recipes import EXPORT_REPORT, ExportReport
from harness.results.cache import Artefact
from harness.runner.planning.cases import Case
from harness.runner.processes.workers import Worker, WorkerPool


@dataclass
class Artefacts:
    """The cache entries that have been made for a case so far. A field stays None if the backend does not need it."""

    reference: Artefact | None = None
    export: Artefact | None = None
    build: Artefact | None = None
    export_report: ExportReport | None = None  # None also for an ONNX file of the user's, which no exporter wrote

    def add_export(self, export: Artefact | None) -> None:
        """Record the export, and read the report that the exporter left in its folder."""
        self.export = export
        if export and (file := export.folder / EXPORT_REPORT).exists():
            self.export_report = records.parse(ExportReport, json.loads(file.read_bytes()))


def folder_of(artefact: Artefact | None) -> Path | None:
    return artefact.folder if artefact else None


class BackendProcess:
    """Starts, calls and stops a case's worker. The worker is paused between requests, so that it uses no CPU.

    `discard_build` removes the case's build from the cache.
    """

    def __init__(
        self, case: Case, artefacts: Artefacts, pool: WorkerPool, timeout_s: float, discard_build: Callable[[], None]
    ) -> None:
        self._case = case
        self._artefacts = artefacts
        self._pool = pool
        self._timeout_s = timeout_s
        self._discard_build = discard_build
        self._worker: Worker | None = None

    @property
    def worker(self) -> Worker | None:
        """Return the worker if it is alive, and otherwise None."""
        return self._worker if self._worker and self._worker.alive else None

    def start(self) -> Worker:
        """Start a new worker in place of the current worker, if any."""
        self.stop()
        self._worker = self._pool.start(self._case.log, interpreter=self._case.interpreter())
        return self._worker

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def call(self, request: Request[Reply]) -> Reply:
        """Send a request to the worker, pause the worker once it has answered, and return the reply."""
        assert self._worker is not None
        reply = self._worker.call(request, self._timeout_s)
        self._worker.pause()
        return reply

    def load(self) -> LoadCost:
        """Have the worker load the backend with the case's artefacts, and return what loading cost."""
        case = self._case
        artefacts = self._artefacts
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
            if artefacts.build:  # The build may be damaged, so a later run must not get it from the cache.
                self._discard_build()
            raise

    def warm_up(self, timing: TimingSetup) -> None:
        """Prepare a newly loaded worker for timing."""
        self.call(WarmUp(timing))
