"""Save and restore a model's weights and inputs, so that every stage starts from the same copy."""

import itertools
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cloudpickle
import torch

from harness.core.model_spec import ModelSpec
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models import loading
from harness.models.load_context import LoadContext

_INPUTS = ".inputs"


def weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the module's parameters and buffers, by name."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def save(workload: Workload, path: Path, load: Callable[[LoadContext], Workload]) -> None:
    """Store the workload. Its inputs go into a second file, so that `path` has the same content at every shape.

    `load` is the function that made the workload. If the workload cannot be pickled, each worker calls `load` again.
    """
    torch.save((workload.inputs, workload.kwargs), path.with_suffix(_INPUTS), pickle_module=cloudpickle)
    try:
        torch.save(replace(workload, inputs=(), kwargs={}), path, pickle_module=cloudpickle)
    except (pickle.PicklingError, TypeError, RuntimeError, AttributeError):
        # The workload holds a lock, a file or TorchScript, so only its weights are stored.
        torch.save((load, {name: tensor.detach() for name, tensor in weights(workload.module).items()}), path)


def with_copied_steps(workload: Workload) -> Workload:
    """Return the workload with copies of the steps that read examples, where they can be copied.

    A step may keep what it has read, as a tokeniser keeps the words that it has split. Reading the user's examples with
    the copies keeps that out of the snapshot, and so out of a saved folder.
    """
    for name in ("preprocess", "tokenizer", "processor"):
        with suppress(pickle.PickleError, TypeError, RuntimeError, AttributeError):
            workload = replace(workload, **{name: pickle.loads(cloudpickle.dumps(getattr(workload, name)))})
    return workload


def on_device(workload: Workload, device: str) -> Workload:
    """Return the workload on the device. The module is moved in place, and the input tensors are copied."""
    arguments = (workload.inputs, dict(workload.kwargs))
    inputs, kwargs = trees.map_tensors(lambda tensor: tensor.detach().to(device, copy=True), arguments)
    return replace(workload, module=workload.module.to(device), inputs=inputs, kwargs=kwargs)


def restore(spec: ModelSpec, path: Path, device: str) -> Workload:
    """Return a new copy of the workload that `save` stored, on the device."""
    loading.prepare(spec)
    # Both files are safe to unpickle, since this run wrote them in its private folder.
    workload = torch.load(path, weights_only=False)
    inputs, kwargs = torch.load(path.with_suffix(_INPUTS), weights_only=False)
    if not isinstance(workload, Workload):
        load, tensors = workload
        workload = load(LoadContext(spec))
        for name, tensor in weights(workload.module.eval()).items():
            tensor.data = tensors[name]
    return on_device(replace(workload, inputs=inputs, kwargs=kwargs), device)
