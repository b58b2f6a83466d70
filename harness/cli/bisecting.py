"""`torchderby bisect`: runs the search, stores its answer and figure, and prints them."""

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
    """Exits 1 if the ends do not differ."""
    if not arguments.get("models"):
        raise BadInput("bisect needs a MODEL")
    options = run_options.make(verb="bisect", **{"precision": "fp32", **arguments})
    with LiveProgress() as progress:
        backends = candidates.of(options, good, bad, pythons or (), progress)
        runs = StoredRuns(options, backends, progress)
        try:
            found = Search([one.name for one in backends], runs).run()
        except KeyboardInterrupt:
            warn("the finished steps are stored; give the same command to go on")
            raise
    runs.finish(records.dumps(found, indent=1))
    plot = runs.folder / "steps.png"
    files.write_atomically(plot, figures.to_file(partial(figures.bisection, found=found), "png"))
    lines, explain = [f"Steps: {short_path(runs.folder)}", f"Figure: {short_path(plot)}"], None
    can_be_explained = "explain" not in registry.for_model(options.configs[0].model).refusals
    if found.change and found.change.status in ("wrong", "failed") and can_be_explained:
        first_bad = next(one for one in backends if one.name == found.first_bad)
        explain = next_steps.explain_backend(schema.as_arguments(arguments), first_bad.argument)
        lines.append(f"To find the cause: {explain}")
    terminal.show_bisection(found, lines, table_console(as_json))
    if as_json:
        print_json(**asdict(found), skipped=found.skipped, folder=str(short_path(runs.folder)), explain=explain)
    return 0 if found.change else 1
