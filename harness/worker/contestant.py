"""A loaded backend: verified, then timed, then checked once more."""

import math
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.core import trees
from harness.core.backend import Backend
from harness.core.errors import Stage
from harness.core.rows import BOX_FAULTS
from harness.sources import fingerprint
from harness.verify import judge
from harness.verify.tensors import Array
from harness.worker import arrays, memory
from harness.worker.job import Job
from harness.worker.reference import Reference
from harness.worker.stopwatch import Stopwatch

# A runtime may switch to other code once it has been called often enough, so the inputs are gone through again.
_REPEATS = 128
_REPEATS_S = 0.5


class _Call(NamedTuple):
    occasion: str
    input: int
    outputs: dict[str, Array]


def _identical(first: dict[str, Array], second: dict[str, Array]) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[path], second[path]) for path in first)


class Contestant:
    def __init__(
        self,
        job: Job,
        backend: Backend,
        source: Any,
        artefact: Path,
        reference: Path,
        enter: Callable[[Stage], None],
        slowdown: float = 0.0,
    ) -> None:
        self._job, self._enter = job, enter
        self._reference = Reference.read(reference)
        self._flat = backend.reads != "module"
        if self._flat:
            device = job.settings.device
            arguments: Any = tuple(tensor.to(device).contiguous() for tensor in self._reference.inputs(0)), {}
        else:
            arguments = trees.map_tensors(torch.clone, (source.inputs, dict(source.kwargs)))
        watched = self._reference.stateful and not self._flat
        state = watched and fingerprint.of_values(source.module)
        started = time.perf_counter()
        self._runnable = backend.load(source, job.settings, artefact)
        self.load_s = time.perf_counter() - started
        self._out_of_step = watched and state != fingerprint.of_values(source.module)
        self.stopwatch = Stopwatch(self._runnable, arguments, slowdown)
        self._compilations = 0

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

    def _compare(self, call: _Call) -> judge.Finding:
        return judge.worst(self._reference.answer(call.input), self._reference.budgets[call.input], call.outputs)

    def _repeat(self, calls: list[_Call]) -> list[_Call]:
        """Each input twice running, again and again, until a call is wrong."""
        deadline = time.monotonic() + _REPEATS_S
        for number in range(_REPEATS):
            first = calls[number // 2 % len(calls)]
            if number % 2:
                self.stopwatch.call()
            else:
                self._run(first.input)
            occasion = f"{first.occasion}, when it was run again as call {len(calls) + number + 1}"
            call = _Call(occasion, first.input, self._outputs(first.input))
            if not _identical(call.outputs, first.outputs) and self._compare(call).wrong:
                return [call]
            if time.monotonic() > deadline:
                break
        return []

    def _judge(self, calls: list[_Call], findings: list[judge.Finding]) -> dict[str, Any]:
        """The row's status, and with it the `notes` and the `boxes` to draw."""
        pairs = list(zip(findings, calls, strict=True))
        finding, call = next((pair for pair in pairs if pair[0].wrong), max(pairs, key=lambda pair: pair[0].closeness))
        status, reason = "unverified", self._reference.doubt
        unshown = Counter(path for one in findings for path in one.unshown)
        if finding.wrong and self._out_of_step:
            reason = "Compiling ran the model, which keeps state, so its calls are out of step with the reference."
        elif finding.wrong:
            status, reason = "wrong", finding.reason(call.occasion)
        elif not reason and (path := next((path for path in unshown if len(calls) - unshown[path] < 2), None)):
            reason = f"{path} hinges on ties or cut-offs, and differs in a way that none of those tried explains."
        elif not reason:
            status = "ok"
        row: dict[str, Any] = {"status": status, "stage": None if status == "ok" else "verify", "reason": reason}
        figures = {"error": finding.error, "error_budget": finding.budget}
        row |= {name: value if math.isfinite(value) else None for name, value in figures.items()}
        excused = sum(one.excused for one in findings)
        notes = [f"{excused} values that hinge on a tie or a cut-off differ, and were excused."] if excused else []
        return {"row": row, "notes": notes, "boxes": None}

    def _compare_boxes(self, calls: list[_Call], verdict: dict[str, Any]) -> None:
        budgets = [budget for limits in self._reference.budgets for budget in limits.values()]
        if not self._job.detector_file.exists() or self._out_of_step or math.inf in budgets:
            return
        from harness.worker import detections  # SciPy is slow to import, and only detectors need it

        found = detections.compare(self._job, self._reference, [(call.input, call.outputs) for call in calls])
        row = verdict["row"]
        row |= {"boxes_compared": found.compared, "postprocess_ms": found.postprocess_ms}
        row |= {f"boxes_{kind}": found.counts[kind] for kind in BOX_FAULTS}
        if found.drawn:
            dense = row["reason"] if row["status"] == "wrong" else ""
            row |= {"status": "wrong", "stage": "verify", "reason": f"{dense} {found.sentence()}".strip()}
            verdict["boxes"] = detections.evidence(self._reference, *found.drawn)
        elif not found.compared and row["status"] != "wrong":
            verdict["notes"].append("Nothing was detected, so no boxes were compared; the dense outputs decided.")
        if found.excused:
            verdict["notes"].append(f"{found.excused} boxes that hinge on a cut-off differ, and were excused.")

    def _mark(self, wrong: bool) -> dict[str, Any]:
        """The row's figures against the user's labels."""
        from harness.worker import marking

        def answer(tensors: list[torch.Tensor]) -> dict[str, Array]:
            self._enter("run")
            self.stopwatch.feed(tensors)
            self.stopwatch.call()
            return self._outputs(0)

        try:
            return marking.mark(self._job, answer)
        except Exception:
            if wrong:  # its outputs may not even fit the post-processing
                return {}
            raise

    def verify(self) -> dict[str, Any]:
        calls, calls_s, used = [], [], {}
        for index, occasion in enumerate(self._reference.occasions):
            calls_s.append(self._run(index))
            calls.append(_Call(occasion, index, self._outputs(index)))
            if index < 2:  # later, the outputs that are kept here would count
                on_gpu = self._job.settings.device == "cuda"
                used = {"peak_mb": memory.peak_mb(), "gpu_mb": memory.gpu_mb() if on_gpu else None}
        late = [] if self._reference.stateful else self._repeat(calls)
        self._require_settings()

        self._enter("verify")
        verdict = self._judge([*calls, *late], [self._compare(call) for call in (*calls, *late)])
        self._compare_boxes([*calls, *late], verdict)
        verdict["row"] |= {"inputs_compared": len(calls), "graph_breaks": self._runnable.graph_breaks()}
        verdict["notes"] = [*filter(None, [self._runnable.note()]), *self._reference.notes, *verdict["notes"]]
        if self._job.spec.labels:
            verdict["row"] |= self._mark(wrong=verdict["row"]["status"] == "wrong")
        self._bind_for_timing()
        return verdict | {"first_call_s": calls_s[0], "call_s": min(calls_s[1:] or calls_s), **used}

    def _bind_for_timing(self) -> None:
        self.stopwatch.feed(self._reference.inputs(0))
        self._compilations = self._runnable.compilations()

    def warm_up(self) -> None:
        self._run(0)
        self._bind_for_timing()

    def recheck(self) -> dict[str, Any]:
        """The last timed call, then another input, since an answer that has gone stale fits the first."""
        self._require_settings()
        found: dict[str, Any] = {"recompiled": self._runnable.compilations() - self._compilations, "wrong": None}
        if self._reference.stateful:
            return found
        calls = [_Call("At the end of timing", 0, self._outputs(0))]
        # A slow model makes fewer calls in timing than it passed in verification.
        if 1 < len(self._reference.occasions) < self.stopwatch.timed_calls:
            self._run(1)
            calls.append(_Call(f"{self._reference.occasions[1]}, after timing", 1, self._outputs(1)))
        findings = [self._compare(call) for call in calls]
        if any(finding.wrong for finding in findings):
            found["wrong"] = self._judge(calls, findings)
            self._compare_boxes(calls, found["wrong"])
        return found
