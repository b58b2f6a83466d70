"""Backends by name. Listing the names imports no compiler."""

from importlib.metadata import entry_points

from harness.core.backend import Backend

DEFAULT = ("eager", "inductor", "onnxruntime", "tensorrt", "tvm")
_GROUP = "torchderby.backends"


def names() -> list[str]:
    return sorted(entry_points(group=_GROUP).names, key=lambda name: (name not in DEFAULT, name))


def create(name: str) -> Backend:
    backend: Backend = entry_points(group=_GROUP)[name].load()()
    return backend
