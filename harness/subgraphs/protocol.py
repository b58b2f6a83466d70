"""The requests with which `explain` has subgraphs written and tried. The parent imports this, so it needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.core.diagnosis import Part
from harness.core.errors import ErrorReport
from harness.core.job import Job
from harness.core.protocol import BackendSource, Done, Request

# What a subgraph is made of: nodes of the ONNX file, children of the current module, that module, or nodes of its
# exported graph. The last two are controls of one unrelated operator.
Form = Literal["file", "children", "module", "graph", "relu", "tanh"]
# How far it is taken. To evaluate is to run its ONNX file node by node, in ONNX Runtime or independently of that.
Until = Literal["run", "exported", "evaluated", "evaluated independently"]


# To the extractor


@dataclass(frozen=True, kw_only=True)
class OpenModel(Request[Done]):
    """Load the model. With `budget`, the least error budget, each subgraph is stored with its expected outputs."""

    job: Job
    reference: Path | None
    wrong_input: int | None  # the index of the reference's input that shows the fault; None stands for the example
    budget: float | None


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    nodes: int
    stuck: int | None  # the node at which evaluation failed
    sound: bool | None  # whether the file itself gives the right answer, where that can be judged


@dataclass(frozen=True, kw_only=True)
class OpenFile(Request[FileInfo]):
    export: Path
    independent: bool


@dataclass(frozen=True)
class PartCount:
    count: int


@dataclass(frozen=True)
class OpenChildren(Request[PartCount]):
    """Of the current module, which is at first the whole model."""


@dataclass(frozen=True)
class Descend(Request[Done]):
    """Make this child the current module."""

    child: int


@dataclass(frozen=True)
class OpenGraph(Request[PartCount]):
    """Export the current module, which was written to `folder`."""

    folder: Path


@dataclass(frozen=True)
class Written:
    parts: list[Part] | None  # None if they cannot stand alone


@dataclass(frozen=True, kw_only=True)
class WriteSubgraph(Request[Written]):
    form: Form
    parts: tuple[int, ...]
    folder: Path


@dataclass(frozen=True)
class SourceLine:
    line: str | None


@dataclass(frozen=True)
class FindSourceLine(Request[SourceLine]):
    """The line of the model that raised."""

    traceback: str


@dataclass(frozen=True)
class MakeStandalone(Request[Done]):
    """Rewrite a subgraph's modules for a process that has neither torchderby nor the user's files."""

    folder: Path


# To the subgraph runner


@dataclass(frozen=True, kw_only=True)
class Attempt:
    error: ErrorReport | None
    mismatch: str | None


@dataclass(frozen=True, kw_only=True)
class TrySubgraph(Request[Attempt]):
    stage = "load"
    job: Job
    backend: BackendSource
    folder: Path
    until: Until


@dataclass(frozen=True, kw_only=True)
class ScriptResult:
    status: int
    output: str


@dataclass(frozen=True)
class RunReproduction(Request[ScriptResult]):
    """In a fresh process, in which our packages cannot be imported."""

    stage = "load"
    folder: Path
