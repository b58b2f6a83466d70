"""Narrow a failed or wrong row down to a small subgraph of its model, and say whose fault it is."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.causes import failure_match
from harness.core.diagnosis import Part
from harness.core.errors import Failure
from harness.core.protocol import Reply, Request
from harness.core.rows import Row
from harness.explain import search
from harness.explain.search import Parts
from harness.runner.planning.cases import Case
from harness.runner.preparing.backend_process import Artefacts, folder_of
from harness.runner.processes.workers import Worker, WorkerPool
from harness.subgraphs import protocol
from harness.subgraphs.protocol import Form, Until
from harness.verify.tensors import CEILING

_MOST_BUILDS = 60  # a fault that takes very many operators together is left at the size reached by then
_LEAST_TIMEOUT_S = 1200.0  # for our own steps: a short --timeout is meant for compilers
_SIGNIFICANT = 1 / 30  # of the row's error; what is far smaller in a subgraph is rounding, and not that fault


@dataclass(frozen=True)
class Fault:
    """A case whose row is failed, and then has a `failure`, or is wrong."""

    case: Case
    row: Row
    artefacts: Artefacts
    failure: Failure | None
    wrong_input: int | None  # as in `Verdict`


@dataclass(frozen=True)
class Subgraph:
    """A part of the model, written to `folder`, that shows the fault: by a `failure`, or else by a wrong answer."""

    form: Form
    until: Until
    folder: Path
    parts: list[Part]
    failure: Failure | None


class FaultReducer:
    """One worker extracts subgraphs, and another tries the backend on them until that crashes or hangs.

    `tell` hears of each build.
    """

    def __init__(self, fault: Fault, pool: WorkerPool, timeout_s: float, tell: Callable[[str], None]) -> None:
        self.fault, self.timeout_s, self._pool, self._tell = fault, timeout_s, pool, tell
        self._case = fault.case
        self._scratch = Path(tempfile.mkdtemp(dir=pool.scratch))
        self._extractor = pool.start(self._scratch / "extractor.log", "extractor", self._case.model.interpreter())
        self._runner: Worker | None = None
        self._written = 0
        self.builds = 0
        self.blame = "exporter" if fault.row.stage == "export" else "backend"
        self.smallest: Subgraph | None = None
        self.general = False  # an unrelated operator fails in the same way, so no layer is at fault

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in filter(None, (self._extractor, self._runner)):
            worker.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def call_extractor(self, request: Request[Reply]) -> Reply:
        return self._extractor.call(request, max(self.timeout_s, _LEAST_TIMEOUT_S))

    def call_runner(self, request: Request[Reply], timeout_s: float) -> Reply:
        if self._runner is None or not self._runner.alive:
            interpreter = self._case.interpreter(building=True)
            self._runner = self._pool.start(self._scratch / "runner.log", "subgraph-runner", interpreter)
        return self._runner.call(request, timeout_s)

    def _attempt(self, folder: Path, until: Until) -> tuple[Failure | None, str | None]:
        """How the backend fails on this subgraph, and how its answer is wrong."""
        self.builds += 1
        request = protocol.TrySubgraph(job=self._case.job, backend=self._case.source, folder=folder, until=until)
        try:
            attempt = self.call_runner(request, self.timeout_s)
        except Failure as failure:
            return failure, None
        return attempt.error.at("run") if attempt.error else None, attempt.mismatch

    def _write(self, form: Form, parts: Parts) -> tuple[Path, list[Part] | None]:
        self._written += 1
        folder = self._scratch / f"subgraph-{self._written}"
        folder.mkdir()
        return folder, self.call_extractor(protocol.WriteSubgraph(form=form, parts=parts, folder=folder)).parts

    def _is_the_fault(self, failure: Failure | None, mismatch: str | None) -> bool:
        if self.fault.failure is None:
            return bool(mismatch)
        return failure is not None and failure_match.same(self.fault.failure, failure)

    def _try(self, form: Form, until: Until, parts: Parts) -> Subgraph | None:
        """None unless these parts show the fault."""
        folder, written = self._write(form, parts)
        if written is not None and self.builds < _MOST_BUILDS:
            kind = "module" if form in ("children", "module") else "operator"
            self._tell(f"build {self.builds + 1}, of {len(written)} {kind}{'s' if len(written) > 1 else ''}")
            failure, mismatch = self._attempt(folder, until)
            if self._is_the_fault(failure, mismatch):
                return Subgraph(form, until, folder, written, failure)
        shutil.rmtree(folder)
        return None

    def _test_for(self, form: Form, until: Until) -> tuple[search.Fails, dict[Parts, Subgraph | None]]:
        """A test for the search, and what it has tried."""
        tried: dict[Parts, Subgraph | None] = {}

        def fails(parts: Parts) -> bool:
            if parts not in tried:
                tried[parts] = self._try(form, until, parts)
            return tried[parts] is not None

        return fails, tried

    def _shrink(self, form: Form, until: Until, count: int) -> Parts | None:
        fails, tried = self._test_for(form, until)
        search.smallest(count, fails)
        parts = min((parts for parts, subgraph in tried.items() if subgraph), key=len, default=None)
        if parts:
            self.smallest = tried[parts]
        return parts

    def _search_modules(self, until: Until) -> None:
        """Down to the innermost module that fails alone, and then among that one's operators."""
        while True:
            fails, tried = self._test_for("children", until)
            child = search.one_of(self.call_extractor(protocol.OpenChildren()).count, fails)
            if child is None:
                break
            self.smallest = tried[child,]
            self.call_extractor(protocol.Descend(child))
        # With several shapes, only a module's own code shows what it makes of them.
        folder, written = self._write("module", ())
        if written and not self._case.model.spec.dynamic:
            self._shrink("graph", until, self.call_extractor(protocol.OpenGraph(folder)).count)
        self.smallest = self.smallest or self._try("module", until, ())

    def _search_file(self, export: Path, independent: bool) -> None:
        opened = self.call_extractor(protocol.OpenFile(export=export, independent=independent))
        if self.fault.failure or opened.sound is not False or independent:
            parts = self._shrink("file", "run", opened.nodes)
            self.blame = "exporter" if parts and opened.stuck in parts else "backend"
            return
        self.blame = "exporter"
        self._search_modules("evaluated")
        if self.smallest and self._attempt(self.smallest.folder, "evaluated independently") == (None, None):
            self.smallest = None  # the file is right after all, and a kernel of ONNX Runtime's is not
            self._search_file(export, independent=True)

    def locate(self) -> None:
        """Sets `smallest`, `blame` and `general`."""
        case, row, artefacts = self._case, self.fault.row, self.fault.artefacts
        least = max(row.error_budget or 0.0, min(_SIGNIFICANT * (row.error or 1.0), CEILING))
        self.call_extractor(
            protocol.OpenModel(
                job=case.job,
                reference=folder_of(artefacts.reference),
                wrong_input=self.fault.wrong_input,
                budget=None if self.fault.failure else least,
            )
        )
        if artefacts.export and case.info.reads == "onnx":
            # What brought ONNX Runtime down would do the same to our evaluation.
            fatal = row.symptom in ("crash", "timeout") and case.backend.variant.startswith("onnxruntime")
            self._search_file(artefacts.export.folder, independent=fatal)
        else:
            self._search_modules("exported" if row.stage == "export" else "run")
        if self.smallest:
            has_relu = any("relu" in part.detail.lower() for part in self.smallest.parts)
            self.general = self._try("tanh" if has_relu else "relu", self.smallest.until, ()) is not None
