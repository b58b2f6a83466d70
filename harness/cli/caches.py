"""`torchderby cache`: what the cache holds, after pruning it if asked."""

from collections.abc import Sequence
from datetime import UTC, datetime

from rich import box
from rich.table import Table

from harness.cli.display import print_json, table_console
from harness.report import cells
from harness.report.terminal import plain
from harness.results.cache import Cache, Item
from harness.runner.options import run_options, schema


def _size(megabytes: float) -> str:
    if megabytes >= 1e3:
        return f"{cells.figure(megabytes / 1e3)} GB"
    return f"{megabytes:.1f} MB" if megabytes < 10 else f"{megabytes:.0f} MB"


def _count(items: Sequence[Item]) -> str:
    return f"{len(items)} entr{'y' if len(items) == 1 else 'ies'} of {_size(sum(item.size_mb for item in items))}"


def _used(item: Item) -> str | None:
    return datetime.fromtimestamp(item.used, UTC).isoformat() if item.used else None


def _table(items: Sequence[Item]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("model", "holds", "size", "last used"):
        table.add_column(heading, justify="right" if heading == "size" else "left", overflow="fold")
    models: dict[str, list[Item]] = {}
    for item in reversed(items):
        models.setdefault(item.model or "(unfinished)", []).append(item)
    for model, own in models.items():
        holds, used = ", ".join(sorted({item.content for item in own if item.content})), _used(own[0])
        size = _size(sum(item.size_mb for item in own))
        table.add_row(*map(plain, (model, holds, size, cells.when(used) if used else cells.MISSING)))
    return table


def manage(as_json: bool, action: str, cache: str | None, cache_limit: str | None) -> int:
    folder, limit_mb = run_options.cache_folder(cache), schema.OPTIONS["cache_limit"].from_argument(cache_limit)
    store = Cache(folder)
    removed = [] if action == "show" else store.prune(limit_mb if action == "prune" else 0)
    items = store.items()
    total_mb = sum(item.size_mb for item in items)
    if as_json:
        entries = [vars(item) | {"used": _used(item)} for item in reversed(items)]
        removed_keys = [item.key for item in removed]
        print_json(folder=str(folder), size_mb=total_mb, limit_mb=limit_mb, entries=entries, removed=removed_keys)
        return 0
    console = table_console()
    if items:
        console.print(_table(items), "")
    lines = [] if action == "show" else [f"Removed {_count(removed)}."]
    lines.append(f"{folder} holds {_count(items)}, and its limit is {_size(limit_mb)}.")
    if action != "show" and total_mb > (limit_mb if action == "prune" else 0):
        lines.append("What is left is in use by a run.")
    for line in lines:
        console.print(plain(line), soft_wrap=True)
    return 0
