"""Explain a correct row: its graph breaks, its recompilations, and its time per operator beside the baseline's."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from harness.causes import decoding, reading
from harness.core.backend import ProfileStep
from harness.core.diagnosis import CpuFallback, Diagnosis, ProfileRow
from harness.core.errors import Failure
from harness.core.protocol import Profile
from harness.runner.host.gpu import Gpu
from harness.runner.preparing.backend_process import folder_of
from harness.runner.preparing.outcomes import Verified

_NUMBERING = re.compile(r"^(aten::|graph_\d+_)|(?<=[a-z])\d+(?=_.*cpu$)|_\d+$|_cpu$")
_NEAR = 12  # places, by which a compiler may move an operator among those of its kind
_KINDS = {
    "conv": ("conv", "depthwise", "winograd"),
    "matmul": ("linear", "gemm", "matmul", "addmm", "fullyconnected"),
    "pool": ("pool",),
}


def profile(verified: Verified, gpu: Gpu | None) -> list[ProfileStep] | str:
    """Or why there is none."""
    process = verified.process
    try:
        if not process.worker:
            process.start()
            process.load()
            process.warm_up(verified.verification.deferred)
        steps = process.call(Profile(folder_of(verified.artefacts.export))).steps
    except Failure as failure:
        return f"The profiler failed: {failure.reason}"
    if gpu and gpu.exclusive:
        process.stop()
    return "This backend has no profiler." if steps is None else steps


def _kind(step: ProfileStep) -> str | None:
    return next((kind for kind, words in _KINDS.items() if any(word in step.operator.lower() for word in words)), None)


def _counterpart(step: ProfileStep, same_kind: dict[int, ProfileStep], expected: int) -> int | None:
    """A runtime may pad a kernel's input and pack its weights, so one size in common serves where it is expected."""
    shared = {place: (Counter(one.sizes) & Counter(step.sizes)).total() for place, one in same_kind.items()}
    fitting = [
        place for place in same_kind if abs(place - expected) <= _NEAR and shared[place] >= 1 + (place != expected)
    ]
    return max(fitting, key=lambda place: (shared[place], -abs(place - expected)), default=None)


def placed(steps: Sequence[ProfileStep], eager: Sequence[ProfileStep]) -> list[ProfileStep]:
    """A step whose runtime names no module gets that of eager's operator with its kind, place and sizes."""
    found = list(steps)
    for kind in _KINDS:
        same_kind, expected = dict(enumerate(one for one in eager if _kind(one) == kind)), 0
        for index, step in enumerate(steps):
            if step.module is None and _kind(step) == kind:
                if (place := _counterpart(step, same_kind, expected)) is not None:
                    found[index] = replace(step, module=same_kind.pop(place).module)
                expected += 1
    return found


def table(steps: Sequence[ProfileStep], baseline: Sequence[ProfileStep]) -> list[ProfileRow]:
    """A row for each module, and one for each kind of step that has none; the slowest first."""
    theirs: dict[str | None, float] = {}
    for step in baseline:
        theirs[step.module] = theirs.get(step.module, 0.0) + step.ms
    groups: dict[tuple[str | None, str], list[ProfileStep]] = {}
    for step in placed(steps, baseline):
        step = replace(step, operator=_NUMBERING.sub("", step.operator))
        groups.setdefault((step.module, step.operator if step.module is None else ""), []).append(step)
    rows = [
        ProfileRow(
            module=module,
            operators=", ".join(dict.fromkeys(step.operator for step in group)),
            ms=sum(step.ms for step in group),
            baseline_ms=None if module is None else theirs.get(module),
        )
        for (module, _), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.ms)


def explain(verified: Verified, baseline: list[ProfileStep] | str, gpu: Gpu | None) -> Diagnosis:
    with verified.case.log.open("rb") as log:  # before profiling, which may compile again
        findings = reading.read(decoding.pieces(log, "the log")).findings
    slowdowns = [one for one in findings if one.kind == "slowdown"]
    steps = profile(verified, gpu)
    if isinstance(steps, str):
        return Diagnosis(slowdowns=slowdowns, remark=steps)
    theirs = [] if isinstance(baseline, str) else baseline
    return Diagnosis(
        slowdowns=slowdowns,
        profile=table(steps, theirs),
        total_ms=sum(step.ms for step in steps),
        baseline_ms=sum(step.ms for step in theirs) if theirs else None,
        on_the_cpu=[CpuFallback(step.operator, step.module) for step in steps if step.fell_back],
    )
