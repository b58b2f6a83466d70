"""Formats the parts of a row that was compiled with `--partial`, for the terminal and the run's page."""

from typing import NamedTuple

from harness.core.parts import MIN_SHARE, PartResult
from harness.core.rows import Row
from harness.report import cells

UNLISTED = f"Modules that take under {MIN_SHARE:.0%} of eager's time stay in PyTorch, and are not listed."


class PartText(NamedTuple):
    depth: int
    name: str
    status: str
    eager_ms: str
    compiled_ms: str
    remark: str


def share(row: Row) -> str | None:
    return None if row.compiled_share is None else f"{row.compiled_share:.0%}"


def _text(part: PartResult) -> PartText:
    name = f"{part.name} ({part.class_name})"
    remark = part.reason or ("It shares its build with other modules." if part.shares_build else "")
    return PartText(part.depth, name, part.status, cells.figure(part.eager_ms), cells.figure(part.compiled_ms), remark)


def listed(row: Row, most: int | None = None) -> list[PartText]:
    """Return the row's parts, each after the module that calls it. With `most`, return that many of the slowest."""
    parts = row.parts or []
    slowest = sorted(range(len(parts)), key=lambda position: -parts[position].eager_ms)[:most]
    return [_text(parts[position]) for position in sorted(slowest)]
