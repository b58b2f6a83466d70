"""Write a workload as a `torch.export` archive or an ONNX file, with flat inputs and outputs."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.export import free_axes, guards, tracing
from harness.backends.export.graph import input_name
from harness.core.backend import Form, Shapes
from harness.core.errors import CannotRun, one_line
from harness.core.recipes import PLAIN, TRACING, ExportReport, Recipe, name_of
from harness.core.tensors import fixed_size_nms, trees
from harness.core.tensors.shapes import varying
from harness.core.workload import Workload

INNER = "module"  # the attribute of `Flat` that holds the model, and so the prefix of module paths in an export
_BF16_OPSET = 22  # the first ONNX opset whose convolutions take bf16
_WEIGHT_TYPES = "weight_types"  # the addition that `_restore_weight_types` makes


class Flat(torch.nn.Module):
    """Wraps a workload's module to take and return flat tuples of tensors.

    The wrapper fixes the order of the inputs and outputs in an export, which the exporter would otherwise choose.
    """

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
    """Erase the recorded shape of every value that depends on a recurrent layer.

    The exporter records the example's sequence length for the outputs of such a layer, even if the length is free.
    """
    from onnxscript import ir

    downstream: set[Any] = set()
    for node in graph:
        if node.op_type in ("LSTM", "GRU", "RNN") or not downstream.isdisjoint(node.inputs):
            downstream.update(node.outputs)
    for value in (value for value in downstream if value.shape is not None):
        value.shape = ir.Shape([None] * len(value.shape))


def _restore_weight_types(graph: Any) -> None:
    """Cast the weights of each bf16 layer back to bf16.

    When the exporter folds a batch norm into a bf16 layer, the layer gets float32 weights, and the file is invalid.
    """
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
    """Translate the operator `fixed_size_nms.survivors` into ONNX operators."""
    from onnxscript import opset18 as op

    thresholds = op.Constant(value_ints=[limit]), op.Constant(value_floats=[iou]), op.Constant(value_floats=[score])
    kept_indices = op.NonMaxSuppression(boxes, scores, *thresholds)
    all_absent = op.Expand(op.Constant(value_float=fixed_size_nms.ABSENT), op.Shape(scores))
    return op.ScatterND(all_absent, kept_indices, op.GatherND(scores, kept_indices))


def _to_onnx(
    flat: Flat, example: tuple[torch.Tensor, ...], names: list[str], shapes: Sequence[Shapes], recipe: Recipe
) -> Any:
    """Export the module to ONNX, and return the `ONNXProgram`. Raise if an axis that must be free became fixed.

    The exporter gets the module and not a `torch.export` program, because it has more ways to capture a module.
    """
    # The exporter lists the known operators before it runs the model, which may import torchvision only as it runs.
    with suppress(ImportError):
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
        if type(error).__name__ == "TorchExportError" and error.__cause__:  # The wrapper's message hides the cause.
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


# Both capturing and decomposing the graph run without gradients. Attention picks its kernel, and so its strides, by
# whether a gradient is needed, and the two steps must agree.
@torch.no_grad()
def _write_with(recipe: Recipe, workload: Workload, form: Form, path: Path, shapes: Sequence[Shapes]) -> list[str]:
    """Write the file, and return the conditions that it puts on the shapes of its inputs."""
    # Copy the tensors, because a tensor that is passed as two arguments would be exported as a single input.
    example = tuple(tensor.contiguous().clone() for tensor in trees.tensors((workload.inputs, workload.kwargs)))
    names = [input_name(index) for index in range(len(example))]
    flat = Flat(workload).eval()
    if form == "exported":
        program = torch.export.export(flat, example, dynamic_shapes=free_axes.dynamic_shapes(shapes, recipe))
        torch.export.save(program, path)
    elif recipe == TRACING:
        tracing.write(flat, example, path, dict(zip(names, varying(shapes) or [[] for _ in names], strict=True)))
        return []
    else:
        converted = _to_onnx(flat, example, names, shapes, recipe)
        converted.save(path, external_data=True)
        program = converted.exported_program
    return guards.conditions_of(program, shapes)


def recipes_for(workload: Workload, form: Form, shapes: Sequence[Shapes], may_trace: bool = True) -> list[Recipe]:
    """Return the export recipes in the order to try them: our additions, the plain recipe, and then the fallbacks.

    A trace may fix any size that the model's Python code reads, so tracing is a fallback only for a single shape.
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
    """Return a note for the rows if the recipe traced the model or restricted its shapes, and otherwise None."""
    if recipe == TRACING:
        return "Its ONNX file comes from PyTorch's older exporter, which traces one call."
    strides = {stride for axes in free_axes.strides(shapes, recipe) for stride in axes.values()} if shapes else set()
    if multiples := sorted(strides - {1}):
        return f"It was exported for sides that are multiples of {' and '.join(map(str, multiples))}."
    return None


def write(
    workload: Workload, form: Form, folder: Path, shapes: Sequence[Shapes] = (), recipes: Sequence[Recipe] | None = None
) -> ExportReport:
    """Write a file that serves all of `shapes`, with the first of the `recipes` that works.

    Returns a report on the recipes that were tried. If no recipe works, this raises the plain recipe's error.
    """
    path = path_of(form, folder)
    recipes = recipes or recipes_for(workload, form, shapes)
    errors: dict[Recipe, Exception] = {}
    for recipe in recipes:
        try:
            conditions = _write_with(recipe, workload, form, path, shapes)
        except (CannotRun, OSError, MemoryError):
            raise
        except Exception as error:
            errors[recipe] = error
            continue
        for dropped_error in errors.values():
            traceback.print_exception(dropped_error)
        # If the plain recipe failed, a stride recipe counts as the plainest, because strides are the exporter's
        # documented remedy. Tracing does not count, because it is our own choice.
        is_plainest = recipe == PLAIN or PLAIN not in recipes or (PLAIN in errors and recipe != TRACING)
        return ExportReport(
            recipe=recipe,
            is_plainest=is_plainest,
            dropped=[
                f"The export recipe {name_of(failed)} failed: {one_line(error).removesuffix('.')}."
                for failed, error in errors.items()
            ],
            note=_note(recipe, shapes),
            conditions=conditions,
        )
    raise errors.get(PLAIN) or errors[recipes[0]]
