"""What a loader is asked for, and what it reports back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.core.model_spec import BATCH, SYNTHETIC, ModelSpec
from harness.data import checkpoints, tensor_files
from harness.data.checkpoints import Checkpoint
from harness.models.readers import data_files


@dataclass
class LoadContext:
    """A loader reads `spec`, and fills in the rest.

    `remarks` are sentences for the report. `taken` are the options that had an effect. `files` are the model's other
    files, beside the one that the spec names. `axes` has the name of each axis of each input.
    """

    spec: ModelSpec
    remarks: list[str] = field(default_factory=list)
    taken: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    axes: list[list[str | None]] | None = None

    def take(self, *options: str) -> dict[str, Any]:
        """The values of those of these options that the user gave. They are recorded as having had an effect."""
        given = {name: value for name in options if (value := getattr(self.spec, name)) is not None}
        self.taken += [name for name in given if name not in self.taken]
        return given

    @property
    def batch(self) -> int:
        return self.spec.batch or 1

    @property
    def pretrained(self) -> bool:
        return self.spec.weights is None

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        if self.spec.weights is None or self.spec.weights == SYNTHETIC:
            return None
        return checkpoints.read(self.spec.weights)

    @cached_property
    def data(self) -> data_files.DataFiles | None:
        path = self.spec.data_path
        return None if path is None else data_files.find(Path(path), only_images=self.spec.data is None)

    def sizes_in_data(self, inputs: Sequence[str], axes: Sequence[Sequence[str | None]]) -> dict[str, int]:
        """The longest that the user's tensors are along each named axis but the batch."""
        sizes: dict[str, int] = {}
        if (
            not self.data
            or self.data.modality != "tensors"
            or not {name for own in axes for name in own} - {None, BATCH}
        ):
            return sizes
        for path in (self.data.folder / name for name in self.data.files):
            for tensor, own in zip(tensor_files.for_inputs(tensor_files.read(path), inputs, path), axes, strict=True):
                names = [name for name in own if name != BATCH] if tensor.ndim < len(own) else own
                for name, size in zip(reversed(names), reversed(tensor.shape), strict=False):
                    if name and name != BATCH:
                        sizes[name] = max(sizes.get(name, 1), size)
        return sizes
