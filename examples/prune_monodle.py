"""Prune MonoDLE with OTO (Only Train Once), and race the pruned network against the original.

This file is both the model and a backend, which `./nox -s prune` races. OTO's training drives whole groups of channels
to zero, and then cuts them out. Here the groups are drawn at random in place of training, so the original network, with
those zeros in it, is the reference that the pruned one must equal.
"""

import sys
import tempfile
from typing import Any

import numpy as np
import torch

import suites
from harness import Workload

SPARSITY = 0.5
TRACED_SHAPE = (1, 3, 64, 128)  # the graph is the same at any size


def _oto(module: torch.nn.Module) -> Any:
    from torch.onnx._internal.torchscript_exporter import _globals, utils

    # OTO 3.0.1 looks for these two where PyTorch used to keep them.
    sys.modules["torch.onnx._globals"] = _globals
    vars(torch.onnx)["_optimize_graph"] = utils._optimize_graph
    from only_train_once import OTO

    oto = OTO(module, torch.rand(TRACED_SHAPE))
    # It ignores the groups of a depthwise transposed convolution, so those and the layers before them keep their width.
    oto.mark_unprunable_by_param_names(
        [name for name, _ in module.named_parameters() if ".up_" in name or ".proj_" in name]
    )
    return oto


def build() -> Workload:
    workload = suites.load("monodle")
    np.random.seed(0)
    _oto(workload.module).random_set_zero_groups(SPARSITY)
    workload.module.eval()
    return workload


def compile(module: torch.nn.Module, example_inputs: Any) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        oto = _oto(module)
        oto.construct_subnet(out_dir=folder, save_full_group_sparse_model=False)
        pruned: torch.nn.Module = torch.load(oto.compressed_model_path, weights_only=False)  # OTO has just written it
    return pruned.eval().to(memory_format=torch.channels_last)  # as eager runs the original
