"""`torchderby compare`: chooses the two runs, compares them, and prints what changed."""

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
    """The runs that `previous` stands for: the latest of them, and the one for each case."""
    opened: dict[str, Run] = {}

    def cases_of(summary: RunSummary) -> list[previous.StoredCase] | None:
        run = index.open(summary)
        if run is None:
            return None
        opened[summary.id] = run
        return previous.stored_cases(run)

    keys = [(row.case, row.machine) for row in new.rows]
    latest, chosen = previous.find(RunSummary.of(new.manifest), keys, index.newest_first(new), cases_of)
    if latest is None:
        raise BadInput(f"no finished, full run precedes {new.id}")
    return opened[latest.id], {key: opened[summary.id] for key, summary in chosen.items()}


def _newest(index: RunIndex) -> Run:
    """The newest run. Damage to its samples is a reason that nothing can be judged, not a mistake in the arguments."""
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
    names = list(runs) if since is None else [since, *(runs or ["latest"])]
    if len(names) != 2:
        raise BadInput("compare takes OLD and NEW, such as 'previous latest'; or --since RUN, and at most NEW")
    if as_json and markdown:
        raise BadInput("--json and --markdown both go to stdout; choose one")
    share = values.share("--threshold", threshold, zero=True)
    folder = None if reports is None else values.writable_folder("--reports", reports)
    known = None if expected is None else expected_file.read(expected)
    index, scrub = stored_runs(results), Scrubber()
    new = _newest(index) if names[1] == "latest" else index.find(names[1])
    old, earlier = _previous(index, new) if names[0] == "previous" else (index.find(names[0]), {})
    if since is not None and RunSummary.of(old.manifest).order > RunSummary.of(new.manifest).order:
        raise BadInput(f"--since {old.id} is later than {new.id}")
    from harness.results.compare import compare as comparing  # SciPy is slow to import
    from harness.results.compare.since import trace

    def compared(private: bool) -> Comparison:
        older = {run.id: run for run in (old, *earlier.values())}
        shown = {name: public.shown(run, scrub, private) for name, run in older.items()}
        by_case = {key: shown[run.id] for key, run in earlier.items()}
        found = comparing.compare(
            shown[old.id], public.shown(new, scrub, private), share, known, by_case, statuses_only
        )
        return found if since is None else trace(found, filter(None, map(index.open, index.between(old, new))), warn)

    found = compared(private=True)
    if folder is not None:
        path = page.write_changes(found if include_private else compared(private=False), folder, include_private)
        print(f"Report: {short_path(path)}", file=sys.stderr)
    if as_json:
        print_json(**changes.as_json(found))
    elif markdown:
        print(markdown_report.of(found))
    else:
        terminal.show_changes(found, table_console())
    return found.exit_status
