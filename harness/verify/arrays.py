"""Convert a model's outputs to NumPy arrays, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from harness.core.errors import BadInput
from harness.core.tensors import trees
from harness.verify.tensors import Array


def to_array(value: Any) -> Array:
    """Return a NumPy copy of the value. A view would not do, since a runtime may write into its buffer again.

    Complex numbers gain a last axis that holds the real and the imaginary part.
    """
    if isinstance(value, torch.Tensor):
        value = value.detach()  # first, so that a lazy tensor is computed only once
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.array(value)
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def to_arrays(output: Any) -> dict[str, Array]:
    """Return a copy of each numeric leaf of a model's output, by its path."""
    leaves = trees.results(output)
    for path, value in leaves.items():
        if not isinstance(value, torch.Tensor | np.ndarray | np.number | np.bool_ | int | float):
            raise BadInput(
                f"{path} is of type {type(value).__name__}, which cannot be compared; "
                "return tensors, or lists, tuples, dicts or dataclasses of them"
            )
    return {path: to_array(value) for path, value in leaves.items()}


def into_layout(layout: Any, arrays: Mapping[str, Array]) -> Any:
    """Return an output that has the structure, dtypes and devices of `layout`, and holds the values of `arrays`."""

    def fill(path: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.tensor(arrays[path]).to(leaf.device, leaf.dtype)
        return arrays.get(path, leaf) if isinstance(leaf, np.ndarray) or path not in arrays else arrays[path].item()

    return trees.map_leaves(fill, layout, "output")


def to_detections(per_image: Any) -> list[dict[str, Array]]:
    """Convert the result of a detector's postprocess to arrays of boxes, scores and labels for each image."""
    try:
        return [{key: to_array(detections[key]) for key in ("boxes", "scores", "labels")} for detections in per_image]
    except (KeyError, TypeError, IndexError) as error:
        raise BadInput("postprocess must return one dict of boxes, scores and labels for each image") from error
