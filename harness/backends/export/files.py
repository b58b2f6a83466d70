"""Write a workload as a `torch.export` archive or an ONNX file, with flat inputs and outputs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from harness.backends.export.graph import OnnxGraph, input_name
from harness.core.backend import Form, Shapes
from harness.core.tensors import fixed_size_nms, trees
from harness.core.tensors.shapes import varying
from harness.core.workload import Workload

INNER = "module"  # where a file has the model, among its modules
GIVEN_OUTPUTS = "outputs.json"  # beside a file of the user's: which outputs it has, and the names of those it lacks
_BF16_OPSET = 22  # the first whose convolutions take it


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


def has_torchscript(module: torch.nn.Module) -> bool:
    return any(isinstance(one, torch.jit.ScriptModule) for one in module.modules())


def path_of(form: Form, folder: Path) -> Path:
    return folder / ("model.onnx" if form == "onnx" else "model.pt2")


def _ranges(shapes: Sequence[Shapes]) -> Any:
    """With DYNAMIC, unlike AUTO, a model that fixes such an axis fails to export."""
    if len(shapes) < 2:
        return None

    def between(lengths: list[int]) -> Any:
        # Tracing takes every free length to be 2 or more, so a range that ends at 2 would be a constant.
        return torch.export.Dim.DYNAMIC(min=min(lengths), max=max(*lengths, 3))

    inputs = zip(varying(shapes), zip(*shapes, strict=True), strict=True)
    return (tuple({axis: between([one[axis] for one in seen]) for axis in axes} for axes, seen in inputs),)


def _forget_shapes_after_recurrence(graph: Any) -> None:
    """The exporter notes the example's length for what a recurrent layer gives, even if the length is free."""
    from onnxscript import ir

    after: set[Any] = set()
    for node in graph:
        if node.op_type in ("LSTM", "GRU", "RNN") or not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    for value in (value for value in after if value.shape is not None):
        value.shape = ir.Shape([None] * len(value.shape))


def _nms_in_onnx(boxes: Any, scores: Any, score: float, iou: float, limit: int) -> Any:
    """`fixed_size_nms.survivors` as ONNX operators."""
    from onnxscript import opset18 as op

    thresholds = op.Constant(value_ints=[limit]), op.Constant(value_floats=[iou]), op.Constant(value_floats=[score])
    places = op.NonMaxSuppression(boxes, scores, *thresholds)
    nothing = op.Expand(op.Constant(value_float=fixed_size_nms.ABSENT), op.Shape(scores))
    return op.ScatterND(nothing, places, op.GatherND(scores, places))


def _to_onnx(flat: Flat, example: tuple[torch.Tensor, ...], names: list[str], shapes: Sequence[Shapes]) -> Any:
    """From the module and not from an exported program, since this exporter has more ways to capture one."""
    with suppress(ImportError):  # a model may import it only when it runs, after the exporter has listed the operators
        import torchvision  # noqa: F401
    try:
        program = torch.onnx.export(
            flat,
            example,
            input_names=names,
            dynamic_shapes=_ranges(shapes),
            opset_version=_BF16_OPSET if any(one.dtype == torch.bfloat16 for one in flat.parameters()) else None,
            custom_translation_table={torch.ops.torchderby.survivors.default: _nms_in_onnx},
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        if type(error).__name__ == "TorchExportError" and error.__cause__:  # whose own message names no cause
            raise error.__cause__ from None
        raise
    assert program is not None
    for value, axes in zip(program.model.graph.inputs, varying(shapes), strict=False):
        if fixed := [axis for axis in axes if value.shape and value.shape.is_static(axis)]:
            raise ValueError(f"axis {fixed[0]} of {value.name} was specialized to a static shape, and should be free")
    if len(shapes) > 1:
        _forget_shapes_after_recurrence(program.model.graph)
    program.optimize()
    return program


@torch.no_grad()  # for both steps: attention picks its kernel, and so its strides, by whether a gradient is needed
def write(workload: Workload, form: Form, folder: Path, shapes: Sequence[Shapes] = ()) -> None:
    """The file serves all of `shapes`."""
    if isinstance(workload.module, OnnxGraph):
        path_of(form, folder).write_bytes(workload.module.serialised())
        return
    # Copies, since one tensor given for two arguments would be exported as a single input.
    example = tuple(tensor.contiguous().clone() for tensor in trees.tensors((workload.inputs, workload.kwargs)))
    names = [input_name(index) for index in range(len(example))]
    flat, path = Flat(workload).eval(), path_of(form, folder)
    if form == "exported":
        torch.export.save(torch.export.export(flat, example, dynamic_shapes=_ranges(shapes)), path)
    elif (scripted := has_torchscript(flat)) or any(
        getattr(one, "exports_by_tracing", False) for one in flat.modules()
    ):
        free = dict(zip(names, varying(shapes), strict=False))
        # The exporter's own trace cannot enter a module that is TorchScript already.
        whole = torch.jit.trace(flat, example, check_trace=False) if scripted else flat
        torch.onnx.export(whole, example, path, input_names=names, dynamic_axes=free, dynamo=False)
    else:
        _to_onnx(flat, example, names, shapes).save(path, external_data=True)
