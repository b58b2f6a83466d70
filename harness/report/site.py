"""The static site: an index, each run's page, each run against the one before, each case's history, and asv."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from harness.core import digest
from harness.core.errors import BadInput, one_line
from harness.report import answers, cells, changes, html, page, public
from harness.report.stamps import Stamps
from harness.store import runs, shelf
from harness.store.files import write_if_changed
from harness.store.privacy import Scrubber
from harness.track import asv_site, history
from harness.track.history import Record, Step


@dataclass(frozen=True)
class Entry:
    """A run on the site. `facts` are what the index says of it."""

    folder: Path
    stamp: str
    record: Record
    facts: dict[str, Any]


@dataclass(frozen=True)
class Published:
    index: Path
    runs: list[str]
    drawn: list[str]
    warnings: list[str]


def history_page(machine: str, case: str) -> str:
    return f"history/{digest.slug(machine)}/{digest.slug(case)}.html"


def _stamp(folder: Path) -> str:
    """From the content, since a checkout or a copy changes every file's time."""
    hasher = hashlib.sha256()
    for file in sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")):
        hasher.update(file.name.encode(errors="replace") + file.read_bytes())
    return hasher.hexdigest()


class _Site:
    def __init__(self, reports: Path, tell: Callable[[str], None]) -> None:
        self._reports, self._tell = reports, tell
        self._scrub = Scrubber()
        self._read = lru_cache(maxsize=8)(lambda folder: public.scrubbed(runs.read(folder), self._scrub))
        self.stamps = Stamps(reports)
        self.warnings: list[str] = []

    def _write(self, path: str, template: str, **values: Any) -> bool:
        root = "../" * path.count("/")
        return write_if_changed(self._reports / path, html.render(template, root=root, **values))

    def _open(self, entry: Entry) -> runs.Run:
        return next(part for part in self._read(entry.folder).parts if part.id == entry.record.card.id)

    def _draw_run(self, folder: Path) -> tuple[str, Any]:
        """A run on several platforms has a page for each, and one with all."""
        run = self._read(folder)
        if len(run.parts) > 1:
            page.write([run], self._reports)
        return f"{run.id}/index.html", list(map(self._draw_part, run.parts))

    def _draw_part(self, run: runs.Run) -> list[Any]:
        record = history.record(run)
        page.write([run], self._reports)
        models = answers.by_model(run).items()
        facts = {
            "hardware": cells.hardware(run),
            "cpus": run.info["machine"].get("cpus"),
            "answers": [[model, answers.headline(rows), answers.answer(run, rows)] for model, rows in models],
            "warnings": len(run.info["warnings"]),
        }
        return [record.to_json(), facts]

    def entries(self, folders: Sequence[Path]) -> Iterator[Entry]:
        seen = set()
        for folder in folders:
            try:
                stamp = _stamp(folder)
                parts = self.stamps.fetch(folder.name, stamp, partial(self._draw_run, folder))
            except Exception as error:  # whatever one run holds, it must not hide the others
                if isinstance(error, OSError) and not str(error.filename).startswith(str(folder)):
                    raise  # it is the site that cannot be written
                cause = str(error) if isinstance(error, BadInput) else f"cannot show {folder}: {one_line(error)}"
                self.warnings.append(self._scrub(f"{cause.replace(str(folder), folder.name)}; that run is left out"))
                continue
            for entry in (Entry(folder, stamp, Record.from_json(record), facts) for record, facts in parts):
                if entry.record.card.id not in seen:
                    seen.add(entry.record.card.id)
                    yield entry

    def _draw_changes(self, old: Entry, new: Entry) -> tuple[str, Any]:
        from harness.track.compare import compare  # SciPy is slow to import

        comparison = compare(self._open(old), self._open(new))
        path = f"{comparison.new.id}/changes.html"
        self._write(path, "changes.html", comparison=comparison)
        return path, {"headline": changes.headline(comparison), "failed": comparison.failed}

    def comparisons(self, entries: Sequence[Entry]) -> dict[str, Any]:
        by_id, cards = {entry.record.card.id: entry for entry in entries}, [entry.record.card for entry in entries]
        found = {}
        for index, card in enumerate(cards):
            if card.kind != "calibrate" and (before := shelf.previous(card, reversed(cards[:index]))):
                old, new = by_id[before.id], by_id[card.id]
                draw = partial(self._draw_changes, old, new)
                found[card.id] = self.stamps.fetch(f"{card.id}/changes", [old.stamp, new.stamp], draw)
        return found

    def _draw_history(self, path: str, steps: Sequence[Step]) -> tuple[str, None]:
        self._write(path, "history.html", steps=steps)
        return path, None

    def histories(self, series: asv_site.Series, stamps: dict[str, str]) -> None:
        pages = {history_page(*key): steps for key, steps in series.items()}
        for path, steps in pages.items():
            self.stamps.fetch(path, [stamps[step.card.id] for step in steps], partial(self._draw_history, path, steps))
        for file in self._reports.glob("history/*/*.html"):
            if file.relative_to(self._reports).as_posix() not in pages:
                file.unlink()

    def asv(self, records: Sequence[Record], series: asv_site.Series, stamps: dict[str, str]) -> bool:
        def draw() -> tuple[str, None]:
            self._tell("drawing the asv site")
            commits = asv_site.write(records, series, self._reports / "asv")
            self._write("asv/runs.html", "commits.html", commits=commits)
            return "asv/index.html", None

        try:
            if series:
                self.stamps.fetch("asv/", [stamps[record.card.id] for record in records], draw)
        except RuntimeError as error:
            self.warnings.append(self._scrub(f"there is no asv site: {error}"))
            return False
        return bool(series)

    def index(self, **values: Any) -> None:
        if self._write("index.html", "index.html", warnings=self.warnings, history_page=history_page, **values):
            self.stamps.drawn.append("index.html")


def publish(results: Path, reports: Path, tell: Callable[[str], None]) -> Published:
    if not (folders := shelf.Shelf(results, tell).folders()):
        raise BadInput(f"no run in {results}: make one with 'torchderby run', or give --results")
    (reports / ".stamps").mkdir(parents=True, exist_ok=True)
    with FileLock(reports / ".stamps" / "lock"):
        site = _Site(reports, tell)
        entries = sorted(site.entries(folders), key=lambda entry: entry.record.card.order)
        stamps = {entry.record.card.id: entry.stamp for entry in entries}
        records = [entry.record for entry in entries if entry.record.card.full]
        series = history.series(records)
        comparisons = site.comparisons(entries)
        site.histories(series, stamps)
        site.index(entries=entries, comparisons=comparisons, series=series, asv=site.asv(records, series, stamps))
    return Published(reports / "index.html", list(stamps), site.stamps.drawn, site.warnings)
