"""History as an asv site. asv plots against commits, so each run gets an empty one in a repository made for this.

Versions become tags. As asv parameters they would split each series, and hide the very step that an upgrade caused.
asv's pages take names as markup, so all that it is given are slugs.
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

# Each metric's asv type and unit, and what turns our figure into that unit.
_METRICS = {
    "latency": ("time", "seconds", 1e-3),
    "adjusted_latency": ("time", "seconds", 1e-3),
    "build_time": ("time", "seconds", 1.0),
    "build_memory": ("peakmemory", "bytes", 1e6),
    "run_memory": ("peakmemory", "bytes", 1e6),
}
_COLUMNS = ["result", "params", "version", "stats_ci_99_a", "stats_ci_99_b"]
_VERSION = "1"  # asv drops results whose benchmark has another

Series = Mapping[tuple[str, str], Sequence[HistoryStep]]


def _call(command: Sequence[str], folder: Path, text: str = "") -> str:
    # The user's git settings, or a hook's variables, must not reach a repository that is not theirs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError((done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2])
    return done.stdout


def _stream(records: Sequence[RunRecord]) -> Iterator[str]:
    """For git fast-import."""
    last: dict[str, RunRecord] = {}
    tags: Counter[str] = Counter()
    for mark, record in enumerate(records, 1):
        summary = record.summary
        yield f"commit refs/heads/main\nmark :{mark}\ncommitter torchderby <> {int(summary.order[0])} +0000\n"
        yield f"data <<END\n{summary.id}\nEND\n\n"
        # One tag for all of a run's upgrades, since asv would draw several on top of each other.
        if upgrades := history.upgrades(last.get(summary.machine), record):
            words = "+".join(f"{name.removeprefix('backend ')}-{version}" for name, version in upgrades.items())
            tag = re.sub(r"[^A-Za-z0-9+.-]+|\.\.+|\.(?=lock|$)|^[.-]", "_", words[:200])
            tags[tag] += 1
            yield f"reset refs/tags/{tag}{f'_{tags[tag]}' if tags[tag] > 1 else ''}\nfrom :{mark}\n\n"
        last[summary.machine] = record


def _commits(records: Sequence[RunRecord], repository: Path) -> dict[str, str]:
    repository.mkdir()
    _call(["git", "init", "--quiet", "--bare", "--initial-branch=main"], repository)
    _call(["git", "fast-import", "--quiet"], repository, "".join(_stream(records)))
    hashes = _call(["git", "rev-list", "--reverse", "main"], repository).split()
    return dict(zip((record.summary.id for record in records), hashes, strict=True))


def _group(step: HistoryStep) -> str:
    """A benchmark is a model in one setting, and its parameter is the backend."""
    point = step.point
    return f"{slug(point.model)}.{slug(point.case.removeprefix(f'{point.model}/{point.backend}/').replace('/', '_'))}"


def _figures(step: HistoryStep | None, metric: str) -> list[float | None]:
    """The value and its interval. To asv, None is a failure, and NaN was skipped."""
    if step is None or step.point.status != "ok":
        return [None if step and step.point.status in ("failed", "wrong") else math.nan, None, None]
    costs = {
        "build_time": step.point.build_s,
        "build_memory": step.point.build_memory_mb,
        "run_memory": step.point.run_memory_mb,
    }
    spans = {name: Span(cost) for name, cost in costs.items() if cost is not None and cost > 0}
    span = (spans | {"latency": step.latency, "adjusted_latency": step.adjusted}).get(metric) or Span(math.nan)
    return [None if figure is None else figure * _METRICS[metric][2] for figure in span]


def _write_results(records: Sequence[RunRecord], series: Series, commits: Mapping[str, str], folder: Path) -> None:
    backends: dict[str, dict[str, None]] = {}
    by_run: dict[str, dict[str, dict[str, HistoryStep]]] = {}
    for steps in series.values():
        group, backend = _group(steps[0]), slug(steps[0].point.backend)
        backends.setdefault(group, {})[backend] = None
        for step in steps:
            by_run.setdefault(step.summary.id, {}).setdefault(group, {})[backend] = step

    def write(path: str, **content: Any) -> None:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(json.dumps(content))

    fixed = {"param_names": ["backend"], "version": _VERSION, "code": ""}
    benchmarks = {
        f"{group}.{metric}": {"name": f"{group}.{metric}", "params": [list(names)], "type": kind, "unit": unit, **fixed}
        for group, names in backends.items()
        for metric, (kind, unit, _) in _METRICS.items()
    }
    write("benchmarks.json", version=2, **benchmarks)
    for machine in {slug(record.summary.machine) for record in records}:
        write(f"{machine}/machine.json", version=1, machine=machine)
    for summary in (record.summary for record in records):
        results = {}
        for group, steps_of in by_run.get(summary.id, {}).items():
            for metric in _METRICS:
                values, lows, highs = zip(
                    *(_figures(steps_of.get(name), metric) for name in backends[group]), strict=True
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
    """asv's thumbnails average all machines and backends in one line. Here each has its own, and a null parts them."""
    revisions = {record.summary.id: number for number, record in enumerate(records)}
    points: dict[str, list[list[float | None]]] = {}
    for steps, metric in itertools.product(series.values(), _METRICS):
        line = points.setdefault(f"{_group(steps[0])}.{metric}", [])
        for step in steps:
            value = _figures(step, metric)[0]
            line.append([revisions[step.summary.id], None if value is None or math.isnan(value) else value])
        line.append([line[-1][0], None])
    for name, line in points.items():
        (html / "graphs" / "summary" / f"{name}.json").write_text(json.dumps(line))


def write(records: Sequence[RunRecord], series: Series, site: Path) -> dict[str, str]:
    """Into an empty folder, from full runs that are oldest first. Returns each run's commit, or raises RuntimeError."""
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
            # A step in raw latency may be the machine's. A build is measured once, with no control.
            "regressions_first_commits": {r".*\.latency\(": None},
            "regressions_thresholds": {r".*\.build_time\(": 0.5, r".*_memory\(": 0.2},
        }
        (scratch / "asv.conf.json").write_text(json.dumps(settings))
        _call([sys.executable, "-m", "harness.report.asv_launcher", "publish", "--no-pull"], scratch)
        _separate_thumbnail_lines(records, series, scratch / "html")
        shutil.copytree(scratch / "html", site, dirs_exist_ok=True)
        shutil.copytree(scratch / "results", site / "results")  # the pages use the intervals, but do not show them
    return commits
