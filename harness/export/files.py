"""Write a workload as a `torch.export` archive or an ONNX file, with flat inputs and outputs."""

from pathlib import Path

import torch

from harness.core import trees
from harness.core.backend import Form
from harness.core.workload import Workload
from harness.export.graph import OnnxGraph, input_name


class Flat(torch.nn.Module):
    """Tensors in and tensors out, so that their order in a file is ours and not the exporter's."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.module = workload.module
        self.arguments = trees.map_tensors(lambda _: torch.empty(0), (workload.inputs, workload.kwargs))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs, kwargs = trees.with_tensors(self.arguments, tensors)
        results = trees.results(self.module(*inputs, **kwargs)).values()
        return tuple(value if isinstance(value, torch.Tensor) else torch.tensor(value) for value in results)


class Traced(torch.nn.Module):
    """A model whose makers wrote its way to ONNX for the older, tracing exporter, and not for `torch.export`."""


def path_of(form: Form, folder: Path) -> Path:
    return folder / ("model.onnx" if form == "onnx" else "model.pt2")


@torch.no_grad()  # for both steps: attention picks its kernel, and so its strides, by whether a gradient is needed
def write(workload: Workload, form: Form, folder: Path) -> None:
    if isinstance(workload.module, OnnxGraph):
        path_of(form, folder).write_bytes(workload.module.serialised())
        return
    # Copies, since one tensor given for two arguments would be exported as a single input.
    example = tuple(tensor.contiguous().clone() for tensor in trees.tensors((workload.inputs, workload.kwargs)))
    names = [input_name(index) for index in range(len(example))]
    flat, path = Flat(workload).eval(), path_of(form, folder)
    if form == "exported":
        torch.export.save(torch.export.export(flat, example), path)
    elif isinstance(workload.module, Traced):
        torch.onnx.export(flat, example, path, input_names=names, dynamo=False)
    else:
        program = torch.export.export(flat, example)
        torch.onnx.export(program, (), path, input_names=names, external_data=True, verbose=False)
