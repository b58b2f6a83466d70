"""The requests that the parent sends to a worker, and their replies.

A `Request[T]` is answered with a `T`. Requests and replies travel as lines of JSON, each holding an `Envelope` or a
`Response`.
"""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

from harness.core.backend import Deployment, Form, ProfileStep, Reproduction, Settings, Shapes
from harness.core.diagnosis import BreakPrice, Part
from harness.core.errors import ErrorReport, Stage
from harness.core.job import FORWARD, Job, ProgramInfo
from harness.core.manifest import TorchInfo
from harness.core.notes import Note
from harness.core.recipes import Recipe
from harness.core.scope import Scope
from harness.core.tuning import LayerHarm
from harness.core.verdict import Verdict

Reply = TypeVar("Reply")
Role = Literal["backend", "control", "extractor", "subgraph-runner", "server"]  # which requests a worker answers
MARK = "TORCHDERBY_WORKER"  # the environment variable that identifies a worker and the processes that it starts
DYNAMO = "torch._dynamo"  # the first of the libraries that a fork server may import
Interval = tuple[int, int]  # a call's start time and duration, in nanoseconds


class Request(Generic[Reply]):
    """The base of all requests. A failure is attributed to `stage`, until the worker reports entering another stage."""

    stage: ClassVar[Stage] = "run"


def reply_type(request_type: type[Request[Reply]]) -> type[Reply]:
    """Return `T` for a subclass of `Request[T]`."""
    (base,) = vars(request_type)["__orig_bases__"]
    reply: type[Reply] = get_args(base)[0]
    return reply


@dataclass(frozen=True)
class Envelope:
    """A request in transit, as the name of its class and its fields."""

    request_type: str
    fields: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Response:
    """A message from a worker. Exactly one field is set: the stage that it has entered, its reply, or its error."""

    stage: Stage | None = None
    reply: dict[str, Any] | None = None
    error: ErrorReport | None = None


@dataclass(frozen=True, kw_only=True)
class Fork:
    """Tells a fork server to fork. The message is JSON, padded to `BYTES` bytes.

    Three file descriptors come with it: the fork's socket, the fork's log, and a pipe. The server writes the fork's pid
    to the pipe, and later its exit status, each packed as a `NUMBER`.
    """

    BYTES: ClassVar = 4096
    NUMBER: ClassVar = struct.Struct("i")
    role: Role
    temporary: str  # the fork's TMPDIR
    mark: str  # the value of `MARK` in the fork's environment
    library: str | None = None  # if set, the library that the fork imports before it becomes a server itself


@dataclass(frozen=True)
class Done:
    """The reply to a request that has no result."""


@dataclass(frozen=True, kw_only=True)
class BackendSource:
    """Identifies a backend by its name in the registry.

    `file` is set if the user gave a file: either a FILE.py that defines the backend, or an ONNX file for the named
    backend to run.
    """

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
    """Says why a backend declines a precision. `dynamic` is whether a single build is to serve several shapes."""

    precision: str
    dynamic: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class RecipeList:
    """A backend's recipes at a precision. They are for the graphs of a generation if `chained` is set."""

    precision: str
    chained: bool
    recipes: list[Recipe]


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """What the parent knows about a backend. Most fields copy the attribute or method of `Backend` with that name."""

    unavailable: str | None = None  # why the backend cannot be used here
    redacted: str | None = None  # `unavailable` without the error that it quotes, as in a `Note`
    version: str | None = None
    note: str | None = None
    reads: Form = "module"
    builds: bool = False  # whether the backend overrides `build`
    searches: bool = False  # whether its build runs the model on the reference's inputs, as that of --partial does
    runs: bool = True
    dynamic_int8: bool = False
    times_kernels: bool = True
    takes_torchscript: bool = True
    trains: bool = False
    file_precision: str | None = None  # the precision of the user's ONNX file, if the backend runs such a file
    libraries: list[str] = field(default_factory=list)
    digest: str | None = None  # a hash of the backend's code
    declined: list[Declined] = field(default_factory=list)
    recipes: list[RecipeList] = field(default_factory=list)
    may_be_slower: list[str] = field(default_factory=list)
    refusals: list[str | None] = field(default_factory=list)  # for each option in the request, why it is refused
    reproduction: Reproduction | None = None
    at_int8: "BackendInfo | None" = None  # the backend that replaces this backend at int8, if any

    def at(self, precision: str | None) -> "BackendInfo":
        """Return the description of the backend that serves this precision."""
        return self.at_int8 if precision == "int8" and self.at_int8 else self

    @staticmethod
    def lacking_in_python(error: str) -> "BackendInfo":
        """Describe a backend that cannot run in the Python that the user named, quoting the error that showed this."""
        remedy = "install what is lacking there."
        return BackendInfo(
            unavailable=f"Its Python cannot run it ({error}); {remedy}", redacted=f"Its Python cannot run it; {remedy}"
        )


@dataclass(frozen=True, kw_only=True)
class DescribeBackend(Request[BackendInfo]):
    """Asks what a backend can do, and which of `options` it refuses.

    `external` is true if the worker runs in a Python that the user named.
    """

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
    """Asks for the packages that a backend needs on a device, as `Backend.packages` lists them."""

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
    renamed_outputs: dict[str, str]  # the model's name for each output that the file calls something else


@dataclass(frozen=True)
class OperatorFault:
    """A custom operator's failure in `torch.library.opcheck`."""

    operator: str  # as "namespace.name"
    cause: str  # the id of a cause in the catalogue
    message: str


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What loading a model and running its example have shown."""

    program: ProgramInfo
    shapes: Shapes
    scope: Scope  # the scope of a build for the example's shapes alone
    # If the user's examples differ in length, further shapes that a build must serve, so that it spans all of them.
    data_shapes: tuple[Shapes, ...] = ()
    examples: int | None = None  # the number of examples that the user gave
    split: dict[str, int] = field(default_factory=dict)  # the value of `Tuning.examples`
    batch: int | None
    size: str | None
    precision: str  # the model's own precision, which is fp32 unless the model is an ONNX file
    cannot_run: Note | None  # why the model cannot run at the requested precision
    peak_mb: float  # the peak memory of the worker that loaded the model
    # The slow imports that the model needs, or None if nothing may be imported before the model's own code runs.
    libraries: list[str] | None
    takes_images: bool
    takes_integers: bool
    has_torchscript: bool = False
    operator_faults: list[OperatorFault] = field(default_factory=list)
    saved_in: str | None = None  # the precision in which the weights were saved, if that is a half precision
    revision: str | None = None  # the commit of a model that came from a hub
    file_fits: dict[str, FileFit] = field(default_factory=dict)  # for each ONNX file that was given as a backend
    cache_digest: str  # a hash of everything about the model that affects its exports and builds
    # A hash of the layers, weights and source. `compare` relies on it, so it must not change with torch's version.
    digest: str
    inputs: list[str]  # the type and shape of each input
    inputs_digest: str
    data_digest: str | None
    options: list[str]  # the options in `models.spec.OPTIONS` that had an effect on the model
    notes: list[Note]  # sentences for the model's rows
    remarks: list[str]  # sentences for the run's page
    warnings: list[Note]
    code_files: list[str]  # the user's source files that ran, and further files that belong to the model
    read_files: list[str]  # the user's files that were opened for reading while the model loaded


@dataclass(frozen=True, kw_only=True)
class LoadModel(Request[ModelInfo]):
    """Asks a worker to load a model, store its snapshot, and describe it.

    If the job shares another job's build, `shared_with` is that job's folder, and its module is used here too.
    `onnx_files` are the ONNX files that the user gave as backends.
    """

    stage = "load"
    job: Job
    shared_with: Path | None
    onnx_files: list[str] = field(default_factory=list)


# Reference, export and build. Each of these requests fills its `folder`, which the parent then caches.


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The time and memory that a request took. `idle_mb` is the memory of Python and torch before the work began."""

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
    onnx_file: str | None = None  # the user's ONNX file, if it replaces the export
    plain: bool = False  # Whether to use the plain recipe. Otherwise the exporter's first recipe that works is used.
    float_export: Path | None = None  # at int8, the folder of the export to quantise, if that has been made already


@dataclass(frozen=True, kw_only=True)
class Build(Request[Cost]):
    """Asks a backend to build the model into `folder`.

    If `integers` is set, the backend is told the values of the model's small integer inputs. They come from
    `reference`, or from the example if there is no reference. `file` is the FILE.py that defines the backend, if any.
    `gpu_lock` is the file by which builds that run side by side take turns on the GPU.
    """

    stage = "compile"
    job: Job
    folder: Path
    backend: str
    export: Path | None
    integers: bool
    reference: Path | None
    file: str | None = None
    gpu_lock: Path | None = None


@dataclass(frozen=True)
class LayerHarms:
    layers: list[LayerHarm]


@dataclass(frozen=True)
class MeasureLayers(Request[LayerHarms]):
    """Asks how much the job's precision in each layer alone harms the outputs, and how long each layer takes."""

    job: Job


# Verify and time. A worker gets `LoadBackend` first, and then any of the other requests about that backend.


@dataclass(frozen=True, kw_only=True)
class LoadCost:
    seconds: float
    idle_mb: float


@dataclass(frozen=True, kw_only=True)
class LoadBackend(Request[LoadCost]):
    """Asks a worker to load a backend. Without a `build`, the backend compiles as it loads or in its first call."""

    stage = "load"
    job: Job
    backend: BackendSource
    reference: Path
    export: Path | None
    build: Path | None
    file_fit: FileFit | None = None  # set if the export is the user's own ONNX file


@dataclass(frozen=True, kw_only=True)
class TimingSetup:
    """What verifying a backend has shown, which the workers of later trials need too."""

    deferred: bool = False  # whether the outputs may be computed only when they are read
    widening: dict[str, float] = field(default_factory=dict)  # the value of `Screen.widening`


@dataclass(frozen=True, kw_only=True)
class Verification:
    verdict: Verdict
    inputs_compared: int
    sizes_compared: int = 0  # the number of shapes between the listed ones at which the build was compared
    graph_breaks: int | None
    recompilations: int | None
    cuda_graph: bool | None
    timing: TimingSetup
    # The number of the user's examples in each batch that may be timed, from the smallest batch to the largest.
    mix: list[int] = field(default_factory=list)
    remembers: bool = False  # whether the backend is much quicker on an input that it has seen
    comparable_calls: int = 0  # the most timed calls of a trial whose outputs can be compared
    build_shape_s: float  # the first call at the build's own shapes, or 0 if there was no such call
    first_call_s: float
    call_s: float  # the fastest call after the first, or the median call if the user gave examples
    compile_s: float  # how much longer the first call took than the fastest later call
    peak_mb: float


@dataclass(frozen=True)
class Verify(Request[Verification]):
    """Asks a worker to compare the loaded backend's outputs with the reference, and to prepare for timing.

    `conditions` are those of the row's scope.
    """

    conditions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class WarmUp(Request[Done]):
    """Asks a worker to prepare an already verified backend for timing. `timing` comes from its `Verification`."""

    timing: TimingSetup


@dataclass(frozen=True, kw_only=True)
class TimedTurn:
    """The timed calls of a turn, and the CPU on which the turn ended.

    If a call has several phases, `phases_ns` holds the durations of all but the last phase of each call.
    """

    calls: list[Interval]
    phases_ns: list[list[int]] = field(default_factory=list)
    cpu: int | None


@dataclass(frozen=True, kw_only=True)
class TakeTurn(Request[TimedTurn]):
    """Asks a worker to warm up on `cpu` for `warm_s` seconds, and then to time `calls` calls.

    `batches` gives each call's input as a position in `Verification.mix`. Without them, the inputs are generated.
    `compared` has the positions of the calls whose outputs are kept, which `Recheck` compares.
    """

    warm_s: float
    calls: int
    cpu: int | None
    batches: list[int] = field(default_factory=list)
    compared: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ControlTurn:
    calls: list[dict[str, Interval]]  # for each call, the interval of each part of the control workload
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
    """Asks how often the backend has compiled since timing began, or since the previous such request."""


@dataclass(frozen=True, kw_only=True)
class GpuTimes:
    device_ns: list[int]
    host_ns: list[int]


@dataclass(frozen=True)
class TimeOnGpu(Request[GpuTimes]):
    """Asks for the GPU's own time for a call, and for the time including the copies from and to host memory."""


@dataclass(frozen=True)
class Rechecked:
    fault: Verdict | None  # set if the outputs are wrong, or cannot be shown to be right
    calls_compared: int = 0  # the number of timed calls that were compared


@dataclass(frozen=True)
class Recheck(Request[Rechecked]):
    """Asks whether the outputs that were kept from timed calls are right.

    If this `is_last` in the worker's life, it also asks whether the backend is still right on the example.
    """

    stage = "verify"
    is_last: bool = True


@dataclass(frozen=True)
class ProfileSteps:
    steps: list[ProfileStep] | None  # None if the backend has no profiler


@dataclass(frozen=True)
class Profile(Request[ProfileSteps]):
    export: Path | None


@dataclass(frozen=True)
class BreakPrices:
    prices: list[BreakPrice]


@dataclass(frozen=True)
class PriceBreaks(Request[BreakPrices]):
    """Asks what the graph breaks at these places cost. The worker cannot be timed afterwards."""

    places: list[str]  # each as FILE:LINE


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
    program: str = FORWARD
    backend: str
    settings: Settings


@dataclass(frozen=True, kw_only=True)
class LocatedFault:
    part: Part | None  # the module that shows the fault by itself, or None if none did
    builds: int
    packages: list[str] = field(default_factory=list)  # what the reproduction needs besides torch


@dataclass(frozen=True, kw_only=True)
class LocateFault(Request[LocatedFault]):
    """Asks a kind that `locates_faults` to find the module behind a wrong row, and to write repro.py into `folder`."""

    stage = "load"
    job: Job
    backend: BackendSource
    variables: dict[str, Any]  # those of the backend's `Reproduction`
    wrong_tensor: str | None  # the value of `Verdict.wrong_tensor`
    min_error_budget: float
    folder: Path
