"""Rewrite a generation's graphs to use ONNX Runtime's fused operators for attention, rotary embeddings and norms.

ONNX Runtime's optimiser does not recognise these patterns in an exported graph, so the rewrites come from transformers.
"""

from pathlib import Path

from harness.core import private_api
from harness.core.backend import Settings

OPTION = "fuse_attention"
NOTE = "Attention and norms are fused by transformers' rewrites for ONNX Runtime."


def suits(settings: Settings) -> bool:
    """Return whether the rewrites apply, which they do only to a generation in fp32 on a CPU."""
    return settings.chained and (settings.device, settings.precision) == ("cpu", "fp32")


def write(source: Path, target: Path) -> None:
    """Write a fused copy of the ONNX file `source` to `target`."""
    from onnxscript import ir
    from transformers.exporters.onnxruntime_fusions import fuse_for_onnxruntime

    with private_api.without_maskless_attention():
        fuse_for_onnxruntime(model := ir.load(source), "cpu")
    ir.save(model, target, external_data=f"{target.name}.data")
