"""The command `torchderby bisect`, which finds the version of a compiler at which a case got worse."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from harness.bisection import candidates
from harness.bisection.search import Search
from harness.bisection.stored_runs import StoredRuns
from harness.cli.display import print_json, short_path, table_console, warn
from harness.cli.live import LiveProgress
from harness.core import records
from harness.core.errors import BadInput
from harness.programs import registry
from harness.report import figures, next_steps, terminal
from harness.results import files
from harness.runner.options import run_options, schema


def bisect(
    as_json: bool,
    arguments: Mapping[str, Any],
    good: str | None,
    bad: str | None,
    pythons: Sequence[str] | None,
) -> int:
    """Run the search, store its result and figure, and print the result.

    Return the exit status, which is 1 if the bad end was not shown to be worse than the good end.
    """
    if not arguments.get("models"):
        raise BadInput("bisect needs a MODEL")
    options = run_options.make(verb="bisect", **{"precision": "fp32", **arguments})
    with LiveProgress() as progress:
        backends = candidates.of(options, good, bad, pythons or (), progress)
        runs = StoredRuns(options, backends, progress)
        try:
            result = Search([backend.name for backend in backends], runs).run()
        except KeyboardInterrupt:
            warn("the finished steps are stored; give the same command to go on")
            raise
    runs.finish(records.dumps(result, indent=1))
    figure_path = runs.folder / "steps.png"
    files.write_atomically(figure_path, figures.to_file(partial(figures.bisection, result=result), "png"))
    lines = [f"Steps: {short_path(runs.folder)}", f"Figure: {short_path(figure_path)}"]
    explain_command = None
    can_be_explained = "explain" not in registry.for_model(options.configs[0].model).refusals
    if result.change and result.change.status in ("wrong", "failed") and can_be_explained:
        first_bad = next(backend for backend in backends if backend.name == result.first_bad)
        explain_command = next_steps.explain_backend(schema.as_arguments(arguments), first_bad.argument)
        lines.append(f"To find the cause: {explain_command}")
    terminal.show_bisection(result, lines, table_console(as_json))
    if as_json:
        print_json(
            **asdict(result), skipped=result.skipped, folder=str(short_path(runs.folder)), explain=explain_command
        )
    return 0 if result.change else 1
