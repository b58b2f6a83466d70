"""A diffusers pipeline from a config, with random weights: torchderby run examples/diffusion.py --partial

It needs `pip install diffusers`. The scheduler's loop stays in Python.
"""

from collections.abc import Callable
from typing import Any

import diffusers
import torch


def build() -> tuple[Callable[[torch.Tensor], Any], tuple[torch.Tensor]]:
    torch.manual_seed(0)
    widths = (32, 64)
    unet = diffusers.UNet2DModel(
        in_channels=6,
        block_out_channels=widths,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    decoder = diffusers.VQModel(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    pipeline = diffusers.LDMSuperResolutionPipeline(decoder.eval(), unet.eval(), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def enlarge(image: torch.Tensor) -> Any:
        generator = torch.Generator().manual_seed(0)
        return pipeline(image, num_inference_steps=8, generator=generator, output_type="np").images

    return enlarge, (torch.rand(1, 3, 32, 32) * 2 - 1,)
