"""The requests that the parent sends to a worker, and their replies.

A `Request[T]` is answered with a `T`. Both travel as JSON, one `Envelope` or `Response` a line.
"""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

from harness.core.backend import Deployment, Form, ProfileStep, Reproduction, Settings, Shapes
from harness.core.errors import ErrorReport, Stage
from harness.core.job import Job, ProgramInfo
from harness.core.manifest import TorchInfo
from harness.core.notes import Note
from harness.core.recipes import Recipe
from harness.core.verdict import Verdict

Reply = TypeVar("Reply")
Role = Literal["backend", "control", "extractor", "subgraph-runner", "server"]  # which requests a worker answers
MARK = "TORCHDERBY_WORKER"  # in the environment of a worker, and so of what it starts
DYNAMO = "torch._dynamo"  # the first of the libraries that a fork server may import
Interval = tuple[int, int]  # of one call: its start and its duration, in nanoseconds


class Request(Generic[Reply]):
    """A failure is put down to `stage`, until the worker says that it has entered another."""

    stage: ClassVar[Stage] = "run"


def reply_type(kind: type[Request[Reply]]) -> type[Reply]:
    (base,) = vars(kind)["__orig_bases__"]
    found: type[Reply] = get_args(base)[0]
    return found


@dataclass(frozen=True)
class Envelope:
    """A request, by the name of its class."""

    request_type: str
    fields: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Response:
    """Exactly one of these: the worker has entered a stage, has its reply, or has failed."""

    stage: Stage | None = None
    reply: dict[str, Any] | None = None
    error: ErrorReport | None = None


@dataclass(frozen=True, kw_only=True)
class Fork:
    """An order to a fork server, as JSON that is padded to `BYTES`.

    It comes with three descriptors: the fork's socket, its log, and a pipe that gets its pid and later its exit status,
    each as a `NUMBER`.
    """

    BYTES: ClassVar = 4096
    NUMBER: ClassVar = struct.Struct("i")
    role: Role
    temporary: str  # its TMPDIR
    mark: str  # the value of `MARK` in its environment
    library: str | None = None  # that a fork imports before it becomes a server


@dataclass(frozen=True)
class Done:
    """The reply to a request that has no result."""


@dataclass(frozen=True, kw_only=True)
class BackendSource:
    """A backend's name in the registry. `file` is the user's FILE.py, or their ONNX file for that backend to run."""

    name: str
    file: str | None

    @property
    def onnx_file(self) -> str | None:
        return self.file if self.file and self.file.lower().endswith(".onnx") else None


# What this machine can do


@dataclass(frozen=True, kw_only=True)
class Environment:
    torch: TorchInfo
    gpu_uuid: str | None
    packages: dict[str, str]


@dataclass(frozen=True)
class DescribeEnvironment(Request[Environment]):
    stage = "load"


@dataclass(frozen=True, kw_only=True)
class Declined:
    """A precision that a backend declines, with or without one build for several shapes."""

    precision: str
    dynamic: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class RecipeList:
    """A backend's recipes at one precision, for a generation's graphs or for other models."""

    precision: str
    chained: bool
    recipes: list[Recipe]


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """`refusals` has an entry for each option that was asked about. `digest` is a hash of the backend's code."""

    unavailable: str | None = None
    redacted: str | None = None  # `unavailable` without an error that it quotes, as in a `Note`
    version: str | None = None
    note: str | None = None
    reads: Form = "module"
    builds: bool = False
    runs: bool = True
    dynamic_int8: bool = False
    times_kernels: bool = True
    takes_torchscript: bool = True
    file_precision: str | None = None  # of the user's ONNX file, if it runs one
    libraries: list[str] = field(default_factory=list)
    digest: str | None = None
    declined: list[Declined] = field(default_factory=list)
    recipes: list[RecipeList] = field(default_factory=list)
    may_be_slower: list[str] = field(default_factory=list)
    refusals: list[str | None] = field(default_factory=list)
    reproduction: Reproduction | None = None
    at_int8: "BackendInfo | None" = None  # if another takes its place there

    @staticmethod
    def lacking_in_python(error: str) -> "BackendInfo":
        """Describe a backend that a Python of the user's cannot run, with the error that showed this."""
        remedy = "install what is lacking there."
        return BackendInfo(
            unavailable=f"Its Python cannot run it ({error}); {remedy}", redacted=f"Its Python cannot run it; {remedy}"
        )


@dataclass(frozen=True, kw_only=True)
class DescribeBackend(Request[BackendInfo]):
    """`external` says that the worker runs in a Python that the user named."""

    stage = "load"
    backend: BackendSource
    device: str
    external: bool
    options: list[tuple[str, Any]]


@dataclass(frozen=True)
class Packages:
    requirements: list[str]


@dataclass(frozen=True, kw_only=True)
class ListPackages(Request[Packages]):
    """As `Backend.packages` gives them."""

    stage = "load"
    backend: str
    device: str


# Load


@dataclass(frozen=True, kw_only=True)
class FileFit:
    """How an ONNX file that the user gave as a backend matches the model."""

    misfit: str | None  # why the file cannot take the model's shapes
    output_positions: list[int]  # the positions, among the model's outputs, of those that the file has
    missing_outputs: list[str]  # the names of the model's outputs that the file lacks


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What running a model on its example has shown."""

    program: ProgramInfo
    shapes: Shapes
    batch: int | None
    size: str | None
    precision: str  # its own, which is fp32 unless it is an ONNX file
    cannot_run: Note | None  # why not at the precision that was asked for
    peak_mb: float  # of the worker that loaded it
    libraries: list[str] | None  # slow imports that it needs; None if none may come before its own code
    takes_images: bool
    takes_integers: bool
    has_torchscript: bool = False
    saved_in: str | None = None  # the precision of its weights, if that is half
    file_fits: dict[str, FileFit] = field(default_factory=dict)  # for each ONNX file that was given as a backend
    cache_digest: str  # of all that decides its exports and builds
    digest: str  # of its layers, weights and source. `compare` goes by it, so it must outlast a change of torch
    inputs: list[str]  # their types and shapes
    inputs_digest: str
    data_digest: str | None
    options: list[str]  # those of `models.spec.OPTIONS` that it takes
    notes: list[str]  # for its rows
    remarks: list[str]  # for the run's page
    warnings: list[Note]
    code_files: list[str]
    read_files: list[str]


@dataclass(frozen=True, kw_only=True)
class LoadModel(Request[ModelInfo]):
    """`shared_with` is the folder of the job whose build this one shares, and so whose module it must have.

    `onnx_files` are the user's, which are to be run in its place.
    """

    stage = "load"
    job: Job
    shared_with: Path | None
    onnx_files: list[str] = field(default_factory=list)


# Reference, export and build. Each fills `folder`, which is cached.


@dataclass(frozen=True, kw_only=True)
class Cost:
    """`idle_mb` is what Python and torch took before the work began."""

    seconds: float
    peak_mb: float
    idle_mb: float


@dataclass(frozen=True, kw_only=True)
class BuildReference(Request[Cost]):
    stage = "verify"
    job: Job
    folder: Path
    inputs: int
    tolerance: float | None
    int8_budget: float | None


@dataclass(frozen=True, kw_only=True)
class Export(Request[Cost]):
    stage = "export"
    job: Job
    folder: Path
    form: Form
    dynamic_int8: bool
    onnx_file: str | None = None  # the user's, which takes the export's place
    plain: bool = False  # if not, the first of the exporter's recipes that works is used


@dataclass(frozen=True, kw_only=True)
class Build(Request[Cost]):
    """With `integers` it gets the values of small integer inputs: those in `reference`, or else the example's."""

    stage = "compile"
    job: Job
    folder: Path
    backend: str
    export: Path | None
    integers: bool
    reference: Path | None


# Verify and time. One worker gets `LoadBackend`, and then any of the others.


@dataclass(frozen=True, kw_only=True)
class LoadCost:
    seconds: float
    idle_mb: float


@dataclass(frozen=True, kw_only=True)
class LoadBackend(Request[LoadCost]):
    """A backend that has no `build` compiles now, or in its first call."""

    stage = "load"
    job: Job
    backend: BackendSource
    reference: Path
    export: Path | None
    build: Path | None
    file_fit: FileFit | None = None  # set if the export is the user's own ONNX file


@dataclass(frozen=True, kw_only=True)
class Verification:
    verdict: Verdict
    inputs_compared: int
    graph_breaks: int | None
    recompilations: int | None
    cuda_graph: bool | None
    deferred: bool  # its outputs are computed when they are read
    build_shape_s: float  # for the call at the build's own shape, if that is another
    first_call_s: float
    call_s: float
    compile_s: float  # by which the first call was slower than the others
    peak_mb: float


@dataclass(frozen=True)
class Verify(Request[Verification]):
    pass


@dataclass(frozen=True)
class WarmUp(Request[Done]):
    deferred: bool


@dataclass(frozen=True, kw_only=True)
class TimedTurn:
    """`cpu` is where the turn ended. If a call has two phases, each call has an entry in `first_phase_ns`."""

    calls: list[Interval]
    first_phase_ns: list[int] = field(default_factory=list)
    cpu: int | None


@dataclass(frozen=True, kw_only=True)
class TakeTurn(Request[TimedTurn]):
    """Calls on `cpu` that are discarded until `warm_s` have passed, then `calls` that are timed."""

    warm_s: float
    calls: int
    cpu: int | None


@dataclass(frozen=True, kw_only=True)
class ControlTurn:
    calls: list[dict[str, Interval]]  # by part of the workload
    cpu: int | None


@dataclass(frozen=True, kw_only=True)
class TakeControlTurn(Request[ControlTurn]):
    warm_s: float
    calls: int
    cpu: int | None


@dataclass(frozen=True)
class Count:
    count: int


@dataclass(frozen=True)
class CountCompilations(Request[Count]):
    """Since timing began, or since this was last asked."""


@dataclass(frozen=True, kw_only=True)
class GpuTimes:
    device_ns: list[int]
    host_ns: list[int]


@dataclass(frozen=True)
class TimeOnGpu(Request[GpuTimes]):
    pass


@dataclass(frozen=True)
class Rechecked:
    wrong: Verdict | None


@dataclass(frozen=True)
class Recheck(Request[Rechecked]):
    """Whether the answers are still right after timing."""

    stage = "verify"


@dataclass(frozen=True)
class ProfileSteps:
    steps: list[ProfileStep] | None  # None if the backend has no profiler


@dataclass(frozen=True)
class Profile(Request[ProfileSteps]):
    export: Path | None


# Save


@dataclass(frozen=True, kw_only=True)
class DeploymentInfo:
    deployment: Deployment | None  # None if the backend cannot be saved
    reads: Form
    builds: bool


@dataclass(frozen=True, kw_only=True)
class DescribeDeployment(Request[DeploymentInfo]):
    stage = "load"
    backend: str
    device: str
    precision: str


@dataclass(frozen=True)
class BundleCheck:
    fault: str | None


@dataclass(frozen=True, kw_only=True)
class VerifyBundle(Request[BundleCheck]):
    stage = "verify"
    folder: Path
    reference: Path
    artefact: Path | None  # the build in the cache
    backend: str
    settings: Settings
