"""torchderby's Python interface. The names in `__all__` are public; every submodule is private."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import check, plot, run, save, tune
    from harness.backends.tvm import compile_for_tvm
    from harness.core.backend import Backend, Chained, Deployment, Reproduction, Runnable, Settings
    from harness.core.errors import BadInput, CheckFailed
    from harness.core.workload import Workload

__all__ = [
    "Backend",
    "BadInput",
    "Chained",
    "CheckFailed",
    "Deployment",
    "Reproduction",
    "Runnable",
    "Settings",
    "Workload",
    "check",
    "compile_for_tvm",
    "plot",
    "run",
    "save",
    "tune",
]

# The submodule that defines each public name. It is imported on first use, so that `import harness` imports no torch.
_SUBMODULES = {
    "Backend": "core.backend",
    "BadInput": "core.errors",
    "Chained": "core.backend",
    "CheckFailed": "core.errors",
    "Deployment": "core.backend",
    "Reproduction": "core.backend",
    "Runnable": "core.backend",
    "Settings": "core.backend",
    "Workload": "core.workload",
    "check": "api",
    "compile_for_tvm": "backends.tvm",
    "plot": "api",
    "run": "api",
    "save": "api",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(_import_module(f"harness.{_SUBMODULES[name]}"), name)
