"""Turn a subgraph into a folder that shows its fault without torchderby, with a bug report."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from harness.causes import failure_match
from harness.core.backend import Reproduction
from harness.core.diagnosis import Part
from harness.core.rows import Row
from harness.deploy.folder import in_other_python, model_libraries, requirements
from harness.explain.fault_reducer import FaultReducer, Subgraph
from harness.runner.planning.cases import Case
from harness.subgraphs.protocol import MakeStandalone, RunReproduction

_TEMPLATES = Path(__file__).with_name("templates")
# Python also exits with status 1 after any uncaught error, so the script prints this marker when it meets the fault.
# After a time-out, faulthandler prints its own.
_FAULT_MARKER = "The fault is there"
_FAULT_SHOWN = re.compile(rf"^({re.escape(_FAULT_MARKER)}|Timeout \()", re.MULTILINE)
_EXPORTER = Reproduction(template=_TEMPLATES / "exporter.py.jinja", packages=["onnx", "onnxscript"])
_START_S = 600.0  # beyond --timeout, for importing and for cold caches
_OUTPUT_LINES = 25


def _render(name: str, folders: Sequence[Path], **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, _TEMPLATES]),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    # Our template is read directly, since one in `folders` may have the same name.
    template = environment.from_string((_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))
    return template.render(quoted=ascii, fault_marker=_FAULT_MARKER, **values)


def script(declared: Reproduction, **values: Any) -> str:
    """The text of repro.py."""
    template = declared.template
    return _render("repro.py", [template.parent], template=template.name, **declared.variables, **values)


def copy_files(declared: Reproduction, options: Mapping[str, Any], folder: Path) -> None:
    """Copy the files that the script needs. `options` are the backend's, with the whole path of any file."""
    named = {name: Path(options[option]) for option, name in declared.option_files.items() if option in options}
    for name, source in (declared.files | named).items():
        shutil.copyfile(source, folder / name)


def tool_of(case: Case, subgraph: Subgraph) -> Reproduction | None:
    """How a script calls the tool that is at fault: PyTorch's exporter or the backend. None if that is not declared."""
    return case.info.reproduction if subgraph.until == "run" else _EXPORTER


def assemble(
    reducer: FaultReducer, row: Row, subgraph: Subgraph, tool: Reproduction, packages: Mapping[str, str]
) -> tuple[str, str] | None:
    """Write the reproduction in the subgraph's folder, and run it.

    Returns its requirements.txt and what it printed, or None if it did not show the fault.
    """
    folder, case, timeout_s = subgraph.folder, reducer.fault.case, reducer.timeout_s
    if subgraph.form in ("children", "module"):
        reducer.call_extractor(MakeStandalone(folder))
    copy_files(tool, case.options, folder)
    symptom, message = "wrong", None
    if subgraph.failure:
        symptom = subgraph.failure.symptom
        if symptom == "error":
            message = failure_match.stable_substring(subgraph.failure)
    text = script(
        tool,
        row=row,
        reads=case.info.reads,
        runs=case.info.runs,
        options=dict(row.options),
        symptom=symptom,
        message=message,
        timeout_s=timeout_s,
        has_file=subgraph.form == "file",
    )
    (folder / "repro.py").write_text(text, encoding="utf-8")
    ran = reducer.call_runner(RunReproduction(folder), timeout_s + _START_S)
    if ran.status != 1 or not _FAULT_SHOWN.search(ran.output):
        return None
    needed = ["numpy", "torch", *tool.packages, *model_libraries(folder)]
    output = "\n".join(ran.output.strip().splitlines()[-_OUTPUT_LINES:])
    if case.backend.python and tool is not _EXPORTER:
        packages = in_other_python(packages, tool.packages, row.version)
    return requirements(needed, packages, substitutes={}), output


def report(row: Row, tool: Reproduction, parts: list[Part], pinned: str, output: str, **more: Any) -> str:
    """The text of report.md. `pinned` is that of requirements.txt."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", output + str(parts))))
    values = {"row": row, "parts": parts, "requirements": pinned, "output": output, "fence": fence}
    return _render("report.md", [], in_exporter=tool is _EXPORTER, **values, **more)
