"""Load a backend in a worker, verify its outputs, time it, and check its outputs again after timing."""

import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from harness.backends.eager import ChannelsLast, Eager, EagerChannelsLast
from harness.backends.script import Script
from harness.core.backend import Backend, OnGpu, Profiled, ProfileStep
from harness.core.clock import Clock
from harness.core.errors import Stage
from harness.core.notes import Note
from harness.core.protocol import FileFit, Interval, Rechecked, TakeTurn, TimingSetup, Verification
from harness.core.tensors import shapes, trees
from harness.models import fingerprint
from harness.models.inputs import wrapper_path
from harness.models.outputs import only_counted
from harness.programs.program import Program
from harness.verify import arrays, judge
from harness.verify.comparators import BY_TASK, Call, Outputs
from harness.verify.large_arrays import kept
from harness.verify.reference.reference_calls import Tensors
from harness.verify.reference.stored import Reference
from harness.worker import deferred_work, file_outputs
from harness.worker.further_checks import FurtherChecks, with_fault, with_paths
from harness.worker.stopwatch import Stopwatch, peak_mb
from harness.worker.timed_calls import TimedCalls

# A runtime may switch to other code once it has been called often enough, so verification repeats its inputs for up to
# this many calls or this many seconds.
_REPEATS = 128
_REPEATS_S = 0.5


def _for_outputs_of(fit: FileFit | None, reference: Reference) -> Reference:
    """Return the reference without the outputs that the user's own ONNX file lacks."""
    if fit is None or not fit.missing_outputs:
        return reference
    return replace(reference, places=fit.output_positions)


class LoadedBackend:
    """A backend that has been loaded with a model, and can be verified and timed.

    `source` is the workload or the export that the backend reads. `artefact` is the folder of its build. If that is
    None, the backend compiles as it loads or in its first call. `reference` is the folder of the right answers, and
    `enter` tells the parent that a stage has begun.
    """

    def __init__(
        self,
        program: Program,
        backend: Backend,
        source: Any,
        artefact: Path | None,
        reference: Path,
        enter: Callable[[Stage], None],
        file_fit: FileFit | None = None,
    ) -> None:
        self._program = program
        job = self._job = program.job
        self._enter = enter
        self._file_fit = file_fit
        self._all_outputs = program.outputs()
        self._prebuilt = artefact is not None
        self._reference = _for_outputs_of(file_fit, Reference.read(reference))
        self._comparator = program.comparator(self._reference)
        self._comparator.runs_eager = type(backend) in (Eager, EagerChannelsLast)
        wrapped = program.wrap(backend, job)
        self._flat = wrapped.reads != "module"  # An exported graph takes a flat list of tensors.
        self._for_onnx = wrapped.reads == "onnx"
        # Our own backends always wait for their runtime, so only a third party's is suspected of deferring its work.
        self._third_party = isinstance(backend, Script) or not type(backend).__module__.startswith("harness.backends.")
        if self._flat:
            device = job.settings.device
            arguments: Any = tuple(tensor.to(device).contiguous() for tensor in self._reference.inputs(0)), {}
        else:
            arguments = trees.map_tensors(torch.clone, (source.inputs, dict(source.kwargs)))
        self._build_arguments = self._arguments_at_build_shape(arguments)
        if self._build_arguments and not self._flat:
            source = replace(source, inputs=self._build_arguments[0], kwargs=self._build_arguments[1])
        watches_state = self._reference.stateful and not self._flat
        state_digest = fingerprint.of_values(source.module) if watches_state else None
        is_eager = type(wrapped) is Eager and job == job.in_fp32()
        folder = artefact or Path(tempfile.mkdtemp())
        started = Clock.seconds()
        self._runnable = program.runnable = wrapped.load(source, job.settings, folder)
        self.load_s = Clock.seconds() - started
        self._comparator.state_advanced = watches_state and state_digest != fingerprint.of_values(source.module)
        if watches_state and isinstance(self._runnable, ChannelsLast):
            self._runnable.reload_module = lambda: program.workload().module
        self._stopwatch = Stopwatch(self._runnable, arguments, self._for_onnx, job.settings.shapes)
        self._on_gpu = self._runnable if job.settings.device == "cuda" and isinstance(self._runnable, OnGpu) else None
        self._further = FurtherChecks.class_for(self._reference)(
            program, self._reference, self._run_further, self._flat, is_eager
        )
        self._timed = TimedCalls(self._stopwatch, self._reference, self._further.inputs, self._read_timed_outputs)
        self._deferred = False
        self._compilations = 0
        self._read_s = math.inf  # the shortest time that reading the outputs has taken

    def _arguments_at_build_shape(self, arguments: Any) -> Any:
        """Return the arguments tiled to the shapes that the build was made for, or None if they have those shapes."""
        tensors = trees.tensors(arguments)
        served = self._job.settings.shapes
        if len(served) < 2 or served[0] == tuple(tensor.shape for tensor in tensors):
            return None
        return trees.with_tensors(
            arguments, [shapes.tiled(*pair).clone() for pair in zip(tensors, served[0], strict=True)]
        )

    def _run_at_build_shape(self, calls: int) -> list[float]:
        """Make calls at the shapes that the build was made for, and return the seconds that each took.

        These calls come first, so that a backend that specialises on its first shape gives wrong answers at this job's
        shape. There are no such calls if the shapes are the same, or if the model keeps state between calls.
        """
        if not self._build_arguments or self._reference.stateful:
            return []
        self._enter("run")
        stopwatch = Stopwatch(self._runnable, self._build_arguments, for_onnx=self._for_onnx)
        stopwatch.feed(trees.tensors(self._build_arguments))
        return [stopwatch.call()[1] / 1e9 for _ in range(calls)]

    def _read_outputs(self) -> Outputs:
        """Return a copy of the last call's outputs, by the paths that the backend gives them."""
        started = Clock.seconds()
        outputs = arrays.to_arrays(self._runnable.outputs())
        self._read_s = min(self._read_s, Clock.seconds() - started)
        return outputs if self._flat else only_counted(outputs, self._all_outputs)

    def _read_timed_outputs(self) -> Outputs:
        if not self._deferred and self._has_lazy_outputs():
            raise RuntimeError("in a timed call it returned outputs of another class, which may defer its work")
        return self._read_outputs()

    def _outputs(self, index: int) -> Outputs:
        """Return the last call's outputs, keyed by the paths that the reference has for input `index`."""
        return with_paths(self._read_outputs(), self._comparator.paths(index), self._flat)

    def _require_settings(self) -> None:
        """Raise an error if the runtime reports a setting, such as its threads, that differs from the job's."""
        for name, actual in self._runnable.effective().items():
            if actual != (requested := getattr(self._job.settings, name)):
                raise RuntimeError(f"the runtime reads back {name} = {actual}, but {requested} was asked for")

    def _run(self, tensors: Tensors) -> float:
        """Make one call, and return the seconds that it took."""
        self._enter("run")
        self._stopwatch.feed(tensors)
        return self._stopwatch.call()[1] / 1e9

    def _run_on(self, tensors: list[torch.Tensor]) -> Outputs:
        self._run(tensors)
        return self._outputs(0)

    def _run_further(self, tensors: Tensors) -> Outputs:
        self._run(tensors)
        return self._read_outputs()

    def _repeat(self, calls: list[Call]) -> list[Call]:
        """Cycle through the inputs, calling each twice in a row. Return the first wrong call in a list, or else []."""
        deadline = Clock.seconds() + _REPEATS_S
        for number in range(_REPEATS):
            first = calls[number // 2 % len(calls)]
            if number % 2:
                self._stopwatch.call()
            else:
                self._run(self._reference.inputs(first.input))
            description = first.description + f", when it was run again as call {len(calls) + number + 1}"
            call = Call(description, first.input, self._outputs(first.input))
            if not judge.identical(call.outputs, first.outputs) and self._comparator.compare(call).wrong:
                return [call]
            if Clock.seconds() > deadline:
                break
        return []

    def _call(self, description: Note, index: int) -> tuple[Call, float]:
        """Run the reference's input `index`, and return the call with its outputs and the seconds that it took."""
        seconds = self._run(self._reference.inputs(index))
        call = Call(description, index, kept(self._outputs(index)))
        self._comparator.remember(call)
        return call, seconds

    def verify(self, conditions: Sequence[str] = ()) -> Verification:
        """Run and judge the reference's inputs and the further inputs, and then prepare for timing.

        `conditions` are what the export requires of the inputs' shapes.
        """
        build_shape_s = self._run_at_build_shape(1 if self._prebuilt else 2)
        calls = []
        calls_s = []
        memory_mb = 0.0
        for index, description in enumerate(self._reference.descriptions):
            call, seconds = self._call(description, index)
            calls.append(call)
            calls_s.append(seconds)
            if index < 2:  # After more calls, the outputs that are kept here could raise the peak.
                memory_mb = peak_mb()
        wrong_repeats = [] if self._reference.stateful else self._repeat(calls)
        self._require_settings()
        cuda_graph = self._on_gpu.replays_graph() if self._on_gpu else None
        has_dataset = self._job.program.has_dataset
        call_s = (statistics.median if has_dataset else min)(calls_s[1:] or calls_s)
        deferred = self._defers(call_s, calls[-1].outputs)
        # The further inputs have shapes of our own choice, so what they compile is not counted.
        graph_breaks, recompilations = self._runnable.graph_breaks(), self._runnable.recompilations()

        self._enter("verify")
        verdict = self._comparator.conclude([*calls, *wrong_repeats], self._run_on)
        if verdict.status != "wrong":
            verdict = with_fault(verdict, self._further.on_generated(calls, conditions))
        verdict = self._further.on_examples(verdict)
        self._require_settings()
        self._further.release()
        verdict = file_outputs.qualified(verdict, self._file_fit, self._all_outputs)
        verdict.notes = [*self._backend_notes(), *self._reference.notes, *verdict.notes]
        if deferred:
            verdict.notes.append(Note(deferred_work.NOTE))
            call_s += self._read_s
        timing = TimingSetup(deferred=deferred, widening=self._further.screen.widening)
        self._prepare_timing(timing)
        remembers = self._third_party and has_dataset and verdict.status != "wrong" and self._timed.remembers()
        further = self._further.inputs
        first_s = build_shape_s or calls_s
        return Verification(
            verdict=verdict,
            inputs_compared=len(calls),
            sizes_compared=self._further.sizes_compared,
            graph_breaks=graph_breaks,
            recompilations=recompilations,
            cuda_graph=cuda_graph,
            timing=timing,
            mix=[len(further.entry(number).names) for number in further.index.mix],
            remembers=remembers,
            comparable_calls=len(further.index.draws),
            build_shape_s=sum(build_shape_s[:1]),
            first_call_s=calls_s[0],
            call_s=call_s,
            compile_s=max(first_s[0] - min(first_s[1:] or first_s), 0.0),
            peak_mb=memory_mb,
        )

    def _backend_notes(self) -> list[Note]:
        """Return the runnable's note, if any. A third party's note may quote anything, so it is not published."""
        if not (note := self._runnable.note()):
            return []
        if self._third_party:
            return [Note(Note.of(note).text, redacted="The backend's own note is left out of this page.")]
        return [Note.of(note)]

    @cached_property
    def _model_containers(self) -> set[str]:
        return deferred_work.own_containers(self._program.layout())

    def _has_lazy_outputs(self) -> bool:
        """Return whether the last call's outputs are of a class that could compute them when they are read."""
        output = self._runnable.outputs()
        classes = deferred_work.own_containers(output) if self._third_party else None
        return bool(classes and classes - self._model_containers) or deferred_work.has_tensor_subclass(output)

    def _defers(self, call_s: float, outputs: Outputs) -> bool:
        """Return whether a call ends before its outputs are computed, in which case reading them must be timed too."""
        if self._has_lazy_outputs():
            return True
        device = self._job.settings.device
        return self._third_party and deferred_work.reads_slowly(self._read_s, call_s, outputs, device)

    def _prepare_timing(self, timing: TimingSetup) -> None:
        self._deferred = timing.deferred
        self._further.screen.widening = timing.widening
        if timing.deferred:
            self._stopwatch.include_reading()
        self._timed.bind_example()
        self._compilations = self._runnable.compilations()

    def turn(self, request: TakeTurn) -> list[Interval]:
        """Take a turn, and return the start time and duration of each timed call."""
        before = self._runnable.compilations()
        self._timed.warm_up(request.batches)
        self._compilations += self._runnable.compilations() - before  # Those calls are not timed.
        return self._timed.turn(request)

    def new_compilations(self) -> int:
        """Return how often the backend has compiled since timing began, or since this method was last called."""
        before, self._compilations = self._compilations, self._runnable.compilations()
        return self._compilations - before

    def warm_up(self, timing: TimingSetup) -> None:
        """Prepare for timing without verifying, for a backend that an earlier worker has verified."""
        self._run_at_build_shape(1)
        self._call(self._reference.descriptions[0], 0)
        self._stopwatch.call()  # A runtime may plan in its first call and allocate in its second, as ONNX Runtime does.
        self._prepare_timing(timing)

    def profile(self, file: Path | None) -> list[ProfileStep] | None:
        """Return the steps of a typical call, or None if the backend has no profiler.

        `file` is the ONNX file that the backend read, if any.
        """
        if not isinstance(self._runnable, Profiled):
            return None
        from harness.worker import profiling

        call_s = self._run(self._reference.inputs(0))
        wrappers = wrapper_path(self._program.workload().module)
        if self._file_fit:
            file = None  # The nodes of the user's own file cannot be traced to the model's layers.
        if file is not None:
            wrappers = self._program.wrappers_in_export(wrappers)
        return profiling.profile(self._runnable, call_s, file, wrappers)

    def device_ns(self) -> list[int]:
        """Return the GPU's own time for several calls, or [] if the backend does not expose its CUDA stream."""
        stream = self._on_gpu.stream() if self._on_gpu else None
        return [] if stream is None else self._stopwatch.device_ns(stream, self._timed.bind_example())

    def host_to_host_ns(self) -> list[int]:
        return self._stopwatch.host_to_host_ns(self._timed.bind_example())

    def recheck(self, is_last: bool = True) -> Rechecked:
        """Compare the outputs that were kept from timed calls. If this `is_last`, check the example once more too."""
        self._require_settings()
        if self._reference.stateful:
            return Rechecked(None)
        sampled, self._timed.sampled = self._timed.sampled, []
        if not is_last:
            self._enter("verify")
            fault = self._further.on_timed(sampled)
            self._timed.bind_example()
            return Rechecked(fault, len(sampled))
        calls = [self._call(Note("At the end of timing"), 0)[0]]
        # Under a task, timed calls are compared only with the backend itself, and a stale answer could fit the example.
        if self._reference.comparator == BY_TASK and len(self._reference.descriptions) > 1:
            calls.append(self._call(self._reference.descriptions[1] + ", after timing", 1)[0])
        self._enter("verify")
        fault = self._comparator.judge(calls) if any(self._comparator.compare(call).wrong for call in calls) else None
        fault = fault or self._further.on_timed(sampled) or self._comparator.recheck(self._run_on)
        return Rechecked(fault, len(sampled))
