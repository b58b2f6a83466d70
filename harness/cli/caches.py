"""The command `torchderby cache`, which shows, prunes or clears the cache."""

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
    """Return the number and total size of the entries, as in "3 entries of 120 MB"."""
    return f"{len(items)} entr{'y' if len(items) == 1 else 'ies'} of {_size(sum(item.size_mb for item in items))}"


def _used(item: Item) -> str | None:
    """Return the time of the entry's last use in ISO format, or None for an unfinished entry."""
    return datetime.fromtimestamp(item.used, UTC).isoformat() if item.used else None


def _table(items: Sequence[Item]) -> Table:
    """Return a table with a line for each model, the most recently used first. `items` has the opposite order."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("model", "holds", "size", "last used"):
        table.add_column(heading, justify="right" if heading == "size" else "left", overflow="fold")
    items_by_model: dict[str, list[Item]] = {}
    for item in reversed(items):
        items_by_model.setdefault(item.model or "(unfinished)", []).append(item)
    for model, model_items in items_by_model.items():
        contents = ", ".join(sorted({item.content for item in model_items if item.content}))
        last_used = _used(model_items[0])
        size = _size(sum(item.size_mb for item in model_items))
        table.add_row(*map(plain, (model, contents, size, cells.when(last_used) if last_used else cells.MISSING)))
    return table


def manage(as_json: bool, action: str, cache: str | None, cache_limit: str | None) -> int:
    """Prune or clear the cache if `action` says so, and then print what the cache holds."""
    folder = run_options.cache_folder(cache)
    limit_mb = schema.OPTIONS["cache_limit"].from_argument(cache_limit)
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
        lines.append("The remaining entries were kept because a run is using them.")
    for line in lines:
        console.print(plain(line), soft_wrap=True)
    return 0
