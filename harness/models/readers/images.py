"""Read image files, and prepare them with the model's own preprocessing."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import BadInput
from harness.core.workload import Workload
from harness.data import image_arrays, imaging, labels, tables
from harness.data.labels import Labels
from harness.models import inputs
from harness.models.readers.data_files import DataFiles
from harness.models.readers.reader import Batch, Fit, Reader, SavedReading, Source


class Images(Reader):
    noun = "image"
    file_noun = "JPEG, PNG or WebP image"
    saved_modules = ("harness.data.imaging",)
    saved_packages = ("pillow",)
    saved_needs_torch = True
    saved_operand = "IMAGE"
    saved_key = "picture"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        self._preprocess = self.preprocess_of(workload)
        if self._preprocess is None:
            raise BadInput(
                "its first input is not a batch or a list of RGB images; "
                "for --images, return a Workload with a preprocess function from a FILE.py"
            )
        self._listed = inputs.takes_image_list(workload)
        self.capacity = imaging.capacity(self._example, self._listed)

    @staticmethod
    def preprocess_of(workload: Workload, may_guess: bool = True) -> Any:
        return inputs.preprocess_of(workload) if may_guess else workload.preprocess

    @staticmethod
    def is_guessing(workload: Workload) -> bool:
        return workload.preprocess is None

    def scan(self, remarks: list[str]) -> dict[str, str]:
        if self.is_guessing(self._workload):
            remarks.append("Its preprocessing is not known, so images were stretched to fit, as RGB from 0 to 1.")
        return super().scan(remarks)

    def batch(self, names: Sequence[str]) -> Batch:
        sizes: list[tuple[int, int]] = []

        def read(name: str) -> Any:
            image = imaging.read(self._folder / name)
            sizes.append(image.size)
            return image

        return Batch(*imaging.prepare(map(read, names), self._preprocess, self._example, self._listed), sizes)

    @staticmethod
    def labels_before_loading(path: Path, files: DataFiles) -> Labels | None:
        """Read the labels from COCO annotations or from a folder for each class. Return None for a table of labels."""
        assert files.images is not None
        return None if path.suffix.lower() in tables.SUFFIXES else labels.read(path, files.images)

    @classmethod
    def saved_reading(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit) -> SavedReading:
        listed = inputs.takes_image_list(workload)
        code = (
            "image = imaging.read(argument)\n"
            f"tensors, frames = imaging.prepare([image], preprocess, example, listed={listed})\n"
            "inputs = dict(zip(INPUTS, tensors))"
        )
        return SavedReading(code, cls._line_for_each_argument())


class ImagesWithoutTorch(Images):
    """Stands for `Images` in a saved folder whose images NumPy can prepare, since importing torch takes seconds."""

    saved_modules = (image_arrays.__name__,)
    saved_needs_torch = False

    @staticmethod
    def step_for(workload: Workload, preprocess: Any) -> Any:
        """Return the function of `image_arrays` that equals this preprocessing, or None if there is none."""
        if not isinstance(preprocess, partial) or preprocess.args or "antialias" in preprocess.keywords:
            return None
        if inputs.takes_image_list(workload) or inputs.example_of(workload)[0].dtype != torch.float32:
            return None
        twins: dict[Any, Any] = {imaging.stretched: image_arrays.stretched, imaging.cropped: image_arrays.cropped}
        return partial(twins[preprocess.func], **preprocess.keywords) if preprocess.func in twins else None

    @classmethod
    def saved_reading(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit) -> SavedReading:
        code = "inputs = dict(zip(INPUTS, image_arrays.as_inputs(preprocess(image_arrays.read(argument)), example)))"
        return SavedReading(code, cls._line_for_each_argument())
