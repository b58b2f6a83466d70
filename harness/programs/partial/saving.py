"""Assemble the saved folder of a model that was compiled in parts. The parent does this, so no torch is imported."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.core.backend import Deployment
from harness.core.errors import BadInput
from harness.core.paths import ROOT
from harness.core.rows import Row
from harness.deploy import folder as folders
from harness.deploy.bundle import INDEX, Bundle
from harness.programs.partial import files

ARTEFACT, BUNDLE = "artefact", "bundle"  # the subfolders of a part's build that a saved folder is made from
# The files of ours that the folder holds, by their names there. They import each other as members of one package.
_SOURCES = {
    "runtime.py": "programs/partial/runtime.py",
    "swapping.py": "programs/partial/swapping.py",
    "graph.py": "deploy/runtime.py",
    "trees.py": "core/tensors/trees.py",
    "reachable.py": "core/tensors/reachable.py",
    "shape_conditions.py": "core/shape_conditions.py",
}


def assemble(
    folder: Path,
    row: Row,
    deployment: Deployment,
    bundle_folder: Path,
    artefact: Path | None,
    installed: Mapping[str, str],
) -> str:
    """Write a subfolder for each build, and the code that swaps the builds in. Return a sentence on how to use them."""
    if artefact is None:
        raise BadInput(f"{row.title} on {row.backend} is your model as it is, so it has no parts to save")
    names = dict.fromkeys(part["build"] for part in json.loads((artefact / files.PARTS).read_bytes()))
    bundles = {name: Bundle.read(artefact / name / BUNDLE) for name in names}
    # The saved parts are verified inside the pickled copy of the model that the bundle holds.
    refusals = [bundle.module_refusal for bundle in (Bundle.read(bundle_folder), *bundles.values())]
    if refusal := next(filter(None, [files.Report.read(artefact).save_refusal, *refusals]), None):
        raise BadInput(f"{row.title} on {row.backend} cannot be saved: {refusal}")
    for name, bundle in bundles.items():
        shutil.copytree(artefact / name / BUNDLE, folder / name, ignore=shutil.ignore_patterns(INDEX))
        for layout in (artefact / name).glob("*.pkl"):
            shutil.copyfile(layout, folder / name / layout.name)
        folders.add_graph(folder, name, row, bundle, deployment, artefact / name / ARTEFACT)
    shutil.copyfile(artefact / files.PARTS, folder / files.PARTS)
    for name, source in _SOURCES.items():
        text = (ROOT / "harness" / source).read_text(encoding="utf-8")
        (folder / name).write_text(re.sub(r"(?m)^from harness[\w.]* import", "from . import", text), encoding="utf-8")
    needed = ["numpy", "torch", "cloudpickle", *folders.model_libraries(folder), *deployment.packages]
    (folder / "requirements.txt").write_text(folders.requirements(needed, installed, deployment.substitutes))
    return "In your program, import runtime.py from {folder}, and call runtime.swap(model)."
