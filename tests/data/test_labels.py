import copy
import json
import random
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from harness import BadInput
from harness.data import labels
from harness.data.coco_map import MeanPrecision
from harness.data.image_folder import ImageFolder

IMAGES = ImageFolder(Path("pictures"), {"day/e\u0301.jpg": (40, 30), "b.jpg": (40, 30)}, [])
GOOD = {
    "images": [{"id": 7, "file_name": "é.jpg", "width": 40, "height": 30}, {"id": 8, "file_name": "gone.jpg"}],
    "categories": [{"id": 5, "name": "Cat"}, {"id": 2, "name": "dog"}],
    "annotations": [{"image_id": 7, "category_id": 5, "bbox": [1, 2, 3, 4]}],
}


def read(tmp_path, content):
    (tmp_path / "labels.json").write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
    return labels.read(tmp_path / "labels.json", IMAGES)


def test_streamed_precision_is_what_pycocotools_gives_at_once():
    draw, streamed, truths, founds = random.Random(0), MeanPrecision([1, 3, 4, 9]), [], []
    for image in range(130):
        boxes = [[draw.uniform(10, 80) for _ in range(4)] for _ in range(draw.randrange(5))]
        truth = [{"bbox": box, "category_id": draw.choice([1, 3, 4]), "iscrowd": draw.random() < 0.1} for box in boxes]
        found = [
            {
                "bbox": [v + draw.gauss(0, 2) for v in one["bbox"]],
                "category_id": one["category_id"],
                "score": draw.random(),
            }
            for one in truth * (150 if image == 7 else draw.randrange(3))  # more than COCO counts
        ]
        streamed.add(truth, found)
        truths += [one | {"image_id": image, "area": one["bbox"][2] * one["bbox"][3]} for one in truth]
        founds += [one | {"image_id": image} for one in found]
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
    assert 0.1 < streamed.values()[0] == pytest.approx(whole.stats[0], abs=1e-12)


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


def annotated(*annotations, **image):
    more = [GOOD["annotations"][0] | one for one in annotations]
    return GOOD | {"images": [GOOD["images"][0] | image], "annotations": more or GOOD["annotations"]}


@pytest.mark.parametrize(
    "content",
    [
        annotated({"image_id": 7.0, "category_id": "5.0"}),
        annotated({}, {"bbox": []}, {"bbox": None}, {"bbox": [0, 0, 0, 0]}),
        annotated({"bbox": [4, 6, -3, -4]}),
        annotated({"bbox": [], "segmentation": [[1, 2, 4, 2, 4, 6]]}),
        annotated(file_name="%C3%A9.jpg"),
        annotated(file_name=" é.jpg "),
        annotated(file_name="/data/local-files/?d=pictures/day/%C3%A9.jpg"),
        annotated(file_name="https://example.org/set/day/%C3%A9.jpg?size=large"),
        annotated(file_name="C:\\set\\day\\é.jpg", width="40.0"),
    ],
)
def test_files_as_tools_save_them_give_the_clean_files_boxes(tmp_path, content):
    assert read(tmp_path, content).truth == {
        "day/e\u0301.jpg": [{"bbox": [1, 2, 3, 4], "category_id": 5, "iscrowd": 0}]
    }


def images_found(tmp_path, folder, pictures, stated):
    content = GOOD | {"images": [{"id": 7 + number, "file_name": name} for number, name in enumerate(stated)]}
    (tmp_path / "labels.json").write_text(json.dumps(content))
    found = labels.read(tmp_path / "labels.json", ImageFolder(Path(folder), dict.fromkeys(pictures, (40, 30)), []))
    return {name: len(boxes) for name, boxes in found.truth.items()}, found.absent


def test_an_image_of_another_folder_is_not_matched(tmp_path):
    stated = ["day/1.jpg", "night/1.jpg"]
    assert images_found(tmp_path, "/set", ["day/1.jpg"], stated) == ({"day/1.jpg": 1}, ["night/1.jpg"])
    assert images_found(tmp_path, "/set/day", ["1.jpg"], stated) == ({"1.jpg": 1}, ["night/1.jpg"])
    for folder, image in (("/set", "train/1.jpg"), ("/set/train2017", "1.jpg"), ("/set/train/images", "1.jpg")):
        with pytest.raises(BadInput, match=rf"it names val/1\.jpg, and the folder has {image}"):
            images_found(tmp_path, folder, [image], ["val/1.jpg"])
    with pytest.raises(BadInput, match=r"may be day/1\.jpg or night/1\.jpg"):
        images_found(tmp_path, "/set", stated, ["1.jpg"])


def categories(names, used=None):
    return labels.Labels(Path("coco.json"), {"a.png": [{"category_id": one} for one in used or names]}, names)


def test_roboflows_parent_class_is_no_class():
    given = categories({0: "cat", 1: "cat", 2: "dog"}, used=[1, 2])
    assert labels.categories_of_classes(given, ["dog", "cat"]) == ({1: 1, 0: 2}, "name")
    assert labels.categories_of_classes(given, None, 2) == ({0: 1, 1: 2}, "order")
    assert labels.categories_of_classes(given, None, 3) == ({0: 0, 1: 1, 2: 2}, "order")


def test_a_model_without_names_may_have_a_background_class():
    assert labels.categories_of_classes(categories({1: "cat", 2: "dog"}), None, 3) == ({1: 1, 2: 2}, "id")


@pytest.mark.parametrize(
    ("given", "names", "said"),
    [
        ({1: "car", 2: "motorbike", 3: "person"}, ["person", "car", "motorcycle"], "'motorbike'.*'motorcycle'"),
        ({0: "person", 1: "bike"}, ["person", "car"], "'bike'"),
        ({1: "Katze", 2: "Hund"}, ["dog", "cat"], "'Katze'.*'Hund'"),
        ({1: "cat", 2: "Cat"}, ["dog", "cat"], "1 and 2 .* both the model's 'cat'"),
        ({1: "cat"}, ["LABEL_0", "LABEL_1", "LABEL_2"], "3 classes without names"),
        (dict(enumerate(sorted(map(str, range(12))))), None, "another order than their ids"),
    ],
)
def test_categories_are_never_matched_against_their_names(given, names, said):
    with pytest.raises(BadInput, match=said):
        labels.categories_of_classes(categories(given), names, len(given))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (json.dumps(GOOD)[:-9], "truncated"),
        ([], "not COCO's JSON"),
        ({"images": []}, "'categories' is missing"),
        (GOOD | {"images": [GOOD["images"][0] | {"width": 30, "height": 40}]}, "the upright image is 40 by 30"),
        (GOOD | {"annotations": [GOOD["annotations"][0] | {"bbox": [1, 2]}]}, "not x, y, width and height"),
        (annotated({"bbox": [0.1, 0.2, 0.3, 0.4]}), "in fractions"),
        (annotated({"bbox": [20, 10, 35, 25]}), "x1, y1, x2 and y2"),
        (annotated({"bbox": [], "segmentation": {"counts": "ab"}}), "a mask and no bbox"),
        (GOOD | {"images": [GOOD["images"][0] | {"file_name": None}]}, "file_name null, which is not a path"),
        (GOOD | {"annotations": []}, "no box for any image"),
    ],
)
def test_bad_labels_are_named(tmp_path, content, said):
    with pytest.raises(BadInput, match=rf"labels\.json: .*{said}"):
        read(tmp_path, content)


PETS, NUMBERS = ["dog", "tabby, tabby cat", "bird"], list(map(str, range(12)))
WORDNET = ["n01440764", "n01443537", "n01484850"]


def classes_of(folders, names):
    given = labels.Labels(Path("pictures"), {f"{name}/a.png": name for name in folders})
    classes, rule = labels.classes_of_folders(given, names, len(folders))
    return [classes[name] for name in folders], rule


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [
        (["2", "0"], PETS, ([2, 0], "number")),
        (["tabby_cat", "01.Bird"], PETS, ([1, 2], "name")),
        (["cardigan", "Cardigan"], ["Cardigan", "cardigan"], ([1, 0], "name")),
        (["10", "2"], NUMBERS, ([10, 2], "name")),
        (["10", "2"], sorted(NUMBERS), ([2, 4], "name")),
        (["2", "1"], ["1", "2", "3"], ([1, 0], "name")),
        (["z", "x", "y"], None, ([2, 0, 1], "alphabetical order")),
        (["z", "x", "y"], ["LABEL_0", "LABEL_1", "LABEL_2"], ([2, 0, 1], "alphabetical order")),
        (["3", "1", "2"], None, ([2, 0, 1], "alphabetical order")),
        ([name.zfill(2) for name in NUMBERS], None, ([*range(12)], "number")),
        (WORDNET, ["tench", "goldfish", "great white shark"], ([0, 1, 2], "the order of their WordNet ids")),
    ],
)
def test_folders_are_matched_to_classes(folders, names, expected):
    assert classes_of(folders, names) == expected


@pytest.mark.parametrize(
    ("folders", "names", "said"),
    [
        (["person", "car", "motorbike"], ["person", "car", "motorcycle"], "'motorbike'.*'motorcycle'"),
        (["x", "y", "z"], PETS, "'x'"),
        (["1", "2", "3"], PETS, "'1'"),
        (["dog", "2"], PETS, "'2'"),
        (["crane"], ["crane", "crane"], "name of several"),
        (["crane"], ["crane, bird", "hoist, crane"], "name of several"),
        (WORDNET, ["goldfish", "great white shark", "tench"], "'n01440764'"),
        (NUMBERS, None, "'10' before '2'"),
        (["train", "val"], None, "splits, not classes"),
    ],
)
def test_folders_are_never_matched_against_names_or_by_a_guess(folders, names, said):
    with pytest.raises(BadInput, match=said):
        classes_of(folders, names)
