"""Ask a worker what this machine's torch and backends can do."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput, Failure
from harness.core.manifest import Platform, TorchInfo
from harness.core.protocol import BackendInfo, BackendSource, DescribeBackend, DescribeEnvironment
from harness.runner.host import gpu, machine
from harness.runner.host.gpu import Gpu
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.processes import environments
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import Worker, WorkerPool

_IMPORT_TIMEOUT_S = 300.0

Options = Sequence[tuple[str, Any]]  # of --option: BACKEND.NAME, and the value


@dataclass(frozen=True)
class Capabilities:
    """The dicts are by backend. One that is installed but cannot be imported is `broken`, and its rows are failed."""

    device: str
    platform: Platform
    gpu: Gpu | None  # the one that the run uses
    backends: dict[str, BackendInfo]
    broken: dict[str, Failure]
    refusals: dict[str, dict[str, str]]  # why it does not take an option, by `_spelled`
    pythons: dict[str, str] = field(default_factory=dict)  # of the environments that were made for NAME==VERSION

    def options_for(self, backend: BackendSpec, asked: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are meant for this backend and that it takes. A variant's own override its compiler's."""
        refused = self.refusals[backend.name]
        return {
            name.partition(".")[2]: asked[name]
            for name in sorted(asked, key=lambda name: ":" in name)
            if backend.is_meant_by(name) and _spelled(name, asked[name]) not in refused
        }


def _spelled(name: str, value: Any) -> str:
    return f"{name}={value!r}"


def require_no_unusable_gpu(torch: TorchInfo) -> None:
    """For a run that names no device. Its user expects the GPU, and must not get times of the CPU instead."""
    if torch.unusable_gpu:
        raise BadInput(f"the GPU cannot be used. {torch.unusable_gpu} To run on the CPU, pass --device cpu")


def unused_gpu_warnings(torch: TorchInfo) -> list[str]:
    """For a run that names no device."""
    if torch.cuda is None and gpu.count():
        return ["This machine has an NVIDIA GPU, but its PyTorch is built without CUDA, so the run is on the CPU."]
    return []


def _last_line(log: Path, failure: Failure) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2] or failure.reason


def _describe(worker: Worker, spec: BackendSpec, device: str, options: Options) -> BackendInfo:
    request = DescribeBackend(
        backend=BackendSource(name=spec.variant, file=spec.file),
        device=device,
        external=spec.python is not None,
        options=[(name.partition(".")[2], value) for name, value in options],
    )
    return worker.call(request, _IMPORT_TIMEOUT_S)


def _describe_external(pool: WorkerPool, log: Path, spec: BackendSpec, device: str, options: Options) -> BackendInfo:
    if not shutil.which(str(spec.python)):
        return BackendInfo(unavailable="Its Python is not on this machine; install it in the same place.")
    with pool.start(log, interpreter=Interpreter(pool.threads, spec.python)) as worker:
        try:
            worker.call(DescribeEnvironment(), _IMPORT_TIMEOUT_S)
        except Failure as failure:
            cause = _last_line(log, failure).rstrip(".")
            return BackendInfo.lacking_in_python(cause)
        info = _describe(worker, spec, device, options)
    if spec.version and not info.unavailable and not environments.is_version(info.version, spec.version):
        reason = f"Its worker reports the version {info.version}; look for another copy in PYTHONPATH."
        return BackendInfo(unavailable=reason, version=info.version)
    return info


def _import_failure(failure: Failure) -> Failure:
    if failure.unsupported:
        return failure
    reason = f"It is installed, but cannot be imported ({failure.reason.rstrip('.')}); repair it."
    trace = failure.trace if failure.raised else None
    return Failure("load", failure.symptom, reason, trace, "It is installed, but cannot be imported; repair it.")


def _require_taken(backends: Sequence[BackendSpec], found: Capabilities, options: Options) -> None:
    for name, value in options:
        meant = [one.name for one in backends if one.is_meant_by(name)]
        reasons = {one: found.refusals[one].get(_spelled(name, value)) for one in meant}
        if reasons and all(reasons.values()):
            raise BadInput(f"--option {name}={value}: " + "; ".join(f"for {one}, {reasons[one]}" for one in meant))


def take(
    pool: WorkerPool,
    backends: Sequence[BackendSpec],
    device: str | None,
    options: Options = (),
    say: Callable[[str], None] = lambda _: None,
) -> Capabilities:
    """Without a `device`, it is the GPU if there is one. `say` is told of downloads."""
    log = pool.scratch / "capabilities.log"
    worker = pool.start(log)
    try:
        environment = worker.call(DescribeEnvironment(), _IMPORT_TIMEOUT_S)
    except Failure as failure:
        raise RuntimeError(f"a worker cannot start PyTorch: {_last_line(log, failure)}") from failure
    torch = environment.torch
    if pool.gpu_index is not None and not torch.gpu:
        cause = torch.unusable_gpu or "PyTorch sees no such GPU; they are counted from 0."
        raise BadInput(f"--device cuda:{pool.gpu_index}: {cause.removesuffix('.')}")
    card = Gpu(environment.gpu_uuid, torch.gpu_mb or 0) if environment.gpu_uuid else None
    platform = Platform(
        machine=machine.describe(torch.gpu),
        packages=environment.packages,  # a worker's, since what this process has imported may have added to its path
        torch=torch,
        gpu=card.describe() if card else None,
    )
    device = device or ("cuda" if torch.gpu else "cpu")
    found = Capabilities(device, platform, card if device == "cuda" else None, backends={}, broken={}, refusals={})
    for spec in backends:
        meant = [(name, value) for name, value in options if spec.is_meant_by(name)]
        try:
            if spec.version:
                found.pythons[spec.name] = environments.python_of(pool, worker, spec, device, say)
            if python := found.pythons.get(spec.name, spec.python):
                info = _describe_external(pool, log, replace(spec, python=python), device, meant)
            else:
                info = _describe(worker, spec, device, meant)
        except environments.NotInstalled as error:
            info = BackendInfo(unavailable=str(error), redacted="That version could not be installed.")
        except Failure as failure:
            found.broken[spec.name] = broken = _import_failure(failure)
            info = BackendInfo(unavailable=broken.reason, reads="onnx")  # so that it has a row for an ONNX file too
            if not worker.alive:
                worker = pool.start(log)
        found.backends[spec.name] = info
        refusals = zip(meant, info.refusals, strict=False)
        found.refusals[spec.name] = {_spelled(*option): reason for option, reason in refusals if reason}
    worker.close()
    _require_taken(backends, found, options)
    return found
