"""The command `torchderby compare`, which prints what changed between two stored runs."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from harness.cli.display import print_json, short_path, stored_runs, table_console, warn
from harness.core.errors import BadInput, HarnessError
from harness.report import changes, page, public, terminal
from harness.report import markdown as markdown_report
from harness.results.compare import expected as expected_file
from harness.results.compare.outcome import Comparison, Key, OldRuns, Rules
from harness.results.privacy import Scrubber
from harness.results.run_index import RunIndex, RunSummary, whole_id
from harness.results.runs import Run
from harness.runner.options import run_options, values


def rules_of(threshold: str, expected: str | None, statuses_only: bool = False) -> Rules:
    """Check the values of --threshold and --expected, and return them as the rules of a comparison."""
    rules = Rules(values.share("--threshold", threshold, zero=True), statuses_only=statuses_only)
    return rules if expected is None else replace(rules, expected=expected_file.read(expected))


def _old_runs(index: RunIndex, name: str, new: Run, rules: Rules) -> OldRuns:
    """Return the runs that OLD stands for. A case whose later time the user has accepted is compared with that time."""
    if name == "previous":
        from harness.results.compare import replay  # SciPy is slow to import

        return replay.previous_runs(index, new, rules, run_options.cache_folder(None))
    old = index.find(name)
    accepted = {(row.case, row.machine): rules.expected.accepted_between(row, old.id, new.id) for row in new.rows}
    runs = {run_id: index.find(run_id) for run_id in set(accepted.values()) if run_id and run_id != whole_id(new.id)}
    return OldRuns(old, {key: runs[run_id] for key, run_id in accepted.items() if run_id in runs})


def _shown(old: OldRuns, new: Run, private: bool) -> tuple[OldRuns, Run]:
    """Return the runs as they are shown. Unless `private` is true, their private details are removed, as for a page."""
    scrubber = Scrubber(published=True)
    originals = {run.id: run for run in (old.main, *old.by_case.values(), *(old.absent or {}).values())}
    shown = {run_id: public.shown(run, scrubber, private) for run_id, run in originals.items()}
    names = {} if private else public.case_names([row for run in (new, *originals.values()) for row in run.rows])

    def shown_key(key: Key) -> Key:
        return names.get(key[0], key[0]), key[1]

    by_case, absent = (
        {shown_key(key): shown[run.id] for key, run in runs.items()} for runs in (old.by_case, old.absent or {})
    )
    mended = list(map(shown_key, old.mended))
    return OldRuns(shown[old.main.id], by_case, None if old.absent is None else absent, mended), public.shown(
        new, scrubber, private
    )


def _newest(index: RunIndex) -> Run:
    """Return the newest run, after checking that its samples can be read.

    Damaged samples raise `HarnessError` (exit status 3) instead of `BadInput` (exit status 2), because the user's
    arguments are not at fault.
    """
    run = index.newest_run()
    try:
        run.read_samples()
    except BadInput as error:
        raise HarnessError(f"{error}, so nothing was judged") from error
    return run


def compare(
    as_json: bool,
    runs: Sequence[str],
    since: str | None,
    threshold: str,
    expected: str | None,
    markdown: bool,
    results: str,
    reports: str | None,
    statuses_only: bool,
    include_private: bool,
) -> int:
    """Compare two runs, print the changes, and return the exit status. With --reports, also write a page."""
    names = list(runs) if since is None else [since, *(runs or ["latest"])]
    if len(names) != 2:
        raise BadInput("compare takes OLD and NEW, such as 'previous latest', or --since RUN with an optional NEW")
    if as_json and markdown:
        raise BadInput("--json and --markdown both go to stdout; choose one")
    rules = rules_of(threshold, expected, statuses_only)
    folder = None if reports is None else values.writable_folder("--reports", reports)
    index = stored_runs(results)
    new = _newest(index) if names[1] == "latest" else index.find(names[1])
    old = _old_runs(index, names[0], new, rules)
    if since is not None and RunSummary.of(old.main.manifest).order > RunSummary.of(new.manifest).order:
        raise BadInput(f"--since {old.main.id} is later than {new.id}")
    from harness.results.compare import compare as comparing  # SciPy is slow to import
    from harness.results.compare.since import trace

    @cache
    def compared(private: bool) -> Comparison:
        comparison = comparing.compare(*_shown(old, new, private), rules)
        if since is None:
            return comparison
        between = filter(None, map(index.open, index.between(old.main, new)))
        return trace(comparison, (public.shown(run, Scrubber(published=True), private) for run in between), warn)

    comparison = compared(include_private or not markdown)  # Markdown is meant for others to read.
    if folder is not None:
        path = page.write_changes(compared(include_private), folder, include_private)
        print(f"Report: {short_path(path)}", file=sys.stderr)
    if as_json:
        print_json(**changes.as_json(comparison))
    elif markdown:
        print(markdown_report.of(comparison))
    else:
        terminal.show_changes(comparison, table_console())
    return comparison.conclusion.exit_status
