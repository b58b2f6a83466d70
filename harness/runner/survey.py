"""Ask a worker what this machine's torch and backends can do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.core.backend import Form
from harness.core.errors import Failure
from harness.runner.plan import BackendSpec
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


def take(crew: Crew, backends: Sequence[BackendSpec], device: str | None) -> Survey:
    log = crew.scratch / "survey.log"
    worker = Worker(crew, log)
    try:
        torch = worker.ask("describe_torch", "load", _IMPORT_TIMEOUT_S)
    except Failure as failure:
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"a worker cannot start PyTorch: {last or failure.reason}") from failure
    device = device or ("cuda" if torch["gpu"] else "cpu")
    found = {}
    for spec in backends:
        try:
            facts = worker.ask(
                "describe_backend", "load", _IMPORT_TIMEOUT_S, name=spec.recipe, file=spec.file, device=device
            )
        except Failure as failure:
            facts = {"unavailable": f"It cannot be imported ({failure.reason.rstrip('.')}); install or repair it."}
            worker = Worker(crew, log)
        found[spec.name] = BackendFacts(**facts)
    worker.close()
    return Survey(device, torch, found)
