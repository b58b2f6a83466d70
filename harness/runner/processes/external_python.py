"""Start a worker in another Python. Its one argument is JSON: our version, and the folders of our packages.

That Python's own packages come first. What it lacks is lent from ours, except the compilers, which must be its own.
"""

import json
import runpy
import sys
from importlib import machinery, metadata, util
from typing import Any

_COMPILERS = ("onnxruntime", "tvm", "apache_tvm", "tensorrt")
_WITH_TORCH = ("torch", "triton", "nvidia", "functorch")  # these fit only the torch that they came with
_PURE = (
    "harness",
    "suites",
    "torchderby",
    "cloudpickle",
    "dacite",
    "wcwidth",
    "webencodings",
)  # These work in any Python.


class _FallbackFinder:
    def __init__(self, folders: list[str], same_python: bool) -> None:
        self._folders, self._same_python = folders, same_python
        self._withheld = _COMPILERS + (_WITH_TORCH if util.find_spec("torch") else ())

    def _lends(self, name: str) -> bool:
        name = name.lower().replace("-", "_")
        return name in _PURE or (self._same_python and not name.startswith(self._withheld))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return machinery.PathFinder.find_spec(name, self._folders) if path is None and self._lends(name) else None

    def find_distributions(self, context: Any) -> Any:
        ours = metadata.DistributionFinder.Context(name=context.name, path=self._folders)
        return (one for one in metadata.MetadataPathFinder.find_distributions(ours) if self._lends(one.name or ""))


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036  # this is the user's Python
        sys.exit("it is older than Python 3.11")
    version, folders = json.loads(sys.argv.pop(1))
    sys.meta_path.append(_FallbackFinder(folders, list(sys.version_info[:2]) == version))
    runpy.run_module("harness.worker", run_name="__main__")
