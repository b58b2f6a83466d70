"""Read `--labels`, which is COCO's JSON or a folder for each class, and match the labels to a model's classes."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

from harness.core.errors import BadInput, first_few, one_line
from harness.data import coco
from harness.data.image_folder import ImageFolder

_WORDNET_ID = re.compile(r"n\d{8}")
_NUMBERED = re.compile(r"^(n\d{8}|\d+)[\s._-]+")  # a number before a class name, as in 001.Albatross


def _normalised(name: str) -> str:
    """Return the name without differences of case, spaces, `_`, `-` or a number's leading zeros."""
    name = normalize("NFC", name).strip()
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_-]+", "", name).casefold()


def _unambiguous_spellings(names: Sequence[str], spellings: Callable[[str], Iterable[str]]) -> dict[str, int]:
    """Map each spelling that belongs to exactly one class to the index of that class."""
    pairs = [(spelling, index) for index, name in enumerate(names) for spelling in set(spellings(name))]
    uses = Counter(spelling for spelling, _ in pairs)
    return {spelling: index for spelling, index in pairs if uses[spelling] == 1}


def match_names(labels: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """Map each label that matches any of the model's class `names` to the index of that class.

    A class may have several names, separated by commas. A name that two classes share matches neither class.
    """
    exact = _unambiguous_spellings(names, lambda name: [name])
    normalised = _unambiguous_spellings(names, lambda name: map(_normalised, name.split(","))) | _unambiguous_spellings(
        names, lambda name: [_normalised(name)]
    )
    index_by_label = {}
    for name in labels:
        candidates = (
            exact.get(name),
            normalised.get(_normalised(name)),
            normalised.get(_normalised(_NUMBERED.sub("", name))),
        )
        if (index := next((candidate for candidate in candidates if candidate is not None), None)) is not None:
            index_by_label[name] = index
    return index_by_label


def are_only_numbers(names: Sequence[str]) -> bool:
    """Return whether every name is just its class's index, as in `3`, `LABEL_3` or `class 3`."""
    return all(re.fullmatch(rf"(label|class)?{index}", _normalised(name)) for index, name in enumerate(names))


def in_wordnet_order(folders: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether the folders are WordNet ids and the model's names are in ImageNet's order, which sorts by id."""
    if not all(map(_WORDNET_ID.fullmatch, folders)):
        return False
    from torchvision.models import ResNet50_Weights

    first_names = [name.partition(",")[0] for name in names]
    index_pairs = list(pairwise(match_names(first_names, ResNet50_Weights.DEFAULT.meta["categories"]).values()))
    # Published lists of ImageNet's classes differ in a few names, so a tenth of the pairs may be out of order.
    return 10 * sum(before > after for before, after in index_pairs) <= len(index_pairs)


_GIVE_NAMES = "give the model its `names`, in a Workload or beside its weights"


@dataclass(frozen=True)
class Labels:
    """The ground truth of a data set.

    `truth` maps each labelled example's name to its class folder, its label, or its list of boxes.
    """

    file: Path
    truth: dict[str, Any]
    categories: dict[int, str] = field(default_factory=dict)  # the names of COCO categories, by id
    absent: list[str] = field(default_factory=list)  # the labelled items that are not among the examples
    empty: int = 0  # the number of annotations whose box is missing or has no area
    noun: str = "folder"  # the word for a class in error messages: "folder" or "label"

    @property
    def boxes(self) -> bool:
        """Whether the labels are boxes for a detector."""
        return bool(self.categories)

    @property
    def used(self) -> list[int]:
        """The ids of the categories that have boxes."""
        return sorted({box["category_id"] for boxes in self.truth.values() for box in boxes})


def from_folders(path: Path, folder: Path, names: Iterable[str]) -> Labels:
    """Label each example with the top folder that it lies in. `names` are the examples' paths, relative to `folder`."""
    if path.resolve() != folder.resolve():
        raise BadInput(f"--labels {path} is a folder, so its own images are used; give it as --images too, or alone")
    truth = {name: name.partition("/")[0] for name in names if "/" in name}
    if not truth:
        raise BadInput(f"--labels {path} has no folder of images for each class")
    return Labels(path, truth)


def read(path: Path, images: ImageFolder) -> Labels:
    """Read the labels of these images from a folder for each class, or from COCO's JSON."""
    if path.is_dir():
        return from_folders(path, images.folder, images.sizes)
    try:
        return Labels(path, *coco.read(path, images))
    except BadInput as error:
        cause = str(error)
    except OSError as error:
        cause = str(error.strerror)
    except KeyError as error:
        cause = f"it is not COCO's JSON, since {error} is missing"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it is truncated, or not COCO's JSON ({one_line(error)})"
    raise BadInput(f"cannot use --labels {path}: {cause}")


def _unmatched_error(
    labels: Labels, noun: str, unmatched: Sequence[str], names: Sequence[str], taken: set[int]
) -> BadInput:
    """Return the error for labels that match none of the model's `names`.

    `noun` is what the message calls a label, and `taken` holds the indices of the classes that did match.
    """
    first, *rest = unmatched
    unused = [repr(name) for index, name in enumerate(names) if index not in taken]
    sharing = [name for name in names if _normalised(first) in map(_normalised, [name, *name.split(",")])]
    cause = "is the name of several" if len(sharing) > 1 else "is none"
    message = f"the {noun} {first!r} in {labels.file} {cause} of the model's {len(names)} classes"
    if rest:
        message += f" (also unmatched: {first_few([repr(name) for name in rest])})"
    if unused:
        return BadInput(
            f"{message}; give it the model's name for that class (not yet used: {first_few(unused)}), or remove it"
        )
    return BadInput(f"{message}; remove it")


def _folders_without_names(labels: Labels, folders: Sequence[str], count: int) -> tuple[dict[str, int], str]:
    """Do the work of `classes_of_folders` for a model that has no class names.

    Training code either sorts numbered folders as text or reads them as numbers. We cannot tell which it did, so
    numbered folders are refused unless both orders agree.
    """
    if all(name.isdecimal() for name in folders):
        if labels.noun == "folder" and list(folders) != sorted(folders, key=int):
            raise BadInput(
                f"the folders in {labels.file} are numbers, which ImageFolder sorts as text ('10' before '2'), and the "
                f"model has no names to say how it counts; {_GIVE_NAMES}, or name each folder by its class's number, "
                "padded with zeros"
            )
        if max(map(int, folders)) < count:
            return {name: int(name) for name in folders}, "number"
    if labels.noun != "folder":
        raise BadInput(
            f"the labels in {labels.file}, such as {max(folders, key=len)!r}, are not numbers from 0 to {count - 1}, "
            f"and the model has no names for its classes; use such numbers, or {_GIVE_NAMES}"
        )
    if all(name.isalpha() and coco.split_of(name) for name in folders):
        raise BadInput(
            f"the folders in {labels.file} are splits, not classes; give a single split, such as {folders[-1]}"
        )
    if len(folders) != count:
        raise BadInput(
            f"{labels.file} has {len(folders)} folders, and the model has {count} classes without names; have a folder "
            f"for every class, name each by its class's number, or {_GIVE_NAMES}"
        )
    return {name: index for index, name in enumerate(folders)}, "alphabetical order"


def classes_of_folders(labels: Labels, names: Sequence[str] | None, count: int) -> tuple[dict[str, int], str]:
    """Return the class index of each folder or label, and the name of the rule that matched them.

    `count` is the number of classes, which is needed only for a model without `names`.
    """
    folders = sorted(set(labels.truth.values()))
    if not names:
        return _folders_without_names(labels, folders, count)
    class_by_name = match_names(folders, names)
    if len(class_by_name) == len(folders):
        return class_by_name, "name"
    if not class_by_name:
        if are_only_numbers(names):
            return _folders_without_names(labels, folders, len(names))
        numbered = all(name.isdecimal() and int(name) < len(names) for name in folders)
        if numbered and not all(name.isdecimal() for name in names):
            return {name: int(name) for name in folders}, "number"
        if len(folders) == len(names) and in_wordnet_order(folders, names):
            return {name: index for index, name in enumerate(folders)}, "the order of their WordNet ids"
    raise _unmatched_error(
        labels, labels.noun, [name for name in folders if name not in class_by_name], names, {*class_by_name.values()}
    )


def _categories_without_names(labels: Labels, count: int) -> tuple[dict[int, int], str]:
    """Do the work of `categories_of_classes` for a model that has `count` classes and no class names."""
    ids = sorted(labels.categories)
    if len(ids) != count and ids[0] == 0 and 0 not in labels.used:
        del ids[0]  # Roboflow adds a parent category of all the classes.
    if len(ids) == count:
        category_names = [labels.categories[number] for number in ids]
        if all(name.isdecimal() for name in category_names) and category_names != sorted(category_names, key=int):
            raise BadInput(
                f"the categories in {labels.file} are named by numbers in another order than their ids, and the model "
                f"has no names to say which it follows; put the ids in the order of the numbers, or {_GIVE_NAMES}"
            )
        return dict(enumerate(ids)), "order"
    if ids[0] == 1 and ids[-1] == count - 1:  # The model's class 0 is the background.
        return {number: number for number in ids}, "id"
    raise BadInput(
        f"{labels.file} has {len(ids)} categories, and the model has {count} classes without names; list a "
        f"category for every class, in the model's order, or {_GIVE_NAMES}"
    )


def categories_of_classes(labels: Labels, names: Sequence[str] | None, count: int = 0) -> tuple[dict[int, int], str]:
    """Return the COCO category id for each of the model's class indices, and the name of the rule that matched them.

    `count` is the number of classes of a model without `names`, or 0 if that number is unknown.
    """
    if not names:
        return (
            _categories_without_names(labels, count)
            if count
            else ({number: number for number in labels.categories}, "id")
        )
    used = {number: labels.categories[number] for number in labels.used}
    class_by_name = match_names(used.values(), names)
    if not class_by_name and are_only_numbers(names):
        return _categories_without_names(labels, len(names))
    if unmatched := [name for name in used.values() if name not in class_by_name]:
        raise _unmatched_error(labels, "category", unmatched, names, {*class_by_name.values()})
    category_by_class: dict[int, int] = {}
    for number, name in used.items():
        if (earlier := category_by_class.setdefault(class_by_name[name], number)) != number:
            raise BadInput(
                f"the categories {earlier} and {number} in {labels.file} are both the model's "
                f"{names[class_by_name[name]]!r}; merge them"
            )
    return category_by_class, "name"
