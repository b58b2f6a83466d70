"""Make the workload that a `ModelSpec` names."""

from importlib import import_module
from numbers import Real
from types import ModuleType
from typing import Any

import torch

from harness.core.errors import BadInput
from harness.core.model_spec import SYNTHETIC, ModelSpec
from harness.core.tensors import trees
from harness.core.tensors.thresholds import (
    COCO_BOXES,
    LOW_SCORE,
    THRESHOLD_NAMES,
    Evaluation,
    Thresholds,
    thresholds_of,
    with_thresholds,
)
from harness.core.workload import Workload
from harness.data import synthetic, weights
from harness.models import archive, axes, batch_axes, live, script, torchscript_file
from harness.models.load_context import LoadContext
from harness.models.spec import ZOOS
from suites import catalog

# The origins whose loaders apply a detector's thresholds themselves, whether in the module or in its postprocess.
_SET_OWN_THRESHOLDS = ("torchvision", "detectron2")


def prepare(spec: ModelSpec) -> None:
    """Make the model's classes importable in this process, so that the model can be unpickled."""
    if spec.file and spec.origin == "script":
        script.import_model(spec.file)
    elif spec.file and spec.origin == "live":
        live.follow_imports(spec.file)


def _zoo(library: str) -> ModuleType:
    return import_module(f"harness.models.zoo.{library}")


def _load_builtin(context: LoadContext) -> Workload:
    spec = context.spec
    thresholds = context.take(*THRESHOLD_NAMES) if catalog.MODELS[spec.target].takes_thresholds else {}
    classes = context.take("classes").get("classes")
    return catalog.build(
        spec.target, spec.size, batch=context.batch, weights=context.checkpoint, classes=classes, thresholds=thresholds
    )


def _with_new_caches(_: torch.nn.Module, inputs: Any, kwargs: Any) -> Any:
    """Give each call new key-value cache objects with the same tensors, since a call appends to the cache it gets."""
    return trees.map_tensors(lambda tensor: tensor, (inputs, kwargs))


def _load_user_model(context: LoadContext) -> Workload:
    """Load a model from the user's file or process, and apply `--weights`, `--batch` and `--size` to it."""
    spec = context.spec
    file = str(context.spec.file)
    if spec.origin == "script":
        workload = script.load(file, spec.target)
    elif spec.origin == "live":
        prepare(spec)
        workload = script.as_workload(live.receive(file), "the call")
    elif spec.origin == "torchscript":
        workload = torchscript_file.load(context)
    else:
        workload = archive.load(file)
    if context.checkpoint:
        module = workload.module
        weights.load(module.network if isinstance(module, archive.Exported) else module, context.checkpoint)
    if any(map(trees.is_cache, (*workload.inputs, *workload.kwargs.values()))):
        workload.module.register_forward_pre_hook(_with_new_caches, with_kwargs=True)
    context.axes = axes.of(workload, find_batch=True)
    return batch_axes.reshaped(workload, spec.batch, spec.size, axes.batch_of(context.axes))


def _load_external(context: LoadContext) -> Workload:
    """Load a library's model or the user's, and apply the thresholds and synthetic weights that the options ask for."""
    origin = context.spec.origin
    torch.manual_seed(0)
    workload: Workload = _zoo(origin).load(context) if origin in ZOOS else _load_user_model(context)
    if origin not in _SET_OWN_THRESHOLDS and callable(workload.postprocess):
        workload = with_thresholds(workload, context.take(*thresholds_of(workload)))
    if context.spec.weights == SYNTHETIC:
        try:
            synthetic.fill(workload)
        except Exception as error:
            raise BadInput(f"it cannot run its example inputs: {script.describe_error(error)}") from error
    return workload


def read(context: LoadContext) -> Workload:
    """Return the model and its example as the user's file, a library or the built-in catalogue gives them."""
    workload = _load_builtin(context) if context.spec.origin == "builtin" else _load_external(context)
    if context.checkpoint and context.checkpoint.note:
        context.remarks.append(context.checkpoint.note)
    return workload


def with_sizes(workload: Workload, context: LoadContext) -> Workload:
    """Return the workload with each named axis at the size that `--dim` gives."""
    context.axes = context.axes or axes.of(workload, find_batch=False)
    return axes.resized(workload, context.axes, context.spec.dims) if context.spec.dims else workload


def _published_thresholds(spec: ModelSpec, workload: Workload, current: Thresholds) -> Thresholds | None:
    """Return the thresholds to change to score mAP as papers do, or None if the score threshold cannot be set."""
    if spec.origin == "builtin":
        return dict(catalog.MODELS[spec.target].evaluation)
    if spec.origin in ZOOS:
        published: Thresholds | None = _zoo(spec.origin).evaluation(workload)
        return published
    if "score" not in current:
        return None
    limit = {"max_boxes": max(int(current["max_boxes"]), COCO_BOXES)} if "max_boxes" in current else {}
    return {"score": min(current["score"], LOW_SCORE)} | limit


def evaluation_of(spec: ModelSpec, workload: Workload, fixed_thresholds: bool) -> Evaluation:
    """Return the thresholds that decide how a loaded detector's mAP is scored.

    `fixed_thresholds` says that the thresholds are built into the model, in which case `--max-boxes` always applies.
    """
    current = {name: float(value) for name, value in thresholds_of(workload).items() if isinstance(value, Real)}
    settable = list(THRESHOLD_NAMES if spec.origin in _SET_OWN_THRESHOLDS else current)
    if fixed_thresholds:
        settable.append("max_boxes")
    set_by_user = {name: value for name in settable if (value := getattr(spec, name)) is not None}
    return Evaluation(current | set_by_user, set_by_user, _published_thresholds(spec, workload, current))
