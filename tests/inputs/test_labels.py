import copy
import json
import random
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from harness import BadInput
from harness.data import labels
from harness.data.albums import Album
from harness.data.precision import MeanPrecision

ALBUM = Album(Path("pictures"), {"day/e\u0301.jpg": (40, 30), "b.jpg": (40, 30)}, [])
GOOD = {
    "images": [{"id": 7, "file_name": "é.jpg", "width": 40, "height": 30}, {"id": 8, "file_name": "gone.jpg"}],
    "categories": [{"id": 5, "name": "Cat"}, {"id": 2, "name": "dog"}],
    "annotations": [{"image_id": 7, "category_id": 5, "bbox": [1, 2, 3, 4]}],
}


def read(tmp_path, content):
    (tmp_path / "labels.json").write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
    return labels.read(tmp_path / "labels.json", ALBUM)


def test_streamed_precision_is_what_pycocotools_gives_at_once():
    draw, streamed, truths, founds = random.Random(0), MeanPrecision([1, 3, 4, 9]), [], []
    for picture in range(130):
        boxes = [[draw.uniform(10, 80) for _ in range(4)] for _ in range(draw.randrange(5))]
        truth = [{"bbox": box, "category_id": draw.choice([1, 3, 4]), "iscrowd": draw.random() < 0.1} for box in boxes]
        found = [
            {
                "bbox": [v + draw.gauss(0, 2) for v in one["bbox"]],
                "category_id": one["category_id"],
                "score": draw.random(),
            }
            for one in truth * draw.randrange(3)
        ]
        streamed.add(truth, found)
        truths += [one | {"image_id": picture, "area": one["bbox"][2] * one["bbox"][3]} for one in truth]
        founds += [one | {"image_id": picture} for one in found]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(130)],
        "categories": [{"id": number} for number in (1, 3, 4, 9)],
        "annotations": [one | {"id": number} for number, one in enumerate(truths, 1)],
    }
    coco.createIndex()
    whole = COCOeval(coco, coco.loadRes(copy.deepcopy(founds)), "bbox")
    whole.evaluate(), whole.accumulate(), whole.summarize()
    assert 0.1 < streamed.value() == pytest.approx(whole.stats[0], abs=1e-12)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["dog", "bird", "cat"], ({2: 5}, "name")), (["0", "1"], ({0: 2, 1: 5}, "order")), (None, ({5: 5, 2: 2}, "id"))],
)
def test_categories_are_matched_to_classes(tmp_path, names, expected):
    found = read(tmp_path, GOOD)
    assert (list(found.truth), found.absent) == (["day/e\u0301.jpg"], ["gone.jpg"])
    assert labels.categories_of_classes(found, names) == expected


def test_categories_that_fit_no_class_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"'Cat'.*none of the model's 3 classes"):
        labels.categories_of_classes(read(tmp_path, GOOD), ["ant", "bee", "fly"])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (json.dumps(GOOD)[:-9], "truncated"),
        ([], "not COCO's JSON"),
        ({"images": []}, "'categories' is missing"),
        (GOOD | {"images": [GOOD["images"][0] | {"width": 30, "height": 40}]}, "upright that is 40 by 30"),
        (GOOD | {"annotations": [GOOD["annotations"][0] | {"bbox": [1, 2]}]}, "not x, y, width and height"),
        (GOOD | {"annotations": []}, "no box for any picture"),
    ],
)
def test_bad_labels_are_named(tmp_path, content, said):
    with pytest.raises(BadInput, match=rf"labels\.json: .*{said}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["2", "0"], ([2, 0], "number")),
        (["tabby_cat"], ([1], "name")),
        (["z", "x", "y"], ([2, 0, 1], "alphabetical order")),
    ],
)
def test_folders_are_matched_to_classes(folders, expected):
    given = labels.Labels(Path("pictures"), {f"{name}/a.png": name for name in folders})
    classes, rule = labels.classes_of_folders(given, ["dog", "tabby, tabby cat", "bird"])
    assert ([classes[name] for name in folders], rule) == expected
