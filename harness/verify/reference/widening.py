"""Make a model compute in float64, without holding its large weights in that type."""

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

_MIN_LARGE_WEIGHT = 1 << 20  # the number of values from which a weight is converted on each read


class _Widening(nn.Module):
    """A parametrization that returns a float64 copy of a weight on each read.

    The weight is held as a plain attribute, so that `Module.double` does not convert it.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, _placeholder: torch.Tensor) -> torch.Tensor:
        return self.weight.double()


def _large_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the module's large weights, by the name of their layer.

    Embeddings are left out. A call reads only a few of their rows, so converting a whole table each time would be slow.
    """
    weights = {}
    for name, layer in module.named_modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if type(weight) is not nn.Parameter or isinstance(layer, nn.Embedding | nn.EmbeddingBag | ScriptModule):
            continue
        if weight.is_floating_point() and weight.layout == torch.strided and weight.numel() >= _MIN_LARGE_WEIGHT:
            weights[name] = weight.detach()
    return weights


def to_float64(module: nn.Module, called: nn.Module) -> None:
    """Convert `module` to float64 in place. Large weights keep their dtype, and are converted each time they are read.

    A write to such a weight would be lost, so a weight that the model writes to is converted once, like a small weight.
    `called` is a copy of the module that has already run. A weight that is still equal in both counts as read-only,
    and `module` then shares the tensor of `called`.
    """
    after_call = _large_weights(called)
    for name, weight in _large_weights(module).items():
        if name in after_call and torch.equal(weight, after_call[name]):
            layer = module.get_submodule(name)
            layer.weight = nn.Parameter(weight.new_empty(0))  # a model may read its dtype from its first parameter
            parametrize.register_parametrization(layer, "weight", _Widening(after_call[name]), unsafe=True)
    module.double()
