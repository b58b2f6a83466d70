"""Look up backends by name among the installed entry points. Listing the names imports no compiler."""

import traceback
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from types import FrameType

from harness.core.backend import Backend

DEFAULT = ("eager", "inductor", "onnxruntime", "tensorrt", "tvm")
_FOR_COMPARISON = ("onnxruntime:unoptimised", "tvm:stock")  # the backends that are slow on purpose
_GROUP = "torchderby.backends"


def _entries() -> EntryPoints:
    return entry_points(group=_GROUP)


def names() -> list[str]:
    """Return the names of all registered backends, with the default backends first."""
    return sorted(_entries().names, key=lambda name: (name not in DEFAULT, name))


def contenders() -> list[str]:
    """Return the names of the backends that `--backend all` selects."""
    return [name for name in names() if name not in _FOR_COMPARISON]


@cache  # Reports call this for every row, and each look-up reads the metadata of all installed packages.
def is_built_in(name: str) -> bool:
    return any(entry.module.startswith("harness.backends.") for entry in _entries().select(name=name))


def create(name: str, precision: str = "fp32") -> Backend:
    backend: Backend = _entries()[name].load()()
    return backend.at_int8() if precision == "int8" else backend


def is_absent(name: str, error: ModuleNotFoundError) -> bool:
    """Return whether `error` means that the backend's compiler is not installed, as opposed to installed but broken.

    The compiler is not installed if the backend's own code failed to import a top-level package.
    """
    *_, last_frame = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if not _is_importer(frame))
    package = _entries()[name].module.partition(".")[0]
    return last_frame.f_globals["__name__"].partition(".")[0] == package and "." not in str(error.name)


def _is_importer(frame: FrameType) -> bool:
    return str(frame.f_globals["__name__"]).startswith(("importlib", "_frozen_importlib"))
