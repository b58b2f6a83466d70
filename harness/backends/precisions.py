"""What a device can do at each precision, and why a runtime cannot."""

from collections.abc import Collection

import torch

from harness.core.backend import Settings

_SINCE = {"tf32": (8, 0), "bf16": (8, 0)}  # compute capability
_REASONS = {
    "amp": "Mixed precision is PyTorch's autocast, which its file does not carry; race fp16 or bf16.",
    "int8": "int8 is a quantised ONNX graph, which it does not run in integers here.",
}


def lacking(device: str, precision: str) -> str | None:
    if device == "cpu":
        return "TF32 exists only on NVIDIA GPUs." if precision == "tf32" else None
    if precision in _SINCE and torch.cuda.is_available() and torch.cuda.get_device_capability() < _SINCE[precision]:
        return f"This GPU has no {precision}, which came with Ampere."
    return None


def declined(device: str, precision: str, able: Collection[str]) -> str | None:
    """For a runtime that honours the precisions in `able` on this device, and would quietly replace the others."""
    if (reason := lacking(device, precision)) or precision in able:
        return reason
    place = "a CPU" if device == "cpu" else "a GPU"
    return _REASONS.get(precision, f"On {place} it would quietly compute {precision} in another precision.")


def read_back(settings: Settings, tf32: bool) -> str:
    """TF32 is a runtime's switch. The other precisions lie in the model's own types."""
    return "tf32" if tf32 else "fp32" if settings.precision == "tf32" else settings.precision


def emulation(device: str, precision: str) -> str | None:
    """A note, if PyTorch must emulate this precision here."""
    kind = "bf16" if precision == "amp" else precision
    if device != "cpu" or kind not in ("fp16", "bf16"):
        return None
    if any(present for name, present in torch.cpu.get_capabilities().items() if kind in name):
        return None
    return f"This CPU has no {kind} arithmetic, so PyTorch emulates it, and the time says nothing about one that has."
