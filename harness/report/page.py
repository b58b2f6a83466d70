"""Pages that stand alone, each one HTML file: a run with its downloads, several side by side, or a comparison."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core import digest
from harness.report import charts, diagnoses, drawing, html, public
from harness.store.files import write_if_changed
from harness.store.privacy import Scrubber
from harness.store.runs import Run
from harness.track.outcome import Comparison

_DEFAULTED = {"inputs": "inputs", "tolerance": "tolerance", "resolve": "resolve", "budget": "budget_s"}


def repeat_command(run: Run) -> str:
    """As it was typed, or for a run from Python, the command that does the same."""
    if run.info.get("command"):
        return shlex.join(run.info["command"])
    plan = run.info["plan"]
    if any(model.get("kind") == "live" for model in plan["models"]):
        return "harness.run(module, inputs)  # in Python"
    words = ["torchderby", run.info["kind"]]  # before format 3, a run from Python stored no command
    for model in plan["models"]:
        function = "".join(model["name"].partition(":")[1:])
        words.append(model["file"] + function if model.get("file") else model["name"])
    for backend in plan["backends"]:
        script = (backend.get("version") or "").endswith(".py")
        words += ["--backend", backend["version"] if script else backend["name"]]
    flags = {"device": plan["device"], "threads": plan["threads"]} | {
        flag: plan.get(key) for flag, key in _DEFAULTED.items()
    }
    if not any(model.get("file") for model in plan["models"]):
        for axis in ("batch", "size"):
            if len(values := {getattr(row, axis) for row in run.rows}) == 1:
                flags[axis] = values.pop()
    words += [word for flag, value in flags.items() if value for word in (f"--{flag}", str(value))]
    return shlex.join([*words, *["--quick"] * plan["quick"]])


@dataclass(frozen=True)
class Section:
    """A run on a page. `prefix` keeps its anchors and files apart from other runs' there."""

    run: Run
    logs: dict[str, str]
    prefix: str

    def anchor(self, name: str) -> str:
        return self.prefix + digest.slug(name)


def write(runs: Sequence[Run], reports: Path) -> Path:
    """Write the page of these runs, and return its path. A single run's speed-ups are also saved as a picture."""
    folder = reports / (f"{runs[0].id}-and-{digest.of([run.id for run in runs])[:6]}" if runs[1:] else runs[0].id)
    runs = [part for run in runs for part in run.parts]
    several, scrub = len(runs) > 1, Scrubber()
    sections = [Section(public.scrubbed(run, scrub), public.logs(run, scrub), f"{run.id}-" * several) for run in runs]
    files: dict[str, bytes | str] = {}
    for section in sections:
        files |= {section.prefix + name: content for name, content in public.downloads(section.run)}
        logged = (row for row in section.run.rows if row.case in section.logs)
        files |= {section.prefix + public.log_name(row): section.logs[row.case] for row in logged}
    if not several and charts.marked(runs[0].rows):
        files["speedups.svg"] = html.render("speedups.svg", run=runs[0])
    helpers = {"drawing_of": drawing.of, "diagnosis_of": diagnoses.of, "log_name": public.log_name}
    files["index.html"] = html.render("runs.html", sections=sections, repeat_command=repeat_command, **helpers)
    for name, content in files.items():
        write_if_changed(folder / name, content)
    return folder / "index.html"


def write_changes(comparison: Comparison, reports: Path) -> Path:
    path = reports / f"{comparison.old.id}-to-{comparison.new.id}.html"
    write_if_changed(path, html.render("changes.html", comparison=comparison))
    return path
