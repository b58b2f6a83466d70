"""Describes a comparison of two runs in sentences, tables and JSON, for the terminal, Markdown and the pages."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from harness.core.conclusion import Conclusion
from harness.core.rows import Row
from harness.report import cells, next_steps
from harness.results.compare import expected
from harness.results.compare.differences import VersionChange
from harness.results.compare.outcome import CHANGES_BY_URGENCY, FALSE_ALARMS, TOO_WIDE, Change, Comparison, Origin
from harness.results.run_index import whole_id

_MAX_LISTED_VERSIONS = 12  # the most changed versions that a sentence lists
# The columns of the table of costs: for each field of a row, its heading and the function that formats its value.
_COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "build_s": ("build s", cells.figure),
    "build_memory_mb": ("build MB", cells.figure),
    "run_memory_mb": ("run MB", cells.figure),
    "error": ("error", "{:.1e}".format),
    "graph_breaks": ("graph breaks", str),
}
_CHANGE_JSON_FIELDS = (
    "change",
    "conclusion",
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
_ROW_JSON_FIELDS = ("status", "reason", "latency_ms", "error_budget", "recipe", "export_recipe", *_COSTS)


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # the number of columns on the left that hold text; the remaining columns hold numbers


def percent(ratio: float | None) -> str:
    """Format a ratio as a signed percentage change. For example, 1.1 becomes "+10.0%"."""
    return cells.MISSING if ratio is None else f"{ratio - 1:+.1%}"


def interval(change: Change) -> str:
    """Format the case's adjusted change in time as a percentage, with its confidence interval."""
    if change.ratio is None:
        return cells.MISSING
    return f"{percent(change.ratio)} ({percent(change.ratio_low)} to {percent(change.ratio_high)})"


def _old_and_new(change: Change, field: str, format_value: Callable[[Any], str]) -> str:
    """Format a field of the old and the new row as "OLD → NEW", or as a single value if both read the same."""
    values = (getattr(row, field) if row else None for row in (change.old, change.new))
    before, after = (cells.MISSING if value is None else format_value(value) for value in values)
    return before if before == after else f"{before} → {after}"


def names(comparison: Comparison) -> Callable[[Change], str]:
    """Return a function that names the case of a change.

    The name is "MODEL on BACKEND", or the case's full key if the short name would be ambiguous. The machine is added if
    the case ran on several machines.
    """
    per_model_and_backend = Counter((change.row.model, change.row.backend) for change in comparison.changes)
    per_case = Counter(change.row.case for change in comparison.changes)

    def name(change: Change) -> str:
        row = change.row
        case_name = (
            row.case
            if per_model_and_backend[row.model, row.backend] > per_case[row.case]
            else f"{row.model} on {row.backend}"
        )
        return f"{case_name} ({row.machine})" if per_case[row.case] > 1 else case_name

    return name


def label(change: Change) -> str:
    """Name the change, and add in brackets whether it is expected or its new row is wrong or failed."""
    if change.faulty and not change.regression:
        return f"{change.change} ({change.row.status})"
    name = change.change
    if name == "unclear" and change.is_control:
        name = "control"
    elif name == "unclear" and change.ratio and not change.obstacle:
        name = "not slower"
    return name + (" (expected)" if change.expected else "")


def _available_changes(comparison: Comparison) -> list[Change]:
    """Return the changes that are listed and counted, which omit the cases that were available in neither run."""
    changes = comparison.changes
    return [
        change for change in changes if any(row and row.status != "unavailable" for row in (change.old, change.new))
    ]


def tables(comparison: Comparison) -> list[Table]:
    """Return the tables of cases, of costs and errors, and of versions. A table without rows is omitted."""
    name = names(comparison)
    ran = _available_changes(comparison)
    columns: dict[str, Callable[[Change], str]] = {"case": name, "change": label}
    if comparison.status_only or any(row and row.status != "ok" for change in ran for row in (change.old, change.new)):
        columns["status"] = lambda change: _old_and_new(change, "status", str)
    text_columns = len(columns)
    if not comparison.status_only:
        columns |= {
            "time, adjusted (95%)": interval,
            "raw": lambda change: percent(change.raw_ratio),
            "ms": lambda change: _old_and_new(change, "latency_ms", cells.figure),
        }
    built = [
        change
        for change in ran
        if change.old and change.new and change.old.build_s is not None and change.new.build_s is not None
    ]
    costs = [
        [name(change), *(_old_and_new(change, field, format_value) for field, (_, format_value) in _COSTS.items())]
        for change in built
    ]
    versions = [
        [package, pair["old"] or cells.MISSING, pair["new"] or cells.MISSING]
        for package, pair in comparison.versions.items()
    ]
    all_tables = [
        Table("Cases", list(columns), [[cell(change) for cell in columns.values()] for change in ran], text_columns),
        Table("Costs and errors, each measured once", ["case", *(title for title, _ in _COSTS.values())], costs, 1),
        Table("Versions that differ", ["package", "old", "new"], versions, 3),
    ]
    return [table for table in all_tables if table.rows]


def headline(comparison: Comparison) -> str:
    """Return the comparison's overall verdict, followed by the number of cases with each label."""
    by_urgency = sorted(_available_changes(comparison), key=lambda change: CHANGES_BY_URGENCY.index(change.change))
    cases = ", ".join(f"{count} {text}" for text, count in Counter(map(label, by_urgency)).items()) or "no rows"
    by_status = ", by status only" if comparison.status_only else ""
    match comparison.conclusion:
        case Conclusion.UNKNOWN:
            return f"Could not tell ({', '.join(comparison.obstacles)}): {cases}"
        case Conclusion.FAILED:
            lead = "Regression" if any(change.regression for change in comparison.changes) else "Wrong or failed"
        case Conclusion.PASSED:
            lead = "No regression found"
    return f"{lead}{by_status}: {cases}"


def _commits_link(commits: VersionChange) -> str | None:
    """Return the URL of GitHub's list of torch's commits in this range, or None if it is unknown or empty."""
    are_hashes = all(re.fullmatch(r"[0-9a-f]{7,40}", str(commit)) for commit in commits.values())
    if not are_hashes or commits["old"] == commits["new"]:
        return None
    return f"https://github.com/pytorch/pytorch/compare/{commits['old']}...{commits['new']}"


def _origin_keys(change: Change) -> tuple[str, str]:
    """Return the JSON keys for the last run before the change and the first run after it."""
    return ("last_good", "first_bad") if change.change in ("broke", "slower") else ("last_bad", "first_good")


def _describe_origin(change: Change, origin: Origin) -> str:
    """Name the two runs between which the change came, and the versions that differ between those runs."""
    before, after = (end.replace("_", " ") for end in _origin_keys(change))
    version_changes = [
        f"{name} {pair['old'] or 'absent'} → {pair['new'] or 'absent'}" for name, pair in origin.versions.items()
    ]
    rest = (
        f" and {len(version_changes) - _MAX_LISTED_VERSIONS} more"
        if len(version_changes) > _MAX_LISTED_VERSIONS
        else ""
    )
    versions = (
        f"Between them: {', '.join(version_changes[:_MAX_LISTED_VERSIONS])}{rest}."
        if version_changes
        else "No version differs between them."
    )
    return f"The {before} run is {origin.before}, and the {after} one {origin.after}. {versions}"


def _what_changed(change: Change) -> str | None:
    """Return the rest of a sentence that begins with the case's name, or None if there is nothing to report."""
    old, new = change.old, change.new
    if change.change in ("slower", "faster"):
        return f"is {change.change}: {interval(change)} in time."
    if change.conclusion is Conclusion.UNKNOWN and change.obstacle == TOO_WIDE and change.ratio:
        return f"may be slower: {interval(change)} in time."
    if new is None:
        return f"is missing from the new run, and was last in {change.old_run}." if change.obstacle else None
    if change.unsupported:
        return None
    outcome = f"{cells.outcome(new)}: {change.reason}" if change.reason else f"{cells.outcome(new)}."
    if old is None:
        return None if new.status in ("ok", "unavailable", "built") else f"is new, and {outcome}"
    if old.status != new.status:
        return f"went from {old.status} to {outcome}"
    return f"is still {outcome}" if change.faulty else None


def _recipe_changes(change: Change) -> Iterator[str]:
    """Yield the rest of a sentence that begins with the case's name, for each recipe that changed."""
    for field, label in (("recipe", "recipe"), ("export_recipe", "export recipe")) if change.recipe_changed else ():
        before, after = getattr(change.old, field), getattr(change.new, field)
        if before != after:
            yield f"changed its {label} from {before} to {after}."


def details(comparison: Comparison) -> Iterator[tuple[str, str | None]]:
    """Yield a sentence on each case that changed, and then the reasons why other cases have no verdict.

    Each sentence is paired with a link to the range of torch's commits in which the change came, or with None.
    """
    name = names(comparison)
    undecided_by_reason: dict[str, list[str]] = {}
    for change in comparison.changes:
        description = _what_changed(change)
        if description and change.origin:
            yield (
                f"{name(change)} {description} {_describe_origin(change, change.origin)}",
                _commits_link(change.origin.torch_commits),
            )
        elif description:
            yield f"{name(change)} {description}", None
        elif change.reason and (change.change == "unclear" or change.obstacle or change.unsupported):
            undecided_by_reason.setdefault(change.reason, []).append(name(change))
        yield from ((f"{name(change)} {sentence}", None) for sentence in _recipe_changes(change))
    yield from ((f"No verdict for {', '.join(cases)}. {reason}", None) for reason, cases in undecided_by_reason.items())


def bisect_commands(comparison: Comparison) -> Iterator[str]:
    """Yield a `bisect` command for each regression that came with a different release of its compiler."""
    arguments = next_steps.arguments_of(comparison.new)
    for change in comparison.changes:
        if arguments and change.regression and change.old and change.new:
            yield from filter(None, [next_steps.bisect(comparison.new, arguments, change.old, change.new)])


def acceptance(comparison: Comparison) -> str | None:
    """Return the lines of an --expected file that accept the new run's slowdowns and missing cases, if it has any."""
    open_changes = (change for change in comparison.changes if change.conclusion is not Conclusion.PASSED)
    rows = [change.row for change in open_changes if change.change in ("slower", "removed")]
    return expected.accepting(rows, whole_id(comparison.new.id)) if rows and comparison.new.manifest.finished else None


def method(comparison: Comparison) -> Iterator[str]:
    """Yield the notes that explain how the comparison judged the times and the statuses."""
    judged = [change for change in comparison.changes if change.ratio_high]
    if judged:
        controls = {"eager": "eager", "yardstick": "the control workload"}  # by the name in `Change.control`
        if used := [
            words for name, words in controls.items() if any(name in (change.control or "") for change in judged)
        ]:
            yield f"Times are adjusted for the machine's speed, as shown by {' and '.join(used)} in the same rounds."
        threshold = f"{100 * comparison.threshold:g}%"
        yield (
            f"A case passes if its whole 95% interval is below +{threshold}. It is slower if it lost more than "
            f"{threshold}, and surely enough for a {FALSE_ALARMS:.0%} chance of any false alarm among "
            f"{cells.count(len(judged), 'case')}."
        )
    if ends := [change.ratio_high or 1 for change in judged if change.conclusion is Conclusion.UNKNOWN]:
        yield (
            f"An unclear case may hide a slowdown of up to {math.ceil(100 * (max(ends) - 1))}%. Give the runs a larger "
            "--budget to narrow the intervals, or raise --threshold to what this machine can show."
        )
    yield from comparison.notes
    if any(change.faulty for change in comparison.changes):
        yield "A wrong or failed row makes compare exit 1 until it is fixed, or listed in the --expected file."


def _row_as_json(row: Row | None) -> dict[str, Any] | None:
    return None if row is None else {field: getattr(row, field) for field in _ROW_JSON_FIELDS}


def as_json(comparison: Comparison) -> dict[str, Any]:
    """Return the comparison as `compare --json` prints it."""

    def describe(change: Change) -> dict[str, Any]:
        entry = {axis: getattr(change.row, axis) for axis in ("case", "model", "backend", "machine")}
        entry |= {name: getattr(change, name) for name in _CHANGE_JSON_FIELDS}
        entry |= {"old": _row_as_json(change.old), "new": _row_as_json(change.new)}
        if origin := change.origin:
            entry |= dict(zip(_origin_keys(change), (origin.before, origin.after), strict=True))
            entry |= {"versions": origin.versions, "torch_commits": origin.torch_commits}
        return entry

    return {
        "old": comparison.old.id,
        "new": comparison.new.id,
        "threshold": comparison.threshold,
        "conclusion": comparison.conclusion,
        "status_only": comparison.status_only,
        "obstacles": comparison.obstacles,
        "changes": [describe(change) for change in comparison.changes],
        "versions": comparison.versions,
        "warnings": comparison.warnings,
        "notes": comparison.notes,
        "bisect": list(bisect_commands(comparison)),
    }
