"""The worker that holds a model's intermediate values and writes its subgraphs. It never runs the backend."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatchmethod
from pathlib import Path
from typing import Any

import torch

from harness.backends.export import files
from harness.core.diagnosis import Part
from harness.core.protocol import Done, Request
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.programs import registry as programs
from harness.subgraphs import locations, module_calls, protocol, subgraph_files
from harness.subgraphs.module_calls import ModuleCall
from harness.subgraphs.onnx_graph import OnnxFile
from harness.subgraphs.subgraph_files import Calls
from harness.subgraphs.torch_graph import TorchGraph
from harness.verify import comparators, judge
from harness.verify.reference import reference_calls
from harness.verify.reference.stored import Reference
from harness.verify.tensors import ReferenceOutput, limits_for

_CONTROLS = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}


class Extractor:
    @singledispatchmethod
    def answer(self, request: Request[Any]) -> Any:
        raise NotImplementedError(request)

    @answer.register
    def _open_model(self, request: protocol.OpenModel) -> Done:
        self._job = request.job
        self._budget = request.budget
        self._input = request.wrong_input or 0
        self._workload = workload = programs.program_of(self._job).workload()
        self._wrappers = locations.wrapper_path(workload.module)
        self._reference = Reference.read(request.reference) if request.reference else None
        self._calls = self._calls_of(trees.tensors((workload.inputs, workload.kwargs)))
        arguments = [trees.with_tensors((workload.inputs, dict(workload.kwargs)), call) for call in self._calls]
        self._current = ModuleCall(workload.module, "", None, arguments)
        return Done()

    def _calls_of(self, example: list[torch.Tensor]) -> Calls:
        """The inputs that the build saw, and a second set if it takes another input or shape to show the fault."""
        served, device = self._job.settings.shapes, self._job.settings.device
        own, last = tuple(tensor.shape for tensor in example), example
        if self._reference and self._input:
            last = [tensor.to(device) for tensor in self._reference.inputs(self._input)]
        if len(served) < 2:
            return [example, last] if self._input else [example]
        if served[0] == own and self._budget is None:
            last = list(map(shapes.tiled, example, served[1]))
        return [list(map(shapes.tiled, example, served[0])), last]

    @answer.register
    def _open_file(self, request: protocol.OpenFile) -> protocol.FileInfo:
        path = files.path_of("onnx", request.export)
        calls = self._calls if self._job.spec.dynamic else self._calls[-1:]
        self._file = graph = OnnxFile(
            path, calls, locations.wrappers_in_export(self._job, self._wrappers), request.independent
        )
        reference, sound = self._reference, None
        if reference and graph.stuck is None and comparators.by_values(reference.folder):
            got = dict(zip(reference.paths[self._input], graph.outputs(), strict=False))
            sound = not judge.worst(reference.answer(self._input), reference.budgets[self._input], got).wrong
        return protocol.FileInfo(nodes=len(graph), stuck=graph.stuck, sound=sound)

    @answer.register
    def _open_children(self, request: protocol.OpenChildren) -> protocol.PartCount:
        self._children = module_calls.children(self._current)
        return protocol.PartCount(len(self._children))

    @answer.register
    def _descend(self, request: protocol.Descend) -> Done:
        self._current = self._children[request.child]
        return Done()

    @answer.register
    def _open_graph(self, request: protocol.OpenGraph) -> protocol.PartCount:
        module, call = subgraph_files.module(request.folder), self._current
        inner = "" if type(module) is type(call.module) else "parts.0"
        try:
            self._graph = TorchGraph(
                module, subgraph_files.inputs(request.folder), inner, call.path, call.line, self._wrappers
            )
        except Exception:  # it cannot be exported, which may be the very fault
            traceback.print_exc()
            return protocol.PartCount(0)
        return protocol.PartCount(len(self._graph))

    def _save_expected(self, folder: Path, least: float) -> None:
        """Store a subgraph's right outputs. As for a model, float64 gives them, and eager's error sets the budget."""
        job, tensors = self._job, subgraph_files.inputs(folder)[-1]
        workload = Workload(module=subgraph_files.module(folder), inputs=tuple(tensors))
        eager = reference_calls.run_model(job, workload, tensors)
        try:
            wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
            in_float64 = replace(workload, module=subgraph_files.module(folder).double())
            exact = reference_calls.run_model(
                job, in_float64, wide, reference_calls.float64_by_default(), reference_calls.Float64()
            )
        except Exception:  # not every operator has float64
            exact = eager
        answer = {path: ReferenceOutput(values) for path, values in exact.items()}
        budgets = judge.budgets_for([(answer, eager)], limits_for(job.judged_precision, job.settings.device))
        subgraph_files.save_expected(folder, list(exact.values()), [max(budgets[path], least) for path in exact])

    def _write(self, form: str, parts: Sequence[int], path: Path) -> list[Part]:
        if form == "file":
            return self._file.write(parts, path, self._budget)
        if form == "graph":
            written = self._graph.write(parts, path)
        elif form in _CONTROLS:
            example = torch.linspace(-2, 2, 256, device=self._job.settings.device).view(1, 4, 8, 8)
            written = module_calls.write([ModuleCall(_CONTROLS[form](), form, None, [((example,), {})])], path, [])
        else:
            calls = [self._current] if form == "module" else [self._children[part] for part in parts]
            written = module_calls.write(calls, path, self._wrappers)
        if self._budget is not None:
            self._save_expected(path, self._budget)
        return written

    @answer.register
    def _write_subgraph(self, request: protocol.WriteSubgraph) -> protocol.Written:
        try:
            return protocol.Written(self._write(request.form, request.parts, request.folder))
        except Exception:
            traceback.print_exc()
            return protocol.Written(None)

    @answer.register
    def _find_source_line(self, request: protocol.FindSourceLine) -> protocol.SourceLine:
        return protocol.SourceLine(locations.line_in(request.traceback))

    @answer.register
    def _make_standalone(self, request: protocol.MakeStandalone) -> Done:
        subgraph_files.make_standalone(request.folder)
        return Done()
