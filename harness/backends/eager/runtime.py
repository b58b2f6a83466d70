"""Run a module in PyTorch, without a compiler."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

CONVOLUTIONS = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
RECIPE = "recipe.json"


def set_layout(module: torch.nn.Module, layout: torch.memory_format) -> None:
    """Store the weights of the convolutions in this layout, which their results then have too."""
    for layer in module.modules():
        if isinstance(layer, CONVOLUTIONS):
            layer.weight.data = torch.empty_like(layer.weight, memory_format=layout).copy_(layer.weight.data)


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    module = torch.load(folder / "model.pt", weights_only=False)  # it holds the model's code too
    recipe = json.loads((folder / RECIPE).read_bytes())
    if recipe["channels_last"]:
        trial = torch.load(folder / "model.pt", weights_only=False)  # a copy, since a call may change its state
        set_layout(trial, torch.channels_last)
        with suppress(RuntimeError), torch.no_grad():  # some models assume the usual layout
            trial(*(tensor.to(device) for tensor in torch.load(folder / "example.pt")))
            set_layout(module, torch.channels_last)

    def run(inputs: list[torch.Tensor]) -> Any:
        with torch.inference_mode() if recipe["inference_mode"] else torch.no_grad():
            return module(*inputs)

    return run
