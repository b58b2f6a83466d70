"""Split the user's examples into those that calibrate int8 and those that it is judged on."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

MAX_CALIBRATING = 64  # the most different examples that calibrate int8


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


def for_int8(hashes: Mapping[str, str], truth: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the names of the examples that calibrate, and of those that are held out.

    `hashes` has the hash of each example's content, and `truth` has the labels, both by the example's name. The
    contents are sorted by label and then by hash, and those that calibrate are evenly spaced in that order. So each
    class is on both sides in proportion, copies stay together, and the examples' names and order do not matter.
    """
    labels = _classes(hashes, truth)
    contents = sorted({*hashes.values()}, key=lambda content: (content in labels, labels.get(content), content))
    count = max(min(len(contents) // 2, MAX_CALIBRATING), 1)
    # The only example of a class is held out, unless so many are alone that too few would be left to calibrate.
    sizes = Counter(label for label in labels.values() if not isinstance(label, float))
    shared = [content for content in contents if sizes[labels.get(content)] != 1]
    if len(shared) >= max(count, 2):
        contents, count = shared, min(count, len(shared) // 2)
    calibrating = {contents[(2 * number + 1) * len(contents) // (2 * count)] for number in range(count)}
    return (
        [name for name, content in hashes.items() if content in calibrating],
        [name for name, content in hashes.items() if content not in calibrating],
    )


def examples_to_hold_out(count: int) -> int:
    """Return how many different examples must be given for this many to be held out."""
    return count + min(count, MAX_CALIBRATING)
