"""The model that a request to a worker is about, with the facts that loading it has established."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from harness.core.backend import Settings
from harness.core.model_spec import ModelSpec

TuningStep = Literal["search", "verdict"]  # Each step of `tune` has its own examples.

FORWARD = "forward"  # the kind of workload whose timed call is a single forward pass
# For each half precision, the precisions that round less than it does.
_FINER_THAN = {"fp16": ("fp32", "tf32"), "bf16": ("fp32", "tf32", "fp16", "amp")}


@dataclass(frozen=True)
class Fp32Tail:
    """The end of a network, which stays in fp32 at a half precision.

    The outputs of the last `layers` are cast back to fp32, and the `weights` that are used after them are not cast.

    `products` has an entry for each product that the model computes outside its layers, as attention does. The entry
    names the layers that the operands come from, whose outputs must have the same type even if some are kept in fp32.
    """

    layers: list[str]
    weights: list[str]
    products: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class OutputInfo:
    """One tensor or number that a model returns. An output that does not count is neither built, timed nor saved."""

    name: str  # as `--outputs` and a saved folder call it, such as "boxes"
    path: str  # its place in what the model returns, such as "output['boxes']"
    shape: list[int] | None  # its shape on the example, if that is known
    counts: bool = True


@dataclass(frozen=True, kw_only=True)
class ProgramInfo:
    """What loading a model has established. The load stage returns it, and every later request carries it."""

    kind: str = FORWARD  # the name of the model's entry in `programs.registry.KINDS`
    task: str | None = None  # the name of the task by which a reduced precision is judged
    outputs: list[OutputInfo] = field(default_factory=list)  # every output of the model as the user gave it
    is_detector: bool = False
    has_dataset: bool = False  # whether the user gave examples
    inner_precision: str | None = None  # the half precision in which the model runs layers itself, as under autocast
    fp32_tail: Fp32Tail | None = None  # set if the module is to be cast to a half precision
    cache_parts: dict[str, Any] = field(default_factory=dict)  # further values that its cached builds depend on


@dataclass(frozen=True)
class Job:
    """A model with the settings that it is to run with. `folder` holds the files that were written as it loaded.

    With `held_out`, only the examples that did not calibrate int8 are judged. That also applies to the float baseline
    of an int8 run, so that both are scored on the same examples. With `tuning`, those are split again, and only that
    step's are judged.
    """

    spec: ModelSpec
    settings: Settings
    folder: Path
    held_out: bool
    program: ProgramInfo = field(default_factory=ProgramInfo)
    tuning: TuningStep | None = None

    def in_fp32(self) -> "Job":
        """Return the same job with the model as the user gave it, in fp32."""
        return replace(self, settings=self.settings.at("fp32"))

    def with_facts(self, **facts: Any) -> "Job":
        """Return the same job with these fields of its `ProgramInfo` set."""
        return replace(self, program=replace(self.program, **facts))

    @property
    def judged_precision(self) -> str:
        """Return the precision whose rounding is allowed: the job's, or the model's own if that is coarser.

        `tune` judges every reduced precision as int8 is judged, so that all candidates have the same allowance. Its
        search does so in fp32 too.
        """
        if self.tuning == "search" or (self.tuning and self.settings.precision != "fp32"):
            return "int8"
        inner = self.program.inner_precision
        return inner if inner and self.settings.precision in _FINER_THAN[inner] else self.settings.precision

    @property
    def snapshot_file(self) -> Path:
        """Return the file that holds the model's workload, from which each worker restores its own copy."""
        return self.folder / "workload.pt"

    @property
    def own_example_file(self) -> Path:
        """Return the file that keeps the model's own example, if the user's examples have taken its place."""
        return self.folder / "own_example.pt"

    @property
    def layout_file(self) -> Path:
        """Return the file that holds the nesting of the model's output."""
        return self.folder / "layout.pt"

    @property
    def dropped_outputs_file(self) -> Path:
        """Return the file that names the outputs that do not count, for the jobs that share this job's build."""
        return self.folder / "dropped_outputs.json"

    @property
    def dataset_file(self) -> Path:
        """Return the file that lists the user's examples and their labels."""
        return self.folder / "dataset.json"
