"""Arguments to a plan. Everything that can be refused without running code is refused here."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from harness.core.errors import BadInput, unknown
from harness.core.rows import BASELINE, ONNX_BASELINE
from harness.runner import machine, rivals, suite_file, values, wishes
from harness.runner.rivals import BackendSpec
from harness.runner.values import Name
from harness.runner.wishes import AXES, Wish
from harness.sources import spec
from harness.sources.spec import ModelSpec
from suites import _catalog

DEFAULT_TIMEOUT_S = 1200.0
DEFAULT_BUDGET_S = 90.0
RESOLVE_BUDGET_S = 600.0
DEFAULT_LOCK = "/tmp/torchderby.lock"  # not the temporary folder, which differs from user to user

Models = Name | ModelSpec | Sequence[Name | ModelSpec]


@dataclass(frozen=True, kw_only=True)
class Entrant:
    """One model at one batch, size and number of threads. `title` tells it from the same model at others."""

    title: str
    model: ModelSpec
    backends: tuple[BackendSpec, ...]  # the baseline first
    threads: int
    tolerance: float | None

    @property
    def heat(self) -> str | None:
        """The title as it is stored: only if it says more than the model's name."""
        return None if self.title == self.model.name else self.title


@dataclass(frozen=True, kw_only=True)
class Plan:
    kind: str  # run, check or calibrate
    entrants: tuple[Entrant, ...]
    device: str | None  # None leaves the choice to the machine
    precision: str
    timeout_s: float
    quick: bool
    results: Path
    reports: Path
    cache: Path
    lock: Path
    inputs: int | None  # None leaves the number to each model
    resolve: float | None
    budget_s: float

    @property
    def timed(self) -> bool:
        return self.kind != "check"

    @property
    def threads(self) -> int:
        return max(entrant.threads for entrant in self.entrants)

    @property
    def backends(self) -> list[BackendSpec]:
        return list({one.name: one for entrant in self.entrants for one in entrant.backends}.values())


def _wishes(models: Models, suite: Name | None, flags: dict[str, Any]) -> list[Wish]:
    """A flag overrides what a suite file says."""
    named = list(models) if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    listed: list[Wish] = []
    suite = None if suite is None else os.fspath(suite)
    if suite is not None and suite.lower().endswith(".toml"):
        listed = suite_file.read(suite)
    elif suite is not None and suite not in _catalog.SUITES:
        raise unknown("suite", suite, _catalog.SUITES)
    elif suite is not None:
        named += [name for name in _catalog.SUITES[suite] if name not in named]
    specs = [one if isinstance(one, ModelSpec) else spec.parse(values.text("the model", one)) for one in named]
    found = [*({"model": one} for one in specs), *listed] or [{"model": spec.parse(_catalog.FIRST_TASTE)}]
    given = {key: value for key, value in flags.items() if value is not None and value not in ((), [])}
    if given.get("weights", spec.SYNTHETIC) != spec.SYNTHETIC and len(found) > 1:
        raise BadInput(f"--weights fits one model, and {len(found)} are named; a suite file can give each its own")
    asked = {key: wishes.checked(key, f"--{key.replace('_', '-')}", value) for key, value in given.items()}
    return [wish | asked for wish in found]


def _backends(wish: Wish, slowdown: str | None) -> tuple[BackendSpec, ...]:
    baseline, named = ONNX_BASELINE if wish["model"].kind == "onnx" else BASELINE, wish.get("backends", ())
    if slowdown is None:
        return rivals.line_up(named, baseline)
    return rivals.twins(named, baseline, values.share("--slowdown", slowdown))


def _entrants(wish: Wish, backends: tuple[BackendSpec, ...], quick: bool) -> Iterator[Entrant]:
    axes = [wish.get(axis, [None]) for axis in AXES]
    own = {key: value for key, value in wish.items() if key not in (*AXES, "model", "backends", "tolerance")}
    for batch, size, threads in itertools.product(*axes):
        model = spec.settled(replace(wish["model"], batch=batch, size=size, quick=quick, **own))
        if model.size and (pixels := (batch or 1) * math.prod(model.size)) > values.MOST_PIXELS:
            raise BadInput(
                f"{model.name} would get {pixels:,} pixels in one call, and the limit is {values.MOST_PIXELS:,}; "
                "lower the batch or the size"
            )
        words = f"batch {batch}", "{}x{}".format(*size or (0, 0)), f"{threads} thread{'s' * (threads != 1)}"
        varied = [word for word, axis in zip(words, axes, strict=True) if len(axis) > 1]
        yield Entrant(
            title=", ".join([model.name, *varied]),
            model=model,
            backends=backends,
            threads=threads or machine.thread_budget(),
            tolerance=wish.get("tolerance"),
        )


def _field(wanted: Sequence[Wish], quick: bool, slowdown: str | None) -> tuple[Entrant, ...]:
    rivals.require_distinct("model", [wish["model"].name for wish in wanted])
    line_ups = [_backends(wish, slowdown) for wish in wanted]
    distinct = {(one.name, one.file, one.python) for backends in line_ups for one in backends}
    rivals.require_distinct("backend", [name for name, *_ in distinct])
    pairs = list(zip(wanted, line_ups, strict=True))
    cases = sum(len(backends) * math.prod(len(wish.get(axis, [0])) for axis in AXES) for wish, backends in pairs)
    if cases > values.MOST_CASES:
        raise BadInput(
            f"this makes {cases:,} cases, and the limit is {values.MOST_CASES:,}; split it into several runs"
        )
    return tuple(entrant for wish, backends in pairs for entrant in _entrants(wish, backends, quick))


def _lock(name: Name | None) -> Path:
    path = Path(name or os.environ.get("TORCHDERBY_LOCK") or DEFAULT_LOCK).expanduser().absolute()
    if path.is_dir():
        raise BadInput(f"--lock {path} is a folder; name a file")
    if not path.exists():
        values.writable_folder("--lock", path.parent)
    return path


def cache_folder(name: Name | None) -> Path:
    return values.writable_folder("--cache", user_cache_path("torchderby") if name is None else name)


def make(
    *,
    kind: str,
    models: Models,
    results: Name,
    reports: Name,
    suite: Name | None = None,
    device: str | None = None,
    precision: str = "fp32",
    timeout: float = DEFAULT_TIMEOUT_S,
    quick: bool = False,
    cache: Name | None = None,
    lock: Name | None = None,
    inputs: int | None = None,
    resolve: str | float | None = None,
    budget: float | None = None,
    slowdown: str | None = None,
    **flags: Any,
) -> Plan:
    """`flags` are those among `wishes.KEYS`."""
    values.require_device(device)
    if precision != "fp32":
        raise BadInput(f"--precision {precision!r} is not supported: races are in 'fp32'")
    if inputs is not None and inputs < 2:
        raise BadInput(f"--inputs {inputs} must be 2 or more, since the example alone cannot expose a stale answer")
    if quick and resolve is not None:
        raise BadInput("--resolve cannot go with --quick, which times a fixed few rounds")
    if budget is None:
        budget = DEFAULT_BUDGET_S if resolve is None else RESOLVE_BUDGET_S
    return Plan(
        kind=kind,
        entrants=_field(_wishes(models, suite, flags), quick, slowdown),
        device=device,
        precision=precision,
        timeout_s=values.seconds("--timeout", timeout),
        quick=quick,
        results=values.writable_folder("--results", results),
        reports=values.writable_folder("--reports", reports),
        cache=cache_folder(cache),
        lock=_lock(lock),
        inputs=inputs,
        resolve=None if resolve is None else values.share("--resolve", resolve),
        budget_s=values.seconds("--budget", budget),
    )
