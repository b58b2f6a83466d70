"""Split the user's examples into those that calibrate int8 and those that it is judged on."""

from collections.abc import Mapping
from typing import Any


def for_int8(hashes: Mapping[str, str], truth: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the names of the examples that calibrate, and of those that are held out.

    `hashes` has the hash of each example's content, and `truth` has the labels, both by the example's name.
    """
    distinct = list(dict.fromkeys(hashes.values()))
    calibrating = set(distinct[1::2] or distinct)
    return (
        [name for name, content in hashes.items() if content in calibrating],
        [name for name, content in hashes.items() if content not in calibrating],
    )
