"""Ask a worker what this machine's torch and backends can do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.backend import Form
from harness.core.errors import Failure
from harness.runner.rivals import BackendSpec
from harness.runner.workers import Crew, Worker

_IMPORT_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class BackendFacts:
    unavailable: str | None = None
    version: str | None = None
    note: str | None = None
    reads: Form = "module"
    builds: bool = False
    digest: str | None = None


@dataclass(frozen=True)
class Survey:
    device: str
    torch: dict[str, Any]
    backends: dict[str, BackendFacts]


def _last_words(log: Path, failure: Failure) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2] or failure.reason


def _describe(worker: Worker, spec: BackendSpec, device: str) -> BackendFacts:
    asked: dict[str, Any] = {"name": spec.recipe, "file": spec.file, "device": device, "guest": spec.python is not None}
    return BackendFacts(**worker.ask("describe_backend", "load", _IMPORT_TIMEOUT_S, **asked))


def _describe_guest(crew: Crew, log: Path, spec: BackendSpec, device: str) -> BackendFacts:
    try:
        with Worker(crew, log, python=spec.python) as worker:
            return _describe(worker, spec, device)
    except Failure as failure:
        cause = _last_words(log, failure).rstrip(".")
        return BackendFacts(f"Its Python cannot run it ({cause}); install what is lacking there.")


def take(crew: Crew, backends: Sequence[BackendSpec], device: str | None) -> Survey:
    log = crew.scratch / "survey.log"
    worker = Worker(crew, log)
    try:
        torch = worker.ask("describe_torch", "load", _IMPORT_TIMEOUT_S)
    except Failure as failure:
        raise RuntimeError(f"a worker cannot start PyTorch: {_last_words(log, failure)}") from failure
    device = device or ("cuda" if torch["gpu"] else "cpu")
    found = {}
    for spec in backends:
        try:
            found[spec.name] = (
                _describe_guest(crew, log, spec, device) if spec.python else _describe(worker, spec, device)
            )
        except Failure as failure:
            cause = failure.reason.rstrip(".")
            found[spec.name] = BackendFacts(f"It cannot be imported ({cause}); install or repair it.")
            worker = Worker(crew, log)
    worker.close()
    return Survey(device, torch, found)
