"""A result: one model on one backend. docs/results.md describes every field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

BASELINE = "eager"


@dataclass(frozen=True, kw_only=True)
class Row:
    case: str
    model: str
    backend: str
    device: str
    precision: str
    batch: int | None
    size: str | None
    threads: int
    options: Mapping[str, Any] = field(default_factory=dict)
    machine: str

    status: str
    stage: str | None = None
    symptom: str | None = None
    reason: str | None = None
    note: str | None = None
    log: str | None = None
    error: float | None = None
    error_budget: float | None = None
    boxes_compared: int | None = None

    latency_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    postprocess_ms: float | None = None
    baseline: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: str | None = None

    build_s: float | None = None
    cached: bool | None = None
    first_call_ms: float | None = None
    build_memory_mb: float | None = None
    run_memory_mb: float | None = None
    gpu_memory_mb: float | None = None

    cause: str | None = None
    culprit: str | None = None
    blame: str | None = None
    repro: str | None = None


class Sample(NamedTuple):
    """One timed call. `process` counts generations of workers; `round` counts on through them."""

    case: str
    process: int
    round: int
    call: int
    started_ns: int
    duration_ns: int
