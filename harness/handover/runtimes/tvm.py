"""Run the artefact in TVM. It is machine code for the kind of hardware that it was built on."""

import os
from collections.abc import Callable
from pathlib import Path

import torch


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    os.environ |= {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}
    import tvm
    import tvm.relax

    place = tvm.device(device)
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(folder / "artefact" / "model.so")), place)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [torch.view_as_real(one) if one.is_complex() else one for one in inputs]  # as the file takes them
        results = machine["main"](*(tvm.runtime.tensor(tensor.numpy(), place) for tensor in inputs))
        return [torch.as_tensor(one.numpy()) for one in ([results] if hasattr(results, "numpy") else results)]

    return run
