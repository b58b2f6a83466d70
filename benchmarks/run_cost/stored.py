"""The commands that load no model, with few and with many stored runs. The runs are copies of the committed run."""

import random
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY
from benchmarks.run_cost.pairs import PLAIN, python, ratios, within
from harness.core.paths import ROOT
from harness.results import runs

_SIZES = (2, 1000)
_PANDAS = (sys.executable, "-c", "import pandas")


def _add(results: Path, days: range) -> None:
    source = min((ROOT / "results").glob("*/run.json")).parent
    for day in days:
        started = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=day)
        run = runs.read(shutil.copytree(source, results / f"{started:%Y%m%dT%H%M%SZ}-{day:06x}"))
        run.manifest.id, run.manifest.started = run.folder.name, started.isoformat()
        run.manifest.packages["torch"] = f"3.{day // 30}"
        run.save_manifest()
        noise = random.Random(day)  # asv has little to do on a flat line
        run.put(*(replace(row, latency_ms=row.latency_ms * noise.gauss(1, 0.02)) for row in run.rows if row.latency_ms))


def listing(folder: Path, once: Once) -> Iterator[str]:
    """The first `list` asks a worker, and later ones read its answer."""
    ways = {"command": within(folder / "list", [*TORCHDERBY, "list"]), "importing pandas": within(folder, _PANDAS)}
    yield ratios(once, "the first list", ways, enough_s=1e-9)
    yield ratios(once, "list", ways)


def commands(folder: Path, once: Once) -> Iterator[str]:
    for size in _SIZES:
        home = folder / f"stored-{size}"
        once(f"store {size} runs", partial(_add, home / "results", range(size)))
        compare = within(home, [*TORCHDERBY, "compare", "previous", "latest"], statuses=(0, 3))
        ways = {"command": compare, "the script": within(home, [*PLAIN, "compare"])}
        yield ratios(once, f"the first compare of {size} runs", ways, enough_s=1e-9)
        yield ratios(once, f"compare of {size} runs", ways | {"importing pandas": within(home, _PANDAS)})
        ways = {
            "command": within(home, [*TORCHDERBY, "report", "latest"]),
            "Python's plot": within(home, python("harness.plot().savefig('plot.svg')")),
            "the script": within(home, [*PLAIN, "report"]),
        }
        yield ratios(once, f"report of {size} runs", ways)
        ways = {"command": within(home, [*TORCHDERBY, "publish"]), "the script": within(home, [*PLAIN, "publish"])}
        yield ratios(once, f"the first publish of {size} runs", ways, enough_s=1e-9)
        once(f"store run {size + 1}", partial(_add, home / "results", range(size, size + 1)))
        yield ratios(once, f"publish of one more than {size} runs", ways, enough_s=1e-9)
