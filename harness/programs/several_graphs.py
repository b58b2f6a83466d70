"""The base class for programs in which a call runs several graphs, each of which a backend compiles separately.

Every folder that would hold a single graph's export, build or saved files has a subfolder for each graph instead.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.backends.export import files
from harness.core import scope
from harness.core.backend import Backend, Runnable, Settings, Shapes
from harness.core.job import Job
from harness.core.protocol import Export
from harness.core.recipes import ExportReport
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.deploy.bundle import INTERFACE
from harness.programs import exporting
from harness.programs.program import Program

_SHAPES = "shapes.json"  # In an export's folder, this file holds `Graph.shapes` for each graph, by its name.


class Graph(NamedTuple):
    """A graph to compile. `shapes` holds the input shapes that its build must serve, as `Settings.shapes` does.

    `also_verified` holds any further shapes that the graph gets when the whole workload is called at its listed shapes.
    With `takes_first_inputs`, the graph's inputs are the first inputs of the whole workload.
    """

    workload: Workload
    shapes: tuple[Shapes, ...]
    also_verified: Sequence[Shapes] = ()
    takes_first_inputs: bool = False


class SeveralGraphs(Program, ABC):
    @classmethod
    @abstractmethod
    def graphs(cls, workload: Workload, served: Sequence[Shapes]) -> dict[str, Graph]:
        """Split the workload into its graphs, by name. `served` has the shapes of the workload's own inputs."""

    @classmethod
    @abstractmethod
    def combine(cls, loaded: Mapping[str, Runnable], settings: Settings, job: Job | None) -> Runnable:
        """Return the runnable whose call runs these loaded graphs, and gives the whole workload's output."""

    @abstractmethod
    def calibration_calls_of(self, graph: str, workload: Workload) -> exporting.Calls:
        """Return the inputs that reach this graph in the calls that calibrate int8."""

    @classmethod
    def settings_of_graph(cls, settings: Settings, shapes: Sequence[Shapes]) -> Settings:
        """Return the settings for a single graph, whose inputs differ from those of the whole workload."""
        return replace(settings, shapes=tuple(shapes), integers={})

    def export(self, workload: Workload, request: Export) -> ExportReport | None:
        """Export each graph. Return the report of the graph with the most dropped recipes, with all the conditions."""
        graphs = self.graphs(workload, self.job.settings.shapes)
        reports = []
        conditions = {}
        for name, graph in graphs.items():
            (request.folder / name).mkdir()
            settings = self.settings_of_graph(self.job.settings, graph.shapes)
            graph_request = replace(request, folder=request.folder / name)
            calibration = partial(self.calibration_calls_of, name, workload)
            reports.append(exporting.write(graph.workload, settings, graph_request, calibration))
            conditions[name] = [
                condition
                for condition in reports[-1].conditions
                if all(scope.admits([condition], shapes) for shapes in graph.also_verified)
            ]
        (request.folder / _SHAPES).write_text(json.dumps({name: graph.shapes for name, graph in graphs.items()}))
        return replace(
            max(reports, key=lambda report: len(report.dropped)),
            conditions=[
                entry for name, graph in graphs.items() if graph.takes_first_inputs for entry in conditions[name]
            ],
            graph_conditions=conditions,
        )

    @classmethod
    def wrap(cls, backend: Backend, job: Job | None = None) -> Backend:
        return _ForEachGraph(backend, cls, job)


class _ForEachGraph(Backend):
    """Calls a backend once for each of a program's graphs."""

    def __init__(self, backend: Backend, program: type[SeveralGraphs], job: Job | None) -> None:
        self._job = job
        self._backend = backend
        self._program = program
        self.reads = backend.reads
        self.traces = backend.traces

    def version(self) -> str:
        return self._backend.version()

    def _graphs(self, source: Any, settings: Settings, folder: Path) -> Iterator[tuple[str, Any, Settings]]:
        """Yield the name of each graph, with the source and the settings that the backend gets for it."""
        settings_for = partial(self._program.settings_of_graph, settings)
        if self.reads == "module":
            for name, graph in self._program.graphs(source, settings.shapes).items():
                yield name, graph.workload, settings_for(graph.shapes)
        elif source is None:  # `save` loads a finished build without its export.
            for name in sorted(path.name for path in folder.iterdir() if path.is_dir()):
                yield name, None, settings_for(())
        else:
            for name, calls in json.loads(source.with_name(_SHAPES).read_bytes()).items():
                shapes = [tuple(map(tuple, call)) for call in calls]
                yield name, files.path_of(self.reads, source.parent / name), settings_for(shapes)

    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        for name, graph_source, graph_settings in self._graphs(source, settings, folder):
            (folder / name).mkdir()
            self._backend.build(graph_source, graph_settings, folder / name)

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        loaded = {}
        for name, graph_source, graph_settings in self._graphs(source, settings, folder):
            (folder / name).mkdir(exist_ok=True)
            runnable = loaded[name] = self._backend.load(graph_source, graph_settings, folder / name)
            if self.reads == "module":
                # The backend may compile in its first call, so make that call before the next load changes the
                # compiler's global settings.
                runnable.bind(trees.map_tensors(torch.clone, graph_source.inputs), {})
                runnable()
                runnable.outputs()
        return self._program.combine(loaded, settings, self._job)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        finish_saving_each(self._backend, folder, settings)


def finish_saving_each(backend: Backend, folder: Path, settings: Settings) -> None:
    """Let the backend finish each graph's subfolder of a saved folder."""
    for file in sorted(folder.glob(f"*/{INTERFACE}")):
        interface = json.loads(file.read_bytes())
        graph_inputs = [entry["name"] for entry in interface["inputs"]]
        backend.finish_saving(file.parent, settings, graph_inputs, interface["outputs"])
