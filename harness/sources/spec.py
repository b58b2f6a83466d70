"""What a MODEL argument names. Reading one runs none of its code."""

import re
import symtable
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import BadInput, unknown
from suites import _catalog


@dataclass(frozen=True)
class ModelSpec:
    """A built-in model at a batch and size, or a function in a file."""

    name: str
    file: str | None = None
    function: str = "build"
    batch: int = 1
    size: tuple[int, int] | None = None


def require_function(argument: str, function: str, signature: str) -> Path:
    """The file's full path, if it is valid Python that can define `function`."""
    path = Path(argument).expanduser()
    try:
        source = path.read_bytes()
        table = symtable.symtable(source, argument, "exec")  # type: ignore[arg-type]  # bytes honour a BOM
    except OSError as error:
        raise BadInput(f"cannot read {argument}: {error.strerror}") from error
    except SyntaxError as error:
        raise BadInput(f"{argument} is not valid Python: {error.msg} (line {error.lineno})") from error
    except ValueError as error:
        raise BadInput(f"{argument} is not valid Python: {error}") from error
    defined = function in table.get_identifiers() and table.lookup(function).is_local()
    if not defined and b"import *" not in source:
        raise BadInput(f"{argument} does not define {function}{signature}")
    return path.absolute()


def parse(argument: str, batch: int | None, size: tuple[int, int] | None, quick: bool) -> ModelSpec:
    script = re.fullmatch(r"(.*\.py)(?::([^/]*))?", argument, re.IGNORECASE | re.DOTALL)
    if not script:
        if argument in _catalog.SUITES:
            raise BadInput(f"{argument!r} is a suite, not a model: use --suite {argument}")
        if argument not in _catalog.MODELS:
            raise unknown("model", argument, _catalog.MODELS)
        entry = _catalog.MODELS[argument]
        return ModelSpec(argument, batch=batch or 1, size=size or (entry.quick_size if quick else entry.size))
    if batch or size:
        raise BadInput(f"--batch and --size apply to built-in models; {argument} sets its own in its example inputs")
    file, function = script[1], script[2] or "build"
    path = require_function(file, function, "() returning (module, example_inputs)")
    return ModelSpec(f"{path.stem}:{function}" if script[2] else path.stem, str(path), function)
