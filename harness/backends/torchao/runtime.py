"""Run a program that torchao has quantised to int8, on an x86 CPU: operator by operator, or through torch.compile."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PROGRAM, RECIPE = "model.pt2", "recipe.json"


def quantised(folder: Path) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """The module, which computes in floats until it is lowered or compiled, and its example."""
    # The first has the operators that quantise, and the second tells Inductor how to fuse them with the layers.
    import torch.ao.quantization.fx._decomposed
    import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401

    program = torch.export.load(folder / PROGRAM)
    return program.module(), program.example_inputs[0]


def _residuals_channels_last(graph: torch.fx.Graph) -> None:
    """oneDNN requires that, and one that no convolution has made is not."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.onednn.qconv2d_pointwise.binary):
        with graph.inserting_before(node):
            residual = graph.call_method("contiguous", (node.args[6],), {"memory_format": torch.channels_last})
        node.update_arg(6, residual)


def lowered(folder: Path) -> Any:
    """The module with oneDNN's integer operators."""
    from torchao.quantization.pt2e import lowering

    (module, example), aten = quantised(folder), torch.ops.aten
    with torch.no_grad():
        fused = lowering.lower_pt2e_quantized_to_x86(module, example)
        # A view fails on what is now channels last, and keeps a linear layer on three axes from being fused.
        for node in fused.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        lowering.freezing_passes(fused, example)
        lowering.constant_fold(fused)
    _residuals_channels_last(fused.graph)
    fused.recompile()
    return fused


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    artefact = folder.absolute() / "artefact"
    if (artefact / RECIPE).exists():
        from torch._inductor import config

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(artefact)
        config.cpp_cache_precompile_headers = bool(shutil.which("openssl"))  # which Inductor runs to hash them
        module = torch.compile(quantised(artefact)[0], options=json.loads((artefact / RECIPE).read_bytes())["options"])
    else:
        module = lowered(artefact)
    return torch.no_grad()(lambda inputs: module(*inputs))
