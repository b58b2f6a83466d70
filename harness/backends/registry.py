"""Backends by name. Listing the names imports no compiler."""

import traceback
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from types import FrameType

from harness.core.backend import Backend

DEFAULT = ("eager", "inductor", "onnxruntime", "tensorrt", "tvm")
_FOR_COMPARISON = ("onnxruntime:unoptimised", "tvm:stock")  # they are slow on purpose
_GROUP = "torchderby.backends"


def _entries() -> EntryPoints:
    return entry_points(group=_GROUP)


def names() -> list[str]:
    return sorted(_entries().names, key=lambda name: (name not in DEFAULT, name))


def contenders() -> list[str]:
    """What `--backend all` stands for."""
    return [name for name in names() if name not in _FOR_COMPARISON]


@cache  # reports ask for each row, and each look-up reads all installed packages' metadata
def is_built_in(name: str) -> bool:
    return any(entry.module.startswith("harness.backends.") for entry in _entries().select(name=name))


def create(name: str, precision: str = "fp32") -> Backend:
    backend: Backend = _entries()[name].load()()
    return backend.at_int8() if precision == "int8" else backend


def is_absent(name: str, error: ModuleNotFoundError) -> bool:
    """Whether the backend's own code missed a package, and not one that is installed but lacks a part."""
    *_, (frame, _) = (one for one in traceback.walk_tb(error.__traceback__) if not _is_importer(one[0]))
    package = _entries()[name].module.partition(".")[0]
    return frame.f_globals["__name__"].partition(".")[0] == package and "." not in str(error.name)


def _is_importer(frame: FrameType) -> bool:
    return str(frame.f_globals["__name__"]).startswith(("importlib", "_frozen_importlib"))
