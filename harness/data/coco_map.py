"""Compute COCO's mean average precision (mAP) with pycocotools."""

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

Box = Mapping[str, Any]  # an annotation or a detection, with the fields of COCO's JSON

_MAX_DETECTIONS = 100  # COCO's limit for each image and category


def _dataset(numbers: Sequence[float], last_field: str, image_count: int) -> Any:
    """Build a pycocotools data set for a single category.

    `numbers` holds six values for each box: the image's index, x, y, width, height and the value of `last_field`.
    """
    rows = np.reshape(numbers, (-1, 6)).tolist()
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(image_count)],
        "categories": [{"id": 0}],
        "annotations": [
            {"id": index, "image_id": int(image), "category_id": 0, "bbox": box, "area": box[2] * box[3]}
            | {last_field: last}
            for index, (image, *box, last) in enumerate(rows, 1)  # pycocotools reads the id 0 as "no match".
        ],
    }
    coco.createIndex()
    return coco


class MeanPrecision:
    """Collects boxes image by image, and computes their mAP.

    pycocotools needs over 1 kB for each box, so the boxes are kept as plain numbers and scored a category at a time.
    """

    def __init__(self, categories: Sequence[int]) -> None:
        self._truth = {category: array("d") for category in sorted(categories)}
        self._detections = {category: array("d") for category in categories}
        self._image_count = 0

    def add(self, truth: Sequence[Box], detections: Sequence[Box]) -> None:
        """Add the labelled boxes and the detections of an image.

        Boxes of categories that are not scored are ignored.
        """
        for box in truth:
            if box["category_id"] in self._truth:
                self._truth[box["category_id"]].extend([self._image_count, *box["bbox"], box.get("iscrowd", 0)])
        counts: Counter[int] = Counter()
        for box in sorted(detections, key=lambda box: -box["score"]):
            category = box["category_id"]
            counts[category] += 1
            if category in self._detections and counts[category] <= _MAX_DETECTIONS:
                self._detections[category].extend([self._image_count, *box["bbox"], box["score"]])
        self._image_count += 1

    def _precisions(self, category: int, blocks: int) -> list[NDArray[np.float64]]:
        """Return a category's precision by IoU threshold and recall: first for all images, then for each block.

        The precision is -1 where there is no labelled box.
        """
        with redirect_stdout(io.StringIO()):
            truth = _dataset(self._truth[category], "iscrowd", self._image_count)
            evaluation = COCOeval(truth, _dataset(self._detections[category], "score", self._image_count), "bbox")
            evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [_MAX_DETECTIONS]
            evaluation.evaluate()
            by_image = evaluation.evalImgs
            precisions = []
            for block in (None, *range(blocks)):
                chosen = enumerate(by_image)
                evaluation.evalImgs = [result if block in (None, index % blocks) else None for index, result in chosen]
                evaluation.accumulate()
                precisions.append(np.asarray(evaluation.eval["precision"]))
        return precisions

    def values(self, blocks: int = 1) -> tuple[float, list[float]]:
        """Return the mAP of all images, and the mAP of each block of images.

        The mean is over IoU thresholds from 0.5 to 0.95, and over the categories that have boxes. Image `i` belongs to
        block `i % blocks`. A block without a labelled box is left out.
        """
        labelled = [self._precisions(category, blocks) for category, boxes in self._truth.items() if boxes]
        whole, *parts = (
            (np.concatenate(precision, axis=2) for precision in zip(*labelled, strict=True))
            if labelled
            else [np.empty(0)]
        )
        return float(whole[whole > -1].mean()), [
            float(precision[precision > -1].mean()) for precision in parts if (precision > -1).any()
        ]
