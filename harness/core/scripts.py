"""Import a user's FILE.py."""

import sys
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
