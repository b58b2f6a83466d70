"""A comparison in words, for the terminal, Markdown and the page alike."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from harness.core.rows import Row
from harness.report import cells, next_steps
from harness.results.compare.differences import VersionChange
from harness.results.compare.outcome import FALSE_ALARMS, KINDS, UNLIKE_TIMES, Change, Comparison, Origin

_MOST_VERSIONS = 12  # in a sentence
_COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "build_s": ("build s", cells.figure),
    "build_memory_mb": ("build MB", cells.figure),
    "run_memory_mb": ("run MB", cells.figure),
    "error": ("error", "{:.1e}".format),
    "graph_breaks": ("graph breaks", str),
}
_CHANGE_JSON = (
    "change",
    "ratio",
    "ratio_low",
    "ratio_high",
    "raw_ratio",
    "control",
    "reason",
    "expected",
    "old_run",
    "recipe_changed",
)
_ROW_JSON = ("status", "reason", "latency_ms", "error_budget", "recipe", "export_recipe", *_COSTS)


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # on the left; the rest are figures


def percent(ratio: float | None) -> str:
    return cells.MISSING if ratio is None else f"{ratio - 1:+.1%}"


def interval(change: Change) -> str:
    if change.ratio is None:
        return cells.MISSING
    return f"{percent(change.ratio)} ({percent(change.ratio_low)} to {percent(change.ratio_high)})"


def _both(change: Change, field: str, text: Callable[[Any], str]) -> str:
    values = (getattr(row, field) if row else None for row in (change.old, change.new))
    before, after = (cells.MISSING if value is None else text(value) for value in values)
    return before if before == after else f"{before} → {after}"


def names(comparison: Comparison) -> Callable[[Change], str]:
    """A case's short name, or its key where that would be ambiguous; with its machine, if it ran on several."""
    uses = Counter((change.row.model, change.row.backend) for change in comparison.changes)
    repeats = Counter(change.row.case for change in comparison.changes)

    def name(change: Change) -> str:
        row = change.row
        short = row.case if uses[row.model, row.backend] > repeats[row.case] else f"{row.model} on {row.backend}"
        return f"{short} ({row.machine})" if repeats[row.case] > 1 else short

    return name


def label(change: Change) -> str:
    if change.faulty and not change.regression:
        return f"{change.change} ({change.row.status})"
    return change.change + (" (expected)" if change.expected else "")


def _ran(comparison: Comparison) -> list[Change]:
    """The cases that the table lists and the headline counts: without those that could run in neither run."""
    changes = comparison.changes
    return [one for one in changes if any(row and row.status != "unavailable" for row in (one.old, one.new))]


def tables(comparison: Comparison) -> list[Table]:
    name, ran = names(comparison), _ran(comparison)
    columns: dict[str, Callable[[Change], str]] = {"case": name, "change": label}
    if comparison.status_only or any(row and row.status != "ok" for one in ran for row in (one.old, one.new)):
        columns["status"] = lambda change: _both(change, "status", str)
    text_columns = len(columns)
    if not comparison.status_only:
        columns |= {
            "time, adjusted": interval,
            "raw": lambda change: percent(change.raw_ratio),
            "ms": lambda change: _both(change, "latency_ms", cells.figure),
        }
    built = [one for one in ran if one.old and one.new and one.old.build_s is not None and one.new.build_s is not None]
    costs = [[name(one), *(_both(one, field, text) for field, (_, text) in _COSTS.items())] for one in built]
    versions = [
        [package, pair["old"] or cells.MISSING, pair["new"] or cells.MISSING]
        for package, pair in comparison.versions.items()
    ]
    found = [
        Table("Cases", list(columns), [[cell(one) for cell in columns.values()] for one in ran], text_columns),
        Table("Costs and errors, each measured once", ["case", *(title for title, _ in _COSTS.values())], costs, 1),
        Table("Versions that differ", ["package", "old", "new"], versions, 3),
    ]
    return [table for table in found if table.rows]


def headline(comparison: Comparison) -> str:
    counts = Counter(map(label, _ran(comparison)))
    order = sorted(counts, key=lambda kind: KINDS.index(kind.split()[0]))
    cases = ", ".join(f"{counts[kind]} {kind}" for kind in order) or "no rows"
    if any(change.regression for change in comparison.changes):
        lead = "Regression"
    elif comparison.failed:
        lead = "Wrong or failed"
    elif comparison.obstacles and set(comparison.obstacles) <= set(UNLIKE_TIMES):
        times = "Some times" if any(change.ratio for change in comparison.changes) else "Times"
        return f"{times} not compared: {', '.join(comparison.obstacles)} ({cases})"
    elif comparison.obstacles:
        lead = f"Could not judge ({', '.join(comparison.obstacles)})"
    else:
        lead = "No regression found"
    by_status = ", by status only" if comparison.status_only and comparison.exit_status != 3 else ""
    return f"{lead}{by_status}: {cases}"


def _commits_link(commits: VersionChange) -> str | None:
    known = all(re.fullmatch(r"[0-9a-f]{7,40}", str(commit)) for commit in commits.values())
    if not known or commits["old"] == commits["new"]:
        return None
    return f"https://github.com/pytorch/pytorch/compare/{commits['old']}...{commits['new']}"


def _ends(change: Change) -> tuple[str, str]:
    return ("last_good", "first_bad") if change.change in ("broke", "slower") else ("last_bad", "first_good")


def _origin(change: Change, origin: Origin) -> str:
    before, after = (end.replace("_", " ") for end in _ends(change))
    moved = [f"{name} {pair['old'] or 'absent'} → {pair['new'] or 'absent'}" for name, pair in origin.versions.items()]
    rest = f" and {len(moved) - _MOST_VERSIONS} more" if len(moved) > _MOST_VERSIONS else ""
    versions = (
        f"Between them: {', '.join(moved[:_MOST_VERSIONS])}{rest}." if moved else "No version differs between them."
    )
    return f"The {before} run is {origin.before}, and the {after} one {origin.after}. {versions}"


def _what_changed(change: Change) -> str | None:
    """The end of a sentence that begins with the case's name. None if there is nothing to tell."""
    old, new = change.old, change.new
    if change.change in ("slower", "faster"):
        return f"is {change.change}: {interval(change)} in time."
    if new is None or change.unsupported:
        return None
    outcome = f"{cells.outcome(new)}: {change.reason}" if change.reason else f"{cells.outcome(new)}."
    if old is None:
        return None if new.status in ("ok", "unavailable", "built") else f"is new, and {outcome}"
    if old.status != new.status:
        return f"went from {old.status} to {outcome}"
    return f"is still {outcome}" if change.faulty else None


def _recipe_changes(change: Change) -> Iterator[str]:
    """Yield the ends of sentences that begin with the case's name."""
    for field, label in (("recipe", "recipe"), ("export_recipe", "export recipe")) if change.recipe_changed else ():
        before, after = getattr(change.old, field), getattr(change.new, field)
        if before != after:
            yield f"changed its {label} from {before} to {after}."


def details(comparison: Comparison) -> Iterator[tuple[str, str | None]]:
    """Sentences on the cases that changed, each with any link to torch's commits; then why others have no verdict."""
    name = names(comparison)
    undecided: dict[str, list[str]] = {}
    for change in comparison.changes:
        what = _what_changed(change)
        if what and change.origin:
            yield f"{name(change)} {what} {_origin(change, change.origin)}", _commits_link(change.origin.torch_commits)
        elif what:
            yield f"{name(change)} {what}", None
        elif change.reason and (change.change == "unclear" or change.unsupported):
            undecided.setdefault(change.reason, []).append(name(change))
        yield from ((f"{name(change)} {sentence}", None) for sentence in _recipe_changes(change))
    yield from ((f"No verdict for {', '.join(cases)}. {reason}", None) for reason, cases in undecided.items())


def bisect_commands(comparison: Comparison) -> Iterator[str]:
    """For each regression that came with another release of its compiler."""
    arguments = next_steps.arguments_of(comparison.new)
    for change in comparison.changes:
        if arguments and change.regression and change.old and change.new:
            yield from filter(None, [next_steps.bisect(arguments, change.old, change.new)])


def method(comparison: Comparison) -> Iterator[str]:
    judged = [change for change in comparison.changes if change.ratio_high]
    if judged:
        controls = {"eager": "eager", "yardstick": "a fixed workload"}
        if used := [words for name, words in controls.items() if any(name in (one.control or "") for one in judged)]:
            yield f"Times are adjusted for the machine's speed, as shown by {' and '.join(used)} in the same rounds."
        yield (
            f"A case is slower if it lost more than {100 * comparison.threshold:g}% and its interval excludes 0. "
            f"The intervals are set for a {FALSE_ALARMS:.0%} chance of any false alarm among "
            f"{cells.count(len(judged), 'case')}."
        )
    worst = max((change.ratio_high or 1 for change in judged if change.change == "unclear"), default=1)
    if worst > 1 + comparison.threshold:
        yield f"An unclear case may hide a slowdown of up to {worst - 1:.0%}; longer runs (--budget) narrow that."
    yield from comparison.notes
    if any(change.faulty for change in comparison.changes):
        yield "A wrong or failed row makes compare exit 1 until it is fixed, or listed in the file of --expected."


def _side(row: Row | None) -> dict[str, Any] | None:
    return None if row is None else {field: getattr(row, field) for field in _ROW_JSON}


def as_json(comparison: Comparison) -> dict[str, Any]:
    def describe(change: Change) -> dict[str, Any]:
        found = {axis: getattr(change.row, axis) for axis in ("case", "model", "backend", "machine")}
        found |= {name: getattr(change, name) for name in _CHANGE_JSON}
        found |= {"old": _side(change.old), "new": _side(change.new)}
        if origin := change.origin:
            found |= dict(zip(_ends(change), (origin.before, origin.after), strict=True))
            found |= {"versions": origin.versions, "torch_commits": origin.torch_commits}
        return found

    return {
        "old": comparison.old.id,
        "new": comparison.new.id,
        "threshold": comparison.threshold,
        "status_only": comparison.status_only,
        "obstacles": comparison.obstacles,
        "changes": [describe(change) for change in comparison.changes],
        "versions": comparison.versions,
        "warnings": comparison.warnings,
        "notes": comparison.notes,
        "bisect": list(bisect_commands(comparison)),
    }
