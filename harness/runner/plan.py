"""Arguments to a plan. Everything that can be refused without running code is refused here."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from harness.backends import registry
from harness.core.errors import BadInput, unknown
from harness.core.rows import BASELINE
from harness.runner import machine
from harness.sources import spec
from harness.sources.spec import ModelSpec
from suites import _catalog

DEFAULT_TIMEOUT_S = 1200.0
_MOST_THREADS = 1024

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class BackendSpec:
    name: str
    file: str | None = None
    by_name: bool = False  # the user asked for it, and did not just get the defaults


@dataclass(frozen=True, kw_only=True)
class Plan:
    timed: bool
    models: tuple[ModelSpec, ...]
    backends: tuple[BackendSpec, ...]  # the baseline first
    device: str | None  # None leaves the choice to the machine
    threads: int
    precision: str
    timeout_s: float
    quick: bool
    results: Path
    reports: Path
    cache: Path


def _size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"0*([1-9][0-9]*)[xX×]0*([1-9][0-9]*)", text.strip())
    if not sides:
        raise BadInput(f"--size {text!r} is not HEIGHTxWIDTH in pixels, such as 640x640")
    return int(sides[1]), int(sides[2])


def _require_distinct(kind: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BadInput(f"two {kind}s are named {name!r}, so their rows could not be told apart; rename or drop one")


def _models(
    names: Sequence[str], suite: str | None, batch: int | None, size: str | None, quick: bool
) -> tuple[ModelSpec, ...]:
    if suite is not None and suite not in _catalog.SUITES:
        raise unknown("suite", suite, _catalog.SUITES)
    arguments = [*names, *(name for name in _catalog.SUITES.get(suite or "", ()) if name not in names)]
    sides = None if size is None else _size(size)
    models = tuple(spec.parse(argument, batch, sides, quick) for argument in arguments or [_catalog.FIRST_TASTE])
    _require_distinct("model", [model.name for model in models])
    return models


def _backend(argument: str) -> BackendSpec:
    if argument.lower().endswith(".py"):
        path = spec.require_function(argument, "compile", "(module, example_inputs)")
        return BackendSpec(path.stem, str(path), by_name=True)
    if argument not in registry.names():
        raise unknown("backend", argument, registry.names())
    return BackendSpec(argument, by_name=True)


def _backends(arguments: Sequence[str]) -> tuple[BackendSpec, ...]:
    chosen = list(dict.fromkeys(map(_backend, arguments))) or [BackendSpec(name) for name in registry.DEFAULT]
    baseline = next((one for one in chosen if one.name == BASELINE and not one.file), BackendSpec(BASELINE))
    backends = (baseline, *(one for one in chosen if one != baseline))
    _require_distinct("backend", [one.name for one in backends])
    return backends


def writable_folder(flag: str, name: Name) -> Path:
    """The folder's full path, if it could be written to. It is not made yet."""
    folder = Path(name).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise BadInput(f"{flag} {name}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"{flag} {name}: no permission to write in {nearest}")
    return folder


def require_device(device: str | None) -> None:
    if device not in (None, "cpu", "cuda"):
        raise BadInput(f"--device {device!r} is neither 'cpu' nor 'cuda'")


def _listed(names: Name | Sequence[Name]) -> list[str]:
    return [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]


def make(
    *,
    timed: bool,
    models: Name | Sequence[Name],
    suite: str | None,
    backends: Name | Sequence[Name],
    device: str | None,
    threads: int | None,
    precision: str,
    batch: int | None,
    size: str | None,
    timeout: float,
    quick: bool,
    results: Name,
    reports: Name,
    cache: Name | None,
) -> Plan:
    require_device(device)
    if precision != "fp32":
        raise BadInput(f"--precision {precision!r} is not supported: races are in 'fp32'")
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise BadInput(f"--threads {threads} must be from 1 to {_MOST_THREADS}")
    if batch is not None and batch < 1:
        raise BadInput(f"--batch {batch} must be 1 or more")
    if not 0 < timeout < math.inf:
        raise BadInput(f"--timeout {timeout:g} must be a positive number of seconds")
    return Plan(
        timed=timed,
        models=_models(_listed(models), suite, batch, size, quick),
        backends=_backends(_listed(backends)),
        device=device,
        threads=threads or machine.thread_budget(),
        precision=precision,
        timeout_s=timeout,
        quick=quick,
        results=writable_folder("--results", results),
        reports=writable_folder("--reports", reports),
        cache=writable_folder("--cache", user_cache_path("torchderby") if cache is None else cache),
    )
