"""Run a model in fp16, in bf16 or under autocast.

The model still takes and returns fp32, and its tail (the computation that follows its last layers) stays in fp32.
So do the modules that `--keep-float` names.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from harness.core import private_api
from harness.core.backend import Settings
from harness.core.job import Fp32Tail
from harness.core.mix import Mix
from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode
from harness.core.workload import Workload
from harness.models import layers, snapshot
from harness.models.inputs import wrapper_path

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_AUTOCAST = {"cpu": torch.bfloat16, "cuda": torch.float16}  # the dtype of "amp" on each device
_LAYER_OPERATORS = {"convolution", "mm", "addmm", "bmm", "baddbmm"}

PRECISIONS = (*TYPES, "amp")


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

    def after_product(self, sources: set[str], result: Any) -> set[str]:
        """Record that a convolution or a product has read values from `sources`, and return its result's sources."""
        self.inner |= sources
        return set()

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        sources = self.sources((args, kwargs))
        if _is_layer(func):
            sources = self.after_product(sources, result)
        self.mark(result, sources)
        # Writing to a view also changes the tensor that it is a view of.
        if private_api.schema_of(func).is_mutable and (base := private_api.view_base(args[0])) is not None:
            self.mark(base, sources | self.sources(base))
        return result


class OuterProducts(_SourceTracker):
    """Finds the products that a network computes outside its layers, and the layers that their operands come from."""

    def __init__(self) -> None:
        super().__init__()
        self._depth = 0  # the number of layers that are being called
        self.peaks: dict[frozenset[str], float] = {}  # the largest magnitude in each product, by the product's sources

    def _before_layer(self, *_: Any) -> None:
        self._depth += 1

    def after_layer(self, name: str, _: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._depth -= 1
        self.mark(output, [name])

    def after_product(self, sources: set[str], result: Any) -> set[str]:
        if not self._depth and (values := trees.tensors(result)[0]).numel():
            key = frozenset(sources)
            self.peaks[key] = max(self.peaks.get(key, 0.0), float(values.abs().max()))
        return sources

    @contextmanager
    def watching(self, network: torch.nn.Module) -> Iterator[None]:
        """Track the calls of the network that are made within the block."""
        for name, weight in network.named_parameters():
            self.mark(weight, [name])
        with ExitStack() as stack:
            for name, layer in layers.weighted(network).items():
                stack.enter_context(layer.register_forward_pre_hook(self._before_layer))
                stack.enter_context(layer.register_forward_hook(partial(self.after_layer, name)))
            with self:
                yield


class HalfProducts(Mode):
    """Detects that an fp32 model runs layers in half precision, as it does if it uses autocast itself."""

    def __init__(self) -> None:
        super().__init__()
        self._types: set[torch.dtype] = set()

    @property
    def precision(self) -> str | None:
        """Return the coarsest half precision in which a layer has run, or None if no layer ran in half precision."""
        return next((name for name in ("bf16", "fp16") if TYPES[name] in self._types), None)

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
    matrices = {
        name: layer for name, layer in module.named_modules() if getattr(getattr(layer, "weight", 0), "ndim", 0) > 1
    }
    with ExitStack() as stack:
        for name, layer in matrices.items():
            stack.enter_context(layer.register_forward_hook(partial(tracker.after_layer, name)))
        with tracker:
            outer = tracker.sources(trees.tensors(module(*workload.inputs, **workload.kwargs))) - tracker.inner
    last_layers = sorted(outer & matrices.keys())
    # Without a last layer, nothing casts the values back to fp32, so no weight can stay in fp32.
    return Fp32Tail(layers=last_layers, weights=sorted(outer - matrices.keys()) if last_layers else [])


@torch.no_grad()
def products_of(workload: Workload) -> list[list[str]]:
    """Run the model once, and return the value of `Fp32Tail.products`."""
    with (tracker := OuterProducts()).watching(workload.module):
        workload.module(*workload.inputs, **workload.kwargs)
    return sorted(map(sorted, tracker.peaks))


def cast(tree: Any, source: torch.dtype, target: torch.dtype) -> Any:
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
            inputs, kwargs = cast((inputs, kwargs), torch.float32, self.dtype)
            output = self.network(*inputs, **kwargs)
        return cast(output, self.dtype, torch.float32)


def _cast_arguments(source: torch.dtype, target: torch.dtype, _: torch.nn.Module, inputs: Any, kwargs: Any) -> Any:
    """Cast a module's arguments. This is used as a forward pre-hook."""
    return cast((inputs, kwargs), source, target)


def _multiplied_with_kept(mix: Mix, products: Sequence[Sequence[str]]) -> set[str]:
    """Return the layers and weights that must be in fp32 where they meet a kept module's output in a product."""
    names = {name for sources in products for name in sources if mix.keeps(name)}
    while more := {name for sources in products if not names.isdisjoint(sources) for name in sources} - names:
        names |= more
    return names


def _cast_between_layers(network: torch.nn.Module, mix: Mix, dtype: torch.dtype, widened: Collection[str]) -> None:
    """Give each layer its arguments in the type of its own weights, and widen the outputs of the `widened` layers.

    A kept module's output stays in fp32 until it reaches a layer in `dtype`, since the output may be what overflows.
    """
    kept = {name: network.get_submodule(name) for name in mix.keep_float}
    for name, module in (layers.weighted(network) | kept).items():
        is_half = any(weight.dtype == dtype for weight in layers.own_weights(module).values())
        types = (torch.float32, dtype) if is_half else (dtype, torch.float32)
        module.register_forward_pre_hook(partial(_cast_arguments, *types), with_kwargs=True)
        if name in widened:
            module.register_forward_hook(_widen)


def at_precision(workload: Workload, settings: Settings, tail: Fp32Tail) -> Workload:
    """Return the workload at the settings' precision. The original workload's module is changed in place."""
    network = workload.module
    is_amp = settings.precision == "amp"
    dtype = _AUTOCAST[settings.device] if is_amp else TYPES[settings.precision]
    mix = settings.mix.inside(wrapper_path(network))
    kept = {weight for name in mix.keep_float for weight in snapshot.weights(network.get_submodule(name)).values()}
    widened = _multiplied_with_kept(mix, tail.products)
    fp32_names = {*tail.weights, *widened}
    for name, weight in snapshot.weights(network).items():
        if weight.dtype == torch.float32 and not is_amp and name not in fp32_names and weight not in kept:
            weight.data = weight.data.to(dtype)
    if mix.keep_float:
        _cast_between_layers(network, mix, dtype, widened)
    for name in tail.layers:
        network.get_submodule(name).register_forward_hook(_widen)
    return replace(workload, module=ReducedPrecision(network, dtype, settings.device if is_amp else None).eval())
