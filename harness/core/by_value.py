"""Pickle objects together with their code, for a process that cannot import it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

import cloudpickle


@contextmanager
def including(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Within this, cloudpickle writes out what these modules define, and not just its name."""
    known = cloudpickle.list_registry_pickle_by_value()
    added = {module.__name__: module for module in modules if module.__name__ not in known}
    try:
        for module in added.values():
            cloudpickle.register_pickle_by_value(module)
        yield
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - known:
            cloudpickle.unregister_pickle_by_value(added[name])
