"""The findings of `explain`, as they are stored in a row's `diagnosis` file."""

from dataclasses import dataclass, field

from harness.core.tuning import LayerHarm


@dataclass(frozen=True)
class Part:
    """An operator or a module in a subgraph. `detail` has its settings and the types of its inputs."""

    operator: str
    detail: str
    module: str | None
    source_line: str | None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A cause that was recognised in a log.

    `line` is the number of the log's line, counted from 1, and `message` is that line's text. `place` is a line in the
    model's source code.
    """

    cause: str
    line: int
    summary: str
    fix: str
    message: str
    kind: str = "failure"
    tool: str | None = None
    place: str | None = None
    source: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProfileRow:
    """The time spent in a module, or in a type of operator if the runtime names no module for it."""

    module: str | None
    operators: str
    ms: float
    baseline_ms: float | None


@dataclass(frozen=True)
class CpuFallback:
    """An operator that a GPU backend runs on the CPU."""

    operator: str
    module: str | None


@dataclass(frozen=True, kw_only=True)
class BreakPrice:
    """The median time that a graph break at FILE:LINE adds to a call outside the graphs, with its 95% interval."""

    place: str
    ms: float
    low_ms: float
    high_ms: float


@dataclass(frozen=True, kw_only=True)
class WayOut:
    """The outcome of a failed or wrong case with `--partial`."""

    status: str
    left_in_pytorch: list[str] = field(default_factory=list)  # the innermost modules that the backend cannot take
    compiled_share: float | None = None
    speedup: float | None = None  # over the baseline, from a brief timing

    @property
    def works(self) -> bool:
        return self.status in ("ok", "unverified")


@dataclass(kw_only=True)
class Diagnosis:
    remark: str | None = None  # what the diagnosis lacks, and why

    # The fields for a failed or wrong row
    parts: list[Part] = field(default_factory=list)  # the content of the smallest subgraph that shows the fault
    code: str | None = None  # the text of the row's `source_line`
    builds: int = 0  # how many builds the search for that subgraph took
    is_general: bool = False  # whether an unrelated operator shows the same fault
    way_out: WayOut | None = None
    harmful_layers: list[LayerHarm] = field(default_factory=list)  # at a reduced precision, beginning with the worst

    # The fields for a correct row
    slowdowns: list[Finding] | None = None
    break_prices: list[BreakPrice] = field(default_factory=list)
    profile: list[ProfileRow] = field(default_factory=list)
    total_ms: float | None = None
    baseline_ms: float | None = None
    on_the_cpu: list[CpuFallback] = field(default_factory=list)
