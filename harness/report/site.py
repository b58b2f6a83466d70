"""Writes the static site.

The site has an index, a page for each run, a comparison of each run with its cases' last good times, a page of
history for each case, and asv's site.
"""

import hashlib
import itertools
import json
import multiprocessing
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from harness.core.errors import BadInput, one_line
from harness.report import asv_site, changes, front_page, ownership, page, plotting, public, trend
from harness.report.front_page import Facts, SiteRun, Statements
from harness.report.page_hashes import PageHashes
from harness.results import history, run_index, runs
from harness.results.compare import previous
from harness.results.compare.outcome import Key, Rules
from harness.results.files import remove_drafts, write_atomically, write_if_changed
from harness.results.history import RunRecord
from harness.results.privacy import Scrubber
from harness.runner.host.machine import usable_threads

_RUNS_PER_PROCESS = 8  # Fewer runs are not worth the imports of another process.
_ASV_PAGE = "asv/runs.html"  # our page in asv's folder, which marks the folder as ours


@dataclass(frozen=True)
class Published:
    """The outcome of `publish`."""

    index: Path
    runs: list[str]  # the ids of the runs on the site
    drawn: list[str]  # the paths of the pages that were drawn again
    warnings: list[str]


def _stamp(folder: Path) -> str:
    """Return a hash of the run's files. Modification times would not do, because a checkout or a copy changes them."""
    hasher = hashlib.sha256()
    for file in sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")):
        hasher.update(file.name.encode(errors="replace") + file.read_bytes())
    return hasher.hexdigest()


class _Site:
    """Draws the pages that are out of date. Each `_draw_*` method that returns a path is for `PageHashes.fetch`."""

    def __init__(self, reports: Path, tell: Callable[[str], None], private: bool, rules: Rules) -> None:
        self._reports = reports
        self._rules = rules
        self._tell = tell
        self._private = private
        self._scrub = Scrubber(published=True)
        self._stamp = cache(_stamp)
        self._read = lru_cache(maxsize=8)(runs.read)
        self._open = lru_cache(maxsize=8)(self._read_shown)
        self.hashes = PageHashes(reports, private)
        self.warnings: list[str] = []

    def _write(self, path: str, template: str, **values: Any) -> bool:
        """Write a page, and return whether its content changed."""
        root = "../" * path.count("/")
        ownership.require_free(self._reports, [path])
        return write_if_changed(self._reports / path, page.render(template, self._private, root=root, **values))

    def _read_shown(self, folder: Path, run_id: str) -> runs.Run:
        """Return the run, or the part of it with this id, without the text that the site must leave out."""
        run = next(part for part in self._read(folder).parts if part.id == run_id)
        return public.shown(run, self._scrub, self._private)

    def _draw_run(self, folder: Path) -> tuple[str, Any]:
        """Write the run's page. A run on several platforms gets a page for each platform and a combined page."""
        run = self._read(folder)
        if len(run.parts) > 1:
            page.write([run], self._reports, self._private)
        return f"{run.id}/index.html", list(map(self._draw_part, run.parts))

    def _draw_part(self, run: runs.Run) -> list[Any]:
        """Write the page and figure of one platform's part of a run, and return its record and facts for the cache."""
        shown = public.shown(run, self._scrub, self._private)
        record = history.record(shown)
        histories = {
            row.case: page.history_path(record.summary.machine, point.case)
            for row, point in zip(shown.rows, record.points, strict=False)  # Only a full run has points.
            if row.status != "unavailable"
        }
        page.write([run], self._reports, self._private, histories)
        plotting.write(shown, ["speedups"], ["svg"], self._reports)
        return [record.to_json(), Facts.of(shown, previous.command_of(run))]

    def _draw_runs(self, folders: Sequence[Path], parent: int) -> None:
        """Draw these runs' pages in a forked process, for as long as its parent lives. `entries` reports any error."""
        with suppress(Exception, KeyboardInterrupt):
            for _ in self.entries(itertools.takewhile(lambda _: os.getppid() == parent, folders)):
                pass

    def draw_ahead(self, folders: Sequence[Path]) -> None:
        """Draw the outdated pages of runs on every core, if there are many. `entries` then finds them up to date."""
        outdated = []
        for folder in folders:
            with suppress(OSError):
                outdated += [folder] if self.hashes.is_outdated(folder.name, self._stamp(folder)) else []
        if (count := min(usable_threads(), len(outdated) // _RUNS_PER_PROCESS)) < 2:
            return
        fork = multiprocessing.get_context("fork").Process
        shares = (outdated[start::count] for start in range(count))
        processes = [fork(target=self._draw_runs, args=(share, os.getpid()), daemon=True) for share in shares]
        for process in processes:
            process.start()
        for process in processes:
            process.join()

    def entries(self, folders: Iterable[Path]) -> Iterator[SiteRun]:
        """Bring each run's page up to date, and yield the runs. A run that cannot be shown adds a warning instead."""
        seen_ids = set()
        for folder in folders:
            try:
                stamp = self._stamp(folder)
                parts = self.hashes.fetch(folder.name, stamp, partial(self._draw_run, folder))
            except Exception as error:  # a damaged run must not keep the other runs off the site
                if isinstance(error, OSError) and not str(error.filename).startswith(str(folder)):
                    raise  # the error is in writing the site, not in reading the run
                cause = str(error) if isinstance(error, BadInput) else f"cannot show {folder}: {one_line(error)}"
                self.warnings.append(self._scrub(f"{cause.replace(str(folder), folder.name)}; that run is left out"))
                continue
            for record, facts in parts:
                entry = SiteRun(folder, stamp, RunRecord.from_json(record), Facts(*facts))
                if entry.id not in seen_ids:
                    seen_ids.add(entry.id)
                    yield entry

    def _draw_changes(self, new: SiteRun, choice: previous.Choice, by_id: dict[str, SiteRun]) -> tuple[str, Any]:
        from harness.results.compare.compare import compare  # SciPy is slow to import

        old = choice.opened(lambda run_id: self._open(by_id[run_id].folder, run_id))
        comparison = compare(old, self._open(new.folder, new.id), self._rules)
        path = f"{new.id}/changes.html"
        self._write(path, "changes.html", comparison=comparison)
        return path, {
            "headline": changes.headline(comparison),
            "conclusion": comparison.conclusion,
            "cases": {
                change.new.case: trend.CaseChange.of(change, comparison) for change in comparison.changes if change.new
            },
            "unresolved": previous.unresolved(comparison),
        }

    def comparisons(self, entries: Sequence[SiteRun]) -> dict[str, Any]:
        """Bring each run's comparison with `previous` up to date, and return the comparisons' outcomes by run."""
        by_id = {entry.id: entry for entry in entries}
        cases = {entry.id: [previous.StoredCase(*fields) for fields in entry.facts.stored_cases] for entry in entries}
        keys_by_folder: dict[Path, set[Key]] = {}  # the cases of each whole run
        for entry in entries:
            keys_by_folder.setdefault(entry.folder, set()).update(stored.key for stored in cases[entry.id])
        baselines = previous.Baselines()
        outcomes = {}
        for entry in entries:
            choice = baselines.choose(entry.id, entry.facts.command, cases[entry.id], keys_by_folder[entry.folder])
            has_old = choice and not set(by_id[choice.main].summary.models).isdisjoint(entry.summary.models)
            if choice and has_old and entry.summary.kind != "calibrate" and by_id[choice.main].folder != entry.folder:
                sources = [entry.stamp, choice, repr(self._rules), [by_id[run_id].stamp for run_id in choice.run_ids]]
                draw = partial(self._draw_changes, entry, choice, by_id)
                outcomes[entry.id] = self.hashes.fetch(f"{entry.id}/changes", sources, draw)
            if entry.summary.full:
                held = [(case, machine) for case, machine in outcomes.get(entry.id, {}).get("unresolved", ())]
                baselines.add(entry.id, entry.facts.command, cases[entry.id], held)
        return outcomes

    def _draw_history(self, path: str, **values: Any) -> tuple[str, None]:
        self._write(path, "history.html", **values)
        return path, None

    def histories(self, series: asv_site.Series, stamps: dict[str, str], statements: Statements) -> None:
        """Bring the history page of each machine and case up to date."""
        machines_by_case: dict[str, list[str]] = {}
        for machine, case in series:
            machines_by_case.setdefault(case, []).append(machine)
        for (machine, case), steps in series.items():
            path = page.history_path(machine, case)
            statement = statements[machine, case]
            other_machines = [name for name in machines_by_case[case] if name != machine]
            sources = [stamps[step.summary.id] for step in steps], statement, other_machines
            draw = partial(self._draw_history, path, steps=steps, statement=statement, other_machines=other_machines)
            self.hashes.fetch(path, sources, draw)

    def _remove_stale_asv_files(self, files: Sequence[str]) -> None:
        """Record `files` as asv's files, and remove those from the last record that are not among them.

        Any file in asv's folder that was never recorded is the user's.
        """
        listing = self._reports / ".stamps" / "asv-files.json"
        old_files = []
        with suppress(OSError, ValueError):
            old_files = json.loads(listing.read_bytes())
        stale = (name for name in set(old_files) - set(files) if ".." not in name and not name.startswith("/"))
        ownership.remove((self._reports / "asv" / name for name in stale), self._reports)
        write_atomically(listing, json.dumps(list(files)))

    def asv(self, records: Sequence[RunRecord], series: asv_site.Series, stamps: dict[str, str]) -> bool:
        """Bring asv's site up to date, and return whether there is such a site."""

        def draw() -> tuple[str, None]:
            self._tell("drawing the asv site")
            with tempfile.TemporaryDirectory(prefix="torchderby-site-") as name:
                scratch = Path(name)
                commits = asv_site.write(records, series, scratch)
                self._write(_ASV_PAGE, "commits.html", commits=commits)
                # asv redirects to this page if its scripts do not load.
                (scratch / "error.html").write_text(page.render("asv_offline.html", root="../"), encoding="utf-8")
                files = [file.relative_to(scratch).as_posix() for file in scratch.rglob("*") if file.is_file()]
                self._remove_stale_asv_files([*files, Path(_ASV_PAGE).name])
                shutil.copytree(scratch, self._reports / "asv", dirs_exist_ok=True, copy_function=shutil.copyfile)
                # copytree also copied the temporary folder's mode, which lets only its owner in.
                (self._reports / "asv").chmod(self._reports.stat().st_mode)
            return "asv/index.html", None

        if not series:
            self._remove_stale_asv_files([])
            return False
        try:
            self.hashes.fetch("asv/", [stamps[record.summary.id] for record in records], draw)
        except RuntimeError as error:
            self.warnings.append(self._scrub(f"there is no asv site: {error}"))
            return False
        return True

    def index(self, **values: Any) -> None:
        if self._write("index.html", "index.html", warnings=self.warnings, **values):
            self.hashes.drawn.append("index.html")


def _statements(series: asv_site.Series, comparisons: dict[str, Any]) -> Statements:
    """Return the summary of each case's history."""
    statements = {}
    for (machine, case), steps in series.items():
        compared = {step.summary.id: comparisons.get(step.summary.id, {}).get("cases", {}) for step in steps}
        by_run = {run: trend.CaseChange(*cases[case]) for run, cases in compared.items() if case in cases}
        statements[machine, case] = trend.statement(steps, by_run)
    return statements


def _require_no_clash(folders: Sequence[Path], reports: Path) -> None:
    """Raise `BadInput` if the site would replace a file of the user's. Call this before writing anything.

    The names of the history pages are not known yet. Each ends in a hash, so all files with such a name are checked.
    """
    ownership.require_free(reports, ["index.html", "history/any.html", ".stamps/any.html"])
    ownership.require_own_folder(reports / "asv", Path(_ASV_PAGE).name)
    history_files = (page.relative_to(reports).as_posix() for page in reports.glob("history/*/*.html"))
    ownership.require_free(reports, (name for name in history_files if re.search(r"-[0-9a-f]{6}\.html$", name)))
    for folder in folders:
        ownership.require_free_for_run(reports / folder.name)
        ownership.require_free_for_figure(reports / folder.name / "speedups.svg")


def publish(
    results: Path, reports: Path, tell: Callable[[str], None], private: bool = False, rules: Rules | None = None
) -> Published:
    """Write or update the site of all runs in `results`, and remove our pages that do not belong to it.

    `tell` receives progress messages. With `private`, the pages also show the user's own text and images. The
    comparisons follow `rules`.
    """
    if not (folders := run_index.RunIndex(results, tell).folders()):
        raise BadInput(f"no run in {results}: make one with 'torchderby run', or give --results")
    remove_drafts(reports)
    _require_no_clash(folders, reports)
    (reports / ".stamps").mkdir(parents=True, exist_ok=True)
    with FileLock(reports / ".stamps" / "lock"):
        site = _Site(reports, tell, private, rules or Rules())
        site.draw_ahead(folders)
        entries = sorted(site.entries(folders), key=lambda entry: entry.summary.order)
        stamps = {entry.id: entry.stamp for entry in entries}
        records = [entry.record for entry in entries if entry.summary.full]
        series = history.series(records)
        comparisons = site.comparisons(entries)
        statements = _statements(series, comparisons)
        site.histories(series, stamps, statements)
        site.index(
            entries=entries,
            latest_answers=front_page.latest_answers(entries),
            problems=front_page.problems(entries, comparisons, statements),
            comparisons=comparisons,
            series=series,
            statements=statements,
            asv=site.asv(records, series, stamps),
        )
        pages = {"index.html", *site.hashes.pages, *(f"{name}/index.html" for name in stamps)}
        ownership.remove(ownership.outdated(reports, pages, stamps.keys(), private), reports)
    return Published(reports / "index.html", list(stamps), site.hashes.drawn, site.warnings)
