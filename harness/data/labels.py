"""The right answers for an album: COCO's JSON for a detector, or a folder per class for a classifier."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from harness.core.errors import BadInput, one_line
from harness.data.albums import Album


@dataclass(frozen=True)
class Labels:
    """`truth` has each labelled picture's folder, or its annotations. `categories` has their names, by id."""

    file: Path
    truth: dict[str, Any]
    categories: dict[int, str] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)  # labelled, but not in the album

    @property
    def boxes(self) -> bool:
        return bool(self.categories)


def _folders(path: Path, album: Album) -> Labels:
    if path.resolve() != album.folder.resolve():
        raise BadInput(f"--labels {path} is a folder, so its own pictures are used; give it as --images too, or alone")
    truth = {name: name.partition("/")[0] for name in album.sizes if "/" in name}
    if not truth:
        raise BadInput(f"--labels {path} has no folder of pictures for each class")
    return Labels(path, truth)


def _annotation(given: dict[str, Any], categories: dict[int, str]) -> dict[str, Any]:
    box = [float(value) for value in given["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise BadInput(f"the bbox {given['bbox']} is not x, y, width and height")
    if (category := int(given["category_id"])) not in categories:
        raise BadInput(f"an annotation has the category {category}, which is not among its categories")
    return {"bbox": box, "category_id": category, "iscrowd": int(given.get("iscrowd") or 0)}


def _coco(path: Path, album: Album) -> Labels:
    # Polygons are most of such a file, and are dropped as it is parsed.
    content = json.loads(path.read_bytes(), object_hook=lambda item: (item.pop("segmentation", None), item)[1])
    categories = {int(one["id"]): str(one["name"]) for one in content["categories"]}
    by_path = {normalize("NFC", name): name for name in album.sizes}  # macOS spells accents another way
    uses = Counter(PurePosixPath(key).name for key in by_path)
    by_name = {PurePosixPath(key).name: name for key, name in by_path.items() if uses[PurePosixPath(key).name] == 1}
    boxes: dict[str, list[Any]] = {str(image["id"]): [] for image in content["images"]}
    if len(boxes) < len(content["images"]):
        raise BadInput("two of its images have the same id")
    for given in content["annotations"]:
        if str(given["image_id"]) not in boxes:
            raise BadInput(f"an annotation has the image {given['image_id']}, which is not among its images")
        boxes[str(given["image_id"])].append(_annotation(given, categories))
    truth, absent = {}, []
    for image in content["images"]:
        stated = normalize("NFC", image["file_name"]).replace("\\", "/")
        name = by_path.get(stated) or by_name.get(PurePosixPath(stated).name)
        if name in truth:
            raise BadInput(f"two of its images are both {name} in {album.folder}")
        if name:
            width, height = album.sizes[name]
            said = int(image.get("width") or width), int(image.get("height") or height)
            if said != (width, height):
                raise BadInput(f"it has {name} as {said[0]} by {said[1]}, but upright that is {width} by {height}")
            truth[name] = boxes[str(image["id"])]
        else:
            absent.append(stated)
    if not any(not box["iscrowd"] for found in truth.values() for box in found):
        raise BadInput(f"it has no box for any picture in {album.folder}")
    return Labels(path, truth, categories, absent)


def read(path: Path, album: Album) -> Labels:
    if path.is_dir():
        return _folders(path, album)
    try:
        return _coco(path, album)
    except BadInput as error:
        cause = str(error)
    except OSError as error:
        cause = str(error.strerror)
    except KeyError as error:
        cause = f"it is not COCO's JSON, since {error} is missing"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it is truncated, or not COCO's JSON ({one_line(error)})"
    raise BadInput(f"cannot use --labels {path}: {cause}")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalize("NFC", name)).strip().casefold()


def _by_name(wanted: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """A class may have several names, with commas between. A name that two classes share tells nothing."""
    aliases = [(alias, index) for index, name in enumerate(names) for alias in {*map(_plain, [name, *name.split(",")])}]
    uses = Counter(alias for alias, _ in aliases)
    known = {alias: index for alias, index in aliases if uses[alias] == 1}
    return {name: known[_plain(name)] for name in wanted if _plain(name) in known}


def classes_of_folders(labels: Labels, names: Sequence[str]) -> tuple[dict[str, int], str]:
    """Each folder's class, and the rule by which it was found."""
    folders = sorted(set(labels.truth.values()))
    numbered = {name: int(name) for name in folders if name.isdecimal() and int(name) < len(names)}
    if len(numbered) == len(folders):
        return numbered, "number"
    if len(named := numbered | _by_name(folders, names)) == len(folders):
        return named, "name"
    if len(folders) == len(names):
        return {name: index for index, name in enumerate(folders)}, "alphabetical order"
    stranger = next(name for name in folders if name not in named)
    raise BadInput(
        f"the folder {stranger!r} in {labels.file} is none of the model's {len(names)} classes; name each folder by "
        "its class's number or name, or have one for every class"
    )


def categories_of_classes(labels: Labels, names: Sequence[str] | None) -> tuple[dict[int, int], str]:
    """The category that each of the model's labels stands for, and the rule by which it was found."""
    categories, same = labels.categories, {number: number for number in labels.categories}
    if names is None:
        return same, "id"
    used = {box["category_id"] for boxes in labels.truth.values() for box in boxes}
    named = _by_name(list(categories.values()), names)
    if all(categories[number] in named for number in used):
        return {named[categories[number]]: number for number in used}, "name"
    if named and all(named.get(name, number) == number for number, name in categories.items()):
        return same, "id"
    for numbers in (categories, used):  # some tools add a category for the whole set, with no boxes
        if len(numbers) == len(names):
            return dict(enumerate(sorted(numbers))), "order"
    stranger = next(categories[number] for number in sorted(used) if categories[number] not in named)
    raise BadInput(
        f"the category {stranger!r} in {labels.file} is none of the model's {len(names)} classes; name the categories "
        "as the model does, or list one for every class, in its order"
    )
