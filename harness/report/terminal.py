"""The standings in a terminal."""

import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.core.rows import Row
from harness.report import answers, cells
from harness.store.runs import Run

_STYLES = {"ok": "green", "wrong": "bold red", "failed": "red", "unverified": "yellow", "unavailable": "dim"}


def plain(text: str, style: str = "") -> Text:
    """Users' text as text: neither markup nor escape codes."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), style)


def status(row: Row) -> Text:
    return plain(row.status, _STYLES.get(row.status, ""))


def _table(rows: list[Row], timed: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    figures = {
        "ms": lambda row: cells.figure(row.latency_ms),
        "speed-up (95%)": cells.speedup,
        "verdict": cells.verdict,
    }
    columns = (figures if timed else {"error of budget": cells.error}) | {
        "build s": cells.build,
        "run MB": lambda row: cells.figure(row.run_memory_mb),
    }
    for heading in ("backend", "status", *columns):
        table.add_column(heading, justify="right" if heading in columns else "left", overflow="fold")
    for row in rows:
        table.add_row(plain(row.backend), status(row), *(plain(cell(row)) for cell in columns.values()))
    return table


def show(run: Run, console: Console, links: list[str]) -> None:
    """Notes and reasons first, so that the output ends with the tables and the answers."""

    def say(text: str, style: str = "") -> None:
        console.print(plain(text, style), soft_wrap=True)

    for line in (*links, *cells.footnotes(run)):
        say(line, "dim")
    for model, rows in answers.by_model(run).items():
        if rows:
            say("")
            say(f"{model} ({cells.setting(rows[0])})", "bold")
            console.print(_table(rows, timed=run.info["kind"] != "check"))
        for row in rows:
            if row.reason:
                say(f"{row.backend}, {cells.outcome(row)}: {row.reason}" + (f" [{row.log}]" if row.log else ""))
    say("")
    for warning in run.info["warnings"]:
        say(f"Warning: {warning}", "yellow")
    for sentence in answers.sentences(run):
        say(sentence, "bold")
