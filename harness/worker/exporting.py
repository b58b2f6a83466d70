"""Write a model's export, or for generation that of each graph, and quantise it for int8."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from harness.backends.export import files, quantising
from harness.backends.export.graph import OnnxGraph
from harness.core import records
from harness.core.backend import Settings
from harness.core.job import Job
from harness.core.model_spec import GENERATE
from harness.core.protocol import Export
from harness.core.recipes import EXPORT_REPORT, PLAIN, ExportReport
from harness.core.workload import Workload
from harness.models.generation import graphs
from harness.worker import generation

Calls = Iterable[Sequence[torch.Tensor]]


def _calibration(job: Job, workload: Workload) -> Calls:
    from harness.verify import task_metrics  # slow to import

    return task_metrics.calibration(job, workload)


def _calls_of(graph: str, job: Job, workload: Workload) -> Iterator[Sequence[torch.Tensor]]:
    for tensors in _calibration(job, workload):
        yield from graphs.run(workload, tensors)[1][graph]


def _write_one(
    workload: Workload, settings: Settings, request: Export, calibration: Callable[[], Calls]
) -> ExportReport | None:
    form, recipes = request.form, files.recipes_for(workload, request.form, settings.shapes)
    if request.plain and PLAIN in recipes:
        recipes = [PLAIN]
    already_int8 = isinstance(workload.module, OnnxGraph) and workload.module.precision == "int8"
    if settings.precision != "int8" or already_int8:
        return files.write(workload, form, request.folder, settings.shapes, recipes)
    with tempfile.TemporaryDirectory() as floats:
        report = files.write(workload, form, Path(floats), settings.shapes, recipes)
        source, target = files.path_of(form, Path(floats)), files.path_of(form, request.folder)
        if form == "onnx":
            quantising.quantise(source, target, calibration(), settings.device, request.dynamic_int8)
        else:
            from harness.backends.export import torch_quantising  # which needs torchao

            torch_quantising.quantise(source, target, calibration())
    return report


def _write_graphs(job: Job, workload: Workload, request: Export) -> Iterator[ExportReport | None]:
    for name, graph in graphs.of(workload, job.settings.shapes).items():
        (folder := request.folder / name).mkdir()
        settings, calls = graphs.settings_for(job.settings, graph.shapes), partial(_calls_of, name, job, workload)
        yield _write_one(graph.workload, settings, replace(request, folder=folder), calls)
        generation.write_shapes(folder, graph.shapes)


def write(job: Job, workload: Workload, request: Export) -> None:
    """Of a generation's two graphs, the report is that of the one which needed more recipes."""
    if job.program.task == GENERATE:
        reports = list(_write_graphs(job, workload, request))
    else:
        reports = [_write_one(workload, job.settings, request, partial(_calibration, job, workload))]
    if report := max(filter(None, reports), key=lambda report: len(report.dropped), default=None):
        (request.folder / EXPORT_REPORT).write_text(records.dumps(report))
