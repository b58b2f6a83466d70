"""The result of verifying a backend's outputs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from harness.core.notes import Note

Status = Literal["ok", "wrong", "unverified"]
BOX_FAULTS = ("missing", "extra", "moved", "relabelled")


@dataclass(frozen=True)
class BoxFault:
    """A box that a backend got wrong. `kind` is an entry of `BOX_FAULTS`.

    `wanted` and `wanted_label` are the reference's corners and class, and `got` and `got_label` are the backend's.
    """

    kind: str
    wanted: list[float] | None
    wanted_label: int | None
    got: list[float] | None
    got_label: int | None

    def __str__(self) -> str:
        corners = ", ".join(f"{value:.5g}" for value in self.wanted or self.got or ())
        box = f"the box of class {self.wanted_label if self.wanted else self.got_label} at ({corners})"
        if self.kind == "moved" and self.wanted and self.got:
            return f"{box} is moved by {max(abs(a - b) for a, b in zip(self.wanted, self.got, strict=True)):.3g} px"
        return f"{box} is {self.kind}" + (f" as {self.got_label}" if self.kind == "relabelled" else "")


@dataclass(frozen=True)
class Detection:
    corners: list[float]
    label: int
    score: float


@dataclass(frozen=True, kw_only=True)
class BoxDrawing:
    """The content of a row's `boxes_file`: an image with boxes. `picture` is the image's index in its batch.

    A wrong row has `faults`. Any other row has the highest-scoring boxes of the reference in `wanted`, and those of the
    backend in `got`.
    """

    input: str
    public_input: str = "On your data"  # `input` without the names of the user's files
    picture: int
    size: tuple[int, int] | None
    jpeg: str | None  # the image, in base64
    faults: list[BoxFault]
    wanted: list[Detection] = field(default_factory=list)
    got: list[Detection] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class BoxCounts:
    """How many of a detector's boxes were compared, and how many had each fault."""

    compared: int
    missing: int
    extra: int
    moved: int
    relabelled: int


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """A backend's score on the user's labelled examples.

    `parts` holds the score of each example or block of examples. With `is_error`, a lower value is better.
    """

    metric: str
    value: float
    examples: int
    parts: list[float]
    is_error: bool = False

    def as_score(self) -> "Accuracy":
        """Return this accuracy in a form in which a higher value is better."""
        if not self.is_error:
            return self
        return replace(self, value=1 - self.value, parts=[1 - part for part in self.parts], is_error=False)


@dataclass(kw_only=True)
class Verdict:
    status: Status
    reason: str | None
    public_reason: str | None = None  # the reason without the names of the user's examples
    wrong_input: int | None = None  # the index of the reference's input that shows the fault, if a single input does
    wrong_reference: Path | None = None  # the folder of that reference, if it was made for a further input
    wrong_tensor: str | None = None  # in a training step, the parameter or the buffer that is first wrong
    error: float | None
    error_budget: float | None
    # If the error is estimated from a sample of examples, the ends of its confidence interval. If that interval spans
    # the error budget, `examples_needed` is about how many examples the user must give to decide the status.
    error_low: float | None = None
    error_high: float | None = None
    examples_needed: int | None = None
    examples_compared: int | None = None  # how many of the user's examples were compared
    notes: list[Note] = field(default_factory=list)
    boxes: BoxCounts | None = None
    drawing: BoxDrawing | None = None
    postprocess_ms: float | None = None
    accuracy: Accuracy | None = None

    def set_reason(self, reason: str | Note | None) -> None:
        note = Note.of(reason) if reason else None
        self.reason, self.public_reason = (note.text, note.public) if note else (None, None)
