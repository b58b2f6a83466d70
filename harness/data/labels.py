"""Read `--labels` and match it to a model's classes: COCO's JSON for a detector, or a folder for each class."""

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
_NUMBERED = re.compile(r"^(n\d{8}|\d+)[\s._-]+")  # as in 001.Albatross


def _plain(name: str) -> str:
    name = normalize("NFC", name).strip()
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_-]+", "", name).casefold()


def _unique(names: Sequence[str], spellings: Callable[[str], Iterable[str]]) -> dict[str, int]:
    """Maps each spelling that belongs to only one class to that class's index."""
    pairs = [(spelling, index) for index, name in enumerate(names) for spelling in set(spellings(name))]
    uses = Counter(spelling for spelling, _ in pairs)
    return {spelling: index for spelling, index in pairs if uses[spelling] == 1}


def match_names(wanted: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """The class index of each `wanted` name that is among the model's `names`.

    A class may have several names, with commas between. A name that two classes share matches neither.
    """
    exact = _unique(names, lambda name: [name])
    plain = _unique(names, lambda name: map(_plain, name.split(","))) | _unique(names, lambda name: [_plain(name)])
    found = {}
    for name in wanted:
        tried = exact.get(name), plain.get(_plain(name)), plain.get(_plain(_NUMBERED.sub("", name)))
        if (index := next((one for one in tried if one is not None), None)) is not None:
            found[name] = index
    return found


def are_only_numbers(names: Sequence[str]) -> bool:
    """Whether each is only its class's number, as `3`, `LABEL_3` or `class 3` is."""
    return all(re.fullmatch(rf"(label|class)?{index}", _plain(name)) for index, name in enumerate(names))


def in_wordnet_order(folders: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the folders are WordNet ids, and the model's names are in ImageNet's order, which is that of the ids."""
    if not all(map(_WORDNET_ID.fullmatch, folders)):
        return False
    from torchvision.models import ResNet50_Weights

    first = [name.partition(",")[0] for name in names]
    steps = list(pairwise(match_names(first, ResNet50_Weights.DEFAULT.meta["categories"]).values()))
    return 10 * sum(before > after for before, after in steps) <= len(steps)  # lists differ in a few names


_GIVE_NAMES = "give the model its `names`, in a Workload or beside its weights"


@dataclass(frozen=True)
class Labels:
    """`truth` has each labelled example's folder or label, or its annotations. `categories` has their names, by id."""

    file: Path
    truth: dict[str, Any]
    categories: dict[int, str] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)  # labelled, but not among the examples
    empty: int = 0  # annotations without a box, or with one of no area
    noun: str = "folder"  # what an error calls one of its classes

    @property
    def boxes(self) -> bool:
        return bool(self.categories)

    @property
    def used(self) -> list[int]:
        """The categories that have boxes."""
        return sorted({box["category_id"] for boxes in self.truth.values() for box in boxes})


def from_folders(path: Path, folder: Path, names: Iterable[str]) -> Labels:
    """`names` are the examples' paths from `folder`."""
    if path.resolve() != folder.resolve():
        raise BadInput(f"--labels {path} is a folder, so its own pictures are used; give it as --images too, or alone")
    truth = {name: name.partition("/")[0] for name in names if "/" in name}
    if not truth:
        raise BadInput(f"--labels {path} has no folder of pictures for each class")
    return Labels(path, truth)


def read(path: Path, images: ImageFolder) -> Labels:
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
    labels: Labels, kind: str, unmatched: Sequence[str], names: Sequence[str], taken: set[int]
) -> BadInput:
    """For folders or categories that are none of the model's `names`. `taken` are the classes that were matched."""
    first, *rest = unmatched
    free = [repr(name) for index, name in enumerate(names) if index not in taken]
    sharing = [name for name in names if _plain(first) in map(_plain, [name, *name.split(",")])]
    cause = "is the name of several" if len(sharing) > 1 else "is none"
    message = f"the {kind} {first!r} in {labels.file} {cause} of the model's {len(names)} classes"
    if rest:
        message += f" (also unmatched: {first_few([repr(name) for name in rest])})"
    if free:
        return BadInput(
            f"{message}; give it the model's name for that class (not yet used: {first_few(free)}), or remove it"
        )
    return BadInput(f"{message}; remove it")


def _folders_without_names(labels: Labels, folders: Sequence[str], count: int) -> tuple[dict[str, int], str]:
    """Training sorts the folders as text, or reads them as numbers. Nothing says which, so the two must agree."""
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
            f"and the model has no names for its classes; number them so, or {_GIVE_NAMES}"
        )
    if all(name.isalpha() and coco.split_of(name) for name in folders):
        raise BadInput(f"the folders in {labels.file} are splits, not classes; give one, such as {folders[-1]}")
    if len(folders) != count:
        raise BadInput(
            f"{labels.file} has {len(folders)} folders, and the model has {count} classes without names; have a folder "
            f"for every class, name each by its class's number, or {_GIVE_NAMES}"
        )
    return {name: index for index, name in enumerate(folders)}, "alphabetical order"


def classes_of_folders(labels: Labels, names: Sequence[str] | None, count: int) -> tuple[dict[str, int], str]:
    """The class of each folder or label, and the rule by which it was found. `count` is for a model without names."""
    folders = sorted(set(labels.truth.values()))
    if not names:
        return _folders_without_names(labels, folders, count)
    named = match_names(folders, names)
    if len(named) == len(folders):
        return named, "name"
    if not named:
        if are_only_numbers(names):
            return _folders_without_names(labels, folders, len(names))
        numbered = all(name.isdecimal() and int(name) < len(names) for name in folders)
        if numbered and not all(name.isdecimal() for name in names):
            return {name: int(name) for name in folders}, "number"
        if len(folders) == len(names) and in_wordnet_order(folders, names):
            return {name: index for index, name in enumerate(folders)}, "the order of their WordNet ids"
    raise _unmatched_error(
        labels, labels.noun, [name for name in folders if name not in named], names, {*named.values()}
    )


def _categories_without_names(labels: Labels, count: int) -> tuple[dict[int, int], str]:
    numbers = sorted(labels.categories)
    if len(numbers) != count and numbers[0] == 0 and 0 not in labels.used:
        del numbers[0]  # Roboflow adds a parent of all the classes
    if len(numbers) == count:
        said = [labels.categories[number] for number in numbers]
        if all(name.isdecimal() for name in said) and said != sorted(said, key=int):
            raise BadInput(
                f"the categories in {labels.file} are named by numbers in another order than their ids, and the model "
                f"has no names to say which it follows; put the ids in the order of the numbers, or {_GIVE_NAMES}"
            )
        return dict(enumerate(numbers)), "order"
    if numbers[0] == 1 and numbers[-1] == count - 1:  # its first class is the background
        return {number: number for number in numbers}, "id"
    raise BadInput(
        f"{labels.file} has {len(numbers)} categories, and the model has {count} classes without names; list a "
        f"category for every class, in the model's order, or {_GIVE_NAMES}"
    )


def categories_of_classes(labels: Labels, names: Sequence[str] | None, count: int = 0) -> tuple[dict[int, int], str]:
    """The category that each of the model's labels stands for, and the rule by which it was found.

    `count` is for a model without names, if it is known.
    """
    if not names:
        return _categories_without_names(labels, count) if count else ({one: one for one in labels.categories}, "id")
    used = {number: labels.categories[number] for number in labels.used}
    named = match_names(used.values(), names)
    if not named and are_only_numbers(names):
        return _categories_without_names(labels, len(names))
    if unmatched := [name for name in used.values() if name not in named]:
        raise _unmatched_error(labels, "category", unmatched, names, {*named.values()})
    found: dict[int, int] = {}
    for number, name in used.items():
        if (other := found.setdefault(named[name], number)) != number:
            raise BadInput(
                f"the categories {other} and {number} in {labels.file} are both the model's {names[named[name]]!r}; "
                "merge them"
            )
    return found, "name"
