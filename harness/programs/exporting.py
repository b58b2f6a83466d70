"""Export one graph, and quantise the export if the precision is int8."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from harness.backends.export import files, quantising
from harness.core.backend import Settings
from harness.core.protocol import Export
from harness.core.recipes import PLAIN, ExportReport
from harness.core.workload import Workload

Calls = Iterable[Sequence[torch.Tensor]]  # the input tensors of each call


def quantise(float_folder: Path, request: Export, device: str, calibration: Calls) -> None:
    """Write an int8 copy of the export in `float_folder` into the request's folder."""
    source = files.path_of(request.form, float_folder)
    target = files.path_of(request.form, request.folder)
    if request.form == "onnx":
        quantising.quantise(source, target, calibration, device, request.dynamic_int8)
    else:
        from harness.backends.export import torch_quantising  # It needs torchao, which is optional.

        torch_quantising.quantise(source, target, calibration)


def write(workload: Workload, settings: Settings, request: Export, calibration: Callable[[], Calls]) -> ExportReport:
    """Export the workload into the request's folder. `calibration` is called only for int8."""
    recipes = files.recipes_for(workload, request.form, settings.shapes)
    if request.plain and PLAIN in recipes:
        recipes = [PLAIN]
    if settings.precision != "int8":
        return files.write(workload, request.form, request.folder, settings.shapes, recipes)
    with tempfile.TemporaryDirectory() as float_folder:
        report = files.write(workload, request.form, Path(float_folder), settings.shapes, recipes)
        quantise(Path(float_folder), request, settings.device, calibration())
    return report
