"""An ONNX file that the user gives as the model. Its reference is ONNX Runtime without optimisations.

An ONNX file that is given as a *backend*, to be checked against a PyTorch model, is in `worker/given_onnx.py`.
"""

from harness.core.errors import BadInput
from harness.core.model_spec import ModelSpec
from harness.core.protocol import BackendInfo
from harness.programs.kind import Kind


def _applies(spec: ModelSpec) -> bool:
    return spec.origin == "onnx"


def _complete_spec(spec: ModelSpec) -> ModelSpec:
    if _applies(spec) and spec.end_to_end:
        raise BadInput(f"{spec.name} is run as it is, so --end-to-end cannot go with it")
    if _applies(spec) and spec.weights:
        raise BadInput(f"{spec.name} holds its own weights, so --weights cannot go with it")
    return spec


def _declines(backend: BackendInfo) -> str | None:
    return None if backend.reads == "onnx" else "It needs a PyTorch model, and cannot read an ONNX file."


KIND = Kind(
    name="onnx-file",
    program="harness.programs.onnx_file.program:OnnxFile",
    applies=_applies,
    complete_spec=_complete_spec,
    baseline="onnxruntime:unoptimised",
    declines=_declines,
    lists_declined=False,
    is_exported=True,
    has_one_export=False,
)
