"""Run the artefact in OpenVINO."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it reports unless this is absent
    import openvino

    properties = json.loads((folder / "artefact" / "properties.json").read_bytes()) | {"INFERENCE_NUM_THREADS": threads}
    model = openvino.Core().compile_model(folder / "artefact" / "model.xml", "CPU", properties)
    names = {name for port in model.inputs for name in port.get_names()}

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [torch.view_as_real(one) if one.is_complex() else one for one in inputs]  # as the file takes them
        feed = {f"input_{index}": tensor.numpy() for index, tensor in enumerate(inputs) if f"input_{index}" in names}
        return [torch.as_tensor(result) for result in model(feed).to_tuple()]

    return run
