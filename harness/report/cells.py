"""Rows as text, for the terminal and the page alike."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime

from harness.core.manifest import PlannedModel
from harness.core.rows import Row
from harness.core.verdict import BOX_FAULTS
from harness.report import answers
from harness.results.runs import Run

MISSING = "–"
# So that no status is told by its colour alone.
SIGNS = {"ok": "✓", "wrong": "✗", "failed": "!", "unverified": "?", "built": "◆"}


def printable(text: str) -> str:
    """On one line, and without escape codes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def figure(value: float | None) -> str:
    """To three significant digits, since a timing is no more precise."""
    if value is None:
        return MISSING
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value >= 0.001 else "<0.001"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def speedup(row: Row) -> str:
    if row.speedup is None:
        return MISSING
    if row.case == row.baseline:
        return "baseline"
    ratio, interval = answers.ratio(row.speedup), answers.interval(row)
    return f"{ratio}× ({interval})" if interval else f"{ratio}×"


def verdict(row: Row) -> str:
    return MISSING if row.case == row.baseline else row.verdict or MISSING


def rank(row: Row) -> str:
    return MISSING if row.rank is None else str(row.rank)


def error(row: Row) -> str:
    return MISSING if row.error is None or row.error_budget is None else f"{row.error:.1e} of {row.error_budget:.1e}"


def metric(row: Row) -> str:
    return MISSING if row.metric_value is None else f"{row.metric_value:.2%}"


def metric_change(row: Row) -> str:
    """In points, with its interval."""
    if row.metric_change is None:
        return MISSING
    if row.metric_change_low is None or row.metric_change_high is None:
        return f"{100 * row.metric_change:+z.2f}"
    return (
        f"{100 * row.metric_change:+z.2f} ({100 * row.metric_change_low:+z.2f} to {100 * row.metric_change_high:+z.2f})"
    )


def build(row: Row) -> str:
    return figure(row.build_s) + ("*" if row.cached else "")


def outcome(row: Row) -> str:
    return f"{row.status} at {row.stage} ({row.symptom})" if row.status == "failed" else row.status


def setting(row: Row, *left_out: str) -> str:
    parts = {
        "device": row.device,
        "precision": row.heat_precision,
        "batch": f"batch {row.batch}" if row.batch else None,
        "size": row.size.replace("x", "×") if row.size else None,
        **{name: f"{name} {size}" for name, size in row.axes.items() if name not in ("batch", "size", "threads")},
        "threads": count(row.threads, "thread"),
        "dynamic": "dynamic" if row.dynamic else None,
        "end_to_end": "end to end" if row.end_to_end else None,
    }
    return ", ".join(part for axis, part in parts.items() if part and axis not in left_out)


def options(row: Row) -> str:
    return ", ".join(f"{name}={value}" for name, value in row.options.items())


def box_drift(row: Row) -> str:
    """What a reduced precision did to the boxes."""
    if row.precision == "fp32" or not row.boxes_compared:
        return ""
    counts = {kind: getattr(row, f"boxes_{kind}") for kind in BOX_FAULTS}
    words = (
        f"{number:,} {'lost' if kind == 'missing' else kind}"
        for kind, number in counts.items()
        if number or kind != "relabelled"
    )
    return f"of {row.boxes_compared:,} boxes in fp32, {', '.join(words)}"


def _evidence(row: Row) -> Iterator[str]:
    if row.inputs_compared:
        yield f"{row.inputs_compared} inputs compared"
    if row.boxes_compared is not None:
        yield box_drift(row) or f"{row.boxes_compared:,} boxes"
    if row.error is not None:
        yield f"error {error(row)}"
    if row.postprocess_ms:
        yield f"NMS takes another {figure(row.postprocess_ms)} ms"
    if row.tokens_per_s:
        yield f"first token after {figure(row.first_token_ms)} ms, then {figure(row.tokens_per_s)} tokens/s"
    if row.device_ms:
        yield f"{figure(row.device_ms)} ms on the GPU"
    if row.cuda_graph is not None:
        yield f"CUDA graph: {cuda_graph(row)}"
    if row.host_latency_ms:
        yield f"{figure(row.host_latency_ms)} ms from host memory to host memory"
    if row.graph_breaks is not None:
        yield f"graph breaks: {row.graph_breaks}"
    if row.recompilations is not None:
        yield f"recompilations: {row.recompilations}"
    if row.recipe:
        yield f"recipe: {row.recipe}"
    if row.export_recipe:
        yield f"export recipe: {row.export_recipe}"
    if row.options:
        yield f"options: {options(row)}"


def evidence(row: Row) -> str:
    """What a status rests on, and what else was measured."""
    text = "; ".join(_evidence(row))
    return f"{text}." if text else ""


def cuda_graph(row: Row) -> str | None:
    if row.cuda_graph is None:
        return None
    return "yes" if row.cuda_graph else "no"


def when(started: str) -> str:
    return f"{datetime.fromisoformat(started).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def upgrades(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name.removeprefix('backend ')} {version}" for name, version in versions.items())


def times(rows: list[Row]) -> str:
    """The median call of each correct backend."""
    timed = (row for row in rows if row.status == "ok" and row.latency_ms)
    return ", ".join(f"{row.label} {figure(row.latency_ms)} ms" for row in timed)


def hardware(run: Run) -> str:
    machine = run.manifest.machine
    return machine.gpu if run.manifest.plan.device == "cuda" and machine.gpu else machine.cpu


def gpu_settings(run: Run) -> str:
    if (gpu := run.manifest.gpu) is None:
        return ""
    settings = {
        "driver {}": gpu.driver,
        "up to {} MHz": gpu.max_sm_mhz,
        "power limit {} W": gpu.power_limit_w,
        "{} compute mode": gpu.compute_mode,
        "a MIG instance": gpu.mig,
    }
    return ", ".join(text.format(value) for text, value in settings.items() if value)


def _synthetic(model: PlannedModel) -> str:
    parts = {"weights": model.weights, "pictures": model.pictures}
    return " and ".join(part for part, origin in parts.items() if origin == "synthetic")


def _model_notes(models: list[PlannedModel]) -> Iterator[str]:
    for parts in dict.fromkeys(filter(None, map(_synthetic, models))):
        names = dict.fromkeys(model.name for model in models if _synthetic(model) == parts)
        yield f"The {parts} of {', '.join(names)} are synthetic."
    yield from (f"{model.name} is {model.summary}." for model in models if model.summary)
    yield from (f"{model.name}: {remark}" for model in models for remark in model.remarks)


def footnotes(run: Run) -> list[str]:
    """What a reader must know about these figures."""
    notes = []
    if any(row.cached for row in run.rows):
        notes.append("* The build was cached; the time shown is that of the cold build.")
    for tolerance in dict.fromkeys(row.tolerance for row in run.rows if row.tolerance):
        judged = ", ".join(dict.fromkeys(row.model for row in run.rows if row.tolerance == tolerance))
        notes.append(f"{judged}: errors were judged by --tolerance {tolerance:g}, not by eager's own error.")
    notes += dict.fromkeys(
        f"{row.backend} on {row.model} had the options {options(row)}." for row in run.rows if row.options
    )
    notes += dict.fromkeys(_model_notes(run.manifest.plan.models))
    return [*notes, *shared_notes(run, lambda row: row.note)]


def shared_notes(run: Run, text_of: Callable[[Row], str | None]) -> Iterator[str]:
    """Yield each distinct text once, after the backends and models whose rows have it."""
    shared: dict[str, list[Row]] = {}
    for row in run.rows:
        if text := text_of(row):
            shared.setdefault(text, []).append(row)
    for text, rows in shared.items():
        one_title = len({row.title for row in rows}) == 1
        models = rows[0].title if one_title else ", ".join(dict.fromkeys(row.model for row in rows))
        backends = ", ".join(dict.fromkeys(row.label for row in rows))
        yield f"{backends} on {models}: {text}"
