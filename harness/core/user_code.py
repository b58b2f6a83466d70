"""Import the user's scripts, and pickle objects together with their code for a process that cannot import that code."""

import builtins
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from harness.core.paths import PACKAGES


def _origin(name: str, folders: list[str] | None = None) -> Path | None:
    """Return the file that importing this top-level name would load, or the folder of a namespace package."""
    spec = PathFinder.find_spec(name, folders)
    location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return Path(location).resolve() if location else None


def _isolate_clashing_modules(script: str, folder: Path) -> bool:
    """Make a script import its own neighbours, even where another folder of the user's has modules of the same names.

    For example, a model and a backend may each have a utils.py. When the script or a neighbour imports such a name, the
    import is redirected into a private package for the script's folder. Return whether any name clashed.
    """
    names = {path.stem for path in folder.iterdir() if path.stem.isidentifier()} - {"__pycache__"}
    neighbours = {name: origin for name in names if (origin := _origin(name, [str(folder)]))}
    shadowing = {name: origin for name in neighbours if (origin := _origin(name)) and origin != neighbours[name]}
    clashing = {name for name, origin in shadowing.items() if not str(origin).startswith(_installed_folders())}
    if not clashing:
        return False
    package = sys.modules[f"{script}_folder"] = ModuleType(f"{script}_folder")
    package.__path__ = [str(folder)]
    importers = {script, package.__name__, *neighbours} - clashing
    original_import = builtins.__import__

    def redirected(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        importer = (globals or {}).get("__name__", "") if not level and name.partition(".")[0] in clashing else ""
        if importer.partition(".")[0] in importers:
            return original_import(name, {"__package__": package.__name__}, locals, fromlist, 1)
        return original_import(name, globals, locals, fromlist, level)

    builtins.__import__ = redirected
    return True


def import_file(path: Path, role: str) -> ModuleType:
    """Run the file once per process, as a module that can import its neighbours and that pickle can find.

    `role` says what the file defines, such as "backend". A process holds a single module for each role.
    """
    name = f"_torchderby_{role}"
    if name not in sys.modules:
        # Python validates cached bytecode by file size and whole seconds, so after a quick edit it could run old code.
        sys.dont_write_bytecode = True
        has_clashes = role == "backend" and _isolate_clashing_modules(name, path.parent)
        sys.path.insert(len(sys.path) if has_clashes else 0, str(path.parent))
        sys.argv = [str(path)]
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return sys.modules[name]


def _installed_folders() -> tuple[str, ...]:
    """Return the path prefixes of the standard library, the installed packages and our own packages."""
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [entry for entry in sys.path if entry.endswith("-packages")]  # those of a base environment
    folders.append(str(Path(cloudpickle.__file__).parents[1]))  # A compiler's own environment borrows from ours.
    return tuple(f"{folder}{os.sep}" for folder in (*folders, *PACKAGES))


def is_user_code(file: str) -> bool:
    """Return whether the file exists and is the user's code, rather than part of Python, a library or torchderby."""
    return not file.startswith(_installed_folders()) and os.path.isfile(file)  # noqa: PTH113  # Path's can raise.


def user_modules() -> dict[str, ModuleType]:
    """Return the imported modules that are the user's code, by name. The main module is left out."""
    installed = _installed_folders()
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: sys.modules[name]
        for name, file in files.items()
        if isinstance(file, str)
        and not file.startswith(installed)
        and is_user_code(file)
        and not name.endswith("_main__")
    }


@contextmanager
def with_own_code(*packages: ModuleType) -> Iterator[None]:
    """Make cloudpickle store the classes and functions of the user's modules and of `packages` by value.

    By default it stores only their names, which a process without those modules cannot resolve.
    """
    modules = [*packages, *(module for name, module in user_modules().items() if module.__name__ == name)]
    already_registered = cloudpickle.list_registry_pickle_by_value()
    added = {module.__name__: module for module in modules if module.__name__ not in already_registered}
    try:
        for module in added.values():
            cloudpickle.register_pickle_by_value(module)
        yield
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - already_registered:
            cloudpickle.unregister_pickle_by_value(added[name])
