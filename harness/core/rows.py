"""`Row`, the result of a model on a backend, and `Sample`, a timed call.

docs/reference/row.md describes every field.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from harness.core import recipes
from harness.core.job import FORWARD
from harness.core.mix import Mix
from harness.core.notes import Note
from harness.core.parts import PartResult
from harness.core.scope import Scope

BASELINE = "eager"
CHANNELS_LAST = "eager:channels-last"
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "amp", "int8")
UNTIMED = ("check", "explain")  # the verbs that time nothing
RACES = ("run", "tune")  # the verbs whose times rank the backends, and can be compared between runs
CONTROL_VERSION = 1  # the version of the work in `worker/control_workload.py`
UNSUPPORTED_VERSION = "unsupported-version"  # the `cause` of a row that an `UnsupportedVersion` made unavailable


@dataclass(frozen=True, kw_only=True)
class Row:
    case: str
    model: str
    heat: str | None = None
    backend: str
    device: str
    precision: str
    int8_method: str | None = None
    calibration: str | None = None
    keep_float: str | None = None
    stands_in_for: str | None = None
    batch: int | None
    size: str | None
    dims: str | None = None
    threads: int
    options: Mapping[str, Any] = field(default_factory=dict)
    program: str = FORWARD
    dynamic: bool | None = None
    end_to_end: bool | None = None
    machine: str
    platform: str | None = None
    version: str | None = None
    recipe: str | None = None
    export_recipe: str | None = None
    dropped_recipes: str | None = None

    status: str
    stage: str | None = None
    symptom: str | None = None
    reason: str | None = None
    note: str | None = None
    public_reason: str | None = None
    public_note: str | None = None
    log: str | None = None
    error: float | None = None
    error_budget: float | None = None
    error_low: float | None = None
    error_high: float | None = None
    tolerance: float | None = None
    scope: Scope | None = None
    inputs_compared: int | None = None
    examples_given: int | None = None
    examples_compared: int | None = None
    examples_needed: int | None = None
    examples_timed: int | None = None
    timed_calls_compared: int | None = None
    boxes_compared: int | None = None
    boxes_missing: int | None = None
    boxes_extra: int | None = None
    boxes_moved: int | None = None
    boxes_relabelled: int | None = None
    boxes_file: str | None = None
    task: str | None = None
    metric: str | None = None
    metric_value: float | None = None
    metric_change: float | None = None
    metric_change_low: float | None = None
    metric_change_high: float | None = None
    pictures: int | None = None

    latency_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    examples_per_s: float | None = None
    first_token_ms: float | None = None
    tokens_per_s: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    update_ms: float | None = None
    device_ms: float | None = None
    host_latency_ms: float | None = None
    postprocess_ms: float | None = None
    baseline: str | None = None
    baseline_label: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: str | None = None
    rank: int | None = None
    vs_fastest: float | None = None
    vs_fastest_low: float | None = None
    vs_fastest_high: float | None = None
    noise_call: float | None = None
    noise_round: float | None = None
    noise_process: float | None = None

    build_s: float | None = None
    cached: bool | None = None
    status_cached: bool | None = None
    first_call_ms: float | None = None
    build_memory_mb: float | None = None
    run_memory_mb: float | None = None
    gpu_memory_mb: float | None = None
    cuda_graph: bool | None = None
    graph_breaks: int | None = None
    recompilations: int | None = None
    compiled_share: float | None = None
    parts: list[PartResult] | None = None

    cause: str | None = None
    why: str | None = None
    fix: str | None = None
    culprit: str | None = None
    operator: str | None = None
    source_line: str | None = None
    blame: str | None = None
    repro: str | None = None
    diagnosis: str | None = None

    @property
    def title(self) -> str:
        """Return the title of the row's comparison group.

        The title is the model's name, with its batch, size, threads and precision if the run varies those.
        """
        return self.heat or self.model

    @property
    def axes(self) -> dict[str, int | str | None]:
        """Return the row's value on each axis that a run can sweep, other than the precision."""
        pairs = (item.rpartition("=") for item in self.dims.split(",")) if self.dims else ()
        named = {name: int(size) if size.isdecimal() else size for name, _, size in pairs}
        return {**named, "batch": self.batch, "size": self.size, "threads": self.threads}

    @property
    def mix(self) -> Mix:
        return Mix(self.int8_method, self.calibration, tuple(self.keep_float.split(",")) if self.keep_float else ())

    @property
    def throughput(self) -> float | None:
        """Return the examples per second. If an older run did not store that, estimate it from the latency."""
        return self.examples_per_s or (1e3 * (self.batch or 1) / self.latency_ms if self.latency_ms else None)

    @property
    def is_timed(self) -> bool:
        """Return whether the row's status allows its case to be timed."""
        return self.status in ("ok", "unverified")

    @property
    def works(self) -> bool:
        """Return whether the case was built, and neither failed nor gave a wrong answer."""
        return self.is_timed or self.status == "built"

    @property
    def has_our_kernels(self) -> bool:
        is_tvm = variant_of(self.backend).partition(":")[0] == "tvm"
        return is_tvm and recipes.TVM_KERNELS in recipes.parse(self.recipe)

    @property
    def time_withheld(self) -> bool:
        """Return whether the timing is known to be bad, which is stored as an unclear verdict without a rank."""
        return self.verdict == "unclear" and self.rank is None

    @property
    def has_usable_time(self) -> bool:
        """Return whether the row is correct and has a time that conclusions may rest on."""
        return self.status == "ok" and bool(self.latency_ms) and not self.time_withheld

    @property
    def group_precision(self) -> str:
        """Return the precision of this row's comparison group. An fp32 baseline in an int8 run returns int8."""
        return self.stands_in_for or self.precision

    @property
    def label(self) -> str:
        """Return the name that tells this row from the others in its comparison group."""
        return f"{self.backend} in {self.precision}" if self.stands_in_for else self.backend

    def with_reason(self, reason: str | Note | None) -> Self:
        note = Note.join([reason])
        return replace(self, reason=note.text if note else None, public_reason=note.public if note else None)

    def with_notes(self, *notes: str | Note | None) -> Self:
        """Return the row with these sentences in place of its note. To keep the note, pass `current_note` too."""
        note = Note.join(notes)
        return replace(self, note=note.text if note else None, public_note=note.public if note else None)

    @property
    def current_note(self) -> Note | None:
        return Note(self.note, self.public_note) if self.note else None


def variant_of(backend: str) -> str:
    """Return the backend's name in the registry, without its @PYTHON or ==VERSION."""
    return re.split("@|==", backend)[0]


def options_in_case(options: Mapping[str, Any]) -> str:
    """Return the part of a row's `case` that stands for these backend options."""
    return "".join(f"/{name}={value}" for name, value in sorted(options.items()))


class Sample(NamedTuple):
    """A timed call. `process` is the number of its trial. The numbers in `round` continue from trial to trial.

    If the call's input was a batch of the user's examples, `example` is a number that stands for that batch.
    `worker` is the first trial of the worker that made the call. If it is None, each trial had a new worker.
    """

    case: str
    process: int
    round: int
    call: int
    started_ns: int
    duration_ns: int
    example: int | None = None
    worker: int | None = None


def control_case(model: str, part: str) -> str:
    """Return the `case` under which a part of the control workload stores its samples from this model's rounds."""
    return f"{model}/{part}"


def control_parts(model: str, samples: Mapping[str, list[Sample]]) -> dict[str, list[Sample]]:
    """Return the control workload's samples from this model's rounds, by the name of the part."""
    return {case.rpartition("/")[2]: calls for case, calls in samples.items() if case.rpartition("/")[0] == model}


def by_case(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    cases: dict[str, list[Sample]] = {}
    for sample in samples:
        cases.setdefault(sample.case, []).append(sample)
    return cases
