"""Arguments to a plan. Everything that can be refused without running code is refused here."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
DEFAULT_BUDGET_S = 90.0
RESOLVE_BUDGET_S = 600.0
DEFAULT_LOCK = "/tmp/torchderby.lock"  # not the temporary folder, which differs from user to user
_MOST_THREADS = 1024

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class BackendSpec:
    name: str
    file: str | None = None
    by_name: bool = False  # the user asked for it, and did not just get the defaults
    copy_of: str | None = None  # in a calibration
    slowdown: float = 0.0

    @property
    def recipe(self) -> str:
        return self.copy_of or self.name


@dataclass(frozen=True, kw_only=True)
class Plan:
    kind: str  # run, check or calibrate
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
    lock: Path
    inputs: int | None  # None leaves the number to each model
    tolerance: float | None
    resolve: float | None
    budget_s: float

    @property
    def timed(self) -> bool:
        return self.kind != "check"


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


def _twins(arguments: Sequence[str], slowdown: float) -> tuple[BackendSpec, ...]:
    if len(arguments) > 1:
        raise BadInput(f"calibrate races one backend against itself, and {len(arguments)} were given")
    one = _backend(arguments[0] if arguments else BASELINE)
    again = replace(one, name=f"{one.name}:again", copy_of=one.name)
    return one, again, replace(again, name=f"{one.name}:slowed", slowdown=slowdown)


def share(flag: str, value: str | float, zero: bool = False) -> float:
    text = str(value).strip()
    try:
        found = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        found = math.nan
    if not (0 < found < 1 or (found == 1 and text.endswith("%")) or (zero and found == 0)):
        least = "0 or more" if zero else "above 0"
        raise BadInput(f"{flag} {text!r} must be {least} and at most 100%, written like 2% or 0.02")
    return found


def _require_seconds(flag: str, seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise BadInput(f"{flag} {seconds:g} must be a positive number of seconds")
    return seconds


def _lock(name: Name | None) -> Path:
    path = Path(name or os.environ.get("TORCHDERBY_LOCK") or DEFAULT_LOCK).expanduser().absolute()
    if path.is_dir():
        raise BadInput(f"--lock {path} is a folder; name a file")
    if not path.exists():
        writable_folder("--lock", path.parent)
    return path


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
    kind: str,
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
    lock: Name | None = None,
    inputs: int | None = None,
    tolerance: str | float | None = None,
    resolve: str | float | None = None,
    budget: float | None = None,
    slowdown: str | None = None,
) -> Plan:
    require_device(device)
    if precision != "fp32":
        raise BadInput(f"--precision {precision!r} is not supported: races are in 'fp32'")
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise BadInput(f"--threads {threads} must be from 1 to {_MOST_THREADS}")
    if batch is not None and batch < 1:
        raise BadInput(f"--batch {batch} must be 1 or more")
    if inputs is not None and inputs < 2:
        raise BadInput(f"--inputs {inputs} must be 2 or more, since the example alone cannot expose a stale answer")
    if quick and resolve is not None:
        raise BadInput("--resolve cannot go with --quick, which times a fixed few rounds")
    if budget is None:
        budget = DEFAULT_BUDGET_S if resolve is None else RESOLVE_BUDGET_S
    named = _listed(backends)
    return Plan(
        kind=kind,
        models=_models(_listed(models), suite, batch, size, quick),
        backends=_backends(named) if slowdown is None else _twins(named, share("--slowdown", slowdown)),
        device=device,
        threads=threads or machine.thread_budget(),
        precision=precision,
        timeout_s=_require_seconds("--timeout", timeout),
        quick=quick,
        results=writable_folder("--results", results),
        reports=writable_folder("--reports", reports),
        cache=writable_folder("--cache", user_cache_path("torchderby") if cache is None else cache),
        lock=_lock(lock),
        inputs=inputs,
        tolerance=None if tolerance is None else share("--tolerance", tolerance),
        resolve=None if resolve is None else share("--resolve", resolve),
        budget_s=_require_seconds("--budget", budget),
    )
