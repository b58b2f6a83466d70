"""Start a worker in another Python, which runs this file as a script.

The first argument is JSON that holds the parent's Python version and the folders of the parent's packages. The other
Python's own packages take precedence. A package that it lacks is imported from the parent's folders, unless the package
is a compiler: a compiler must come from the environment that is being measured.
"""

import json
import runpy
import sys
from importlib import machinery, metadata, util
from typing import Any

_COMPILERS = ("onnxruntime", "tvm", "apache_tvm", "tensorrt")
_WITH_TORCH = ("torch", "triton", "nvidia", "functorch")  # These work only with the torch that they came with.
# These packages are pure Python, so they work in any Python version.
_PURE = ("harness", "suites", "torchderby", "cloudpickle", "dacite", "wcwidth", "webencodings")


class _FallbackFinder:
    """An import finder, consulted last, that finds packages and their metadata in the parent's folders."""

    def __init__(self, folders: list[str], same_python: bool) -> None:
        self._folders = folders
        self._same_python = same_python
        self._withheld = _COMPILERS + (_WITH_TORCH if util.find_spec("torch") else ())

    def _may_come_from_parent(self, name: str) -> bool:
        """Return whether this package may come from the parent's folders. Most need the same Python version."""
        name = name.lower().replace("-", "_")
        return name in _PURE or (self._same_python and not name.startswith(self._withheld))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if path is None and self._may_come_from_parent(name):
            return machinery.PathFinder.find_spec(name, self._folders)
        return None

    def find_distributions(self, context: Any) -> Any:
        parent_context = metadata.DistributionFinder.Context(name=context.name, path=self._folders)
        distributions = metadata.MetadataPathFinder.find_distributions(parent_context)
        return (distribution for distribution in distributions if self._may_come_from_parent(distribution.name or ""))


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036  # The user's Python can be of any version.
        sys.exit("it is older than Python 3.11")
    version, folders = json.loads(sys.argv.pop(1))
    sys.meta_path.append(_FallbackFinder(folders, list(sys.version_info[:2]) == version))
    runpy.run_module("harness.worker", run_name="__main__")
