"""Read COCO's JSON as annotation tools write it, and match its entries to the images in a folder."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from harness.core.errors import BadInput
from harness.data import path_matching
from harness.data.image_folder import ImageFolder
from harness.data.path_matching import Match, Parts, PathIndex

Box = dict[str, Any]

_SPLIT = re.compile(r"(train|val|test)(?:id|idation|ing)?[-_]?\d*", re.IGNORECASE)
_BOX_FORMAT = "COCO has x, y, width and height in pixels"


class Annotations(NamedTuple):
    """The fields of `labels.Labels` that come from the file."""

    truth: dict[str, list[Box]]
    categories: dict[int, str]
    absent: list[str]
    empty: int


def _without_polygons(item: dict[str, Any]) -> dict[str, Any]:
    """Drop an annotation's polygons, which take up most of a COCO file. A missing box is computed from them first."""
    polygons = item.pop("segmentation", None)
    if polygons and not any(item.get("bbox") or ()):
        if not isinstance(polygons, list):
            raise BadInput(f"an annotation of the image {item.get('image_id')} has a mask and no bbox; add its bbox")
        points = [value for polygon in polygons for value in polygon]
        if points:
            left, top = min(points[::2]), min(points[1::2])
            item["bbox"] = [left, top, max(points[::2]) - left, max(points[1::2]) - top]
    return item


def _id(value: Any) -> str:
    """Return an id as text. 1.0 becomes "1", since tools write ids as floats when their table has missing values."""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", str(value))


def _categories(entries: Sequence[dict[str, Any]]) -> dict[int, str]:
    """Return the name of each category by its id."""
    categories: dict[int, str] = {}
    for entry in entries:
        name = str(entry["name"])
        number = _id(entry["id"])
        if not number.removeprefix("-").isdecimal():
            raise BadInput(f"the category {name!r} has the id {entry['id']!r}, which is not a whole number")
        if categories.setdefault(int(number), name) != name:
            raise BadInput(f"the categories {categories[int(number)]!r} and {name!r} have the same id")
    return categories


def _bbox(values: Any) -> list[float] | None:
    """Return the box with a positive width and height, or None if it has no area.

    An annotation tool may write a negative side for a box that was dragged up or to the left.
    """
    if not values:
        return None
    box = [float(value) for value in values] if isinstance(values, list) and None not in values else []
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise BadInput(f"the bbox {values} is not x, y, width and height")
    x, y, width, height = box
    return [min(x, x + width), min(y, y + height), abs(width), abs(height)] if width and height else None


def _boxes(content: dict[str, Any], categories: dict[int, str]) -> tuple[dict[str, list[Box]], int]:
    """Return the boxes by image id, and the number of annotations that have no box."""
    boxes: dict[str, list[Box]] = {_id(image["id"]): [] for image in content["images"]}
    if len(boxes) < len(content["images"]):
        raise BadInput("two of its images have the same id")
    category_ids = {str(number): number for number in categories}
    for annotation in content["annotations"]:
        if (image := _id(annotation["image_id"])) not in boxes:
            raise BadInput(f"an annotation has the image {image}, which is not among its images")
        if bbox := _bbox(annotation.get("bbox")):
            if (category := _id(annotation["category_id"])) not in category_ids:
                raise BadInput(f"an annotation has the category {category}, which is not among its categories")
            crowd = int(annotation.get("iscrowd") or 0)
            boxes[image].append({"bbox": bbox, "category_id": category_ids[category], "iscrowd": crowd})
    return boxes, len(content["annotations"]) - sum(map(len, boxes.values()))


def _file_name(image: dict[str, Any]) -> str:
    name = image["file_name"]
    if not isinstance(name, str):
        raise BadInput(f"the image {image['id']} has the file_name {json.dumps(name)}, which is not a path")
    return name


def _possible_paths(file_name: str) -> list[Parts]:
    """Return what a `file_name` means as a path and as a URL. Label Studio puts the path in the URL's query."""
    url = urlsplit(file_name)
    paths = [file_name, unquote(file_name.strip()), *parse_qs(url.query).get("d", ()), unquote(url.path)]
    return [path_matching.split(path) for path in paths]


def split_of(folder: str) -> str | None:
    """Return "train", "val" or "test" if the folder is named after that split, as `val2017` is.

    Otherwise return None.
    """
    match = _SPLIT.fullmatch(folder)
    return match[1].lower() if match else None


def _splits(folders: Parts) -> set[str]:
    return {split for split in map(split_of, folders) if split}


def _find_image(file_name: str, index: PathIndex) -> Match | None:
    match = next(filter(None, map(index.find, _possible_paths(file_name))), None)
    if match and len(match.names) > 1:
        first, second = match.names[:2]
        raise BadInput(f"its {file_name} may be {first} or {second}; give --images just the intended folder")
    return match


def _match_images(file_names: Sequence[str], images: ImageFolder) -> list[str | None]:
    """Return the name of the image in the folder for each `file_name`, or None where the folder lacks the image.

    Extra leading folders may come from another machine, so they are ignored. The exceptions are folders that name
    another split (`val` against `train`) or a sibling of the image folder.
    """
    index = PathIndex((path_matching.split(name), name) for name in images.sizes)
    matches = [_find_image(file_name, index) for file_name in file_names]
    folder = path_matching.split(str(images.folder.resolve()))
    folder_splits = _splits(folder[-2:])
    folder_is_named = any(match and match.extra_folders[-1:] == folder[-1:] for match in matches)

    def is_elsewhere(extra_folders: Parts) -> bool:
        splits = _splits(extra_folders[-2:])
        is_sibling = folder_is_named and extra_folders[-1:] not in ((), folder[-1:])
        return is_sibling or bool(splits and folder_splits and splits.isdisjoint(folder_splits))

    return [match.names[0] if match and not is_elsewhere(match.extra_folders) else None for match in matches]


def _require_pixels(truth: dict[str, list[Box]], images: ImageFolder) -> None:
    """Raise `BadInput` if the boxes are in fractions of the image, or are given by two corners."""
    boxes = [(name, box["bbox"], images.sizes[name]) for name, image_boxes in truth.items() for box in image_boxes]
    for name, box, _ in boxes:
        if max(map(abs, box)) <= 1.01:
            raise BadInput(f"the bbox {box} of {name} is in fractions of the image; {_BOX_FORMAT}")
    outside = [
        (name, box) for name, box, size in boxes if max(box[0] + box[2] - size[0], box[1] + box[3] - size[1]) > 2
    ]
    fit_as_corners = all(box[0] < box[2] <= size[0] + 1 and box[1] < box[3] <= size[1] + 1 for _, box, size in boxes)
    if fit_as_corners and outside:
        name, box = outside[0]
        raise BadInput(f"its boxes fit their images only as x1, y1, x2 and y2, as {box} of {name} does; {_BOX_FORMAT}")


def read(path: Path, images: ImageFolder) -> Annotations:
    """Read the annotations of the images in the folder.

    Raise `BadInput` if they are inconsistent. For malformed JSON, `labels.read` turns the error into a message.
    """
    content = json.loads(path.read_bytes(), object_hook=_without_polygons)
    categories = _categories(content["categories"])
    boxes, empty = _boxes(content, categories)
    file_names = [_file_name(image) for image in content["images"]]
    truth = {}
    absent = []
    for image, name in zip(content["images"], _match_images(file_names, images), strict=True):
        if name is None:
            absent.append(image["file_name"])
            continue
        if name in truth:
            raise BadInput(f"two of its images both refer to {name} in {images.folder}")
        width, height = images.sizes[name]
        stated_size = int(float(image.get("width") or width)), int(float(image.get("height") or height))
        if stated_size != (width, height):
            raise BadInput(
                f"it gives the size of {name} as {stated_size[0]} by {stated_size[1]}, "
                f"but the upright image is {width} by {height}"
            )
        truth[name] = boxes[_id(image["id"])]
    if absent and not truth:
        raise BadInput(
            f"none of its images is in {images.folder}: it names {absent[0]}, and the folder has "
            f"{next(iter(images.sizes))}; give --images the folder of its images"
        )
    if all(box["iscrowd"] for image_boxes in truth.values() for box in image_boxes):
        raise BadInput(f"it has no box for any image in {images.folder}")
    _require_pixels(truth, images)
    return Annotations(truth, categories, absent, empty)
