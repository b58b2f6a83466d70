"""Split the user's examples into those that calibrate int8, those that `tune` searches on, and those that judge."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

MAX_CALIBRATING = 64  # the most different examples that calibrate int8
_MAX_SEARCHED = 256  # the most different examples that `tune` searches on


def _classes(hashes: Mapping[str, str], truth: Mapping[str, Any]) -> dict[str, Any]:
    """Return the label of each labelled content. An image with boxes gets the rarest of their categories."""
    categories = {
        name: {box["category_id"] for box in boxes} for name, boxes in truth.items() if isinstance(boxes, list)
    }
    images = Counter(category for of_image in categories.values() for category in of_image)
    labels = dict(truth) | {
        name: min(of_image, key=lambda category: (images[category], category), default=None)
        for name, of_image in categories.items()
    }
    return dict(sorted((content, labels[name]) for name, content in hashes.items() if labels.get(name) is not None))


def _split(hashes: Mapping[str, str], truth: Mapping[str, Any], parts: int, most: int) -> tuple[list[str], list[str]]:
    """Return the names of one in `parts` of the examples, up to `most` different ones, and the names of the rest.

    `hashes` has the hash of each example's content, and `truth` has the labels, both by the example's name. The
    contents are sorted by label and then by hash, and those that are taken are evenly spaced in that order. So each
    class is on both sides in proportion, copies stay together, and the examples' names and order do not matter.
    """
    if not hashes:
        return [], []
    labels = _classes(hashes, truth)
    contents = sorted({*hashes.values()}, key=lambda content: (content in labels, labels.get(content), content))
    count = max(min(len(contents) // parts, most), 1)
    # The only example of a class is not taken, unless so many are alone that too few would be left to take.
    sizes = Counter(label for label in labels.values() if not isinstance(label, float))
    shared = [content for content in contents if sizes[labels.get(content)] != 1]
    if len(shared) >= max(count, 2):
        contents, count = shared, min(count, len(shared) // 2)
    taken = {contents[(2 * number + 1) * len(contents) // (2 * count)] for number in range(count)}
    return (
        [name for name, content in hashes.items() if content in taken],
        [name for name, content in hashes.items() if content not in taken],
    )


def for_int8(hashes: Mapping[str, str], truth: Mapping[str, Any], size: float = 1) -> tuple[list[str], list[str]]:
    """Return the names of the examples that calibrate, and of those that are held out.

    If different examples share a hash so that they stay together, `size` is their usual number.
    """
    return _split(hashes, truth, 2, math.ceil(MAX_CALIBRATING / size))


def for_search(
    hashes: Mapping[str, str], truth: Mapping[str, Any], held_out: Sequence[str], size: float = 1
) -> list[str]:
    """Return the names of the held-out examples that `tune` searches on. The others give its verdict."""
    return _split({name: hashes[name] for name in held_out}, truth, 3, math.ceil(_MAX_SEARCHED / size))[0]


def examples_to_judge(count: int, is_tuned: bool = False) -> int:
    """Return how many different examples must be given for this many to be judged."""
    held_out = count + min(count // 2, _MAX_SEARCHED) if is_tuned else count
    return held_out + min(held_out, MAX_CALIBRATING)
