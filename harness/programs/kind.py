"""What the parent process knows about a kind of workload. Like the parent, this file imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from harness.core.backend import Form, Shapes
from harness.core.model_spec import ModelSpec
from harness.core.protocol import BackendInfo
from harness.core.rows import BASELINE


@dataclass(frozen=True, kw_only=True)
class Kind:
    """The defaults are those of a forward pass, so another kind sets only the fields in which it differs."""

    name: str  # stored as each row's `program`
    program: str  # its subclass of `Program`, as "module:name"

    # Choosing it, and its options

    # Says whether a model is of this kind. The spec's task is the one that the user or the model's `Workload` named.
    applies: Callable[[ModelSpec], bool]
    # Fills in its options' defaults, and raises `BadInput` for options that conflict. It gets every model's spec.
    complete_spec: Callable[[ModelSpec], ModelSpec] = lambda spec: spec
    # The axes of `ModelSpec.dims` that only this kind has, each with the error for a model of another kind.
    own_axes: Mapping[str, str] = field(default_factory=dict)
    # The tasks that it adds to `verify.tasks.TASKS`, each with its class as "module:name".
    tasks: Mapping[str, str] = field(default_factory=dict)

    # Its backends

    baseline: str = BASELINE  # the backend that speed-ups are measured against
    declines: Callable[[BackendInfo], str | None] = lambda backend: None  # says why a backend cannot run it
    lists_declined: bool = True  # If this is False, a declined backend gets a row only if the user named it.
    is_exported: bool = False  # The user gave the exported file itself, so no exporter runs, and none can be blamed.
    is_chained: bool = False  # Its graphs feed each other with inputs that grow, so every build needs free axes.

    # Its results

    # For a call in two phases, gives further fields of the row. It gets the median milliseconds of the first phase and
    # of the rest, and the shapes of the inputs.
    phase_fields: Callable[[float, float, Shapes], Mapping[str, float]] = lambda first_ms, rest_ms, shapes: {}
    refusals: Mapping[str, str] = field(default_factory=dict)  # why a verb, such as "explain", cannot take it
    save_refusals: Mapping[Form, str] = field(default_factory=dict)  # why not `save`, by what the backend reads
