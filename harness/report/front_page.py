"""Chooses what the site's front page shows: each model's latest usable answer, and the cases that need attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.core import digest
from harness.report import answers, cells, decisions, page, trend
from harness.results import decision
from harness.results.compare import previous
from harness.results.history import RunRecord
from harness.results.run_index import RunSummary
from harness.results.runs import Run

Statements = dict[tuple[str, str], trend.Statement]  # by machine and case


class ModelAnswer(NamedTuple):
    """What one run says of a model. A card is the arguments of the macro `answer` in parts.html.jinja."""

    model: str
    choices: Sequence[Sequence[str]]  # a card for each choice under --max-latency
    cards: Sequence[Sequence[str]]  # a card for each of the model's comparison groups
    is_disturbed: bool


class Facts(NamedTuple):
    """The facts about a run that are needed to draw the front page and to choose the runs to compare.

    They are cached as JSON with the run's `RunRecord`, so that an unchanged run need not be parsed again.
    """

    hardware: str
    cpus: int
    answers: Sequence[Sequence[Any]]  # the fields of each `ModelAnswer`
    statuses: Sequence[Sequence[str]]  # each row's case, name, status, and the stage at which it failed
    warnings: int
    stored_cases: Sequence[Sequence[Any]]  # the fields of each `previous.StoredCase`
    command: str | None  # the result of `previous.command_of`

    @staticmethod
    def of(run: Run, command: str | None) -> "Facts":
        groups = {title: rows for title, rows in answers.by_model(run).items() if rows}
        choices = decision.of(run)
        model_answers = [
            ModelAnswer(
                model,
                [decisions.card(choice) for choice in choices if choice.model == model],
                [cells.card(run, title, rows) for title, rows in groups.items() if rows[0].model == model],
                any(answers.is_disturbed(rows) for rows in groups.values() if rows[0].model == model),
            )
            for model in dict.fromkeys(rows[0].model for rows in groups.values())
        ]
        return Facts(
            hardware=cells.hardware(run),
            cpus=run.manifest.machine.cpus,
            answers=model_answers,
            statuses=[[row.case, f"{row.title} on {row.label}", row.status, row.stage or ""] for row in run.rows],
            warnings=len(run.manifest.warnings),
            stored_cases=previous.stored_cases(run),
            command=command,
        )


@dataclass(frozen=True)
class SiteRun:
    """A run on the site. A run on several platforms has a `SiteRun` for each platform."""

    folder: Path
    stamp: str  # a hash of the files in the folder
    record: RunRecord
    facts: Facts

    @property
    def summary(self) -> RunSummary:
        return self.record.summary

    @property
    def id(self) -> str:
        return self.summary.id


class Latest(NamedTuple):
    """A model's answer, the run that it is from, and any later full run that was too disturbed to give an answer."""

    answer: ModelAnswer
    entry: SiteRun
    later_disturbed: SiteRun | None


def latest_answers(entries: Sequence[SiteRun]) -> dict[str, list[Latest]]:
    """Return each model's latest usable answer, by machine, with the newest first. `entries` are oldest first.

    An answer is usable if it is from a full run whose timing was not disturbed. A model that has no such answer gets
    that of its latest full run, or else that of its latest run of any other sort.
    """
    by_key: dict[tuple[str, str], list[tuple[ModelAnswer, SiteRun]]] = {}
    for entry in reversed(entries):
        for answer in (ModelAnswer(*fields) for fields in entry.facts.answers if entry.summary.kind != "calibrate"):
            by_key.setdefault((entry.summary.machine, answer.model), []).append((answer, entry))
    by_machine: dict[str, list[Latest]] = {}
    for (machine, _), newest_first in by_key.items():
        full = [(answer, entry) for answer, entry in newest_first if entry.summary.full]
        answer, entry = min(full or newest_first, key=lambda pair: pair[0].is_disturbed)
        later = full[0][1] if full and full[0][1] is not entry else None
        by_machine.setdefault(machine, []).append(Latest(answer, entry, later))
    return by_machine


class Problem(NamedTuple):
    """A case that the front page lists under "Needs attention"."""

    name: str
    status: str
    detail: str
    run: RunSummary
    link: str


def problems(entries: Sequence[SiteRun], comparisons: Mapping[str, Any], statements: Statements) -> list[Problem]:
    """Return the cases that are wrong, failed or unverified in their latest run, or still slower, newest first."""
    seen = set()
    found = []
    for entry in reversed(entries):
        summary = entry.summary
        compared = comparisons.get(entry.id, {}).get("cases", {})
        for case, name, status, stage in entry.facts.statuses:
            if summary.kind == "calibrate" or status == "unavailable" or (summary.machine, case) in seen:
                continue
            seen.add((summary.machine, case))
            statement = statements.get((summary.machine, case))
            if status in ("wrong", "failed", "unverified") and not trend.CaseChange(*compared.get(case, ())).expected:
                link = f"{entry.id}/index.html#{digest.slug(case)}"
                found.append(Problem(name, status, f"at {stage}" if status == "failed" else "", summary, link))
            elif statement and statement.change == "slower":
                detail = f"than its last good time by {statement.time}"
                found.append(Problem(name, "slower", detail, summary, page.history_path(summary.machine, case)))
    return found
