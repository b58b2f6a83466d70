"""Give a model its loss, and put it in training mode."""

import inspect
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import BadInput
from harness.core.model_spec import TRAIN
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.data.synthetic import noise_of
from harness.models import script
from harness.models.load_context import LoadContext

SEED = 0  # Every step draws its random numbers from this seed.
_LEARNING_RATE = 0.01  # of the default optimiser
_PROJECTION_PERIOD = 4099  # The projection's weights repeat after this prime number of values.
_OFFSET = 3  # as a multiple of an output's root mean square, which is five standard deviations of its projection

# Runs a network on a call's positional and keyword arguments, and returns its loss.
Loss = Callable[[Any, tuple[Any, ...], dict[str, Any]], Tensor]
MakeOptimiser = Callable[[Iterable[Tensor]], torch.optim.Optimizer]


def seed_everything(seed: int = SEED) -> None:
    """Seed the generators from which dropout, stochastic depth and augmentations draw."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@torch.no_grad()
def copy_into(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Give each tensor the values of its name. It keeps its memory and its type, unless it has changed its shape."""
    for name in tensors.keys() & values.keys():
        if tensors[name].shape == values[name].shape:
            tensors[name].copy_(values[name])
        else:
            tensors[name].data = values[name].to(tensors[name], copy=True)


class WithLoss(torch.nn.Module):
    """Runs a network in training mode, and returns its loss.

    While it `rewinds`, each call starts from the same buffers and the same random numbers, so the loss is a function of
    the input alone, as a reference needs. A backend gets it without that, and `Step` rewinds it off the clock.
    """

    torchderby_wraps = "network"

    def __init__(self, network: torch.nn.Module, loss: Loss, make_optimiser: MakeOptimiser) -> None:
        super().__init__()
        self.network = network
        self.loss = loss
        self.make_optimiser = make_optimiser
        self.rewinds = True
        self._first_buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}

    def train(self, mode: bool = True) -> Self:
        """Leave the network's mode as it is, since every other workload is switched to eval."""
        return self

    def rewind(self) -> None:
        copy_into(dict(self.network.named_buffers()), self._first_buffers)
        seed_everything()

    def forward(self, *inputs: Any, **kwargs: Any) -> Tensor:
        if self.rewinds:
            self.rewind()
        return self.loss(self.network, inputs, kwargs)


def part_of(workload: Workload) -> WithLoss:
    """Return the workload's `WithLoss`, which autocast may wrap."""
    return next(module for module in workload.module.modules() if isinstance(module, WithLoss))


def loss_in(output: Any) -> Tensor | None:
    """Return the loss that an output holds: the output itself, its `loss`, or the sum of a dict of losses."""
    if (
        isinstance(output, Mapping)
        and output.get("loss") is None
        and output
        and all(map(trees.is_float_scalar, output.values()))
    ):
        return torch.stack(list(output.values())).sum()
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return loss if trees.is_float_scalar(loss) else None


class OfOutput(torch.nn.Module):
    """The loss that a function computes from the network's output."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, network: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(network(*inputs, **kwargs))


class Projection(torch.nn.Module):
    """A fixed random projection of the float outputs, which gives each value another gradient. A scalar is kept.

    An offset without a gradient keeps the sum away from zero, where its relative error would be large by chance.
    """

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        noise = torch.from_numpy(noise_of(0, "projection", (_PROJECTION_PERIOD,))).float()
        self.register_buffer("weights", noise - noise.mean())

    def forward(self, output: Any) -> Any:
        if trees.is_float_scalar(output):
            return output
        flat = [tensor.flatten() for tensor in trees.tensors(output) if tensor.is_floating_point()]
        total: Any = 0
        for values in flat:
            weights = self.weights.repeat(values.numel() // _PROJECTION_PERIOD + 1)[: values.numel()]
            total = (
                total + ((values * weights).sum() + _OFFSET * values.detach().norm()) / max(values.numel(), 1) ** 0.5
            )
        return total


def _classes(kwargs: Mapping[str, Any], count: int) -> Tensor:
    first = next(iter(kwargs.values()))
    return torch.arange(len(first), device=first.device) % count


def _boxes(images: Tensor, corners: list[float], labels_key: str) -> list[dict[str, Tensor]]:
    return [{"boxes": images.new_tensor([corners]), labels_key: images.new_ones(1, dtype=torch.int64)} for _ in images]


# The targets from which a model of transformers computes its own loss, by the endings of its class's name.
_TARGETS: dict[tuple[str, ...], Callable[[Any, Mapping[str, Any]], dict[str, Any]]] = {
    ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration"): lambda config, kwargs: {
        "labels": kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
    },
    ("ForTokenClassification",): lambda config, kwargs: {"labels": kwargs["input_ids"] % config.num_labels},
    ("ForQuestionAnswering",): lambda config, kwargs: dict.fromkeys(
        ("start_positions", "end_positions"), _classes(kwargs, 2)
    ),
    ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification"): lambda config, kwargs: {
        "labels": _class_targets(config, kwargs)
    },
    ("ForObjectDetection",): lambda config, kwargs: {
        "labels": _boxes(kwargs["pixel_values"], [0.5, 0.5, 0.4, 0.3], "class_labels")
    },
}


def _class_targets(config: Any, kwargs: Mapping[str, Any]) -> Tensor:
    """Return a class for each example, or a float for each class if the model's loss is not the cross-entropy."""
    classes = _classes(kwargs, config.num_labels)
    if config.num_labels > 1 and config.problem_type in (None, "single_label_classification"):
        return classes
    return torch.nn.functional.one_hot(classes, config.num_labels).float()


def _transformers_loss(endings: tuple[str, ...], network: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return network(*inputs, **kwargs, **_TARGETS[endings](network.config, kwargs)).loss


def _torchvision_loss(wrapper: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a detector's own loss for one box in each image. `wrapper` is the module that times its inference."""
    (images,) = inputs
    height, width = images.shape[-2:]
    targets = _boxes(images, [0.2 * width, 0.3 * height, 0.7 * width, 0.8 * height], "labels")
    return loss_in(wrapper.network(list(images), targets))


def _library_loss(workload: Workload, origin: str) -> Loss | None:
    """Return the loss that the model's library computes from made-up targets, or None if none is known."""
    network: Any = workload.module
    if origin == "torchvision" and hasattr(network, "network"):
        heads = getattr(network.network, "roi_heads", None)
        needs_more_than_boxes = heads is not None and (heads.has_mask() or heads.has_keypoint())
        return None if needs_more_than_boxes else _torchvision_loss
    if not hasattr(network, "main_input_name") or workload.inputs:
        return None
    endings = next((endings for endings in _TARGETS if type(network).__name__.endswith(endings)), None)
    takes_targets = {"labels", "start_positions"} & inspect.signature(network.forward).parameters.keys()
    return partial(_transformers_loss, endings) if endings and takes_targets else None


def _default_loss(workload: Workload, context: LoadContext, try_out: Callable[[], Any]) -> Loss:
    library_loss = _library_loss(workload, context.spec.origin)
    if library_loss is None or "labels" in workload.kwargs:
        if loss_in(try_out()) is not None:
            return OfOutput(loss_in)
        context.remarks.append("Its loss is a fixed random projection of its outputs; a Workload can give another.")
        return OfOutput(Projection())
    context.remarks.append("Its loss is its library's own, for made-up targets.")
    return library_loss


def _channels_first(_: torch.nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Give a dropout its images in one layout, since it draws its mask in the order of memory. This is a pre-hook."""
    return (inputs[0].contiguous(),) if inputs and inputs[0].ndim > 3 else None


def with_loss(workload: Workload, context: LoadContext) -> Workload:
    """Return the workload with a `WithLoss` as its module. A network in training mode keeps its layers' modes."""
    network = workload.module if workload.module.training else workload.module.train()
    if not any(weight.requires_grad for weight in network.parameters()):
        raise BadInput(f"none of its parameters requires a gradient, so --task {TRAIN} has nothing to train")
    if any(isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d) for layer in network.modules()):
        for layer in network.modules():
            if isinstance(layer, torch.nn.Dropout | torch.nn.AlphaDropout):
                layer.register_forward_pre_hook(_channels_first)
    make_optimiser = workload.optimizer or partial(torch.optim.SGD, lr=_LEARNING_RATE)
    module = WithLoss(network, lambda network, inputs, kwargs: network(*inputs, **kwargs), make_optimiser)

    def try_out() -> Any:
        inputs, kwargs = trees.map_tensors(torch.clone, (workload.inputs, dict(workload.kwargs)))
        try:
            return module(*inputs, **kwargs)
        except Exception as error:
            raise BadInput(f"it cannot run its example in training mode: {script.describe_error(error)}") from error

    loss = OfOutput(workload.loss) if workload.loss else _default_loss(workload, context, try_out)
    module.rewind()
    return replace(
        workload,
        module=WithLoss(network, loss, make_optimiser),
        task=TRAIN,
        postprocess=None,
        names=None,
        outputs=None,
        transcribe=None,
    )
