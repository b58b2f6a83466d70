"""Write a reproduction: a subgraph, a script that shows the subgraph's fault without torchderby, and a bug report."""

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
_EXPORTER = Reproduction(
    template=_TEMPLATES / "exporter.py.jinja", packages=["onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu"]
)
_STARTUP_S = 600.0  # the time that the script gets in addition to --timeout, for its imports and for cold caches
_OUTPUT_LINES = 25  # how many of the script's last lines of output the bug report quotes


def _render(name: str, folders: Sequence[Path], **values: Any) -> str:
    """Render the template of the file `name`. The templates that it includes are looked up in `folders` first."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, _TEMPLATES]),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    # Our template is read directly, since a template in `folders` may have the same name.
    template = environment.from_string((_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))
    return template.render(quoted=ascii, fault_marker=_FAULT_MARKER, **values)


def script(declared: Reproduction, **values: Any) -> str:
    """Return the text of repro.py, whose function `run` comes from the template that the tool declared."""
    template = declared.template
    return _render("repro.py", [template.parent], template=template.name, **declared.variables, **values)


def copy_files(declared: Reproduction, options: Mapping[str, Any], folder: Path) -> None:
    """Copy the files that the script needs into `folder`. `options` are the backend's options, with full file paths."""
    option_files = {name: Path(options[option]) for option, name in declared.option_files.items() if option in options}
    for name, source in (declared.files | option_files).items():
        shutil.copyfile(source, folder / name)


def tool_of(case: Case, subgraph: Subgraph) -> Reproduction | None:
    """Return the `Reproduction` of the tool at fault, which is the backend or PyTorch's exporter.

    Return None if the backend is at fault and declares no `Reproduction`.
    """
    return case.info.reproduction if subgraph.until == "run" else _EXPORTER


def write(reducer: FaultReducer, row: Row, subgraph: Subgraph, tool: Reproduction) -> None:
    """Write the reproduction in the subgraph's folder."""
    folder = subgraph.folder
    case = reducer.fault.case
    timeout_s = reducer.timeout_s
    if subgraph.form in ("children", "module"):
        reducer.call_extractor(MakeStandalone(folder))
    copy_files(tool, case.options, folder)
    symptom = "wrong"
    message = None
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


def confirm(
    reducer: FaultReducer, row: Row, folder: Path, tool: Reproduction, packages: Mapping[str, str]
) -> tuple[str, str] | None:
    """Run the reproduction in this folder.

    Return the text of requirements.txt and the end of the script's output, or None if the fault did not occur.
    """
    case = reducer.fault.case
    result = reducer.call_runner(RunReproduction(folder), reducer.timeout_s + _STARTUP_S)
    if result.status != 1 or not _FAULT_SHOWN.search(result.output):
        return None
    needed_packages = ["numpy", "torch", *tool.packages, *model_libraries(folder)]
    output = "\n".join(result.output.strip().splitlines()[-_OUTPUT_LINES:])
    if case.backend.python and tool is not _EXPORTER:
        packages = in_other_python(packages, tool.packages, row.version)
    return requirements(needed_packages, packages, substitutes={}), output


def report(row: Row, tool: Reproduction, parts: list[Part], pinned: str, output: str, **extra_values: Any) -> str:
    """Return the text of the bug report, report.md. `pinned` is the text of requirements.txt."""
    # A code fence must be longer than any sequence of backticks in the text that it encloses.
    fence = "`" * max(3, *(len(backticks) + 1 for backticks in re.findall("`*", output + str(parts))))
    values = {"row": row, "parts": parts, "requirements": pinned, "output": output, "fence": fence}
    return _render("report.md", [], in_exporter=tool is _EXPORTER, **values, **extra_values)
