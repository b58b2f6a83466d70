"""Run a program that torchao has quantised to int8, on an x86 CPU: operator by operator, or through torch.compile."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PROGRAM = "model.pt2"
RECIPE = "recipe.json"  # the options for torch.compile; only Inductor's artefact has this file


def quantised(folder: Path) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """Return the quantised module and its example inputs. It computes in floats until it is lowered or compiled."""
    # The first import registers the quantising operators. The second tells Inductor how to fuse them with the layers.
    import torch.ao.quantization.fx._decomposed
    import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401

    program = torch.export.load(folder / PROGRAM)
    return program.module(), program.example_inputs[0]


def _residuals_channels_last(graph: torch.fx.Graph) -> None:
    """Convert the residual input of each fused convolution and sum to the channels-last layout.

    oneDNN requires that layout, and a residual has it already only if a convolution produced it.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.onednn.qconv2d_pointwise.binary):
        with graph.inserting_before(node):
            residual = graph.call_method("contiguous", (node.args[6],), {"memory_format": torch.channels_last})
        node.update_arg(6, residual)


def lowered(folder: Path) -> Any:
    """Return the quantised module, with its layers replaced by oneDNN's integer operators."""
    from torchao.quantization.pt2e import lowering

    module, example = quantised(folder)
    aten = torch.ops.aten
    with torch.no_grad():
        fused = lowering.lower_pt2e_quantized_to_x86(module, example)
        # Replace each view with a reshape. A view fails on the channels-last tensors that lowering produces, and it
        # prevents the fusion of a linear layer whose input has three axes.
        for node in fused.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        lowering.freezing_passes(fused, example)
        lowering.constant_fold(fused)
    _residuals_channels_last(fused.graph)
    fused.recompile()
    return fused


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    """Load a saved folder, and return a function from a list of input tensors to the outputs."""
    artefact = folder.absolute() / "artefact"
    if (artefact / RECIPE).exists():
        from torch._inductor import config

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(artefact)
        config.cpp_cache_precompile_headers = bool(shutil.which("openssl"))  # Inductor hashes them with openssl.
        # Dynamo would not see the options in `torch.compile(options=...)`, and would then leave the weights unfrozen.
        for name, value in json.loads((artefact / RECIPE).read_bytes())["options"].items():
            setattr(config, name, value)
        module = torch.compile(quantised(artefact)[0])
    else:
        module = lowered(artefact)
    return torch.no_grad()(lambda inputs: module(*inputs))
