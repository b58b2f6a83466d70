"""Run the saved module in PyTorch."""

from collections.abc import Callable
from pathlib import Path

import torch


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = torch.get_float32_matmul_precision() != "highest"
    flat = torch.load(folder / "model.pt", weights_only=False)  # it holds the model's code too

    @torch.no_grad()
    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [result.cpu() for result in flat(*(tensor.to(device, copy=True) for tensor in inputs))]

    return run
