"""Writes the static site.

The site has an index, a page for each run, a comparison of each run with the previous run, a page of history for each
case, and asv's site.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from harness.core import digest
from harness.core.errors import BadInput, one_line
from harness.report import answers, asv_site, cells, changes, ownership, page, plotting, public, trend
from harness.report.page_hashes import PageHashes
from harness.results import history, run_index, runs
from harness.results.compare import previous
from harness.results.files import write_atomically, write_if_changed
from harness.results.history import RunRecord
from harness.results.privacy import Scrubber

_Statements = dict[tuple[str, str], trend.Statement]  # by machine and case
_ASV_PAGE = "asv/runs.html"  # our page in asv's folder, which marks the folder as ours


class _Facts(NamedTuple):
    """The facts about a run that are needed to draw the index and to choose the runs to compare.

    They are cached as JSON with the run's `RunRecord`, so that an unchanged run need not be parsed again.
    """

    hardware: str
    cpus: int
    answers: Sequence[Sequence[str]]  # each model's title, setting, headline, sentence and times
    statuses: Sequence[Sequence[str]]  # each row's case, name, status, and the stage at which it failed
    warnings: int
    stored_cases: Sequence[Sequence[Any]]  # the fields of each `previous.StoredCase`


@dataclass(frozen=True)
class _SiteRun:
    """A run on the site. A run on several platforms has a `_SiteRun` for each platform."""

    folder: Path
    stamp: str  # a hash of the files in the folder
    record: RunRecord
    facts: _Facts

    @property
    def id(self) -> str:
        return self.record.summary.id


class _Problem(NamedTuple):
    """A case that the index lists under "Needs attention"."""

    name: str
    status: str
    detail: str
    run: run_index.RunSummary
    link: str


@dataclass(frozen=True)
class Published:
    """The outcome of `publish`."""

    index: Path
    runs: list[str]  # the ids of the runs on the site
    drawn: list[str]  # the paths of the pages that were drawn again
    warnings: list[str]


def history_page(machine: str, case: str) -> str:
    """Return the path of the case's history page within the site."""
    return f"history/{digest.slug(machine)}/{digest.slug(case)}.html"


def _stamp(folder: Path) -> str:
    """Return a hash of the run's files. Modification times would not do, because a checkout or a copy changes them."""
    hasher = hashlib.sha256()
    for file in sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")):
        hasher.update(file.name.encode(errors="replace") + file.read_bytes())
    return hasher.hexdigest()


class _Site:
    """Draws the pages that are out of date. Each `_draw_*` method that returns a path is for `PageHashes.fetch`."""

    def __init__(self, reports: Path, tell: Callable[[str], None], private: bool) -> None:
        self._reports = reports
        self._tell = tell
        self._private = private
        self._scrub = Scrubber()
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
        record = history.record(run)
        page.write([run], self._reports, self._private)
        plotting.write(run, ["speedups"], ["svg"], self._reports)
        models = [(model, rows) for model, rows in answers.by_model(run).items() if rows]
        facts = _Facts(
            hardware=cells.hardware(run),
            cpus=run.manifest.machine.cpus,
            answers=[
                [model, cells.setting(rows[0]), answers.headline(rows), answers.answer(run, rows), cells.times(rows)]
                for model, rows in models
            ],
            statuses=[[row.case, f"{row.title} on {row.label}", row.status, row.stage or ""] for row in run.rows],
            warnings=len(run.manifest.warnings),
            stored_cases=previous.stored_cases(run),
        )
        return [record.to_json(), facts]

    def entries(self, folders: Sequence[Path]) -> Iterator[_SiteRun]:
        """Bring each run's page up to date, and yield the runs. A run that cannot be shown adds a warning instead."""
        seen_ids = set()
        for folder in folders:
            try:
                stamp = _stamp(folder)
                parts = self.hashes.fetch(folder.name, stamp, partial(self._draw_run, folder))
            except Exception as error:  # a damaged run must not keep the other runs off the site
                if isinstance(error, OSError) and not str(error.filename).startswith(str(folder)):
                    raise  # the error is in writing the site, not in reading the run
                cause = str(error) if isinstance(error, BadInput) else f"cannot show {folder}: {one_line(error)}"
                self.warnings.append(self._scrub(f"{cause.replace(str(folder), folder.name)}; that run is left out"))
                continue
            for record, facts in parts:
                entry = _SiteRun(folder, stamp, RunRecord.from_json(record), _Facts(*facts))
                if entry.id not in seen_ids:
                    seen_ids.add(entry.id)
                    yield entry

    def _draw_changes(self, old: _SiteRun, new: _SiteRun, earlier: dict[previous.Key, _SiteRun]) -> tuple[str, Any]:
        from harness.results.compare.compare import compare  # SciPy is slow to import

        folders = {entry.id: entry.folder for entry in (old, *earlier.values(), new)}
        opened = {name: self._open(folder, name) for name, folder in folders.items()}
        by_case = {key: opened[entry.id] for key, entry in earlier.items()}
        comparison = compare(opened[old.id], opened[new.id], earlier=by_case)
        path = f"{comparison.new.id}/changes.html"
        self._write(path, "changes.html", comparison=comparison)
        cases = {change.new.case: trend.CaseChange.of(change) for change in comparison.changes if change.new}
        return path, {"headline": changes.headline(comparison), "failed": comparison.failed, "cases": cases}

    def comparisons(self, entries: Sequence[_SiteRun]) -> dict[str, Any]:
        """Bring each run's comparison with its previous run up to date, and return the comparisons' outcomes by run."""
        by_id = {entry.id: entry for entry in entries}
        summaries = [entry.record.summary for entry in entries]

        def cases_in(summary: run_index.RunSummary) -> list[previous.StoredCase]:
            return [previous.StoredCase(*fields) for fields in by_id[summary.id].facts.stored_cases]

        outcomes = {}
        for index, summary in enumerate(summaries):
            keys = [(stored.case, stored.machine) for stored in cases_in(summary)]
            previous_run, run_by_case = previous.find(summary, keys, reversed(summaries[:index]), cases_in)
            if summary.kind != "calibrate" and previous_run and not set(previous_run.models).isdisjoint(summary.models):
                old, new = by_id[previous_run.id], by_id[summary.id]
                earlier = {key: by_id[earlier_run.id] for key, earlier_run in run_by_case.items()}
                sources = [entry.stamp for entry in (old, new, *earlier.values())]
                draw = partial(self._draw_changes, old, new, earlier)
                outcomes[summary.id] = self.hashes.fetch(f"{summary.id}/changes", sources, draw)
        return outcomes

    def _draw_history(self, path: str, **values: Any) -> tuple[str, None]:
        self._write(path, "history.html", history_page=history_page, **values)
        return path, None

    def histories(self, series: asv_site.Series, stamps: dict[str, str], statements: _Statements) -> None:
        """Bring the history page of each machine and case up to date."""
        machines_by_case: dict[str, list[str]] = {}
        for machine, case in series:
            machines_by_case.setdefault(case, []).append(machine)
        for (machine, case), steps in series.items():
            path = history_page(machine, case)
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
        if self._write("index.html", "index.html", warnings=self.warnings, history_page=history_page, **values):
            self.hashes.drawn.append("index.html")


def _statements(series: asv_site.Series, comparisons: dict[str, Any]) -> _Statements:
    """Return the summary of each case's history."""
    statements = {}
    for (machine, case), steps in series.items():
        compared = {step.summary.id: comparisons.get(step.summary.id, {}).get("cases", {}) for step in steps}
        by_run = {run: trend.CaseChange(*cases[case]) for run, cases in compared.items() if case in cases}
        statements[machine, case] = trend.statement(steps, by_run)
    return statements


def _problems(entries: Sequence[_SiteRun], comparisons: dict[str, Any]) -> list[_Problem]:
    """Return the cases whose latest result on a machine is wrong, failed, unverified or slower, newest first."""
    seen = set()
    problems = []
    for entry in reversed(entries):
        summary = entry.record.summary
        compared = comparisons.get(entry.id, {}).get("cases", {})
        for case, name, status, stage in entry.facts.statuses:
            if summary.kind == "calibrate" or status == "unavailable" or (summary.machine, case) in seen:
                continue
            seen.add((summary.machine, case))
            if status in ("wrong", "failed", "unverified"):
                link = f"{entry.id}/index.html#{digest.slug(case)}"
                problems.append(_Problem(name, status, f"at {stage}" if status == "failed" else "", summary, link))
            elif case in compared and (change := trend.CaseChange(*compared[case])).change == "slower":
                problems.append(_Problem(name, "slower", f"by {change.time}", summary, f"{entry.id}/changes.html"))
    return problems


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


def publish(results: Path, reports: Path, tell: Callable[[str], None], private: bool = False) -> Published:
    """Write or update the site of all runs in `results`, and remove our pages that do not belong to it.

    `tell` receives progress messages. With `private`, the pages also show the user's own text and images.
    """
    if not (folders := run_index.RunIndex(results, tell).folders()):
        raise BadInput(f"no run in {results}: make one with 'torchderby run', or give --results")
    _require_no_clash(folders, reports)
    (reports / ".stamps").mkdir(parents=True, exist_ok=True)
    with FileLock(reports / ".stamps" / "lock"):
        site = _Site(reports, tell, private)
        entries = sorted(site.entries(folders), key=lambda entry: entry.record.summary.order)
        stamps = {entry.id: entry.stamp for entry in entries}
        records = [entry.record for entry in entries if entry.record.summary.full]
        series = history.series(records)
        comparisons = site.comparisons(entries)
        statements = _statements(series, comparisons)
        site.histories(series, stamps, statements)
        site.index(
            entries=entries,
            problems=_problems(entries, comparisons),
            comparisons=comparisons,
            series=series,
            statements=statements,
            asv=site.asv(records, series, stamps),
        )
        pages = {"index.html", *site.hashes.pages, *(f"{name}/index.html" for name in stamps)}
        ownership.remove(ownership.outdated(reports, pages, stamps.keys(), private), reports)
    return Published(reports / "index.html", list(stamps), site.hashes.drawn, site.warnings)
