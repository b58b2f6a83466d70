"""A detector that is timed with its thresholds and NMS inside the compiled model, as `--end-to-end` asks.

The reference is still computed from the detector's dense outputs, which are those before post-processing.
"""

from harness.core.errors import BadInput
from harness.core.model_spec import ALL_OUTPUTS, ModelSpec
from harness.core.protocol import BackendInfo
from harness.programs.kind import Kind

_NOT_SAVED = "the NMS of --end-to-end needs torchderby there; save a backend that reads ONNX"


def _complete_spec(spec: ModelSpec) -> ModelSpec:
    if spec.end_to_end and spec.outputs not in (None, (ALL_OUTPUTS,)):
        raise BadInput("with --end-to-end the outputs are the final boxes, so --outputs cannot choose among them")
    return spec


def _declines(backend: BackendInfo) -> str | None:
    if backend.runs or backend.reads == "onnx":
        return None
    return "The NMS of --end-to-end exists for PyTorch and for ONNX, and this backend converts to neither."


KIND = Kind(
    name="end-to-end",
    program="harness.programs.end_to_end.program:EndToEndDetector",
    applies=lambda spec: spec.end_to_end,
    complete_spec=_complete_spec,
    declines=_declines,
    save_refusals={"module": _NOT_SAVED, "exported": _NOT_SAVED},
)
