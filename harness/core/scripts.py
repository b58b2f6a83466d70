"""A user's own code: importing a FILE.py, and telling it from installed packages."""

import os
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType


def import_file(path: Path, role: str) -> ModuleType:
    """Run the file once per process, as a module that can import its neighbours and that pickle can find."""
    name = f"_torchderby_{role}"
    if name not in sys.modules:
        # Bytecode is judged fresh by size and whole seconds, so a quick edit could be answered by the old code.
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(path.parent))
        sys.argv = [str(path)]
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return sys.modules[name]


def _installed() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [entry for entry in sys.path if entry.endswith("-packages")]  # those of an environment beneath ours
    ours = (str(Path(__file__).parents[2] / package) for package in ("harness", "suites"))
    return tuple(f"{folder}{os.sep}" for folder in (*folders, *ours))


def is_own(file: str) -> bool:
    return not file.startswith(_installed()) and os.path.isfile(file)  # noqa: PTH113  # never raises


def own_modules() -> dict[str, ModuleType]:
    installed = _installed()
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: sys.modules[name]
        for name, file in files.items()
        if isinstance(file, str) and not file.startswith(installed) and is_own(file) and not name.endswith("_main__")
    }
