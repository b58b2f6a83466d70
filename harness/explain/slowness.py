"""Find a correct row's graph breaks and recompilations, and compare its time per module with the baseline's."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from harness.causes import decoding, known, reading
from harness.core.backend import ProfileStep
from harness.core.diagnosis import BreakPrice, CpuFallback, Diagnosis, Finding, ProfileRow
from harness.core.errors import Failure
from harness.core.protocol import PriceBreaks, Profile
from harness.runner.host.gpu import Gpu
from harness.runner.preparing.backend_process import folder_of
from harness.runner.preparing.outcomes import Verified

# The prefixes and suffixes that are removed from an operator's name, so that steps of the same operator are grouped.
_NAME_AFFIXES = re.compile(r"^(aten::|graph_\d+_)|(?<=[a-z])\d+(?=_.*cpu$)|_\d+$|_cpu$")
_GRAPH_BREAK = "graph-break"  # the id of the catalogue's general cause
_MAX_SHIFT = 12  # how many positions a compiler may move an operator among the operators of the same family
# The families of operators that can be matched with eager's operators, and the words that their names contain.
_FAMILIES = {
    "conv": ("conv", "depthwise", "winograd"),
    "matmul": ("linear", "gemm", "matmul", "addmm", "fullyconnected"),
    "pool": ("pool",),
}


def profile(verified: Verified, gpu: Gpu | None) -> list[ProfileStep] | str:
    """Return the backend's profile, or a message that says why it has none."""
    try:
        steps = verified.ready_process().call(Profile(folder_of(verified.artefacts.export))).steps
    except Failure as failure:
        return f"The profiler failed: {failure.reason}"
    if gpu and gpu.exclusive:
        verified.process.stop()
    return "This backend has no profiler." if steps is None else steps


def _family(step: ProfileStep) -> str | None:
    name = step.operator.lower()
    return next((family for family, words in _FAMILIES.items() if any(word in name for word in words)), None)


def _counterpart(step: ProfileStep, candidates: dict[int, ProfileStep], expected: int) -> int | None:
    """Return the position of the eager step that best matches `step`, or None if no step matches.

    `candidates` has the unmatched eager steps of the same family, by their position in that family. A runtime may pad a
    kernel's input and pack its weights, which changes their sizes. One tensor size in common is therefore enough at the
    `expected` position, while any other position needs two.
    """
    shared_sizes = {
        position: (Counter(candidate.sizes) & Counter(step.sizes)).total() for position, candidate in candidates.items()
    }
    matches = [
        position
        for position in candidates
        if abs(position - expected) <= _MAX_SHIFT and shared_sizes[position] >= 1 + (position != expected)
    ]
    return max(matches, key=lambda position: (shared_sizes[position], -abs(position - expected)), default=None)


def _with_modules(steps: Sequence[ProfileStep], eager: Sequence[ProfileStep]) -> list[ProfileStep]:
    """Return the steps, with each missing module taken from the eager step of matching family, position and sizes."""
    completed = list(steps)
    for family in _FAMILIES:
        candidates = dict(enumerate(step for step in eager if _family(step) == family))
        expected = 0
        for index, step in enumerate(steps):
            if step.module is None and _family(step) == family:
                if (position := _counterpart(step, candidates, expected)) is not None:
                    completed[index] = replace(step, module=candidates.pop(position).module)
                expected += 1
    return completed


def table(steps: Sequence[ProfileStep], baseline: Sequence[ProfileStep]) -> list[ProfileRow]:
    """Return the total time of each module, the slowest first. Steps without a module are grouped by operator."""
    baseline_ms_by_module: dict[str | None, float] = {}
    for step in baseline:
        baseline_ms_by_module[step.module] = baseline_ms_by_module.get(step.module, 0.0) + step.ms
    groups: dict[tuple[str | None, str], list[ProfileStep]] = {}
    for step in _with_modules(steps, baseline):
        step = replace(step, operator=_NAME_AFFIXES.sub("", step.operator))
        groups.setdefault((step.module, step.operator if step.module is None else ""), []).append(step)
    rows = [
        ProfileRow(
            module=module,
            operators=", ".join(dict.fromkeys(step.operator for step in group)),
            ms=sum(step.ms for step in group),
            baseline_ms=None if module is None else baseline_ms_by_module.get(module),
        )
        for (module, _), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.ms)


def _break_prices(verified: Verified, slowdowns: Sequence[Finding]) -> list[BreakPrice]:
    """Return the price of each graph break among the slowdowns. This leaves the worker without its compiled code."""
    breaks = (
        finding for finding in slowdowns if _GRAPH_BREAK in (finding.cause, known.causes()[finding.cause].refines)
    )
    if not (places := list(dict.fromkeys(finding.place for finding in breaks if finding.place))):
        return []
    try:
        return verified.ready_process().call(PriceBreaks(places)).prices
    except Failure:  # The breaks are still listed, and the case's log has the error.
        return []
    finally:
        verified.process.stop()


def explain(verified: Verified, baseline: list[ProfileStep] | str, gpu: Gpu | None) -> Diagnosis:
    """Profile a correct case, and return its diagnosis.

    `baseline` is the baseline's profile, or a message that says why the baseline has none.
    """
    # Read the log first, because profiling may compile the model again and add to the log.
    with verified.case.log.open("rb") as log:
        findings = reading.read(decoding.pieces(log, "the log")).findings
    slowdowns = [finding for finding in findings if finding.kind == "slowdown"]
    steps = profile(verified, gpu)
    break_prices = _break_prices(verified, slowdowns)
    if isinstance(steps, str):
        return Diagnosis(slowdowns=slowdowns, break_prices=break_prices, remark=steps)
    baseline_steps = [] if isinstance(baseline, str) else baseline
    return Diagnosis(
        slowdowns=slowdowns,
        break_prices=break_prices,
        profile=table(steps, baseline_steps),
        total_ms=sum(step.ms for step in steps),
        baseline_ms=sum(step.ms for step in baseline_steps) if baseline_steps else None,
        on_the_cpu=[CpuFallback(step.operator, step.module) for step in steps if step.fell_back],
    )
