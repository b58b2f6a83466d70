"""Run a model in fp16, in bf16 or under autocast.

The model still takes and returns fp32, and its tail (the computation that follows its last layers) stays in fp32.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from harness.core import private_api
from harness.core.job import Fp32Tail
from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode
from harness.core.workload import Workload
from harness.models import snapshot

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_AUTOCAST = {"cpu": torch.bfloat16, "cuda": torch.float16}  # the dtype of "amp" on each device
_LAYER_OPERATORS = {"convolution", "mm", "addmm", "bmm", "baddbmm"}

PRECISIONS = (*_TYPES, "amp")


def _is_layer(operator: Any) -> bool:
    """Return whether the operator is a convolution, a matrix product or attention."""
    return operator.overloadpacket.__name__ in _LAYER_OPERATORS or "attention" in operator.__name__


class _SourceTracker(Mode):
    """Tracks each tensor's sources: the nearest layers and weights from which the tensor was computed."""

    def __init__(self) -> None:
        super().__init__()
        self._sources = WeakIdKeyDictionary()
        self.inner: set[str] = set()  # the layers and weights that feed a layer, and so are not part of the tail

    def sources(self, tree: Any) -> set[str]:
        return {name for tensor in trees.tensors(tree) for name in self._sources.get(tensor, ())}

    def mark(self, tree: Any, names: Iterable[str]) -> None:
        """Set the sources of every tensor in the tree to `names`."""
        for tensor in trees.tensors(tree):
            self._sources[tensor] = frozenset(names)

    def after_layer(self, name: str, _: torch.nn.Module, inputs: Any, output: Any) -> None:
        """Record that the layer called `name` has run. This is used as a forward hook."""
        self.inner |= self.sources(inputs)
        self.mark(output, [name])

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        sources = self.sources((args, kwargs))
        if _is_layer(func):
            self.inner |= sources
            sources = set()
        self.mark(result, sources)
        # Writing to a view also changes the tensor that it is a view of.
        if private_api.schema_of(func).is_mutable and (base := private_api.view_base(args[0])) is not None:
            self.mark(base, sources | self.sources(base))
        return result


class HalfProducts(Mode):
    """Detects that an fp32 model runs layers in half precision, as it does if it uses autocast itself."""

    def __init__(self) -> None:
        super().__init__()
        self._types: set[torch.dtype] = set()

    @property
    def precision(self) -> str | None:
        """Return the coarsest half precision in which a layer has run, or None if no layer ran in half precision."""
        return next((name for name in ("bf16", "fp16") if _TYPES[name] in self._types), None)

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        if _is_layer(func):
            self._types.update(tensor.dtype for tensor in trees.tensors(args))
        return func(*args, **kwargs)


@torch.no_grad()
def tail_of(workload: Workload) -> Fp32Tail:
    """Run the model once, and return the layers and weights that reach its output without feeding another layer."""
    tracker = _SourceTracker()
    module = workload.module
    for name, weight in snapshot.weights(module).items():
        tracker.mark(weight, [name])
    layers = {
        name: layer for name, layer in module.named_modules() if getattr(getattr(layer, "weight", 0), "ndim", 0) > 1
    }
    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(tracker.after_layer, name)))
        with tracker:
            outer = tracker.sources(trees.tensors(module(*workload.inputs, **workload.kwargs))) - tracker.inner
    last_layers = sorted(outer & layers.keys())
    # Without a last layer, nothing casts the values back to fp32, so no weight can stay in fp32.
    return Fp32Tail(layers=last_layers, weights=sorted(outer - layers.keys()) if last_layers else [])


def _cast(tree: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return trees.map_tensors(lambda tensor: tensor.to(target) if tensor.dtype == source else tensor, tree)


def _widen(_: torch.nn.Module, __: Any, output: Any) -> Any:
    """Cast a layer's output to fp32. This is used as a forward hook."""
    return output.float() if isinstance(output, Tensor) else output


class ReducedPrecision(torch.nn.Module):
    """Runs a network in `dtype`, but takes and returns fp32.

    `autocast` is the device type on which to use `torch.autocast`, or None if the weights are already in `dtype`.
    """

    torchderby_wraps = "network"

    def __init__(self, network: torch.nn.Module, dtype: torch.dtype, autocast: str | None) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype
        self.autocast = autocast

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.autocast:
            with torch.autocast(self.autocast, self.dtype):
                output = self.network(*inputs, **kwargs)
        else:
            inputs, kwargs = _cast((inputs, kwargs), torch.float32, self.dtype)
            output = self.network(*inputs, **kwargs)
        return _cast(output, self.dtype, torch.float32)


def at_precision(workload: Workload, precision: str, device: str, tail: Fp32Tail) -> Workload:
    """Return the workload at this precision. The original workload's module is changed in place."""
    network = workload.module
    is_amp = precision == "amp"
    dtype = _AUTOCAST[device] if is_amp else _TYPES[precision]
    for name, weight in snapshot.weights(network).items():
        if weight.dtype == torch.float32 and not is_amp and name not in tail.weights:
            weight.data = weight.data.to(dtype)
    for name in tail.layers:
        network.get_submodule(name).register_forward_hook(_widen)
    return replace(workload, module=ReducedPrecision(network, dtype, device if is_amp else None).eval())
