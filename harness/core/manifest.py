"""run.json as dataclasses: what a run was asked to do, where it ran, and how far it got.

docs/reference/files.md describes the keys. A field has a default if some stored runs lack it. Workers import this
module, so it must need only the standard library.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

from harness.core import digest
from harness.core.arguments import Arguments
from harness.core.notes import Note
from harness.core.tuning import Tuning

FORMAT_VERSION = 15
_ONLY_IF_SET = {"only_if_set": True}  # the metadata of a field that run.json leaves out while it is empty


def as_json(value: Any) -> Any:
    """Convert a dataclass of this module, or a container of them, to the form in which run.json stores it."""
    if is_dataclass(value):
        stored_names = (
            entry.name for entry in fields(value) if getattr(value, entry.name) or entry.metadata != _ONLY_IF_SET
        )
        keys = {name: as_json(getattr(value, name)) for name in stored_names}
        if "warning_notes" in keys:  # Users' scripts read the warnings as plain strings.
            keys["warnings"] = [note["text"] for note in keys["warning_notes"]]
        return keys
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value


@dataclass(frozen=True, kw_only=True)
class Machine:
    name: str  # the CPU's name and a hash of the hardware
    cpu: str
    vector_extensions: list[str]
    cpus: int
    gpu: str | None
    architecture: str
    cpu_features: str  # a hash of the CPU's model number and feature flags
    memory_gb: float
    system: str
    python: str


@dataclass(frozen=True, kw_only=True)
class TorchInfo:
    """How torch was built, and the GPU that it sees."""

    gpu: str | None
    gpu_mb: int | None = None
    cuda: str | None
    commit: str | None
    cudnn: int | None = field(default=None, metadata=_ONLY_IF_SET)
    unusable_gpu: str | None = field(default=None, metadata=_ONLY_IF_SET)  # why torch cannot use the machine's GPU


@dataclass(frozen=True, kw_only=True)
class GpuSettings:
    """The GPU's driver and limits. A field is None if the driver does not report it."""

    driver: str | None
    max_sm_mhz: int | None
    max_memory_mhz: int | None
    power_limit_w: int | None
    mig: bool | None
    compute_mode: str | None


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A machine and the software on it."""

    machine: Machine
    packages: dict[str, str]
    torch: TorchInfo
    gpu: GpuSettings | None = None

    @property
    def name(self) -> str:
        """Return the machine's name with a hash of its software's versions, as `Row.platform` stores it."""
        versions = digest.of(self.machine.python, self.packages, as_json(self.torch))
        return f"{self.machine.name}-{versions[:6]}"


@dataclass(frozen=True, kw_only=True)
class GpuReadings:
    """What the GPU did while a model was timed."""

    sm_mhz: list[int] | None = field(default=None, metadata=_ONLY_IF_SET)  # the lowest and the highest reading
    memory_mhz: list[int] | None = field(default=None, metadata=_ONLY_IF_SET)
    throttled: dict[str, float]  # for each cause of throttling, the share of turns that it affected
    other_processes: int
    others_utilisation: float


@dataclass(kw_only=True)
class CacheKeys:
    reference: str  # the key of the model's reference
    builds: dict[str, str]  # the key of each backend's build


@dataclass(kw_only=True)
class PlannedModel:
    """A model at one batch, size, precision and number of threads."""

    name: str
    heat: str | None = None  # the title of its comparison group, if the run has several groups for this model
    kind: str | None = None  # the model's origin
    file: str | None
    summary: str | None
    weights: str  # "own", "pretrained" or "synthetic"
    pictures: str | None = None  # where the input images come from: "own" or "synthetic"
    options: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    named_backends: list[str] = field(default_factory=list)
    revision: str | None = None  # the commit of a model that came from Hugging Face's hub
    digest: str | None = None  # a hash of the model's source and weights
    inputs: list[str] | None = None  # the type and shape of each input
    inputs_digest: str | None = None
    cache: CacheKeys | None = None
    gpu: GpuReadings | None = field(default=None, metadata=_ONLY_IF_SET)

    @property
    def title(self) -> str:
        """Return the title of the model's comparison group, which is also the `title` of its rows."""
        return self.heat or self.name


@dataclass(frozen=True, kw_only=True)
class PlannedBackend:
    name: str
    version: str | None
    note: str | None

    @property
    def is_script(self) -> bool:
        """Return whether the backend comes from the user's file, in which case its version is that file's name."""
        return (self.version or "").endswith(".py")


@dataclass(kw_only=True)
class Plan:
    models: list[PlannedModel]
    backends: list[PlannedBackend]
    device: str
    gpu_index: int | None = None
    precision: str  # every precision of the run, separated by commas
    yardstick: int | None = None  # the version of the control workload
    threads: int
    timeout_s: float
    quick: bool
    inputs: int | None
    resolve: float | None
    budget_s: float
    tolerance: float | None
    slowdown: float | None
    max_latency_ms: float | None = field(default=None, metadata=_ONLY_IF_SET)

    def model(self, title: str) -> PlannedModel | None:
        return next((model for model in self.models if model.title == title), None)


@dataclass(frozen=True)
class Setup:
    """What is known of a run once its models are loaded."""

    plan: Plan
    platform: Platform
    warning_notes: list[Note]


@dataclass(kw_only=True)
class Unit:
    """The part of a run that a single node of a cluster does, which is one model."""

    model: str
    machine: str | None  # the type of machine that must run the unit, if any
    platform: str  # the platform that runs the unit or, until the unit has begun, a platform that could
    plan: Plan
    begun: bool
    finished: bool
    warning_notes: list[Note]


@dataclass(kw_only=True)
class Cluster:
    on: str  # "once" or "each"
    device: str | None
    platforms: dict[str, Platform]  # keyed by `Platform.name`
    units: list[Unit]
    warning_notes: list[Note]

    def setup_of(self, units: Sequence[Unit]) -> Setup:
        """Merge these units into the setup of a run on one machine, with the platform of the first that has begun."""
        plans = [unit.plan for unit in units]
        first = next((unit for unit in units if unit.begun), units[0])
        merged = replace(
            first.plan,
            models=list({model.title: model for plan in plans for model in plan.models}.values()),
            backends=list(
                {backend.name: backend for plan in (*plans, first.plan) for backend in plan.backends}.values()
            ),
            precision=",".join(dict.fromkeys(name for plan in plans for name in plan.precision.split(","))),
        )
        warnings = [*self.warning_notes, *(warning for unit in units for warning in unit.warning_notes)]
        return Setup(merged, self.platforms[first.platform], list(dict.fromkeys(warnings)))


@dataclass(kw_only=True)
class Manifest:
    """The whole content of run.json. To update the file, change this object and call `Run.save_manifest`."""

    format_version: int
    id: str
    started: str  # ISO 8601
    finished: bool
    kind: str  # the verb: "run", "check", "explain", "tune", "calibrate" or "bisect"
    command: list[str] | None  # None for a run from Python
    arguments: Arguments | None = None  # the same command, as fields
    seed: int  # the seed for shuffling the order of turns
    plan: Plan
    warning_notes: list[Note]
    machine: Machine
    packages: dict[str, str]
    torch: TorchInfo
    gpu: GpuSettings | None = None
    # The titles of the comparison groups that were timed in only some of their rounds.
    cut_short: list[str] = field(default_factory=list, metadata=_ONLY_IF_SET)
    cluster: Cluster | None = field(default=None, metadata=_ONLY_IF_SET)
    tuning: Tuning | None = field(default=None, metadata=_ONLY_IF_SET)

    @classmethod
    def new(
        cls,
        kind: str,
        command: list[str] | None,
        arguments: Arguments | None,
        setup: Setup,
        cluster: Cluster | None = None,
    ) -> Self:
        """Return the manifest of a run that starts now, with a new id and seed."""
        now = datetime.now(UTC)
        return cls(
            format_version=FORMAT_VERSION,
            id=f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}",
            started=now.isoformat(),
            finished=False,
            kind=kind,
            command=command,
            arguments=arguments,
            seed=secrets.randbits(32),
            plan=setup.plan,
            warning_notes=setup.warning_notes,
            cluster=cluster,
            **vars(setup.platform),
        )

    @property
    def warnings(self) -> list[str]:
        return [note.text for note in self.warning_notes]

    @property
    def platform(self) -> Platform:
        return Platform(machine=self.machine, packages=self.packages, torch=self.torch, gpu=self.gpu)

    @property
    def setup(self) -> Setup:
        return Setup(self.plan, self.platform, self.warning_notes)

    def with_setup(self, setup: Setup) -> Self:
        return replace(self, plan=setup.plan, warning_notes=setup.warning_notes, **vars(setup.platform))

    @property
    def on_each(self) -> bool:
        """Return whether every case runs on each type of machine in a cluster."""
        return self.cluster is not None and self.cluster.on == "each"

    def parts(self) -> dict[str, Self]:
        """Return a manifest for each platform of a cluster, as if each had been a separate run.

        A run without a cluster has no parts.
        """
        if self.cluster is None:
            return {}
        groups: dict[str, list[Unit]] = {}
        for unit in self.cluster.units:
            groups.setdefault(unit.platform, []).append(unit)
        return {
            name: replace(self.with_setup(self.cluster.setup_of(units)), id=f"{self.id}-{name}", cluster=None)
            for name, units in groups.items()
        }
