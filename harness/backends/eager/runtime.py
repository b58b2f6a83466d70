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
    """Store the weights of the module's convolutions in `layout`, so that their results have that layout too."""
    for layer in module.modules():
        if isinstance(layer, CONVOLUTIONS):
            layer.weight.data = torch.empty_like(layer.weight, memory_format=layout).copy_(layer.weight.data)


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    """Load a saved folder, and return a function from a list of input tensors to the outputs."""
    module = torch.load(folder / "model.pt", weights_only=False)  # The file holds the model's code too.
    recipe = json.loads((folder / RECIPE).read_bytes())
    if recipe["channels_last"]:
        # Some models raise in this layout. Test it on a copy, because a call may change the model's state.
        copy = torch.load(folder / "model.pt", weights_only=False)
        set_layout(copy, torch.channels_last)
        with suppress(RuntimeError), torch.no_grad():
            copy(*(tensor.to(device) for tensor in torch.load(folder / "example.pt")))
            set_layout(module, torch.channels_last)

    def run(inputs: list[torch.Tensor]) -> Any:
        with torch.inference_mode() if recipe["inference_mode"] else torch.no_grad():
            return module(*inputs)

    return run
