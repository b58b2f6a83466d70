"""The worker that holds a model's intermediate values and writes its subgraphs. It never runs the backend."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatchmethod
from pathlib import Path
from typing import Any

import torch

from harness.backends.export import files, locations
from harness.core.diagnosis import Part
from harness.core.protocol import Done, Request
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.models import fingerprint
from harness.models.inputs import wrapper_path
from harness.programs import registry as programs
from harness.subgraphs import module_calls, protocol, subgraph_files
from harness.subgraphs.module_calls import ModuleCall
from harness.subgraphs.onnx_graph import OnnxFile
from harness.subgraphs.subgraph_files import Calls
from harness.subgraphs.torch_graph import TorchGraph
from harness.verify import comparators, judge
from harness.verify.reference import reference_calls
from harness.verify.reference.float64 import Float64, float64_by_default
from harness.verify.reference.stored import Reference
from harness.verify.tensors import ReferenceOutput, limits_for

_CONTROLS = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}


class Extractor:
    """Answers the extractor's requests in `protocol`. `OpenModel` must be the first request."""

    @singledispatchmethod
    def answer(self, request: Request[Any]) -> Any:
        raise NotImplementedError(request)

    @answer.register
    def _open_model(self, request: protocol.OpenModel) -> Done:
        self._job = request.job
        self._min_error_budget = request.min_error_budget
        self._input_index = request.wrong_input or 0
        self._workload = workload = programs.program_of(self._job).workload()
        self._wrappers = wrapper_path(workload.module)
        self._reference = Reference.read(request.reference) if request.reference else None
        self._calls = self._calls_of(trees.tensors((workload.inputs, workload.kwargs)))
        arguments = [trees.with_tensors((workload.inputs, dict(workload.kwargs)), call) for call in self._calls]
        self._current = ModuleCall(workload.module, "", None, arguments)
        return Done()

    def _calls_of(self, example: list[torch.Tensor]) -> Calls:
        """Return the input tensors of one or two calls of the model.

        The first call has the inputs that the model was built for. There is a second call if the fault was seen on
        another input, or if the build serves several shapes.
        """
        served_shapes = self._job.settings.shapes
        device = self._job.settings.device
        example_shapes = tuple(tensor.shape for tensor in example)
        last_call = example
        if self._reference:
            last_call = [tensor.to(device) for tensor in self._reference.inputs(self._input_index)]
        if len(served_shapes) < 2:
            return [example] if all(map(torch.equal, example, last_call)) else [example, last_call]
        if served_shapes[0] == example_shapes and self._min_error_budget is None:
            last_call = list(map(shapes.tiled, example, served_shapes[1]))
        return [list(map(shapes.tiled, example, served_shapes[0])), last_call]

    @answer.register
    def _open_file(self, request: protocol.OpenFile) -> protocol.FileInfo:
        path = files.path_of("onnx", request.export)
        calls = self._calls if self._job.spec.dynamic else self._calls[-1:]
        self._file = graph = OnnxFile(
            path, calls, programs.program_of(self._job).wrappers_in_export(self._wrappers), request.independent
        )
        reference = self._reference
        is_correct = None
        if reference and graph.failed_part is None and comparators.by_values(reference.folder):
            outputs = dict(zip(reference.paths[self._input_index], graph.outputs(), strict=False))
            expected = reference.answer(self._input_index)
            is_correct = not judge.worst(expected, reference.budgets[self._input_index], outputs).wrong
        return protocol.FileInfo(nodes=len(graph), failed_part=graph.failed_part, is_correct=is_correct)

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
        module = subgraph_files.module(request.folder)
        call = self._current
        # `module_calls.write` either leaves the module as it is, or wraps it as the submodule "parts.0".
        inner = "" if type(module) is type(call.module) else "parts.0"
        try:
            self._graph = TorchGraph(
                module, subgraph_files.inputs(request.folder), inner, call.path, call.line, self._wrappers
            )
        except Exception:  # the module cannot be exported, which may be the fault that is being searched for
            traceback.print_exc()
            return protocol.PartCount(0)
        return protocol.PartCount(len(self._graph))

    def _save_expected(self, folder: Path, min_error_budget: float) -> None:
        """Store the expected outputs of the subgraph in `folder`.

        As for a whole model, the outputs are computed in float64, and the error of eager PyTorch sets the error budget.
        """
        job = self._job
        tensors = subgraph_files.inputs(folder)[-1]
        workload = Workload(module=subgraph_files.module(folder), inputs=tuple(tensors))
        eager = reference_calls.run_model(job, workload, tensors)
        try:
            float64_inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
            float64_workload = replace(workload, module=subgraph_files.module(folder).double())
            exact = reference_calls.run_model(job, float64_workload, float64_inputs, float64_by_default(), Float64())
        except Exception:  # some operators do not support float64
            exact = eager
        answer = {path: ReferenceOutput(values) for path, values in exact.items()}
        budget_by_output = judge.budgets_for([(answer, eager)], limits_for(job.judged_precision, job.settings.device))
        error_budgets = [max(budget_by_output[path], min_error_budget) for path in exact]
        subgraph_files.save_expected(folder, list(exact.values()), error_budgets)

    def _write(self, form: str, parts: Sequence[int], folder: Path) -> list[Part]:
        """Write a subgraph to `folder`, and return the descriptions of its parts."""
        if form == "file":
            return self._file.write(parts, folder, self._min_error_budget)
        if form == "graph":
            written = self._graph.write(parts, folder)
        elif form in _CONTROLS:
            example = torch.linspace(-2, 2, 256, device=self._job.settings.device).view(1, 4, 8, 8)
            written = module_calls.write([ModuleCall(_CONTROLS[form](), form, None, [((example,), {})])], folder, [])
        else:
            calls = [self._current] if form == "module" else [self._children[part] for part in parts]
            written = module_calls.write(calls, folder, self._wrappers)
        if self._min_error_budget is not None:
            self._save_expected(folder, self._min_error_budget)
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
    def _find_state(self, request: protocol.FindState) -> protocol.State:
        if not self._reference or not self._reference.stateful:
            return protocol.State([])
        workload = programs.program_of(self._job).workload()
        hashes = []
        for index in (0, 1):  # The first call may also fill caches, which the second leaves as they are.
            reference_calls.run_model(self._job, workload, self._reference.inputs(index))
            hashes.append(fingerprint.of_attributes(workload.module))
        changed = (path for path, later in hashes[1].items() if later != hashes[0].get(path))
        return protocol.State([locations.within(path, self._wrappers) or path for path in changed])

    @answer.register
    def _make_standalone(self, request: protocol.MakeStandalone) -> Done:
        subgraph_files.make_standalone(request.folder)
        return Done()
