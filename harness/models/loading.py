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
from harness.models import archive, axes, batch_axes, inputs, live, script, torchscript_file
from harness.models.load_context import LoadContext
from harness.models.spec import ZOOS
from suites import catalog

_SET_OWN_THRESHOLDS = ("torchvision", "detectron2")  # their loaders set the thresholds, wherever they are


def prepare(spec: ModelSpec) -> None:
    """Make the model's classes known to this process."""
    if spec.file and spec.origin == "script":
        script.import_model(spec.file)
    elif spec.file and spec.origin == "live":
        live.follow_imports(spec.file)


def _zoo(kind: str) -> ModuleType:
    return import_module(f"harness.models.zoo.{kind}")


def _builtin(context: LoadContext) -> Workload:
    spec = context.spec
    thresholds = context.take(*THRESHOLD_NAMES) if catalog.MODELS[spec.target].takes_thresholds else {}
    classes = context.take("classes").get("classes")
    return catalog.build(
        spec.target, spec.size, batch=context.batch, weights=context.checkpoint, classes=classes, thresholds=thresholds
    )


def _with_new_caches(_: torch.nn.Module, inputs: Any, kwargs: Any) -> Any:
    """A call appends to the cache that it is given, so each gets a new one that holds the same tensors."""
    return trees.map_tensors(lambda tensor: tensor, (inputs, kwargs))


def _users_own(context: LoadContext) -> Workload:
    spec, file = context.spec, str(context.spec.file)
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


def _not_builtin(context: LoadContext) -> Workload:
    kind = context.spec.origin
    torch.manual_seed(0)
    workload: Workload = _zoo(kind).load(context) if kind in ZOOS else _users_own(context)
    if kind not in _SET_OWN_THRESHOLDS and callable(workload.postprocess):
        workload = with_thresholds(workload, context.take(*thresholds_of(workload)))
    if context.spec.weights == SYNTHETIC:
        try:
            synthetic.fill(workload)
        except Exception as error:
            raise BadInput(f"it cannot run its example inputs: {script.blamed(error)}") from error
    return workload


def read(context: LoadContext) -> Workload:
    """Return the model and its example as the user's file, a library or the built-in catalogue gives them."""
    workload = _builtin(context) if context.spec.origin == "builtin" else _not_builtin(context)
    if context.checkpoint and context.checkpoint.note:
        context.remarks.append(context.checkpoint.note)
    return workload


def with_sizes(workload: Workload, context: LoadContext) -> Workload:
    """Return the workload with each named axis at the size that `--dim` gives, or else that the user's tensors have."""
    context.axes = context.axes or axes.of(workload, find_batch=False)
    sizes = context.sizes_in_data(inputs.input_names(workload), context.axes) | context.spec.dims
    return axes.resized(workload, context.axes, sizes) if sizes else workload


def _published(spec: ModelSpec, workload: Workload, own: Thresholds) -> Thresholds | None:
    """The thresholds to change for the mAP that papers give, or None if the score threshold cannot be set."""
    if spec.origin == "builtin":
        return dict(catalog.MODELS[spec.target].evaluation)
    if spec.origin in ZOOS:
        published: Thresholds | None = _zoo(spec.origin).evaluation(workload)
        return published
    if "score" not in own:
        return None
    limit = {"max_boxes": max(int(own["max_boxes"]), COCO_BOXES)} if "max_boxes" in own else {}
    return {"score": min(own["score"], LOW_SCORE)} | limit


def evaluation_of(spec: ModelSpec, workload: Workload, fixed_thresholds: bool) -> Evaluation:
    """How to score the mAP of a detector that `load` made."""
    own = {name: float(value) for name, value in thresholds_of(workload).items() if isinstance(value, Real)}
    taken = list(THRESHOLD_NAMES if spec.origin in _SET_OWN_THRESHOLDS else own)
    if fixed_thresholds:
        taken.append("max_boxes")
    given = {name: value for name in taken if (value := getattr(spec, name)) is not None}
    return Evaluation(own | given, given, _published(spec, workload, own))
