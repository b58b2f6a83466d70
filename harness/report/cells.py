"""Formats the fields of rows, and the notes on a run, for both the terminal and the pages."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime

from harness.core.manifest import PlannedModel
from harness.core.parts import PARTIAL
from harness.core.rows import Row
from harness.core.verdict import BOX_FAULTS
from harness.report import answers
from harness.results.runs import Run

MISSING = "–"
# A sign is shown beside each status, so that readers need not tell the statuses apart by colour.
SIGNS = {"ok": "✓", "wrong": "✗", "failed": "!", "unverified": "?", "built": "◆"}


def printable(text: str) -> str:
    """Replace control characters with spaces, so that the text stays on one line and has no escape codes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def figure(value: float | None) -> str:
    """Format a measurement to three significant digits, since timings are no more precise, or as a whole number."""
    if value is None:
        return MISSING
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value >= 0.001 else "<0.001"


def count(number: int, noun: str) -> str:
    """Return the number followed by the noun, in the plural unless the number is 1."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def speedup(row: Row) -> str:
    if row.speedup is None:
        return MISSING
    if row.case == row.baseline:
        return "baseline"
    ratio = answers.ratio(row.speedup)
    interval = answers.interval(row)
    return f"{ratio}× ({interval})" if interval else f"{ratio}×"


def verdict(row: Row) -> str:
    if row.time_withheld:
        return "disturbed"
    return MISSING if row.case == row.baseline else row.verdict or MISSING


def rank(row: Row) -> str:
    return MISSING if row.rank is None else str(row.rank)


def error(row: Row) -> str:
    """Format the row's error and its error budget, as in "1.2e-06 of 3.0e-05"."""
    return MISSING if row.error is None or row.error_budget is None else f"{row.error:.1e} of {row.error_budget:.1e}"


def metric(row: Row) -> str:
    return MISSING if row.metric_value is None else f"{row.metric_value:.2%}"


def metric_change(row: Row) -> str:
    """Format the change in the row's accuracy metric in percentage points, with its confidence interval."""
    if row.metric_change is None:
        return MISSING
    if row.metric_change_low is None or row.metric_change_high is None:
        return f"{100 * row.metric_change:+z.2f}"
    return (
        f"{100 * row.metric_change:+z.2f} ({100 * row.metric_change_low:+z.2f} to {100 * row.metric_change_high:+z.2f})"
    )


def build(row: Row) -> str:
    """Format the build time in seconds. An asterisk marks a cached build, and `footnotes` explains it."""
    return figure(row.build_s) + ("*" if row.cached else "")


def outcome(row: Row) -> str:
    """Return the row's status. For a failed row, add the stage and the symptom of the failure."""
    return f"{row.status} at {row.stage} ({row.symptom})" if row.status == "failed" else row.status


def setting(row: Row, *left_out: str) -> str:
    """List the device, precision, input sizes and threads that the row ran with, except the axes in `left_out`."""
    parts = {
        "device": row.device,
        "precision": row.group_precision,
        "int8_method": f"method {row.int8_method}" if row.int8_method else None,
        "calibration": f"{row.calibration} ranges" if row.calibration else None,
        "keep_float": f"{count(len(row.mix.keep_float), 'module')} in fp32" if row.keep_float else None,
        "batch": f"batch {row.batch}" if row.batch else None,
        "size": row.size.replace("x", "×") if row.size else None,
        **{name: f"{name} {size}" for name, size in row.axes.items() if name not in ("batch", "size", "threads")},
        "threads": count(row.threads, "thread"),
        "dynamic": "dynamic" if row.dynamic else None,
        "end_to_end": "end to end" if row.end_to_end else None,
        "partial": "in parts" if row.program == PARTIAL else None,
    }
    return ", ".join(part for axis, part in parts.items() if part and axis not in left_out)


def options(row: Row) -> str:
    return ", ".join(f"{name}={value}" for name, value in row.options.items())


def box_drift(row: Row) -> str:
    """Say how a reduced precision changed the detected boxes. Return "" in fp32, or if no boxes were compared."""
    if row.precision == "fp32" or not row.boxes_compared:
        return ""
    counts = {fault: getattr(row, f"boxes_{fault}") for fault in BOX_FAULTS}
    words = (
        f"{number:,} {'lost' if fault == 'missing' else fault}"
        for fault, number in counts.items()
        if number or fault != "relabelled"
    )
    return f"of {row.boxes_compared:,} boxes in fp32, {', '.join(words)}"


def boxes_matched(row: Row, drawn: int) -> str:
    """Say how many boxes of a row that is not wrong were compared, of which `drawn` are on the page."""
    if not row.boxes_compared:
        return ""
    differing = sum(getattr(row, f"boxes_{fault}") or 0 for fault in BOX_FAULTS)
    outcome = f"{differing:,} differed, within what is allowed" if differing else "all of them matched"
    return f"{drawn} are drawn. In all, {row.boxes_compared:,} boxes were compared, and {outcome}."


def examples(row: Row) -> str:
    """Say how many of the user's examples were compared, as in "200 of 200". Return "" if none were."""
    return f"{row.examples_compared:,} of {row.examples_given:,}" if row.examples_compared else ""


def _evidence_clauses(row: Row) -> Iterator[str]:
    if row.inputs_compared:
        yield f"{row.inputs_compared} inputs compared"
    if row.examples_compared:
        yield f"{examples(row)} examples compared"
    if row.examples_timed:
        yield f"timed on {row.examples_timed:,} of them"
    if row.timed_calls_compared:
        yield f"{row.timed_calls_compared:,} timed calls compared"
    if row.boxes_compared is not None:
        yield box_drift(row) or f"{row.boxes_compared:,} boxes"
    if row.error is not None:
        yield f"error {error(row)}"
    if row.postprocess_ms:
        yield f"NMS takes another {figure(row.postprocess_ms)} ms"
    if row.tokens_per_s:
        yield f"first token after {figure(row.first_token_ms)} ms, then {figure(row.tokens_per_s)} tokens/s"
    if row.forward_ms:
        forward, backward, update = map(figure, (row.forward_ms, row.backward_ms, row.update_ms))
        yield f"{forward} ms forward, {backward} ms backward, {update} ms to update"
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
    """List the checks behind the row's status, its further measurements, and the recipes and options it used."""
    text = "; ".join(_evidence_clauses(row))
    return f"{text}." if text else ""


def cuda_graph(row: Row) -> str | None:
    if row.cuda_graph is None:
        return None
    return "yes" if row.cuda_graph else "no"


def when(started: str) -> str:
    """Format an ISO 8601 time in UTC, to the minute."""
    return f"{datetime.fromisoformat(started).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def upgrades(versions: Mapping[str, str]) -> str:
    """List the compilers' new versions, as `history.upgrades` returns them."""
    return ", ".join(f"{name.removeprefix('backend ')} {version}" for name, version in versions.items())


def times(rows: list[Row]) -> str:
    """List each correct backend with its median latency, unless its timing was disturbed."""
    return ", ".join(f"{row.label} {figure(row.latency_ms)} ms" for row in rows if row.has_usable_time)


def card(run: Run, title: str, rows: list[Row]) -> tuple[str, ...]:
    """Return the arguments of the macro `answer` for the rows of one comparison group."""
    return title, setting(rows[0]), answers.headline(rows), answers.answer(run, rows), times(rows)


def hardware(run: Run) -> str:
    """Return the name of the GPU if the run used it, and otherwise the name of the CPU."""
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


def _synthetic_parts(model: PlannedModel) -> str:
    """Say which parts of the model are synthetic: "weights", "images", "weights and images", or "" for neither."""
    parts = {"weights": model.weights, "images": model.pictures}
    return " and ".join(part for part, source in parts.items() if source == "synthetic")


def _model_notes(models: list[PlannedModel]) -> Iterator[str]:
    for parts in dict.fromkeys(filter(None, map(_synthetic_parts, models))):
        names = dict.fromkeys(model.name for model in models if _synthetic_parts(model) == parts)
        yield f"The {parts} of {', '.join(names)} are synthetic."
    yield from (f"{model.name} is {model.summary}." for model in models if model.summary)
    yield from (f"{model.name}: {remark}" for model in models for remark in model.remarks)


def footnotes(run: Run) -> list[str]:
    """Return the notes that qualify the run's figures, such as cached builds, options and synthetic weights."""
    notes = []
    if any(row.cached for row in run.rows):
        notes.append("* The build was cached; the time shown is that of the cold build.")
    if any(row.status_cached for row in run.rows):
        backends = ", ".join(dict.fromkeys(row.backend for row in run.rows if row.status_cached))
        notes.append(
            f"The status and the memory of {backends} are from an earlier run, since nothing that they depend on has "
            "changed."
        )
    for tolerance in dict.fromkeys(row.tolerance for row in run.rows if row.tolerance):
        model_names = ", ".join(dict.fromkeys(row.model for row in run.rows if row.tolerance == tolerance))
        notes.append(f"{model_names}: errors were judged by --tolerance {tolerance:g}, not by eager's own error.")
    notes += dict.fromkeys(
        f"{row.backend} on {row.model} had the options {options(row)}." for row in run.rows if row.options
    )
    notes += dict.fromkeys(_model_notes(run.manifest.plan.models))
    return [*notes, *shared_notes(run, lambda row: row.note)]


def shared_notes(run: Run, text_of: Callable[[Row], str | None]) -> Iterator[str]:
    """Yield each distinct result of `text_of` once, prefixed with the backends and models whose rows gave it."""
    rows_by_text: dict[str, list[Row]] = {}
    for row in run.rows:
        if text := text_of(row):
            rows_by_text.setdefault(text, []).append(row)
    for text, rows in rows_by_text.items():
        share_a_title = len({row.title for row in rows}) == 1
        models = rows[0].title if share_a_title else ", ".join(dict.fromkeys(row.model for row in rows))
        backends = ", ".join(dict.fromkeys(row.label for row in rows))
        yield f"{backends} on {models}: {text}"
