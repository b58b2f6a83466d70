"""A loaded backend: verified, then timed, then checked once more."""

import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core import trees
from harness.core.backend import Backend
from harness.core.errors import Stage
from harness.verify import judge
from harness.verify.tensors import Array, nearest_allowed
from harness.worker import arrays, memory
from harness.worker.job import Job
from harness.worker.reference import Reference
from harness.worker.stopwatch import Stopwatch


class Contestant:
    def __init__(
        self, job: Job, backend: Backend, source: Any, artefact: Path, reference: Path, enter: Callable[[Stage], None]
    ) -> None:
        self._job, self._enter = job, enter
        self._reference = Reference.read(reference)
        self._flat = backend.reads != "module"
        if self._flat:
            device = job.settings.device
            arguments: Any = tuple(tensor.to(device).contiguous() for tensor in self._reference.inputs(0)), {}
        else:
            arguments = trees.map_tensors(torch.clone, (source.inputs, dict(source.kwargs)))
        started = time.perf_counter()
        self._runnable = backend.load(source, job.settings, artefact)
        self.load_s = time.perf_counter() - started
        self.stopwatch = Stopwatch(self._runnable, arguments)

    def _outputs(self, index: int) -> dict[str, Array]:
        """The last call's outputs under the reference's paths. A flat list of the right length is taken in order."""
        got, paths = arrays.to_arrays(self._runnable.outputs()), self._reference.paths[index]
        listed = list(got) == [f"output[{position}]" for position in range(len(paths))]
        if listed and (self._flat or set(got) != set(paths)):
            return dict(zip(paths, got.values(), strict=True))
        return got

    def _require_settings(self) -> None:
        for name, actual in self._runnable.effective().items():
            if actual != (wanted := getattr(self._job.settings, name)):
                raise RuntimeError(f"the runtime reads back {name} = {actual}, but {wanted} was asked for")

    def _run(self, index: int) -> float:
        self._enter("run")
        self.stopwatch.feed(self._reference.inputs(index))
        return self.stopwatch.call()[1] / 1e9

    def _compare(self, index: int, got: dict[str, Array]) -> judge.Finding:
        return judge.worst(self._reference.answer(index), self._reference.budgets, got)

    def _status(self, finding: judge.Finding, occasion: str) -> dict[str, Any]:
        reference = self._reference
        status, reason = "unverified" if reference.doubt else "ok", reference.doubt
        if finding.wrong and reference.binding:
            status, reason = "wrong", finding.reason(occasion)
        figures = {"error": finding.error, "error_budget": finding.budget}
        figures_known = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        return {"status": status, "stage": None if status == "ok" else "verify", "reason": reason, **figures_known}

    def verify(self) -> dict[str, Any]:
        """Every input in turn, then the first again, which stays bound for timing."""
        order = [*range(len(self._reference.occasions)), 0]
        calls_s, outputs = [], []
        for index in order:
            calls_s.append(self._run(index))
            outputs.append(self._outputs(index))
        self._require_settings()
        used = {"peak_mb": memory.peak_mb(), "gpu_mb": memory.gpu_mb() if self._job.settings.device == "cuda" else None}

        self._enter("verify")
        findings = [self._compare(index, got) for index, got in zip(order, outputs, strict=True)]
        occasions = [*self._reference.occasions, f"{self._reference.occasions[0]}, when it was run again"]
        finding, occasion = max(zip(findings, occasions, strict=True), key=lambda pair: pair[0].closeness)
        fields = self._status(finding, occasion)
        notes = [*filter(None, [self._runnable.note()]), *self._reference.notes]
        if self._job.layout_file.exists() and self._reference.binding:
            self._compare_boxes(outputs[:-1], fields, notes)
        return {"row": fields, "notes": notes, "first_call_s": calls_s[0], "call_s": min(calls_s[1:]), **used}

    def _compare_boxes(self, outputs: list[dict[str, Array]], fields: dict[str, Any], notes: list[str]) -> None:
        from harness.verify import boxes  # SciPy is slow to import, and only detectors need it

        postprocess = self._job.fresh_workload().postprocess
        assert postprocess is not None
        layout = torch.load(self._job.layout_file, weights_only=False)
        total, durations = boxes.Tally(), []

        def detect(values: dict[str, Array]) -> list[dict[str, Array]]:
            output = arrays.into_layout(layout, values)
            started = time.perf_counter()
            found = arrays.to_detections(postprocess(output))
            durations.append(time.perf_counter() - started)
            return found

        for index, got in enumerate(outputs):
            answer, budgets = self._reference.answer(index), self._reference.budgets
            wanted = {path: expected.values for path, expected in answer.items()}
            if not math.isfinite(self._compare(index, got).error):
                return  # the row is wrong already, and these values may not even fit the post-processing
            allowed = {path: nearest_allowed(answer[path], got[path], budgets[path]) for path in answer}
            for picture in zip(detect(wanted), detect(got), detect(allowed), strict=True):
                total += boxes.tally(*picture)

        fields |= {
            "boxes_compared": total.matched + total.missing,
            "postprocess_ms": 1e3 * statistics.median(durations),
        }
        if total.missing or total.extra:
            told = f"{total.missing} boxes are missing and {total.extra} extra."
            fields |= {"status": "wrong", "stage": "verify", "reason": f"{fields['reason'] or ''} {told}".strip()}
        elif not total.matched:
            notes.append("Nothing was detected, so no boxes were compared; the dense outputs decided.")
        if total.excused:
            notes.append(f"{total.excused} boxes that hinge on a cut-off differ, and were excused.")

    def warm_up(self) -> None:
        self._run(0)

    def recheck(self) -> dict[str, Any] | None:
        """What becomes of the row if the last timed call went wrong."""
        self._require_settings()
        fields = self._status(self._compare(0, self._outputs(0)), "At the end of timing")
        return fields if fields["status"] == "wrong" else None
