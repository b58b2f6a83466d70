"""Find a small subgraph that shows the fault of a failed or wrong row, and blame the backend or the exporter."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.causes import failure_match
from harness.core.diagnosis import Part
from harness.core.errors import Failure
from harness.core.protocol import LocateFault, Reply, Request
from harness.core.rows import Row
from harness.explain import search
from harness.explain.search import PartIndices
from harness.runner.planning.cases import Case
from harness.runner.preparing.backend_process import Artefacts, folder_of
from harness.runner.processes.workers import Worker, WorkerPool
from harness.subgraphs import protocol
from harness.subgraphs.protocol import Form, Until
from harness.verify.tensors import CEILING

_MAX_BUILDS = 60  # After this many builds, the search stops and keeps the smallest subgraph that it has found.
_MIN_EXTRACTOR_TIMEOUT_S = 1200.0  # A short --timeout is meant for compilers, and must not interrupt the extractor.
# A subgraph's error counts as rounding, and not as the fault, if it is below this fraction of the row's error.
_SIGNIFICANT_FRACTION = 1 / 30


@dataclass(frozen=True)
class Fault:
    """A case that failed or gave a wrong answer."""

    case: Case
    row: Row
    artefacts: Artefacts
    failure: Failure | None  # None for a wrong answer
    # As in `Verdict`, the index of the input that got the wrong answer, and its reference if that is not the model's.
    wrong_input: int | None = None
    wrong_reference: Path | None = None
    wrong_tensor: str | None = None


@dataclass(frozen=True)
class Subgraph:
    """A part of the model that shows the fault, with its files in `folder`. `failure` is None for a wrong answer."""

    form: Form  # what it is made of, such as nodes of the ONNX file or modules; `subgraphs/protocol.py` lists them
    until: Until  # the last step that it is taken through: exporting, evaluating the export, or running the backend
    folder: Path
    parts: list[Part]  # a description of each of its operators or modules
    failure: Failure | None


class FaultReducer:
    """Searches for the smallest subgraph that shows a fault.

    The search uses two workers. The extractor writes subgraphs, and the runner tries the backend on them. The runner is
    replaced whenever it crashes or hangs. `report_step` is called with a progress message for each candidate subgraph.
    """

    def __init__(self, fault: Fault, pool: WorkerPool, timeout_s: float, report_step: Callable[[str], None]) -> None:
        self.fault = fault
        self.timeout_s = timeout_s
        self._pool = pool
        self._report_step = report_step
        self._case = fault.case
        self._scratch = Path(tempfile.mkdtemp(dir=pool.scratch))
        self._extractor = pool.start(self._scratch / "extractor.log", "extractor", self._case.model.interpreter())
        self._runner: Worker | None = None
        self._subgraph_count = 0
        self.builds = 0
        self.blame = "exporter" if fault.row.stage == "export" else "backend"
        self.smallest: Subgraph | None = None
        self.general = False  # True if an unrelated operator shows the same fault, so that no layer is to blame

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in filter(None, (self._extractor, self._runner)):
            worker.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def call_extractor(self, request: Request[Reply]) -> Reply:
        return self._extractor.call(request, max(self.timeout_s, _MIN_EXTRACTOR_TIMEOUT_S))

    def call_runner(self, request: Request[Reply], timeout_s: float) -> Reply:
        """Send a request to the runner and return its reply. Start a new runner first if none is alive."""
        if self._runner is None or not self._runner.alive:
            interpreter = self._case.interpreter(building=True)
            self._runner = self._pool.start(self._scratch / "runner.log", "subgraph-runner", interpreter)
        return self._runner.call(request, timeout_s)

    def _attempt(self, folder: Path, until: Until) -> tuple[Failure | None, str | None]:
        """Try a subgraph. Return its failure and a description of its wrong answer, either of which may be None."""
        self.builds += 1
        request = protocol.TrySubgraph(job=self._case.job, backend=self._case.source, folder=folder, until=until)
        try:
            attempt = self.call_runner(request, self.timeout_s)
        except Failure as failure:
            return failure, None
        return attempt.error.at("run") if attempt.error else None, attempt.mismatch

    def _write(self, form: Form, parts: PartIndices) -> tuple[Path, list[Part] | None]:
        """Write a subgraph to a new folder. Return the folder, and the subgraph's parts or None if writing failed."""
        self._subgraph_count += 1
        folder = self._scratch / f"subgraph-{self._subgraph_count}"
        folder.mkdir()
        return folder, self.call_extractor(protocol.WriteSubgraph(form=form, parts=parts, folder=folder)).parts

    def _is_the_fault(self, failure: Failure | None, mismatch: str | None) -> bool:
        """Return whether a subgraph went wrong in the same way as the whole model."""
        if self.fault.failure is None:
            return bool(mismatch)
        return failure is not None and failure_match.same(self.fault.failure, failure)

    def _try(self, form: Form, until: Until, parts: PartIndices) -> Subgraph | None:
        """Write and try a subgraph of these parts. Return the subgraph if it shows the fault, and otherwise None."""
        folder, written = self._write(form, parts)
        if written is not None and self.builds < _MAX_BUILDS:
            noun = "module" if form in ("children", "module") else "operator"
            self._report_step(f"build {self.builds + 1}, of {len(written)} {noun}{'s' if len(written) > 1 else ''}")
            failure, mismatch = self._attempt(folder, until)
            if self._is_the_fault(failure, mismatch):
                return Subgraph(form, until, folder, written, failure)
        shutil.rmtree(folder)
        return None

    def _test_for(self, form: Form, until: Until) -> tuple[search.Fails, dict[PartIndices, Subgraph | None]]:
        """Return a predicate that says whether some parts show the fault, and the dict that caches its subgraphs."""
        tried: dict[PartIndices, Subgraph | None] = {}

        def fails(parts: PartIndices) -> bool:
            if parts not in tried:
                tried[parts] = self._try(form, until, parts)
            return tried[parts] is not None

        return fails, tried

    def _shrink(self, form: Form, until: Until, count: int) -> PartIndices | None:
        """Return the fewest of `count` parts that show the fault, and keep their subgraph as `smallest`.

        Return None, and leave `smallest` as it is, if no subgraph shows the fault.
        """
        fails, tried = self._test_for(form, until)
        search.smallest(count, fails)
        parts = min((parts for parts, subgraph in tried.items() if subgraph), key=len, default=None)
        if parts:
            self.smallest = tried[parts]
        return parts

    def _search_modules(self, until: Until) -> None:
        """Descend to the innermost module that shows the fault by itself, and then search that module's operators."""
        while True:
            fails, tried = self._test_for("children", until)
            child = search.one_of(self.call_extractor(protocol.OpenChildren()).count, fails)
            if child is None:
                break
            self.smallest = tried[child,]
            self.call_extractor(protocol.Descend(child))
        # An exported graph is fixed to one shape, so a dynamic build is searched no further than the module.
        folder, written = self._write("module", ())
        if written and not self._case.model.spec.dynamic:
            self._shrink("graph", until, self.call_extractor(protocol.OpenGraph(folder)).count)
        self.smallest = self.smallest or self._try("module", until, ())

    def _search_file(self, export: Path, independent: bool) -> None:
        """Search for the fault of a backend that reads ONNX, and blame either the backend or the exporter.

        The file's nodes are searched, unless the file itself gives a wrong answer. In that case the exporter is
        suspected, and the model's modules are searched. With `independent`, ONNX's own evaluator takes the place of
        ONNX Runtime, and the nodes are always searched.
        """
        opened = self.call_extractor(protocol.OpenFile(export=export, independent=independent))
        # `is_correct` is None if the file could not be judged, and `failed_part` is the node where evaluation failed.
        if self.fault.failure or opened.is_correct is not False or independent:
            parts = self._shrink("file", "run", opened.nodes)
            self.blame = "exporter" if parts and opened.failed_part in parts else "backend"
            return
        self.blame = "exporter"
        self._search_modules("evaluated")
        if self.smallest and self._attempt(self.smallest.folder, "evaluated independently") == (None, None):
            # The file is correct after all. It looked wrong because a kernel of ONNX Runtime is faulty.
            self.smallest = None
            self._search_file(export, independent=True)

    @property
    def _min_error_budget(self) -> float:
        """Return the row's error budget, or a fraction of the row's error up to the fp32 ceiling if that is more.

        An error that could not be measured, as for a wrong shape, counts as 1.
        """
        row = self.fault.row
        return max(row.error_budget or 0.0, min(_SIGNIFICANT_FRACTION * (row.error or 1.0), CEILING))

    def locate_by_kind(self) -> list[str]:
        """Leave the search to the model's kind, and return the packages that its reproduction needs."""
        case = self._case
        (folder := self._scratch / "reproduction").mkdir()
        request = LocateFault(
            job=case.job,
            backend=case.source,
            variables=case.info.reproduction.variables if case.info.reproduction else {},
            wrong_tensor=self.fault.wrong_tensor,
            min_error_budget=self._min_error_budget,
            folder=folder,
        )
        with self._pool.start(self._scratch / "search.log", interpreter=case.interpreter(building=True)) as worker:
            located = worker.call(request, max(self.timeout_s, _MIN_EXTRACTOR_TIMEOUT_S))
        self.builds = located.builds
        self.smallest = Subgraph("module", "run", folder, [located.part], None) if located.part else None
        return located.packages

    def open_model(self) -> None:
        """Have the extractor load the model. This must come before any other request to it."""
        case = self._case
        artefacts = self.fault.artefacts
        self.call_extractor(
            protocol.OpenModel(
                job=case.job,
                reference=self.fault.wrong_reference or folder_of(artefacts.reference),
                wrong_input=self.fault.wrong_input,
                min_error_budget=None if self.fault.failure else self._min_error_budget,
            )
        )

    def locate(self) -> None:
        """Run the search, and leave its results in the attributes `smallest`, `blame` and `general`."""
        case = self._case
        row = self.fault.row
        artefacts = self.fault.artefacts
        if artefacts.export and case.info.reads == "onnx":
            # A file that made ONNX Runtime crash or hang would do the same to the extractor, so avoid ONNX Runtime.
            kills_onnxruntime = row.symptom in ("crash", "timeout") and case.backend.variant.startswith("onnxruntime")
            self._search_file(artefacts.export.folder, independent=kills_onnxruntime)
        else:
            self._search_modules("exported" if row.stage == "export" else "run")
        if self.smallest:
            # As a control, try an operator that is not in the subgraph.
            has_relu = any("relu" in part.detail.lower() for part in self.smallest.parts)
            self.general = self._try("tanh" if has_relu else "relu", self.smallest.until, ()) is not None
