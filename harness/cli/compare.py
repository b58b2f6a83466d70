"""The command `torchderby compare`, which prints what changed between two stored runs."""

import sys
from collections.abc import Sequence

from harness.cli.display import print_json, short_path, stored_runs, table_console, warn
from harness.core.errors import BadInput, HarnessError
from harness.report import changes, page, public, terminal
from harness.report import markdown as markdown_report
from harness.results.compare import expected as expected_file
from harness.results.compare import previous
from harness.results.compare.outcome import Comparison
from harness.results.privacy import Scrubber
from harness.results.run_index import RunIndex, RunSummary
from harness.results.runs import Run
from harness.runner.options import values


def _previous(index: RunIndex, new: Run) -> tuple[Run, dict[previous.Key, Run]]:
    """Return the runs that the name "previous" stands for, which may differ from case to case.

    The result is the latest of these runs, and a dict from each case to the earlier run that it is compared with.
    """
    opened: dict[str, Run] = {}

    def cases_of(summary: RunSummary) -> list[previous.StoredCase] | None:
        run = index.open(summary)
        if run is None:
            return None
        opened[summary.id] = run
        return previous.stored_cases(run)

    keys = [(row.case, row.machine) for row in new.rows]
    latest, by_case = previous.find(RunSummary.of(new.manifest), keys, index.newest_first(new), cases_of)
    if latest is None:
        raise BadInput(f"no finished, full run precedes {new.id}")
    return opened[latest.id], {key: opened[summary.id] for key, summary in by_case.items()}


def _newest(index: RunIndex) -> Run:
    """Return the newest run, after checking that its samples can be read.

    Damaged samples raise `HarnessError` (exit status 3) instead of `BadInput` (exit status 2), because the user's
    arguments are not at fault.
    """
    run = index.newest_run()
    try:
        _ = [(part.samples, part.control_samples) for part in run.parts]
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
    threshold_share = values.share("--threshold", threshold, zero=True)
    folder = None if reports is None else values.writable_folder("--reports", reports)
    expected_failures = None if expected is None else expected_file.read(expected)
    index = stored_runs(results)
    scrubber = Scrubber()
    new = _newest(index) if names[1] == "latest" else index.find(names[1])
    old, earlier_by_case = _previous(index, new) if names[0] == "previous" else (index.find(names[0]), {})
    if since is not None and RunSummary.of(old.manifest).order > RunSummary.of(new.manifest).order:
        raise BadInput(f"--since {old.id} is later than {new.id}")
    from harness.results.compare import compare as comparing  # SciPy is slow to import
    from harness.results.compare.since import trace

    def compared(private: bool) -> Comparison:
        """Compare the runs. Unless `private` is true, their private details are removed first, as for a public page."""
        older = {run.id: run for run in (old, *earlier_by_case.values())}
        shown = {name: public.shown(run, scrubber, private) for name, run in older.items()}
        by_case = {key: shown[run.id] for key, run in earlier_by_case.items()}
        comparison = comparing.compare(
            shown[old.id],
            public.shown(new, scrubber, private),
            threshold_share,
            expected_failures,
            by_case,
            statuses_only,
        )
        if since is None:
            return comparison
        return trace(comparison, filter(None, map(index.open, index.between(old, new))), warn)

    comparison = compared(private=True)
    if folder is not None:
        for_page = comparison if include_private else compared(private=False)
        path = page.write_changes(for_page, folder, include_private)
        print(f"Report: {short_path(path)}", file=sys.stderr)
    if as_json:
        print_json(**changes.as_json(comparison))
    elif markdown:
        print(markdown_report.of(comparison))
    else:
        terminal.show_changes(comparison, table_console())
    return comparison.exit_status
