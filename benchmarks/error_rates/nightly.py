"""Unchanged runs of the detection suite, judged as a nightly job would judge them."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.error_rates.steps import Once, torchderby

_NIGHTS = 3
_BUDGET_S = 240
_THRESHOLDS = ("5%", "10%", "15%")


def _night(folder: Path) -> str:
    return str(torchderby(folder, "run", "--suite=detection", f"--budget={_BUDGET_S}")["run"])


def count(folder: Path, once: Once) -> Iterator[str]:
    """Count the conclusions of each night against `previous`, and of every ordered pair of nights."""
    (folder := folder / "nightly").mkdir(exist_ok=True)
    nights = [once(f"nightly-{number}", partial(_night, folder)) for number in range(_NIGHTS)]
    groups = {"nights": [("previous", night) for night in nights[1:]], "pairs": list(itertools.permutations(nights, 2))}
    for threshold, (name, pairs) in itertools.product(_THRESHOLDS, groups.items()):
        answers = [torchderby(folder, "compare", *pair, f"--threshold={threshold}", device=None) for pair in pairs]
        yield f"threshold {threshold}, {len(pairs)} {name}: {dict(Counter(answer['conclusion'] for answer in answers))}"
    changes = [change for answer in answers for change in answer["changes"] if change["ratio"]]
    for model in dict.fromkeys(change["model"] for change in changes):
        widths = [change["ratio_high"] / change["ratio"] - 1 for change in changes if change["model"] == model]
        yield f"{model}: median half-width {statistics.median(widths):.1%}, widest {max(widths):.1%}"
