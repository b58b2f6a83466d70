"""The requests that `explain` sends to the extractor and the subgraph runner, and their replies.

The parent imports this module, so it must not import torch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.core.diagnosis import Part
from harness.core.errors import ErrorReport
from harness.core.job import Job
from harness.core.protocol import BackendSource, Done, Request

# What a subgraph is made of: nodes of the ONNX "file", "children" of the current module, the current "module" itself,
# or nodes of that module's exported "graph". "relu" and "tanh" are controls: models with a single unrelated operator.
Form = Literal["file", "children", "module", "graph", "relu", "tanh"]
# How far a subgraph is taken: built and "run" by the backend, only "exported", or exported to ONNX and "evaluated" node
# by node. "evaluated" prefers ONNX Runtime's kernels, and "evaluated independently" prefers ONNX's reference evaluator.
Until = Literal["run", "exported", "evaluated", "evaluated independently"]


# Requests to the extractor


@dataclass(frozen=True, kw_only=True)
class OpenModel(Request[Done]):
    """Load the model, and make the whole model the current module."""

    job: Job
    reference: Path | None
    wrong_input: int | None  # the index of the reference's input that shows the fault; None stands for the example
    # The smallest error budget that a subgraph gets. If this is None, subgraphs are stored without expected outputs.
    min_error_budget: float | None


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    nodes: int  # the number of nodes that a subgraph can be made of
    failed_part: int | None  # the index of the node at which evaluation failed
    is_correct: bool | None  # whether the file itself gives the right answer, or None if that cannot be judged


@dataclass(frozen=True, kw_only=True)
class OpenFile(Request[FileInfo]):
    """Load the model's ONNX file, and evaluate it node by node to get its intermediate values."""

    export: Path  # the folder that holds the file
    independent: bool  # whether to prefer ONNX's reference evaluator to ONNX Runtime


@dataclass(frozen=True)
class PartCount:
    count: int


@dataclass(frozen=True)
class OpenChildren(Request[PartCount]):
    """Record the calls that the current module makes to its submodules, and count those calls."""


@dataclass(frozen=True)
class Descend(Request[Done]):
    """Make the child with this index the current module."""

    child: int


@dataclass(frozen=True)
class OpenGraph(Request[PartCount]):
    """Export the current module, which was written to `folder`, and count the operators in its graph."""

    folder: Path


@dataclass(frozen=True)
class Written:
    parts: list[Part] | None  # None if the parts could not be written as a model of their own


@dataclass(frozen=True, kw_only=True)
class WriteSubgraph(Request[Written]):
    """Write the parts with these indices to `folder` as a model of their own, together with their inputs."""

    form: Form
    parts: tuple[int, ...]
    folder: Path


@dataclass(frozen=True)
class SourceLine:
    line: str | None  # FILE:LINE


@dataclass(frozen=True)
class FindSourceLine(Request[SourceLine]):
    """Find the line of the model's source code at which the exception in this traceback was raised."""

    traceback: str


@dataclass(frozen=True)
class State:
    paths: list[str]  # each a module's dotted path, followed by the name of a buffer or an attribute


@dataclass(frozen=True)
class FindState(Request[State]):
    """Find the buffers and attributes that a call changes, if the reference found that the model keeps state."""


@dataclass(frozen=True)
class MakeStandalone(Request[Done]):
    """Rewrite a subgraph's pickled modules for a process that has neither torchderby nor the user's files."""

    folder: Path


# Requests to the subgraph runner


@dataclass(frozen=True, kw_only=True)
class Attempt:
    error: ErrorReport | None
    mismatch: str | None  # a description of how the outputs differ from the expected outputs


@dataclass(frozen=True, kw_only=True)
class TrySubgraph(Request[Attempt]):
    """Take the subgraph in `folder` as far as `until`, and compare its outputs with any expected outputs."""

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
    """Run the folder's repro.py in a new process that cannot import torchderby's packages."""

    stage = "load"
    folder: Path
