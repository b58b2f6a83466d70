"""Prints runs, comparisons and bisections in a terminal."""

import os
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.core.bisection import Bisection
from harness.core.conclusion import Conclusion
from harness.core.rows import UNTIMED, Row
from harness.core.tuning import Tuning
from harness.report import answers, bisections, cells, changes, decisions, diagnoses, next_steps, part_lists, tuning
from harness.results import decision
from harness.results.compare.outcome import Comparison
from harness.results.runs import Run

_MAX_PROFILE_ROWS = 10  # the most rows of a profile that are printed; the run's page shows them all
_MAX_PARTS = 15  # the most parts of a row that are printed
_STYLES = {
    "ok": "green",
    "wrong": "bold red",
    "failed": "red",
    "unverified": "yellow",
    "built": "cyan",
    "unavailable": "dim",
}
_CONCLUSION_STYLES = {Conclusion.PASSED: "bold", Conclusion.FAILED: "bold red", Conclusion.UNKNOWN: "bold yellow"}


def plain(text: str, style: str = "") -> Text:
    """Wrap text for printing, so that neither rich's markup nor escape codes in it have any effect."""
    return Text(cells.printable(text), style)


def status(row: Row) -> Text:
    return plain(row.status, _STYLES.get(row.status, ""))


def _bare_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def _main_table(rows: list[Row], timed: bool) -> Table:
    """Return a model's main table. It shows the speed of each backend if `timed`, and otherwise its error."""
    table = _bare_table()
    figures = {
        "ms": lambda row: cells.figure(row.latency_ms),
        "speed-up (95%)": cells.speedup,
        "verdict": cells.verdict,
    }
    columns = (figures if timed else {"error (of allowed)": cells.error}) | {
        "build s": cells.build,
        "run MB": lambda row: cells.figure(row.run_memory_mb),
    }
    for heading in ("backend", "status", *columns):
        table.add_column(heading, justify="right" if heading in columns else "left", overflow="fold")
    for row in rows:
        table.add_row(plain(row.label), status(row), *(plain(cell(row)) for cell in columns.values()))
    return table


def _extra_table(rows: list[Row]) -> Table | None:
    """Return a table of the measurements that only some runs have, or None if these rows have none of them."""
    columns: dict[str, Callable[[Row], float | str | None]] = {
        "compiled share": part_lists.share,
        "examples compared": lambda row: cells.examples(row) or None,
        "examples timed": lambda row: row.examples_timed,
        "first token ms": lambda row: row.first_token_ms,
        "later tokens/s": lambda row: row.tokens_per_s,
        "forward ms": lambda row: row.forward_ms,
        "backward ms": lambda row: row.backward_ms,
        "update ms": lambda row: row.update_ms,
        "examples/s": lambda row: row.throughput if (row.batch or 0) > 1 or row.dynamic else None,
        "on the GPU ms": lambda row: row.device_ms,
        "CUDA graph": cells.cuda_graph,
        "host to host ms": lambda row: row.host_latency_ms,
        "first call ms": lambda row: row.first_call_ms if row.dynamic else None,
        "recompilations": lambda row: row.recompilations if row.dynamic else row.recompilations or None,
    }
    columns = {heading: cell for heading, cell in columns.items() if any(cell(row) is not None for row in rows)}
    table = _bare_table()
    table.add_column("backend", overflow="fold")
    for heading in columns:
        table.add_column(heading, justify="right")
    for row in rows:
        values = [cell(row) for cell in columns.values()]
        if any(value is not None for value in values):
            table.add_row(
                plain(row.label),
                *(str(value) if isinstance(value, int | str) else cells.figure(value) for value in values),
            )
    return table if columns else None


def _accuracy_table(rows: list[Row]) -> Table:
    """Return a table of each backend's accuracy on the labelled examples."""
    table = _bare_table()
    table.add_column("backend", overflow="fold")
    for heading in (
        f"{rows[0].metric} on {rows[0].pictures:,} {'images' if rows[0].size else 'examples'}",
        "change in points (95%)",
    ):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*map(plain, (row.label, cells.metric(row), cells.metric_change(row))))
    return table


def _show_diagnosis(run: Run, row: Row, console: Console) -> None:
    """Print the row's diagnosis and the slowest modules in its profile."""
    diagnosis = diagnoses.of(run, row)
    if not row.reason and (diagnosis.lines or diagnosis.profile):
        _say(console, f"{row.label}, {row.status}:")
    for label, text in diagnosis.lines:
        # The path of a reproduction is stored relative to the run's folder, and printed relative to the current folder.
        _say(console, f"  {label + ':':<8}{os.path.relpath(run.folder / text) if text == row.repro else text}")
    if diagnosis.total:
        table = _bare_table()
        for index, heading in enumerate(diagnoses.HEADINGS):
            table.add_column(heading, justify="left" if index < 2 else "right", overflow="fold")
        for line in (*diagnosis.profile[:_MAX_PROFILE_ROWS], diagnosis.total):
            table.add_row(*map(plain, line))
        console.print(table)


def _show_parts(row: Row, console: Console) -> None:
    """Print the slowest parts of a row that was compiled with --partial."""
    table = _bare_table()
    for heading in (f"parts on {row.label}", "status", "eager ms", "compiled ms", "remark"):
        table.add_column(plain(heading), justify="right" if heading.endswith(" ms") else "left", overflow="fold")
    for depth, name, *others in part_lists.listed(row, _MAX_PARTS):
        table.add_row(*map(plain, (" " * depth + name, *others)))
    console.print("", table)
    if (unlisted := len(row.parts or ()) - _MAX_PARTS) > 0:
        _say(console, f"The run's page and the row's `parts` have {unlisted} more.", "dim")


def _show_model(run: Run, rows: list[Row], console: Console) -> None:
    """Print a model's tables, followed by each row's reason and diagnosis."""
    say = partial(_say, console)
    say("")
    say(f"{rows[0].model} ({cells.setting(rows[0])})", "bold")
    console.print(_main_table(rows, timed=run.manifest.kind not in UNTIMED))
    if further := _extra_table(rows):
        console.print("", further)
    if labelled := [row for row in rows if row.metric]:
        console.print("", _accuracy_table(labelled))
    for row in rows:
        if row.parts:
            _show_parts(row, console)
    for row in rows:
        if drift := cells.box_drift(row):
            say(f"{row.label}: {drift}.")
        if row.reason:
            say(f"{row.label}, {cells.outcome(row)}: {row.reason}" + (f" [{row.log}]" if row.log else ""))
        _show_diagnosis(run, row, console)


def _show_search(record: Tuning, console: Console) -> None:
    """Print each attempt of `tune`, and the remarks on its search."""
    table = _bare_table()
    for heading in (*tuning.TEXT_HEADINGS, *tuning.FIGURE_HEADINGS):
        table.add_column(heading, justify="left" if heading in tuning.TEXT_HEADINGS else "right", overflow="fold")
    for line in tuning.table(record):
        table.add_row(*map(plain, line))
    console.print("", table)
    for remark in tuning.remarks(record):
        _say(console, remark)


def _unavailable_lines(run: Run) -> list[str]:
    """Return a line for each backend and reason for being unavailable, however many models share the reason."""
    groups: dict[tuple[str, str | None], list[Row]] = {}
    for row in run.rows:
        if row.status == "unavailable":
            groups.setdefault((row.label, row.reason), []).append(row)
    lines = []
    for (label, reason), unavailable_rows in groups.items():
        backend_rows = [row for row in run.rows if row.label == label]
        precisions = dict.fromkeys(row.precision for row in unavailable_rows)
        if unavailable_rows == backend_rows:
            where = ""
        elif unavailable_rows == [row for row in backend_rows if row.precision in precisions]:
            where = f" at {', '.join(precisions)}"
        else:
            where = f" for {'; '.join(row.title for row in unavailable_rows)}"
        lines.append(f"{label} is unavailable{where}: {reason}")
    return lines


def show(run: Run, console: Console, heading: str | None = None) -> None:
    """Print a run: first the answers and the warnings, then each model's tables and reasons, and then the notes."""
    say = partial(_say, console)
    say("")
    chosen = [f"{decisions.title(choice)}: {decisions.sentence(choice)}" for choice in decision.of(run)]
    if tuned := tuning.answer(run):
        chosen.append(f"{run.manifest.plan.models[0].name}: {tuned.sentence}")
    for sentence in filter(None, [heading, *chosen]):
        say(sentence, "bold")
    for sentence in answers.sentences(run):
        say(sentence, "" if chosen else "bold")
    for warning in run.manifest.warnings:
        say(f"Warning: {warning}", "yellow")
    if run.manifest.tuning:
        _show_search(run.manifest.tuning, console)
    for rows in answers.by_model(run).values():
        if ran := [row for row in rows if row.status != "unavailable"]:
            _show_model(run, ran, console)
    if notes := [
        *_unavailable_lines(run),
        *cells.footnotes(run),
        *cells.shared_notes(run, attrgetter("dropped_recipes")),
    ]:
        for line in ("", *notes):
            say(line, "dim")
    say("")


def show_winners(runs: list[Run], console: Console) -> None:
    """Print a table of each model's winner in each of these runs."""
    table = _bare_table()
    for heading in ("model", "machine", "run", "winner"):
        table.add_column(heading, overflow="fold")
    entries = [(model, run, rows) for run in runs for model, rows in answers.by_model(run).items()]
    for model, run, rows in sorted(entries, key=lambda entry: entry[0]):
        table.add_row(*map(plain, (model, run.manifest.machine.name, run.id, answers.headline(rows))))
    console.print("", table)


def show_changes(comparison: Comparison, console: Console) -> None:
    """Print a comparison: the headline, the cases that changed, the tables, the method and the next commands."""
    say = partial(_say, console)
    say(changes.headline(comparison), _CONCLUSION_STYLES[comparison.conclusion])
    say(f"From {comparison.old.id} to {comparison.new.id}")
    for warning in comparison.warnings:
        say(f"Warning: {warning}", "yellow")
    for sentence, link in changes.details(comparison):
        say(f"{sentence} {link}" if link else sentence)
    for content in changes.tables(comparison):
        table = _bare_table()
        for index, heading in enumerate(content.headings):
            table.add_column(heading, justify="left" if index < content.text_columns else "right", overflow="fold")
        for row in content.rows:
            table.add_row(*map(plain, row))
        say("")
        say(content.title, "bold")
        console.print(table)
    say("")
    for line in changes.method(comparison):
        say(line, "dim")
    if acceptance := changes.acceptance(comparison):
        say("To accept these changes, put this in the file of --expected:")
        for line in acceptance.split("\n"):
            say(f"  {line}")
    finding = next((change.new for change in comparison.changes if change.conclusion is Conclusion.FAILED), None)
    if finding and next_steps.can_be_explained(finding) and (arguments := next_steps.arguments_of(comparison.new)):
        say(f"To look into it: {next_steps.explain(comparison.new, arguments, finding)}")
    for command in changes.bisect_commands(comparison):
        say(f"To find the release: {command}")


def show_bisection(bisection: Bisection, last_lines: list[str], console: Console) -> None:
    """Print a bisection's answer and the table of its steps, followed by `last_lines`."""
    headline, *details = bisections.answer(bisection)
    _say(console, "")
    _say(console, headline, "bold")
    for line in details:
        _say(console, line)
    table = _bare_table()
    was_timed = bool(bisection.steps[1].looks)
    column_count = len(bisections.HEADINGS) - (not was_timed)  # The last column holds the times.
    for heading in bisections.HEADINGS[:column_count]:
        table.add_column(heading, overflow="fold")
    for cells_of_step in bisections.table(bisection):
        table.add_row(*map(plain, cells_of_step[:column_count]))
    console.print("", table, "")
    for line in last_lines:
        _say(console, line)
