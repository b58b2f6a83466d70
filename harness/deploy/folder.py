"""Assemble a saved folder from a model's bundle and a backend's artefact."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core import records, shape_conditions
from harness.core.backend import Deployment
from harness.core.recipes import TRACE_REPORT
from harness.core.rows import Row
from harness.deploy.bundle import (
    INDEX,
    INTERFACE,
    MODULE,
    NUMPY_EXAMPLE,
    NUMPY_SCRIPT,
    TORCH_EXAMPLE,
    TORCH_SCRIPT,
    Bundle,
)

_HERE = Path(__file__).parent
_MODEL_LIBRARIES = ("cloudpickle", "torchvision", "timm", "transformers", "detectron2")
_PICKLES = (MODULE, "weights.pt")
_HEAD_BYTES = 1 << 22  # Only this much of a file is searched, since a saved module's pickle comes before its tensors.


def model_libraries(folder: Path) -> list[str]:
    """Return the model libraries that the folder's code and pickles mention."""
    code = b""
    files = [*folder.iterdir(), *folder.glob(f"*/{MODULE}")]
    for path in (path for path in files if path.suffix in (".py", ".pkl") or path.name in _PICKLES):
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        code += b"".join(re.findall(rb"^ *(?:from|import) .*", head, re.MULTILINE)) if path.suffix == ".py" else head
    # A tokeniser's pickle holds a vocabulary, which may include a library's name. So a name in quotes does not count.
    return [name for name in _MODEL_LIBRARIES if re.search(rb'(?<!["#])%b(?![a-z"])' % name.encode(), code)]


def requirements(names: Iterable[str], installed: Mapping[str, str], substitutes: Mapping[str, str]) -> str:
    """Return the text of a requirements.txt that pins each package in `names` that is installed.

    `substitutes` maps a package to the name that the file lists in its place.
    """
    versions = {substitutes.get(name, name): installed[name].partition("+")[0] for name in names if name in installed}
    return "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))


def in_other_python(installed: Mapping[str, str], packages: Sequence[str], version: str | None) -> dict[str, str]:
    """Return the package versions for a backend that ran in another Python environment.

    The run recorded only the `version` of that environment's compiler, which is the first of `packages`. The backend's
    other packages are left out, and all remaining versions come from `installed`.
    """
    compiler, *companions = packages or ["torch"]
    return {name: pinned for name, pinned in installed.items() if name not in companions} | {compiler: str(version)}


def _interface(row: Row, bundle: Bundle, graph: str) -> dict[str, Any]:
    """Return the content of interface.json: the row's settings, and the scope of the model or of one of its graphs."""
    scope = row.scope
    assert scope is not None
    entries = bundle.inputs
    if not graph:
        ranges = [scope.inputs[entry.position] for entry in entries]
        entries = [
            replace(entry, least=span.least, most=span.most) for entry, span in zip(entries, ranges, strict=True)
        ]
    return {
        "case": row.case,
        "device": row.device,
        "threads": row.threads,
        "precision": row.precision,
        "inputs": entries,
        "conditions": scope.graph_conditions.get(graph, []) if graph else scope.conditions,
        "fixed": scope.fixed,
        "outputs": bundle.outputs,
        "dropped_outputs": scope.dropped_outputs,
    }


def add_graph(root: Path, name: str, row: Row, bundle: Bundle, deployment: Deployment, artefact: Path | None) -> None:
    """Write the files that `runtime.load` reads for one graph. A model of a single graph has an empty `name`."""
    folder = root / name
    interface = _interface(row, bundle, name)
    if artefact:
        shutil.copytree(artefact, folder / "artefact", ignore=shutil.ignore_patterns(TRACE_REPORT))
    shutil.copyfile(deployment.runtime, folder / "backend.py")
    if interface["conditions"]:
        shutil.copyfile(shape_conditions.__file__, folder / "shape_conditions.py")
    (folder / INTERFACE).write_text(records.dumps(interface, indent=1))


def assemble(
    folder: Path,
    row: Row,
    deployment: Deployment,
    bundle_folder: Path,
    artefact: Path | None,
    installed: Mapping[str, str],
) -> str:
    """Write the row's saved folder, and return a sentence on how to use it, in which {folder} stands for its path.

    `installed` has the version of each package that the row was run with.
    """
    bundle = Bundle.read(bundle_folder)
    runtime_imports_torch = re.search(rb"^import torch\b", deployment.runtime.read_bytes(), re.MULTILINE)
    with_torch = bool(bundle.needs_torch or runtime_imports_torch)

    unwanted = [INDEX, TORCH_SCRIPT, NUMPY_SCRIPT, NUMPY_EXAMPLE if with_torch else TORCH_EXAMPLE]
    if not deployment.loads_module:
        unwanted.append(MODULE)
    shutil.copytree(bundle_folder, folder, ignore=shutil.ignore_patterns(*unwanted), dirs_exist_ok=True)
    for name in bundle.graphs or [""]:
        add_graph(folder, name, row, Bundle.read(bundle_folder / name), deployment, artefact and artefact / name)
    shutil.copyfile(_HERE / "runtime.py", folder / "runtime.py")
    shutil.copyfile(bundle_folder / (TORCH_SCRIPT if with_torch else NUMPY_SCRIPT), folder / "run.py")

    needed = ["numpy", *model_libraries(folder), *deployment.packages, *bundle.packages]
    if with_torch or row.device == "cuda":  # On a GPU, installing torch provides CUDA's libraries.
        needed.append("torch")
    (folder / "requirements.txt").write_text(requirements(needed, installed, deployment.substitutes))
    return " ".join(filter(None, ["Try: python {folder}/run.py", bundle.operand]))
