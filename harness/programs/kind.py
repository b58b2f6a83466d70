"""What the parent process knows about a kind of workload. Like the parent, this file imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.core.backend import Deployment, Form, Shapes
from harness.core.errors import Failure
from harness.core.model_spec import ModelSpec
from harness.core.protocol import BackendInfo
from harness.core.rows import BASELINE, Row
from harness.deploy import folder


@dataclass(frozen=True, kw_only=True)
class Kind:
    """Describes a kind of workload. The defaults are those of a forward pass, so other kinds set only what differs."""

    name: str  # stored as each row's `program`
    program: str  # the kind's subclass of `Program`, as "module:name"

    # How the kind is chosen, and its options

    # Returns whether a model is of this kind. The spec's task comes from the user, or else from the model's `Workload`.
    applies: Callable[[ModelSpec], bool]
    # Fills in the defaults of the kind's options, and raises `BadInput` for options that conflict. It is called with
    # the spec of every model, of whatever kind.
    complete_spec: Callable[[ModelSpec], ModelSpec] = lambda spec: spec
    # The axes of `ModelSpec.dims` that only this kind has, each with the error for a model of another kind.
    own_axes: Mapping[str, str] = field(default_factory=dict)
    # The tasks that the kind adds to `verify.tasks.TASKS` or does in its own way, each with its class as "module:name".
    tasks: Mapping[str, str] = field(default_factory=dict)

    # The kind whose reference this kind shares, if any, because it only builds the model in another way.
    verified_as: str | None = None

    # The kind's backends

    baseline: str = BASELINE  # the backend that speed-ups are measured against
    # Returns why a backend cannot run this kind, or None.
    declines: Callable[[BackendInfo], str | None] = lambda backend: None
    lists_declined: bool = True  # If this is False, a declined backend gets a row only if the user named it.
    # Returns a backend's description as the kind presents that backend. The first argument is the backend's name.
    adapt_backend: Callable[[str, BackendInfo], BackendInfo] = lambda variant, backend: backend
    # Is told that a build's worker failed, and returns whether a new worker can carry on in the build's folder.
    resume_build: Callable[[Path, Failure], bool] = lambda build, failure: False
    is_exported: bool = False  # The user gave the exported file itself, so no exporter runs, and none can be blamed.
    has_one_export: bool = True  # The export is a single file of the exporter's, from which int8 is made as it is.
    is_chained: bool = False  # The kind's graphs feed each other inputs that grow, so every build needs free axes.

    # The kind's results

    case_word: str | None = None  # a word for the case's id, which would otherwise equal that of the model's inference
    # Returns further fields of the row, if a call has several phases. Its arguments are the median milliseconds of each
    # phase, and the shapes of the inputs.
    phase_fields: Callable[[Sequence[float], Shapes], Mapping[str, float]] = lambda phases_ms, shapes: {}
    build_fields: Callable[[Path], Mapping[str, Any]] = lambda build: {}  # further fields, from the folder of a build
    locates_faults: bool = False  # `explain` calls `Program.locate_fault`, in place of its search of subgraphs.
    refusals: Mapping[str, str] = field(default_factory=dict)  # for a verb such as "explain", why it refuses this kind
    # For each form that a backend may read, why `save` refuses such a backend for this kind.
    save_refusals: Mapping[Form, str] = field(default_factory=dict)
    # Writes a saved folder, and returns a sentence on how to use it.
    assemble: Callable[[Path, Row, Deployment, Path, Path | None, Mapping[str, str]], str] = folder.assemble
