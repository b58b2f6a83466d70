"""COCO's mean average precision, from pycocotools."""

import io
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

Box = Mapping[str, Any]  # as in COCO's JSON

_PER_PICTURE = 100  # detections of a class, as COCO counts them


def _coco(numbers: Sequence[float], last_field: str, pictures: int) -> Any:
    """One category's data set, from six numbers a box: its picture, x, y, width, height and `last_field`."""
    rows = np.reshape(numbers, (-1, 6)).tolist()
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(pictures)],
        "categories": [{"id": 0}],
        "annotations": [
            {"id": index, "image_id": int(picture), "category_id": 0, "bbox": box, "area": box[2] * box[3]}
            | {last_field: last}
            for index, (picture, *box, last) in enumerate(rows, 1)  # it takes the id 0 to mean no match
        ],
    }
    coco.createIndex()
    return coco


class MeanPrecision:
    """Keeps boxes as plain numbers, and scores one category at a time, since pycocotools needs over 1 kB a box."""

    def __init__(self, categories: Sequence[int]) -> None:
        self._truth = {category: array("d") for category in sorted(categories)}
        self._found = {category: array("d") for category in categories}
        self._pictures = 0

    def add(self, truth: Sequence[Box], found: Sequence[Box]) -> None:
        """One picture's labelled boxes and detections. Those of other categories are ignored."""
        for box in truth:
            if box["category_id"] in self._truth:
                self._truth[box["category_id"]].extend([self._pictures, *box["bbox"], box.get("iscrowd", 0)])
        counts: Counter[int] = Counter()
        for box in sorted(found, key=lambda box: -box["score"]):
            category = box["category_id"]
            counts[category] += 1
            if category in self._found and counts[category] <= _PER_PICTURE:
                self._found[category].extend([self._pictures, *box["bbox"], box["score"]])
        self._pictures += 1

    def _precisions(self, category: int, blocks: int) -> list[NDArray[np.float64]]:
        """By overlap and recall: over all pictures, then over each block. It is -1 where there is no box to find."""
        with redirect_stdout(io.StringIO()):
            truth = _coco(self._truth[category], "iscrowd", self._pictures)
            evaluation = COCOeval(truth, _coco(self._found[category], "score", self._pictures), "bbox")
            evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [_PER_PICTURE]
            evaluation.evaluate()
            by_picture, found = evaluation.evalImgs, []
            for block in (None, *range(blocks)):
                chosen = enumerate(by_picture)
                evaluation.evalImgs = [one if block in (None, place % blocks) else None for place, one in chosen]
                evaluation.accumulate()
                found.append(np.asarray(evaluation.eval["precision"]))
        return found

    def values(self, blocks: int = 1) -> tuple[float, list[float]]:
        """Over overlaps from 0.5 to 0.95, and over the categories that have boxes; and the same for each block.

        The pictures are dealt into the blocks in turn. A block without a box is left out.
        """
        labelled = [self._precisions(category, blocks) for category, boxes in self._truth.items() if boxes]
        whole, *parts = (
            (np.concatenate(one, axis=2) for one in zip(*labelled, strict=True)) if labelled else [np.empty(0)]
        )
        return float(whole[whole > -1].mean()), [float(one[one > -1].mean()) for one in parts if (one > -1).any()]
