"""Check a saved folder against the reference, in a worker, before `save` hands it to the user."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from harness.backends.export.graph import as_in_file
from harness.core import user_code
from harness.core.backend import Backend, Settings
from harness.deploy import bundle, saved_example
from harness.verify import arrays, comparators, judge
from harness.verify.reference.stored import Reference
from harness.verify.tensors import ReferenceOutput


def _as_timed(backend: Backend, settings: Settings, artefact: Path, test_inputs: list[list[torch.Tensor]]) -> list[Any]:
    """Return the outputs of the build that was timed, as a reference for each of these inputs."""
    runnable = backend.load(None, settings, artefact)
    answers = []
    for tensors in test_inputs:
        inputs = tuple(tensor.to(settings.device).contiguous() for tensor in tensors)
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
    load: Callable[[ModuleType, Path, Path], Callable[..., Any]],
) -> str | None:
    """Let the backend finish the saved folder, and return what is wrong with the folder's answers, or None.

    `load` loads the folder with the folder's own runtime.py. If the row was judged by values, the answers are compared
    with the reference. If the row was judged by its boxes or its task, they must match the build that was timed.
    """
    reference = Reference.read(reference_folder)
    inputs = list(map(reference.inputs, range(len(reference.descriptions))))
    uses_reference = comparators.by_values(reference_folder) or backend.reads == "module"
    timed = None if uses_reference or artefact is None else _as_timed(backend, settings, artefact, inputs)
    model_bundle = bundle.Bundle.read(bundle.folder_in(reference_folder))
    saved_example.blank_archives(folder)
    backend.finish_saving(folder, settings, model_bundle.input_names, model_bundle.outputs)
    runtime = user_code.import_file(folder / "runtime.py", "saved")
    model = load(runtime, folder, bundle.folder_in(reference_folder))
    for index, description in enumerate(reference.descriptions):
        answer = timed[index] if timed else reference.answer(index)
        outputs = model(dict(zip(model_bundle.input_names, inputs[index], strict=True)))
        got = dict(zip(answer, map(arrays.to_array, outputs.values()), strict=True))
        if (diff := judge.worst(answer, {} if timed else reference.budgets[index], got)).wrong:
            return diff.reason(description).text
    return None
