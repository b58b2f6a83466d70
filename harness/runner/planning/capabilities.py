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

Options = Sequence[tuple[str, Any]]  # each --option, as its BACKEND.NAME and its value


@dataclass(frozen=True)
class Capabilities:
    """The machine's platform and device, and what each backend can do there. Each dict is keyed by a backend's name."""

    device: str
    platform: Platform
    gpu: Gpu | None  # the GPU that the run uses
    backends: dict[str, BackendInfo]
    broken: dict[str, Failure]  # for backends that are installed but cannot be imported, whose rows are `failed`
    refusals: dict[str, dict[str, str]]  # why the backend refuses an option, by `_option_text`
    pythons: dict[str, str] = field(default_factory=dict)  # the interpreter that was installed for a NAME==VERSION

    def options_for(self, backend: BackendSpec, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that are meant for this backend and that it accepts, without their BACKEND prefix.

        An option that names a variant overrides the same option for the variant's compiler.
        """
        refused = self.refusals[backend.name]
        return {
            name.partition(".")[2]: options[name]
            for name in sorted(options, key=lambda name: ":" in name)
            if backend.is_meant_by(name) and _option_text(name, options[name]) not in refused
        }


def _option_text(name: str, value: Any) -> str:
    return f"{name}={value!r}"


def require_no_unusable_gpu(torch: TorchInfo) -> None:
    """Raise `BadInput` if the machine has a GPU that torch cannot use.

    This check is for a run that names no device. Its user expects the GPU, and must not get CPU times instead.
    """
    if torch.unusable_gpu:
        raise BadInput(f"the GPU cannot be used. {torch.unusable_gpu} To run on the CPU, pass --device cpu")


def unused_gpu_warnings(torch: TorchInfo) -> list[str]:
    """Return a warning if a run that names no device will use the CPU because torch is built without CUDA."""
    if torch.cuda is None and gpu.count():
        return ["This machine has an NVIDIA GPU, but its PyTorch is built without CUDA, so the run is on the CPU."]
    return []


def _last_line(log: Path, failure: Failure) -> str:
    """Return the last line of a worker's log, or the failure's reason if the log is empty."""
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
    """Describe a backend that runs in another Python, by starting a worker in that Python."""
    if not shutil.which(str(spec.python)):
        return BackendInfo(
            unavailable="The Python that it runs in is not on this machine; install it at the same path."
        )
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
    """Return the failure to store for a backend that is installed but cannot be imported."""
    if failure.unsupported:
        return failure
    reason = f"It is installed, but cannot be imported ({failure.reason.rstrip('.')}); repair it."
    trace = failure.trace if failure.raised else None
    return Failure("load", failure.symptom, reason, trace, "It is installed, but cannot be imported; repair it.")


def _require_accepted(backends: Sequence[BackendSpec], capabilities: Capabilities, options: Options) -> None:
    """Raise `BadInput` if an option is refused by every backend that it is meant for."""
    for name, value in options:
        targets = [backend.name for backend in backends if backend.is_meant_by(name)]
        reasons = {target: capabilities.refusals[target].get(_option_text(name, value)) for target in targets}
        if reasons and all(reasons.values()):
            explanation = "; ".join(f"for {target}, {reasons[target]}" for target in targets)
            raise BadInput(f"--option {name}={value}: {explanation}")


def describe_machine(
    pool: WorkerPool,
    backends: Sequence[BackendSpec],
    device: str | None,
    options: Options = (),
    say: Callable[[str], None] = lambda _: None,
) -> Capabilities:
    """Ask a worker to describe the platform and each of these backends.

    If `device` is None, the device is the GPU if there is one, and otherwise the CPU. A backend that is named as
    NAME==VERSION is installed first, and `say` is called with a message about each download.
    """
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
        packages=environment.packages,  # A worker lists them, since the parent's imports may have extended its path.
        torch=torch,
        gpu=card.describe() if card else None,
    )
    device = device or ("cuda" if torch.gpu else "cpu")
    capabilities = Capabilities(
        device, platform, card if device == "cuda" else None, backends={}, broken={}, refusals={}
    )
    for spec in backends:
        backend_options = [(name, value) for name, value in options if spec.is_meant_by(name)]
        try:
            if spec.version:
                capabilities.pythons[spec.name] = environments.python_of(pool, worker, spec, device, say)
            if python := capabilities.pythons.get(spec.name, spec.python):
                info = _describe_external(pool, log, replace(spec, python=python), device, backend_options)
            else:
                info = _describe(worker, spec, device, backend_options)
        except environments.NotInstalled as error:
            info = BackendInfo(unavailable=str(error), redacted="That version could not be installed.")
        except Failure as failure:
            capabilities.broken[spec.name] = broken = _import_failure(failure)
            # With `reads="onnx"`, the broken backend gets a row even if the model is an ONNX file.
            info = BackendInfo(unavailable=broken.reason, reads="onnx")
            if not worker.alive:
                worker = pool.start(log)
        capabilities.backends[spec.name] = info
        refusals = zip(backend_options, info.refusals, strict=False)
        capabilities.refusals[spec.name] = {_option_text(*option): reason for option, reason in refusals if reason}
    worker.close()
    _require_accepted(backends, capabilities, options)
    return capabilities
