"""A hash of everything that makes a model what it is."""

import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from harness.core import digest
from harness.sources.snapshot import weights


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    """Tensors, attributes and closures, all the way down. Code is covered by `_source_files`."""
    if isinstance(value, str | bytes | int | float | complex | np.generic | torch.dtype | Path | None):
        yield repr(value).encode()
        return
    yield type(value).__qualname__.encode()
    if id(value) in seen:
        return
    seen[id(value)] = value  # holding it keeps its id from being reused
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        yield dense.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, type | ModuleType):
        yield value.__name__.encode()
    elif isinstance(value, FunctionType):
        yield value.__qualname__.encode() + value.__code__.co_code
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        yield from _parts([value.__defaults__, cells], seen)
    elif isinstance(value, Mapping):
        yield from _parts(list(value.items()), seen)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _parts(item, seen)
    else:
        state = weights(value) if isinstance(value, torch.jit.ScriptModule) else getattr(value, "__dict__", None)
        yield from _parts(state, seen)


def _source_files() -> Iterator[Path]:
    """The imported files that no package's version vouches for, and the built-in models."""
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [entry for entry in sys.path if entry.endswith("-packages")]  # those of an environment beneath ours
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if package in ("harness", "__main__", "__mp_main__") or not isinstance(file, str) or not Path(file).is_file():
            continue
        if package == "suites" or not any(Path(file).is_relative_to(folder) for folder in folders):
            yield Path(file)


def of_values(value: Any) -> str:
    hasher = hashlib.sha256()
    for part in _parts(value, {}):
        hasher.update(len(part).to_bytes(8) + part)
    return hasher.hexdigest()


def of_imported_sources() -> str:
    return digest.of_sources(_source_files())
