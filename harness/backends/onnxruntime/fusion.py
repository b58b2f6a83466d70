"""For generation: ONNX Runtime's own operators for attention with a cache, rotary embeddings and norms.

Its optimiser does not find these in an exported graph, and transformers has the rewrites that do.
"""

from pathlib import Path

from harness.core import private_api
from harness.core.backend import Settings

OPTION = "fuse_attention"
NOTE = "Attention and norms are fused by transformers' rewrites for ONNX Runtime."


def suits(settings: Settings) -> bool:
    return settings.chained and (settings.device, settings.precision) == ("cpu", "fp32")


def write(source: Path, target: Path) -> None:
    from onnxscript import ir
    from transformers.exporters.onnxruntime_fusions import fuse_for_onnxruntime

    with private_api.without_maskless_attention():
        fuse_for_onnxruntime(model := ir.load(source), "cpu")
    ir.save(model, target, external_data=f"{target.name}.data")
