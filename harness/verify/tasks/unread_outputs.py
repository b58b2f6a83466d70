"""Find which outputs a function of the user's reads, by calling the function without them.

An output counts as read unless the calls show that it is not, since dropping it must not change any answer.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from harness.core.tensors import trees
from harness.core.tensors.detections import as_found
from harness.core.tensors.thresholds import thresholds_of, with_thresholds
from harness.core.workload import Workload
from harness.models import fingerprint
from harness.models.outputs import without


def _copy(output: Any) -> Any:
    """Return a copy that a function may write to."""
    return trees.map_tensors(torch.clone, output)


def _needed(answer: Callable[[Collection[str]], Any], paths: list[str]) -> list[str]:
    """Return the paths that `answer` needs. Its argument holds the paths of the outputs that it must do without."""
    expected = fingerprint.of_values(answer(()))
    dropped: list[str] = []
    for path in paths:
        try:
            is_same = fingerprint.of_values(answer([*dropped, path])) == expected
        except Exception:  # The function used the None that took the output's place.
            is_same = False
        if is_same:
            dropped.append(path)
    return [path for path in paths if path not in dropped] or paths


def read_by_postprocess(workload: Workload, output: Any) -> list[str]:
    """Return the paths of the outputs that a detector's post-processing reads.

    A model that gives its final detections keeps them all, such as the masks of its boxes. So does a model that detects
    nothing even without a score threshold, since its post-processing may have stopped early.
    """
    paths = list(trees.results(output))

    def finds_boxes(postprocess: Callable[[Any], Any]) -> bool:
        return any(len(image["scores"]) for image in postprocess(_copy(output)))

    postprocess = workload.postprocess
    if postprocess is None or postprocess is as_found:
        return paths
    if "score" in thresholds_of(workload) and not finds_boxes(postprocess):
        postprocess = with_thresholds(workload, {"score": 0.0}).postprocess or postprocess
    if not finds_boxes(postprocess):
        return paths
    return _needed(lambda dropped: postprocess(_copy(without(output, dropped))), paths)


def _changed(_: str, leaf: Any) -> Any:
    """Return a leaf of the same type with other values, in the opposite order of size."""
    if isinstance(leaf, str | None):
        return leaf
    is_mask = isinstance(leaf, bool) or getattr(leaf, "dtype", None) in (torch.bool, np.bool_)
    return leaf ^ True if is_mask else -1 - leaf


def read_by_metric(metric: Callable[[Any, Any], Any], output: Any) -> list[str]:
    """Return the paths of the outputs that the user's metric reads."""
    paths = list(trees.results(output))
    changed = trees.map_leaves(_changed, output)

    def answer(dropped: Collection[str]) -> list[float]:
        sides = (output, changed)
        return [float(metric(_copy(without(output, dropped)), _copy(without(side, dropped)))) for side in sides]

    try:
        is_telling = np.isfinite(values := answer(())).all() and values[0] != values[1]
    except Exception:  # The metric rejects the changed values, as it may a negative index.
        return paths
    return _needed(answer, paths) if is_telling else paths
