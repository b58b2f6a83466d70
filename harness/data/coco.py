"""Read COCO's JSON as annotation tools write it, and match its images to the pictures in a folder."""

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
_FORM = "COCO has x, y, width and height in pixels"


class Annotations(NamedTuple):
    """The fields of `labels.Labels` that come from the file."""

    truth: dict[str, list[Box]]
    categories: dict[int, str]
    absent: list[str]
    empty: int


def _without_outline(item: dict[str, Any]) -> dict[str, Any]:
    """Drop an annotation's polygons, which are most of such a file. If it has no box, they give one."""
    outline = item.pop("segmentation", None)
    if outline and not any(item.get("bbox") or ()):
        if not isinstance(outline, list):
            raise BadInput(f"an annotation of the image {item.get('image_id')} has a mask and no bbox; add its bbox")
        points = [value for polygon in outline for value in polygon]
        if points:
            left, top = min(points[::2]), min(points[1::2])
            item["bbox"] = [left, top, max(points[::2]) - left, max(points[1::2]) - top]
    return item


def _id(value: Any) -> str:
    """An id as text. Tools that keep ids in a table with gaps write 1 as 1.0."""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", str(value))


def _categories(given: Sequence[dict[str, Any]]) -> dict[int, str]:
    categories: dict[int, str] = {}
    for one in given:
        name, number = str(one["name"]), _id(one["id"])
        if not number.removeprefix("-").isdecimal():
            raise BadInput(f"the category {name!r} has the id {one['id']!r}, which is no whole number")
        if categories.setdefault(int(number), name) != name:
            raise BadInput(f"the categories {categories[int(number)]!r} and {name!r} have the same id")
    return categories


def _bbox(given: Any) -> list[float] | None:
    """The box with positive sides, or None if it has no area. One dragged up or to the left has a negative side."""
    if not given:
        return None
    box = [float(value) for value in given] if isinstance(given, list) and None not in given else []
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise BadInput(f"the bbox {given} is not x, y, width and height")
    x, y, width, height = box
    return [min(x, x + width), min(y, y + height), abs(width), abs(height)] if width and height else None


def _boxes(content: dict[str, Any], categories: dict[int, str]) -> tuple[dict[str, list[Box]], int]:
    """The boxes by image id, and the number of annotations without a box."""
    boxes: dict[str, list[Box]] = {_id(image["id"]): [] for image in content["images"]}
    if len(boxes) < len(content["images"]):
        raise BadInput("two of its images have the same id")
    numbers = {str(number): number for number in categories}
    for given in content["annotations"]:
        if (image := _id(given["image_id"])) not in boxes:
            raise BadInput(f"an annotation has the image {image}, which is not among its images")
        if bbox := _bbox(given.get("bbox")):
            if (category := _id(given["category_id"])) not in numbers:
                raise BadInput(f"an annotation has the category {category}, which is not among its categories")
            crowd = int(given.get("iscrowd") or 0)
            boxes[image].append({"bbox": bbox, "category_id": numbers[category], "iscrowd": crowd})
    return boxes, len(content["annotations"]) - sum(map(len, boxes.values()))


def _file_name(image: dict[str, Any]) -> str:
    name = image["file_name"]
    if not isinstance(name, str):
        raise BadInput(f"the image {image['id']} has the file_name {json.dumps(name)}, which is no path")
    return name


def _possible_paths(file_name: str) -> list[Parts]:
    """Return what a `file_name` means as a path and as a URL. Label Studio puts the path in the URL's query."""
    url = urlsplit(file_name)
    paths = [file_name, unquote(file_name.strip()), *parse_qs(url.query).get("d", ()), unquote(url.path)]
    return [path_matching.split(path) for path in paths]


def split_of(folder: str) -> str | None:
    """`train`, `val` or `test`, if the folder is named for such a part of a data set, as `val2017` is."""
    found = _SPLIT.fullmatch(folder)
    return found[1].lower() if found else None


def _splits(folders: Parts) -> set[str]:
    return {split for split in map(split_of, folders) if split}


def _find_image(file_name: str, index: PathIndex) -> Match | None:
    match = next(filter(None, map(index.find, _possible_paths(file_name))), None)
    if match and len(match.names) > 1:
        first, second = match.names[:2]
        raise BadInput(f"its {file_name} may be {first} or {second}; give --images the one folder it means")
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
    """Refuse boxes that are in fractions of the picture, or given by two corners."""
    boxes = [(name, box["bbox"], images.sizes[name]) for name, found in truth.items() for box in found]
    for name, box, _ in boxes:
        if max(map(abs, box)) <= 1.01:
            raise BadInput(f"the bbox {box} of {name} is in fractions of the picture; {_FORM}")
    outside = [
        (name, box) for name, box, size in boxes if max(box[0] + box[2] - size[0], box[1] + box[3] - size[1]) > 2
    ]
    corners = all(box[0] < box[2] <= size[0] + 1 and box[1] < box[3] <= size[1] + 1 for _, box, size in boxes)
    if corners and outside:
        name, box = outside[0]
        raise BadInput(f"its boxes fit their pictures only as x1, y1, x2 and y2, as {box} of {name} does; {_FORM}")


def read(path: Path, images: ImageFolder) -> Annotations:
    content = json.loads(path.read_bytes(), object_hook=_without_outline)
    categories = _categories(content["categories"])
    boxes, empty = _boxes(content, categories)
    stated = [_file_name(image) for image in content["images"]]
    truth, absent = {}, []
    for image, name in zip(content["images"], _match_images(stated, images), strict=True):
        if name is None:
            absent.append(image["file_name"])
            continue
        if name in truth:
            raise BadInput(f"two of its images are both {name} in {images.folder}")
        width, height = images.sizes[name]
        said = int(float(image.get("width") or width)), int(float(image.get("height") or height))
        if said != (width, height):
            raise BadInput(f"it has {name} as {said[0]} by {said[1]}, but upright that is {width} by {height}")
        truth[name] = boxes[_id(image["id"])]
    if absent and not truth:
        raise BadInput(
            f"none of its images is in {images.folder}: it names {absent[0]}, and the folder has "
            f"{next(iter(images.sizes))}; give --images the folder of its pictures"
        )
    if all(box["iscrowd"] for found in truth.values() for box in found):
        raise BadInput(f"it has no box for any picture in {images.folder}")
    _require_pixels(truth, images)
    return Annotations(truth, categories, absent, empty)
