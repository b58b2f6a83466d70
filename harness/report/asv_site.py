"""Publishes the history as an asv site.

asv plots against commits, so each run gets an empty commit in a temporary repository. New compiler versions become tags
on those commits. If versions were asv parameters, each upgrade would start a new series and hide the step it caused.
asv's pages do not escape names, so asv is given only slugs.
"""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.core.digest import slug
from harness.results import history
from harness.results.history import HistoryStep, RunRecord, Span

# Each metric's asv type and unit, and the factor that converts our value to that unit.
_METRICS = {
    "latency": ("time", "seconds", 1e-3),
    "adjusted_latency": ("time", "seconds", 1e-3),
    "build_time": ("time", "seconds", 1.0),
    "build_memory": ("peakmemory", "bytes", 1e6),
    "run_memory": ("peakmemory", "bytes", 1e6),
}
_COLUMNS = ["result", "params", "version", "stats_ci_99_a", "stats_ci_99_b"]
_VERSION = "1"  # asv drops results whose version differs from their benchmark's

Series = Mapping[tuple[str, str], Sequence[HistoryStep]]  # by machine and case


def _call(command: Sequence[str], folder: Path, text: str = "") -> str:
    """Run a command with `text` as its input, and return its output. Raise RuntimeError if the command fails."""
    # The user's git settings, and the variables that a git hook sets, must not affect the temporary repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    process = subprocess.run(
        command, cwd=folder, env=environment, input=text, capture_output=True, text=True, check=False
    )
    if process.returncode:
        raise RuntimeError((process.stderr.strip() or process.stdout.strip()).rpartition("\n")[2])
    return process.stdout


def _fast_import_commands(records: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the input for `git fast-import`: a commit for each run, and a tag for each run with new versions."""
    last_by_machine: dict[str, RunRecord] = {}
    tag_counts: Counter[str] = Counter()
    for mark, record in enumerate(records, 1):
        summary = record.summary
        yield f"commit refs/heads/main\nmark :{mark}\ncommitter torchderby <> {int(summary.order[0])} +0000\n"
        yield f"data <<END\n{summary.id}\nEND\n\n"
        # All of a run's upgrades share one tag, because asv would draw several tags on top of each other.
        if upgrades := history.upgrades(last_by_machine.get(summary.machine), record):
            versions = "+".join(f"{name.removeprefix('backend ')}-{version}" for name, version in upgrades.items())
            tag = re.sub(r"[^A-Za-z0-9+.-]+|\.\.+|\.(?=lock|$)|^[.-]", "_", versions[:200])
            tag_counts[tag] += 1
            yield f"reset refs/tags/{tag}{f'_{tag_counts[tag]}' if tag_counts[tag] > 1 else ''}\nfrom :{mark}\n\n"
        last_by_machine[summary.machine] = record


def _commits(records: Sequence[RunRecord], repository: Path) -> dict[str, str]:
    """Create the repository, and return the hash of each run's commit by the run's id."""
    repository.mkdir()
    _call(["git", "init", "--quiet", "--bare", "--initial-branch=main"], repository)
    _call(["git", "fast-import", "--quiet"], repository, "".join(_fast_import_commands(records)))
    hashes = _call(["git", "rev-list", "--reverse", "main"], repository).split()
    return dict(zip((record.summary.id for record in records), hashes, strict=True))


def _benchmark_group(step: HistoryStep) -> str:
    """Return "MODEL.SETTING", which starts the names of the case's benchmarks. The backend is their parameter."""
    point = step.point
    return f"{slug(point.model)}.{slug(point.case.removeprefix(f'{point.model}/{point.backend}/').replace('/', '_'))}"


def _metric_values(step: HistoryStep | None, metric: str) -> list[float | None]:
    """Return the metric's value and the ends of its interval. asv reads None as failed, and NaN as skipped."""
    if step is None or step.point.status != "ok":
        return [None if step and step.point.status in ("failed", "wrong") else math.nan, None, None]
    costs = {
        "build_time": step.point.build_s,
        "build_memory": step.point.build_memory_mb,
        "run_memory": step.point.run_memory_mb,
    }
    spans = {name: Span(cost) for name, cost in costs.items() if cost is not None and cost > 0}
    latency = None if step.point.is_disturbed else step.latency
    span = (spans | {"latency": latency, "adjusted_latency": step.adjusted}).get(metric) or Span(math.nan)
    return [None if value is None else value * _METRICS[metric][2] for value in span]


def _write_results(records: Sequence[RunRecord], series: Series, commits: Mapping[str, str], folder: Path) -> None:
    """Write the files that `asv run` would have written: the benchmarks, the machines and each run's results."""
    backends: dict[str, dict[str, None]] = {}  # an ordered set for each group
    by_run: dict[str, dict[str, dict[str, HistoryStep]]] = {}  # by run, group and backend
    for steps in series.values():
        group = _benchmark_group(steps[0])
        backend = slug(steps[0].point.backend)
        backends.setdefault(group, {})[backend] = None
        for step in steps:
            by_run.setdefault(step.summary.id, {}).setdefault(group, {})[backend] = step

    def write(path: str, **content: Any) -> None:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(json.dumps(content))

    shared_fields = {"param_names": ["backend"], "version": _VERSION, "code": ""}
    benchmarks = {
        f"{group}.{metric}": {
            "name": f"{group}.{metric}",
            "params": [list(names)],
            "type": asv_type,
            "unit": unit,
            **shared_fields,
        }
        for group, names in backends.items()
        for metric, (asv_type, unit, _) in _METRICS.items()
    }
    write("benchmarks.json", version=2, **benchmarks)
    for machine in {slug(record.summary.machine) for record in records}:
        write(f"{machine}/machine.json", version=1, machine=machine)
    for summary in (record.summary for record in records):
        results = {}
        for group, step_by_backend in by_run.get(summary.id, {}).items():
            for metric in _METRICS:
                values, lows, highs = zip(
                    *(_metric_values(step_by_backend.get(name), metric) for name in backends[group]), strict=True
                )
                results[f"{group}.{metric}"] = [values, [list(backends[group])], _VERSION, lows, highs]
        write(
            f"{slug(summary.machine)}/{commits[summary.id][:8]}-torchderby.json",
            version=2,
            commit_hash=commits[summary.id],
            env_name="torchderby",
            date=int(1000 * summary.order[0]),
            params={"machine": slug(summary.machine)},
            python="",
            requirements={},
            env_vars={},
            result_columns=_COLUMNS,
            results=results,
        )


def _separate_thumbnail_lines(records: Sequence[RunRecord], series: Series, html: Path) -> None:
    """Rewrite asv's thumbnails with a line for each machine and backend, where asv draws their average.

    A thumbnail has a single list of points, so a null point ends each line.
    """
    revisions = {record.summary.id: number for number, record in enumerate(records)}
    points: dict[str, list[list[float | None]]] = {}
    for steps, metric in itertools.product(series.values(), _METRICS):
        line = points.setdefault(f"{_benchmark_group(steps[0])}.{metric}", [])
        for step in steps:
            value = _metric_values(step, metric)[0]
            line.append([revisions[step.summary.id], None if value is None or math.isnan(value) else value])
        line.append([line[-1][0], None])
    for name, line in points.items():
        (html / "graphs" / "summary" / f"{name}.json").write_text(json.dumps(line))


def write(records: Sequence[RunRecord], series: Series, site: Path) -> dict[str, str]:
    """Write asv's site into the empty folder `site`, and return each run's commit by the run's id.

    `records` are full runs, oldest first. Raise RuntimeError if git or asv is missing or fails.
    """
    if not shutil.which("git"):
        raise RuntimeError("it needs git, which was not found")
    if find_spec("asv") is None:
        raise RuntimeError("asv is not installed; add it with: pip install asv")
    with tempfile.TemporaryDirectory(prefix="torchderby-asv-") as name:
        scratch = Path(name)
        commits = _commits(records, scratch / "repository")
        _write_results(records, series, commits, scratch / "results")
        settings = {
            "version": 1,
            "project": "torchderby",
            "project_url": "../index.html",
            "repo": "repository",
            "dvcs": "git",
            "branches": ["main"],
            "show_commit_url": "runs.html#",
            # A step in measured latency may come from the machine, so it is never listed as a regression. Build time
            # and memory are measured only once and have no control workload, so their thresholds are wide.
            "regressions_first_commits": {r".*\.latency\(": None},
            "regressions_thresholds": {r".*\.build_time\(": 0.5, r".*_memory\(": 0.2},
        }
        (scratch / "asv.conf.json").write_text(json.dumps(settings))
        _call([sys.executable, "-m", "harness.report.asv_launcher", "publish", "--no-pull"], scratch)
        _separate_thumbnail_lines(records, series, scratch / "html")
        shutil.copytree(scratch / "html", site, dirs_exist_ok=True)
        # asv's pages do not show the intervals, so the result files that have them are published too.
        shutil.copytree(scratch / "results", site / "results")
    return commits
