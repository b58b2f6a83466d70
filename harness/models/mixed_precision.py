"""A model at a reduced precision. It still takes and gives fp32, and what follows its last layers stays in fp32."""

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
_AUTOCAST = {"cpu": torch.bfloat16, "cuda": torch.float16}
_LAYER_OPERATORS = {"convolution", "mm", "addmm", "bmm", "baddbmm"}

PRECISIONS = (*_TYPES, "amp")


def _is_layer(operator: Any) -> bool:
    return operator.overloadpacket.__name__ in _LAYER_OPERATORS or "attention" in operator.__name__


class _OriginTracker(Mode):
    """Follows each tensor back to the nearest layers and weights, and notes those that feed another layer."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()
        self.inner: set[str] = set()

    def origins(self, tree: Any) -> set[str]:
        return {name for tensor in trees.tensors(tree) for name in self._origins.get(tensor, ())}

    def mark(self, tree: Any, names: Iterable[str]) -> None:
        for tensor in trees.tensors(tree):
            self._origins[tensor] = frozenset(names)

    def after(self, name: str, _: torch.nn.Module, inputs: Any, output: Any) -> None:
        self.inner |= self.origins(inputs)
        self.mark(output, [name])

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result, origins = func(*args, **kwargs), self.origins((args, kwargs))
        if _is_layer(func):
            self.inner |= origins
            origins = set()
        self.mark(result, origins)
        if private_api.schema_of(func).is_mutable and (base := private_api.view_base(args[0])) is not None:
            self.mark(base, origins | self.origins(base))
        return result


class HalfProducts(Mode):
    """Notes the coarsest half `precision` in which an fp32 model runs its layers, as under its own autocast."""

    def __init__(self) -> None:
        super().__init__()
        self._types: set[torch.dtype] = set()

    @property
    def precision(self) -> str | None:
        return next((name for name in ("bf16", "fp16") if _TYPES[name] in self._types), None)

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        if _is_layer(func):
            self._types.update(tensor.dtype for tensor in trees.tensors(args))
        return func(*args, **kwargs)


@torch.no_grad()
def tail_of(workload: Workload) -> Fp32Tail:
    """Find the tail by running the model once."""
    tracker, module = _OriginTracker(), workload.module
    for name, weight in snapshot.weights(module).items():
        tracker.mark(weight, [name])
    layers = {name: one for name, one in module.named_modules() if getattr(getattr(one, "weight", 0), "ndim", 0) > 1}
    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(tracker.after, name)))
        with tracker:
            outer = tracker.origins(trees.tensors(module(*workload.inputs, **workload.kwargs))) - tracker.inner
    last = sorted(outer & layers.keys())
    # Without a last layer, nothing widens the values again.
    return Fp32Tail(layers=last, weights=sorted(outer - layers.keys()) if last else [])


def _cast(tree: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return trees.map_tensors(lambda tensor: tensor.to(target) if tensor.dtype == source else tensor, tree)


def _widen(_: torch.nn.Module, __: Any, output: Any) -> Any:
    return output.float() if isinstance(output, Tensor) else output


class ReducedPrecision(torch.nn.Module):
    """Runs a network in `dtype`, but takes and gives fp32. `autocast` is the device's name for `amp`, or None."""

    torchderby_wraps = "network"

    def __init__(self, network: torch.nn.Module, dtype: torch.dtype, autocast: str | None) -> None:
        super().__init__()
        self.network, self.dtype, self.autocast = network, dtype, autocast

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.autocast:
            with torch.autocast(self.autocast, self.dtype):
                output = self.network(*inputs, **kwargs)
        else:
            inputs, kwargs = _cast((inputs, kwargs), torch.float32, self.dtype)
            output = self.network(*inputs, **kwargs)
        return _cast(output, self.dtype, torch.float32)


def at_precision(workload: Workload, precision: str, device: str, tail: Fp32Tail) -> Workload:
    """The workload at this precision. Its module is changed in place."""
    network, mixed = workload.module, precision == "amp"
    dtype = _AUTOCAST[device] if mixed else _TYPES[precision]
    for name, weight in snapshot.weights(network).items():
        if weight.dtype == torch.float32 and not mixed and name not in tail.weights:
            weight.data = weight.data.to(dtype)
    for name in tail.layers:
        network.get_submodule(name).register_forward_hook(_widen)
    return replace(workload, module=ReducedPrecision(network, dtype, device if mixed else None).eval())
