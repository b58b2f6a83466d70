"""The context that tells a model's loader what to load, and collects what the loader reports back."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.core.model_spec import SYNTHETIC, ModelSpec
from harness.data import checkpoints
from harness.data.checkpoints import Checkpoint
from harness.models.half_weights import SavedAs
from harness.models.readers import data_files


@dataclass
class LoadContext:
    """The state of loading a model. A loader reads `spec`, and fills in the other fields."""

    spec: ModelSpec
    remarks: list[str] = field(default_factory=list)  # sentences about the model, for the report
    taken: list[str] = field(default_factory=list)  # the names of the options that had an effect
    files: list[str] = field(default_factory=list)  # the model's files other than `spec.file`
    axes: list[list[str | None]] | None = None  # the name of each axis of each input
    revision: str | None = None  # the commit of a model that came from a hub
    saved_as: SavedAs | None = None  # set by a loader that has itself widened the weights to fp32

    def take(self, *options: str) -> dict[str, Any]:
        """Return the value of each of these options that the user set, and record that the option had an effect."""
        values = {name: value for name in options if (value := getattr(self.spec, name)) is not None}
        self.taken += [name for name in values if name not in self.taken]
        return values

    @property
    def batch(self) -> int:
        return self.spec.batch or 1

    @property
    def pretrained(self) -> bool:
        return self.spec.weights is None

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint that `--weights` names, or None if the option names no file."""
        if self.spec.weights is None or self.spec.weights == SYNTHETIC:
            return None
        return checkpoints.read(self.spec.weights)

    @cached_property
    def data(self) -> data_files.DataFiles | None:
        """Return the files of `--data` or `--images`, or None if the user gave no examples."""
        path = self.spec.data_path
        return None if path is None else data_files.find(Path(path), only_images=self.spec.data is None)
