"""Export one graph, and quantise the export if the precision is int8."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.backends.export import files, quantising
from harness.core import digest, records
from harness.core.backend import Settings
from harness.core.protocol import Export
from harness.core.recipes import EXPORT_REPORT, PLAIN, ExportReport
from harness.core.workload import Workload
from harness.models.inputs import wrapper_path

Calls = quantising.Calls


def quantise(
    float_folder: Path, request: Export, settings: Settings, calibration: Calls, wrappers: Sequence[str] = ()
) -> None:
    """Write an int8 copy of the export in `float_folder` into the request's folder.

    `wrappers` are the attribute names that precede the user's module paths in the export.
    """
    source = files.path_of(request.form, float_folder)
    target = files.path_of(request.form, request.folder)
    mix = settings.mix.inside(wrappers)
    if request.form == "onnx":
        ranges = None
        if request.float_export:  # The run's other mixes of this export need not be calibrated again.
            ranges = request.job.folder / f"ranges-{digest.of(str(request.float_export), mix.calibration)}.json"
        quantising.quantise(source, target, calibration, settings.device, request.dynamic_int8, mix, ranges)
    else:
        from harness.backends.export import torch_quantising  # It needs torchao, which is optional.

        torch_quantising.quantise(source, target, calibration, mix)


def write(workload: Workload, settings: Settings, request: Export, calibration: Callable[[], Calls]) -> ExportReport:
    """Export the workload into the request's folder. `calibration` is called only for int8."""
    recipes = files.recipes_for(workload, request.form, settings.shapes)
    if request.plain and PLAIN in recipes:
        recipes = [PLAIN]
    if settings.precision != "int8":
        return files.write(workload, request.form, request.folder, settings.shapes, recipes)
    with tempfile.TemporaryDirectory() as scratch:
        if float_folder := request.float_export:
            report = records.parse(ExportReport, json.loads((float_folder / EXPORT_REPORT).read_bytes()))
        else:
            report = files.write(workload, request.form, float_folder := Path(scratch), settings.shapes, recipes)
        quantise(float_folder, request, settings, calibration(), [files.INNER, *wrapper_path(workload.module)])
    return report
