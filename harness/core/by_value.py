"""Pickle objects together with their code, for a process that cannot import it."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import cloudpickle

from harness.core import scripts


@contextmanager
def with_own_code(*packages: ModuleType) -> Iterator[None]:
    """Within this, cloudpickle writes out what the user's modules and these packages define, not just its name."""
    modules = [*packages, *(module for name, module in scripts.own_modules().items() if module.__name__ == name)]
    known = cloudpickle.list_registry_pickle_by_value()
    added = {module.__name__: module for module in modules if module.__name__ not in known}
    try:
        for module in added.values():
            cloudpickle.register_pickle_by_value(module)
        yield
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - known:
            cloudpickle.unregister_pickle_by_value(added[name])
