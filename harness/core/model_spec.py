"""`ModelSpec`, a model as the user asked for it. `models.spec` makes it from a MODEL argument."""

from dataclasses import dataclass, field

SYNTHETIC = "synthetic"
ORIGINS_WITH_EXAMPLE = ("script", "pt2", "torchscript", "live")  # the origins whose models bring their own inputs
EXPORTED_ORIGINS = ("onnx", "pt2", "torchscript")  # the origins whose models are graphs, without Python modules
ALL_OUTPUTS = "all"  # the value of `--outputs` that keeps every output
BATCH = "batch"  # the name of the batch axis
GENERATE = "generate"  # the name of the task of generating text
TRAIN = "train"  # the name of the task of taking a training step
RANKING, ANSWERING, SPEECH = "ranking", "answering", "speech"  # the names of tasks that a loader acts on
NEW_TOKENS = "new_tokens"  # the name of the input that holds the generated tokens, and of its axis of tokens
DEFAULT_NEW_TOKENS = 32


@dataclass(frozen=True)
class ModelSpec:
    """A model and the options that affect how it is loaded.

    `origin` is "builtin", "script", "pt2", "torchscript", "onnx", "live", or a library in `ZOOS`. `target` is the
    model's name in that library or in our catalogue, or the name of the function that builds it.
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
    outputs: tuple[str, ...] | None = None  # the names of the outputs that count, or `ALL_OUTPUTS`
    dynamic: bool = False  # whether a single build serves these shapes and others
    end_to_end: bool = False
    partial: bool = False
    keep: tuple[str, ...] | None = None  # the modules that `partial` leaves in PyTorch

    @property
    def metric_file(self) -> str | None:
        """Return the Python file that `--task` names, if it names a file."""
        return self.task if self.task and self.task.lower().endswith(".py") else None

    @property
    def data_path(self) -> str | None:
        """Return the path of the user's examples, from `--data` or `--images`."""
        return self.data or self.images

    @property
    def has_synthetic_inputs(self) -> bool:
        """Return whether we generate the model's inputs, so that they hold none of the user's data."""
        return self.origin not in ORIGINS_WITH_EXAMPLE and not self.data_path
