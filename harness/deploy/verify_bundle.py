"""Check a saved folder against the reference, in a worker, before `save` hands it to the user."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from harness.backends.export.graph import as_in_file
from harness.core import user_code
from harness.core.backend import Backend, Settings
from harness.deploy import bundle
from harness.verify import arrays, comparators, judge
from harness.verify.reference.stored import Reference
from harness.verify.tensors import ReferenceOutput


def _as_timed(backend: Backend, settings: Settings, artefact: Path, tensors: list[list[torch.Tensor]]) -> list[Any]:
    runnable, answers = backend.load(None, settings, artefact), []
    for own in tensors:
        inputs = tuple(tensor.to(settings.device).contiguous() for tensor in own)
        runnable.bind(tuple(map(as_in_file, inputs)) if backend.reads == "onnx" else inputs, {})
        runnable()
        answers.append({path: ReferenceOutput(values) for path, values in arrays.to_arrays(runnable.outputs()).items()})
    return answers


def fault(
    folder: Path,
    reference_folder: Path,
    artefact: Path | None,
    backend: Backend,
    settings: Settings,
    load: Callable[[ModuleType, Path], Callable[..., Any]],
) -> str | None:
    """Let the backend finish the saved folder, and return what is wrong with the folder's answers, or None.

    `load` loads the folder with the folder's own runtime.py. If the row was judged by values, the answers are compared
    with the reference. If it was judged by its boxes or its task, they must equal those of the build that was timed.
    """
    reference = Reference.read(reference_folder)
    inputs = list(map(reference.inputs, range(len(reference.descriptions))))
    direct = comparators.by_values(reference_folder) or backend.reads == "module"
    timed = None if direct or artefact is None else _as_timed(backend, settings, artefact, inputs)
    names = bundle.Bundle.read(bundle.folder_in(reference_folder))
    backend.finish_saving(folder, settings, names.input_names, names.outputs)
    runtime = user_code.import_file(folder / "runtime.py", "saved")
    model = load(runtime, folder)
    for index, description in enumerate(reference.descriptions):
        answer = timed[index] if timed else reference.answer(index)
        outputs = model(dict(zip(names.input_names, inputs[index], strict=True)))
        got = dict(zip(answer, map(arrays.to_array, outputs.values()), strict=True))
        if (finding := judge.worst(answer, {} if timed else reference.budgets[index], got)).wrong:
            return finding.reason(description).text
    return None
