"""A model as the user asked for it. `models.spec` reads one from a MODEL argument."""

from dataclasses import dataclass

SYNTHETIC = "synthetic"
WITH_EXAMPLE = ("script", "pt2", "live")  # the kinds that bring their own inputs


@dataclass(frozen=True)
class ModelSpec:
    """`kind` is builtin, script, pt2, onnx, live, or one of `ZOOS`. `target` is its name there, or a function."""

    name: str
    kind: str = "builtin"
    target: str = ""
    file: str | None = None
    batch: int | None = None
    size: tuple[int, int] | None = None
    quick: bool = False
    weights: str | None = None  # a file, or `SYNTHETIC`
    classes: int | None = None
    score: float | None = None
    iou: float | None = None
    max_boxes: int | None = None
    images: str | None = None
    labels: str | None = None
    dynamic: bool = False  # one build serves this and other batches or sizes
    end_to_end: bool = False

    @property
    def has_synthetic_inputs(self) -> bool:
        """Whether its inputs hold nothing of the user's."""
        return self.kind not in WITH_EXAMPLE and not self.images
