"""Make a model compute in float64, without holding its large weights in that type."""

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

_LARGE = 1 << 20  # values


class _Widening(nn.Module):
    """The weight is a plain attribute, which `double` does not reach."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, _placeholder: torch.Tensor) -> torch.Tensor:
        return self.weight.double()


def _large_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """By the name of their layer. An embedding is left out, since a call reads only a few of its rows."""
    found = {}
    for name, layer in module.named_modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if type(weight) is not nn.Parameter or isinstance(layer, nn.Embedding | nn.EmbeddingBag | ScriptModule):
            continue
        if weight.is_floating_point() and weight.layout == torch.strided and weight.numel() >= _LARGE:
            found[name] = weight.detach()
    return found


def to_float64(module: nn.Module, called: nn.Module) -> None:
    """Large weights are widened whenever they are read, and so cannot be written to.

    `called` is a copy of the module that has run. Its weights show which of them the model writes to, and the
    others are shared with it.
    """
    after = _large_weights(called)
    for name, weight in _large_weights(module).items():
        if name in after and torch.equal(weight, after[name]):
            layer = module.get_submodule(name)
            layer.weight = nn.Parameter(weight.new_empty(0))  # a model may read its type from its first parameter
            parametrize.register_parametrization(layer, "weight", _Widening(after[name]), unsafe=True)
    module.double()
