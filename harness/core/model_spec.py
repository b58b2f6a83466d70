"""A model as the user asked for it. `models.spec` reads one from a MODEL argument."""

from dataclasses import dataclass, field

SYNTHETIC = "synthetic"
ORIGINS_WITH_EXAMPLE = ("script", "pt2", "torchscript", "live")  # the kinds that bring their own inputs
BATCH = "batch"  # the name of that axis
GENERATE = "generate"
NEW_TOKENS = "new_tokens"  # the name of that axis, and of the input that has it
DEFAULT_NEW_TOKENS = 32


@dataclass(frozen=True)
class ModelSpec:
    """`origin` is builtin, script, pt2, torchscript, onnx, live, or one of `ZOOS`.

    `target` is its name there, or a function.
    """

    name: str
    origin: str = "builtin"
    target: str = ""
    file: str | None = None
    batch: int | None = None
    size: tuple[int, int] | None = None
    dims: dict[str, int] = field(default_factory=dict)  # the sizes of other named axes
    quick: bool = False
    weights: str | None = None  # a file, or `SYNTHETIC`
    classes: int | None = None
    score: float | None = None
    iou: float | None = None
    max_boxes: int | None = None
    images: str | None = None
    data: str | None = None
    labels: str | None = None
    task: str | None = None  # the name of a task, or the file of the user's metric
    dynamic: bool = False  # one build serves this and other shapes
    end_to_end: bool = False

    @property
    def metric_file(self) -> str | None:
        """Return the Python file that `--task` names, if it names a file."""
        return self.task if self.task and self.task.lower().endswith(".py") else None

    @property
    def data_path(self) -> str | None:
        """The user's examples, of whatever kind."""
        return self.data or self.images

    @property
    def has_synthetic_inputs(self) -> bool:
        """Whether its inputs hold nothing of the user's."""
        return self.origin not in ORIGINS_WITH_EXAMPLE and not self.data_path
