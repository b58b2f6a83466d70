"""What the search of `tune` tried and found, as run.json stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.core.job import TuningStep
from harness.core.mix import DYNAMIC, WEIGHTS, Mix


@dataclass(frozen=True, kw_only=True)
class LayerHarm:
    """What a reduced precision in a single layer does to the model's outputs."""

    module: str
    harm: float  # the layer's share of the squared error that all the layers together cause in the outputs
    overflows: bool
    ms: float  # the layer's time in a call of eager in fp32
    is_convolution: bool = False
    is_last: bool = False  # whether its output reaches no other layer


def reduced_layers(layers: Sequence[LayerHarm], precision: str, mix: Mix) -> list[LayerHarm]:
    """Return the layers that this mix does not already leave in fp32, each with its share of their harm."""
    layers = [layer for layer in layers if not mix.keeps(layer.module)]
    if precision == "int8" and mix.int8_method == DYNAMIC:
        layers = [layer for layer in layers if not layer.is_convolution]
    elif precision == "int8" and mix.int8_method != WEIGHTS:
        layers = [layer for layer in layers if not layer.is_last]
    total = sum(layer.harm for layer in layers) or 1
    return [replace(layer, harm=layer.harm / total) for layer in layers]


@dataclass(frozen=True)
class Candidate:
    """A way to build the model."""

    backend: str
    precision: str
    mix: Mix = field(default_factory=Mix)


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A candidate that was built, and judged on the examples of one step.

    In the search, `status` and `error_high` are those that the same error would give on as many examples as the verdict
    has. `ms` comes from a brief timing, which guides the search and supports no claim.
    """

    candidate: Candidate
    step: TuningStep
    status: str
    reason: str | None = None  # the reason in the form that may be published
    error: float | None = None
    error_high: float | None = None
    error_budget: float | None = None
    examples_needed: int | None = None
    ms: float | None = None
    seconds: float = 0.0  # how long the attempt took

    @property
    def is_ok(self) -> bool:
        return self.status == "ok"

    @property
    def relative_error(self) -> float | None:
        """Return the error as a multiple of the error budget, or None if either is unknown or nothing is allowed."""
        return self.error / self.error_budget if self.error is not None and self.error_budget else None


@dataclass(kw_only=True)
class Tuning:
    """The record of a search, which is stored after each of its steps so that the search can be resumed."""

    budget_s: float
    examples: dict[str, int]  # the number of examples for "calibration", for the "search" and for the "verdict"
    attempts: list[Attempt] = field(default_factory=list)
    layers: dict[str, list[LayerHarm]] = field(default_factory=dict)  # by precision
    layers_s: dict[str, float] = field(default_factory=dict)  # how long it took to measure them
    out_of_time: bool = False  # whether the time budget ended the search
    chosen: Candidate | None = None  # the fastest reduced candidate whose verdict is `ok`

    @property
    def seconds(self) -> float:
        """Return how long the search and its verdicts took."""
        return sum(attempt.seconds for attempt in self.attempts) + sum(self.layers_s.values())

    @property
    def obstacle(self) -> Attempt | None:
        """Return an attempt in fp32 that shows why the examples can prove no candidate right, or None if they can."""
        in_fp32 = [attempt for attempt in self.attempts if attempt.candidate.precision == "fp32"]
        if any(attempt.is_ok for attempt in in_fp32):
            return None
        return next((attempt for attempt in in_fp32 if attempt.status == "unverified"), None)
