"""Decide whether two failures are the same, such as the failures of a subgraph and its model, or of two recipes."""

import re

from harness.causes import known, reading
from harness.core.errors import Failure

_NUMBER_LISTS = re.compile(r"[\[({][\d\s,x?-]*[\])}]")
# Matches the words that vary with the subgraph: module paths, node names, sizes and addresses, but not operator names.
_CHANGEABLE = re.compile(r"(?!\W*(?:aten|prims?|onnx)\b).*(?:\d|\w\.\w|/|node_)")


def _words(message: str) -> list[str]:
    """Split a message into words. A list of numbers, such as a shape, counts as a single word."""
    return _NUMBER_LISTS.sub("0", message).split()


def same(first: Failure, second: Failure) -> bool:
    """Return whether the failures have the same symptom and cause.

    Failures of unknown cause are the same if their messages differ only in words that vary with the subgraph.
    """
    first_finding, second_finding = reading.cause_of_failure(first), reading.cause_of_failure(second)
    if first.symptom != second.symptom or first_finding.cause != second_finding.cause:
        return False
    if first_finding.cause != known.UNKNOWN:
        return reading.identity_of(first_finding) == reading.identity_of(second_finding)
    words = _words(first_finding.message), _words(second_finding.message)
    return len(words[0]) == len(words[1]) and all(
        pair[0] == pair[1] or (position > 0 and any(map(_CHANGEABLE.match, pair)))
        for position, pair in enumerate(zip(*words, strict=True))
    )


def stable_substring(failure: Failure) -> str:
    """Return a substring of the failure's message that will appear again when the failure is reproduced."""
    finding = reading.cause_of_failure(failure)
    if finding.cause != known.UNKNOWN:
        return next(
            pattern.needle for pattern in known.causes()[finding.cause].patterns if pattern.needle in failure.trace
        )
    marked = re.sub(r"\S+", lambda word: "\n" if _CHANGEABLE.match(word[0]) else word[0], finding.message)
    return max(marked.split("\n"), key=len).strip() or finding.message
