"""Write a workload as a `torch.export` archive or an ONNX file, with flat inputs and outputs."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.export import free_axes, tracing
from harness.backends.export.graph import OnnxGraph, input_name
from harness.core.backend import Form, Shapes
from harness.core.errors import CannotRun, one_line
from harness.core.recipes import PLAIN, TRACING, ExportReport, Recipe, name_of
from harness.core.tensors import fixed_size_nms, trees
from harness.core.tensors.shapes import varying
from harness.core.workload import Workload

INNER = "module"  # where a file has the model, among its modules
GIVEN_OUTPUTS = "outputs.json"  # beside a file of the user's: which outputs it has, and the names of those it lacks
_BF16_OPSET = 22  # the first whose convolutions take it
_WEIGHT_TYPES = "weight_types"  # the addition that `_restore_weight_types` makes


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


def path_of(form: Form, folder: Path) -> Path:
    return folder / ("model.onnx" if form == "onnx" else "model.pt2")


def _forget_shapes_after_recurrence(graph: Any) -> None:
    """The exporter notes the example's length for what a recurrent layer gives, even if the length is free."""
    from onnxscript import ir

    after: set[Any] = set()
    for node in graph:
        if node.op_type in ("LSTM", "GRU", "RNN") or not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    for value in (value for value in after if value.shape is not None):
        value.shape = ir.Shape([None] * len(value.shape))


def _restore_weight_types(graph: Any) -> None:
    """Folding a batch norm into a bf16 layer gives that layer float32 weights, which makes the file invalid."""
    from onnxscript import ir

    for node in graph:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and node.inputs[0].dtype == ir.DataType.BFLOAT16:
            for weight in (value for value in node.inputs[1:] if value and value.const_value is not None):
                weight.const_value = ir.tensor(
                    weight.const_value.numpy().astype(ir.DataType.BFLOAT16.numpy()), name=weight.name
                )
                weight.dtype = ir.DataType.BFLOAT16


def _in_bf16(module: torch.nn.Module) -> bool:
    return any(weight.dtype == torch.bfloat16 for weight in module.parameters())


def _nms_in_onnx(boxes: Any, scores: Any, score: float, iou: float, limit: int) -> Any:
    """`fixed_size_nms.survivors` as ONNX operators."""
    from onnxscript import opset18 as op

    thresholds = op.Constant(value_ints=[limit]), op.Constant(value_floats=[iou]), op.Constant(value_floats=[score])
    places = op.NonMaxSuppression(boxes, scores, *thresholds)
    nothing = op.Expand(op.Constant(value_float=fixed_size_nms.ABSENT), op.Shape(scores))
    return op.ScatterND(nothing, places, op.GatherND(scores, places))


def _to_onnx(
    flat: Flat, example: tuple[torch.Tensor, ...], names: list[str], shapes: Sequence[Shapes], recipe: Recipe
) -> Any:
    """From the module and not from an exported program, since this exporter has more ways to capture one."""
    with suppress(ImportError):  # a model may import it only when it runs, after the exporter has listed the operators
        import torchvision  # noqa: F401
    try:
        program = torch.onnx.export(
            flat,
            example,
            input_names=names,
            dynamic_shapes=free_axes.dynamic_shapes(shapes, recipe),
            opset_version=_BF16_OPSET if _in_bf16(flat) else None,
            custom_translation_table={torch.ops.torchderby.survivors.default: _nms_in_onnx},
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        if type(error).__name__ == "TorchExportError" and error.__cause__:  # whose own message names no cause
            raise error.__cause__ from None
        raise
    assert program is not None and program.exported_program is not None
    for value, axes in zip(program.model.graph.inputs, varying(shapes), strict=False):
        if fixed := [axis for axis in axes if value.shape and value.shape.is_static(axis)]:
            raise ValueError(f"axis {fixed[0]} of {value.name} was specialized to a static shape, and should be free")
    # A side that is declared as a multiple keeps its symbol even if the model has fixed it.
    symbols = program.exported_program.range_constraints.values()
    if len(shapes) > 1 and any(bounds.lower == bounds.upper for bounds in symbols):
        raise ValueError("a side of an input was specialized to a static shape, and should be free")
    if free_axes.RANGES in recipe:
        _forget_shapes_after_recurrence(program.model.graph)
    program.optimize()
    if _WEIGHT_TYPES in recipe:
        _restore_weight_types(program.model.graph)
    return program


@torch.no_grad()  # for both steps: attention picks its kernel, and so its strides, by whether a gradient is needed
def _write_with(recipe: Recipe, workload: Workload, form: Form, path: Path, shapes: Sequence[Shapes]) -> None:
    # Copies, since one tensor given for two arguments would be exported as a single input.
    example = tuple(tensor.contiguous().clone() for tensor in trees.tensors((workload.inputs, workload.kwargs)))
    names = [input_name(index) for index in range(len(example))]
    flat = Flat(workload).eval()
    if form == "exported":
        program = torch.export.export(flat, example, dynamic_shapes=free_axes.dynamic_shapes(shapes, recipe))
        torch.export.save(program, path)
    elif recipe == TRACING:
        tracing.write(flat, example, path, dict(zip(names, varying(shapes) or [[] for _ in names], strict=True)))
    else:
        _to_onnx(flat, example, names, shapes, recipe).save(path, external_data=True)


def recipes_for(workload: Workload, form: Form, shapes: Sequence[Shapes], may_trace: bool = True) -> list[Recipe]:
    """Return the exporter's recipes in the order in which they are tried: ours, the plain one, and then the others.

    A trace may fix any size that the model's Python has read, so it stands in only for an export of one shape.
    """
    if form == "onnx" and tracing.is_own_exporter(workload.module):
        return [TRACING]
    retyping = (_WEIGHT_TYPES,) if form == "onnx" and _in_bf16(workload.module) else PLAIN
    if len(shapes) > 1:
        return [
            (free_axes.RANGES, *retyping),
            PLAIN,
            *(recipe + retyping for recipe in free_axes.stride_recipes(shapes)),
        ]
    traces = may_trace and form == "onnx" and not needs.torchscript()
    return list(dict.fromkeys([retyping, PLAIN, *([TRACING] if traces else [])]))


def _note(recipe: Recipe, shapes: Sequence[Shapes]) -> str | None:
    if recipe == TRACING:
        return "Its ONNX file comes from PyTorch's older exporter, which traces one call."
    strides = {stride for axes in free_axes.strides(shapes, recipe) for stride in axes.values()} if shapes else set()
    if steps := sorted(strides - {1}):
        return f"It was exported for sides that are multiples of {' and '.join(map(str, steps))}."
    return None


def write(
    workload: Workload, form: Form, folder: Path, shapes: Sequence[Shapes] = (), recipes: Sequence[Recipe] | None = None
) -> ExportReport | None:
    """Write a file that serves all of `shapes`, with the first of the `recipes` that works.

    If none does, this raises the plain recipe's error. Returns None for a model that is an ONNX file already.
    """
    path = path_of(form, folder)
    if isinstance(workload.module, OnnxGraph):
        path.write_bytes(workload.module.serialised())
        return None
    recipes = recipes or recipes_for(workload, form, shapes)
    errors: dict[Recipe, Exception] = {}
    for recipe in recipes:
        try:
            _write_with(recipe, workload, form, path, shapes)
        except (CannotRun, OSError, MemoryError):
            raise
        except Exception as error:
            errors[recipe] = error
            continue
        for dropped_error in errors.values():
            traceback.print_exception(dropped_error)
        # Sides in multiples of a stride are the exporter's documented remedy, but a trace is our own choice.
        is_plainest = recipe == PLAIN or PLAIN not in recipes or (PLAIN in errors and recipe != TRACING)
        return ExportReport(
            recipe=recipe,
            is_plainest=is_plainest,
            dropped=[
                f"The export recipe {name_of(failed)} failed: {one_line(error).removesuffix('.')}."
                for failed, error in errors.items()
            ],
            note=_note(recipe, shapes),
        )
    raise errors.get(PLAIN) or errors[recipes[0]]
