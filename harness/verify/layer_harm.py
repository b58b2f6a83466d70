"""Measure how much each layer harms a model's outputs when that layer alone runs at a reduced precision.

Building the model once for each layer would take hours, so all layers are measured in the same calls of the fp32 model:

1. Each layer is run a second time, at the reduced precision. The difference between its two outputs is its error.
2. That error is added to the layer's output, times a gate whose value is 0. So the model's outputs do not change.
3. The gradient of a random projection of the outputs, with respect to a layer's gate, is the change that the layer's
   error would make in that projection, to first order. The mean of its square is the layer's harm.

For a detector, the outputs are its boxes and their scores, after post-processing.

A layer whose output is finite only in fp32 overflows. If the outputs have no gradient, a layer's harm is its own error.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from harness.core.backend import Settings
from harness.core.clock import Clock
from harness.core.tensors import detections, trees
from harness.core.tuning import LayerHarm
from harness.core.workload import Workload
from harness.models import layers, mixed_precision, snapshot

_CALLS = (4, 32)  # the fewest and the most calls that are measured
_MEASURING_S = 15  # Beyond the fewest, calls are measured only for this long.
_PROJECTIONS = 2  # for each call
_INT8_STEPS = 255
_MAX_INT8 = 127

Range = tuple[float, float]


def _floats(tree: Any) -> list[Tensor]:
    return [tensor for tensor in trees.tensors(tree) if tensor.is_floating_point() and tensor.numel()]


def _can_be_quantised(layer: Module) -> bool:
    is_table = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
    return not is_table and any(weight.ndim > 1 for weight in layers.own_weights(layer).values())


def _rounded_weight(weight: Tensor) -> Tensor:
    """Round a matrix or a filter to int8, with a scale for each channel."""
    scales = weight.flatten(1).abs().amax(1).clamp_min(torch.finfo(weight.dtype).tiny) / _MAX_INT8
    scales = scales.view(-1, *[1] * (weight.ndim - 1))
    return (weight / scales).round() * scales


def _rounded(tensor: Tensor, value_range: Range) -> Tensor:
    """Round an activation to the steps that int8 has in this range."""
    step = (value_range[1] - value_range[0]) / _INT8_STEPS
    return (tensor / step).round() * step if step and tensor.is_floating_point() else tensor


def _relative_outputs(output: Any) -> list[Tensor]:
    """Return each float output over its own norm, so that each counts by its relative error."""
    return [result / (float(result.detach().nan_to_num(0, 0, 0).norm()) or 1) for result in _floats(output)]


def _relative_boxes(workload: Workload, output: Any) -> list[Tensor]:
    """Return the scores of a detector's boxes, and the boxes' corners over their own sides.

    Most of a detector's outputs never become a box, and a small box is lost by an error that a large box survives.
    """
    results = []
    for found in (workload.postprocess or detections.as_found)(output):
        boxes = torch.as_tensor(found["boxes"]).reshape(-1, 2, 2)
        sides = (boxes[:, 1:] - boxes[:, :1]).detach().abs()
        results += [boxes / sides.where(sides > 0, torch.inf), torch.as_tensor(found["scores"])]
    return _floats(results)


class _Measurement:
    """Hooks that measure the layers of a workload, and leave its outputs unchanged."""

    def __init__(self, workload: Workload, settings: Settings, by_boxes: bool) -> None:
        self._workload = workload
        self._by_boxes = by_boxes
        self._device = settings.device
        self._half = mixed_precision.TYPES.get(settings.precision)
        self._model = layers.users_model(workload.module)
        found = layers.weighted(self._model)
        self._layers = {path: layer for path, layer in found.items() if self._half or _can_be_quantised(layer)}
        self._reduced_weights = {path: self._reduce_weights(layer) for path, layer in self._layers.items()}
        self._ranges: dict[str, Range] = {}  # the range of each layer's first input
        self._started: dict[str, float] = {}
        self._is_repeating = False  # whether a layer is being run at the reduced precision
        self._gates: dict[str, Tensor] = {}
        self.seconds = dict.fromkeys(self._layers, 0.0)
        self.own_errors = dict.fromkeys(self._layers, 0.0)  # each layer's squared error, relative to its own output
        self.harms = dict.fromkeys(self._layers, 0.0)
        self.overflowing: set[str] = set()

    def _reduce_weights(self, layer: Module) -> dict[str, Tensor]:
        if self._half:
            return dict(mixed_precision.cast(snapshot.weights(layer), torch.float32, self._half))
        return {name: _rounded_weight(weight) for name, weight in layers.own_weights(layer).items() if weight.ndim > 1}

    def _call(self, tensors: Sequence[Tensor], before: Any = None, after: Any = None) -> Any:
        """Call the model with these hooks on each layer. A hook's first argument is the layer's path."""
        workload = self._workload
        copies = [tensor.to(self._device, copy=True) for tensor in tensors]
        inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), copies)
        with ExitStack() as stack:
            for path, layer in self._layers.items():
                if before:
                    stack.enter_context(layer.register_forward_pre_hook(partial(before, path), with_kwargs=True))
                if after:
                    stack.enter_context(layer.register_forward_hook(partial(after, path), with_kwargs=True))
            return workload.module(*inputs, **kwargs)

    def _now(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return Clock.seconds()

    def _before_timed_layer(self, path: str, _: Module, inputs: Any, kwargs: Any) -> None:
        for tensor in _floats((inputs, kwargs))[:1]:
            low, high = self._ranges.get(path, (0.0, 0.0))
            self._ranges[path] = min(low, float(tensor.min())), max(high, float(tensor.max()))
        self._started[path] = self._now()

    def _after_timed_layer(self, path: str, *_: Any) -> None:
        self.seconds[path] += self._now() - self._started[path]

    @torch.no_grad()
    def observe(self, tensors: Sequence[Tensor]) -> None:
        """Add a call to the layers' times and ranges."""
        self._call(tensors, self._before_timed_layer, self._after_timed_layer)

    @torch.no_grad()
    def _reduced_output(self, path: str, layer: Module, arguments: Any) -> Any:
        if self._half:
            arguments = mixed_precision.cast(arguments, torch.float32, self._half)
        elif path in self._ranges:
            arguments = trees.map_tensors(partial(_rounded, value_range=self._ranges[path]), arguments)
        self._is_repeating = True
        try:
            return torch.func.functional_call(layer, self._reduced_weights[path], *arguments)
        finally:
            self._is_repeating = False

    def _with_error(self, path: str, exact: Tensor, reduced: Tensor) -> Tensor:
        if not exact.is_floating_point():
            return exact
        values = exact.detach()
        error = reduced.float() - values
        if not error.sum().isfinite():
            if (values.isfinite() & ~error.isfinite()).any():
                self.overflowing.add(path)
            error = error.nan_to_num(0, 0, 0)
        self.own_errors[path] += float((error.norm() / values.norm()).square().nan_to_num(0, 0, 0))
        return exact + self._gates[path] * error

    def _after_gated_layer(self, path: str, layer: Module, inputs: Any, kwargs: Any, output: Any) -> Any:
        if self._is_repeating:
            return output
        reduced = trees.tensors(self._reduced_output(path, layer, (inputs, kwargs)))
        return trees.with_tensors(output, list(map(partial(self._with_error, path), trees.tensors(output), reduced)))

    @torch.enable_grad()
    def add_harms(self, tensors: Sequence[Tensor], generator: torch.Generator) -> None:
        """Add a call to the layers' harms."""
        self._gates = {path: torch.zeros((), device=self._device, requires_grad=True) for path in self._layers}
        # With these hooks the backward pass has its own copies, so the model may change its values in place.
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.detach().clone() if tensor.requires_grad else tensor, lambda tensor: tensor
        ):
            output = self._call(tensors, after=self._after_gated_layer)
            results = _relative_boxes(self._workload, output) if self._by_boxes else _relative_outputs(output)
        results = [result for result in results if result.requires_grad]
        for _ in range(_PROJECTIONS if results else 0):
            directions = [torch.randn(result.shape, generator=generator).to(result) for result in results]
            try:
                slopes = torch.autograd.grad(
                    results, list(self._gates.values()), directions, retain_graph=True, materialize_grads=True
                )
            except RuntimeError:  # An operator has no derivative.
                return
            for path, slope in zip(self._gates, slopes, strict=True):
                self.harms[path] += float(slope.double().square().nan_to_num(0, 0, 0))

    @torch.no_grad()
    def add_product_overflows(self, tensors: Sequence[Tensor]) -> None:
        """Add the layers whose outputs overflow fp16 when they are multiplied together, as in attention."""
        if self._half != torch.float16:
            return
        with (tracker := mixed_precision.OuterProducts()).watching(self._model):
            self._call(tensors)
        too_large = (sources for sources, peak in tracker.peaks.items() if peak > torch.finfo(torch.float16).max)
        self.overflowing.update(path for sources in too_large for path in sources if path in self._layers)


@torch.enable_grad()
def _boxes_have_gradients(workload: Workload) -> bool:
    """Return whether gradients pass through a detector's post-processing, which may be written in NumPy instead."""
    with torch.no_grad():
        output = workload.module(*workload.inputs, **workload.kwargs)
    output = trees.map_tensors(
        lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()).clone(), output
    )
    try:
        return all(result.requires_grad for result in _relative_boxes(workload, output))
    except RuntimeError:
        return False


def measure(
    workload: Workload, calls: Iterable[Sequence[Tensor]], settings: Settings, is_detector: bool = False
) -> list[LayerHarm]:
    """Return the layers that the fp32 workload calls, from the most harmful at the settings' precision to the least."""
    if isinstance(model := layers.users_model(workload.module), torch.jit.ScriptModule):  # It does not accept hooks.
        return []
    workload.module.requires_grad_(False)
    measurement = _Measurement(workload, settings, is_detector and _boxes_have_gradients(workload))
    calls = list(itertools.islice(calls, _CALLS[1]))
    measurement.observe(calls[0])  # The first call is slow, so it is not timed.
    measurement.seconds = dict.fromkeys(measurement.seconds, 0.0)
    deadline = Clock.seconds() + _MEASURING_S
    for tensors in calls:
        measurement.observe(tensors)
    generator = torch.Generator().manual_seed(0)
    for count, tensors in enumerate(calls, 1):
        measurement.add_harms(tensors, generator)
        measurement.add_product_overflows(tensors)
        if count >= _CALLS[0] and Clock.seconds() > deadline:
            break
    harms = measurement.harms if any(measurement.harms.values()) else measurement.own_errors
    last_layers = [workload.module.get_submodule(path) for path in mixed_precision.tail_of(workload).layers]
    total = sum(harms.values()) or 1.0
    measured = [
        LayerHarm(
            module=path,
            harm=harms[path] / total,
            overflows=path in measurement.overflowing,
            ms=1e3 * seconds / len(calls),
            is_convolution=any(weight.ndim > 2 for weight in layers.own_weights(model.get_submodule(path)).values()),
            is_last=model.get_submodule(path) in last_layers,
        )
        for path, seconds in measurement.seconds.items()
        if seconds
    ]
    return sorted(measured, key=lambda layer: (not layer.overflows, -layer.harm))
