"""Run the user's own ONNX file as a backend (`--backend FILE.onnx`), in place of the model's export.

This module imports ONNX, so import it only if the user gave such a file.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.backends.export import files, given_file, onnx_models
from harness.core import digest
from harness.core.backend import Shapes
from harness.core.errors import BadInput
from harness.core.protocol import BackendInfo, Export, FileFit
from harness.core.workload import Workload
from harness.models import inputs
from harness.models.load_context import LoadContext
from harness.programs.program import Program
from harness.verify.tasks import OWN_METRIC


def describe(runtime: BackendInfo, file: str) -> BackendInfo:
    """Describe the backend that runs this file on ONNX Runtime, in whatever precision the file has."""
    try:
        precision, content_digest = given_file.describe(Path(file))
    except BadInput:
        return runtime  # `fit` will refuse the file when the model is loaded.
    return replace(
        runtime,
        file_precision=precision,
        digest=digest.of(runtime.digest, content_digest),
        declined=[],
        note=f"This is your file, on ONNX Runtime {runtime.version}.",
    )


def fit(
    program: Program, workload: Workload, file: str, context: LoadContext, data_shapes: Sequence[Shapes]
) -> FileFit:
    """Match the file's inputs and outputs to the model's. Raise `BadInput` if their names cannot be matched."""
    facts = program.job.program
    outputs = [output.name for output in program.outputs() if output.counts]
    try:
        model, weight_files = onnx_models.read(Path(file), weights=False)
        match = given_file.match(model, inputs.input_names(workload), program.outputs())
        if len(match.outputs) < len(outputs) and (facts.is_detector or facts.task == OWN_METRIC):
            raise BadInput(f"the model's boxes or metric need all of its outputs: {', '.join(outputs)}")
    except BadInput as error:
        raise BadInput(f"{Path(file).name} does not fit it: {error}") from error
    context.files += map(str, weight_files)
    positions = list(match.outputs.values())
    example_shapes = tuple(tuple(tensor.shape) for tensor in inputs.example_of(workload))
    return FileFit(
        misfit=given_file.misfit(model, match, [example_shapes, *data_shapes]),
        output_positions=positions,
        missing_outputs=[name for position, name in enumerate(outputs) if position not in positions],
        renamed_outputs={name: outputs[place] for name, place in match.outputs.items() if name != outputs[place]},
    )


def export(program: Program, workload: Workload, file: str, request: Export) -> None:
    """Write a copy of the file that has the interface of the model's own export."""
    input_names = inputs.input_names(workload)
    target = files.path_of(request.form, request.folder)
    given_file.write(Path(file), input_names, program.outputs(), inputs.example_of(workload), target)
