"""The backends share code only through the modules that are meant for that."""

import ast
from pathlib import Path

import pytest

from harness import backends

FOLDER = Path(backends.__file__).parent
SHARED = ["needs", "cuda_graphs", "export", "pytorch", "torchao"]  # each may import only those before it
PARTS = sorted({file.relative_to(FOLDER).parts[0] for file in FOLDER.rglob("*.py")} - {"__init__.py"})


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_no_compiler_imports_another_and_shared_code_has_no_cycle(part):
    path = FOLDER / part
    files = path.rglob("*.py") if path.is_dir() else [path]
    names = {name for file in files for name in imported_names(file) if name.startswith("harness.backends.")}
    allowed = SHARED[: SHARED.index(path.stem)] if path.stem in SHARED else SHARED
    assert {name.split(".")[2] for name in names} <= {path.stem, *allowed}
