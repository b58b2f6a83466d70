"""Whether two failures are the same: those of a subgraph and of its model, or those of two recipes."""

import re

from harness.causes import known, reading
from harness.core.errors import Failure

_LISTS = re.compile(r"[\[({][\d\s,x?-]*[\])}]")
# Paths of modules, names of nodes, sizes and addresses change with the subgraph. An operator's name does not.
_CHANGEABLE = re.compile(r"(?!\W*(?:aten|prims?|onnx)\b).*(?:\d|\w\.\w|/|node_)")


def _words(message: str) -> list[str]:
    return _LISTS.sub("0", message).split()


def same(first: Failure, second: Failure) -> bool:
    one, other = reading.cause_of(first.trace), reading.cause_of(second.trace)
    if first.symptom != second.symptom or one.cause != other.cause:
        return False
    if one.cause != known.UNKNOWN:
        return reading.identity_of(one) == reading.identity_of(other)
    words = _words(one.message), _words(other.message)
    return len(words[0]) == len(words[1]) and all(
        pair[0] == pair[1] or (place > 0 and any(map(_CHANGEABLE.match, pair)))
        for place, pair in enumerate(zip(*words, strict=True))
    )


def telltale(failure: Failure) -> str:
    """A piece of its message that another run will give too."""
    finding = reading.cause_of(failure.trace)
    if finding.cause != known.UNKNOWN:
        return next(one.needle for one in known.causes()[finding.cause].patterns if one.needle in failure.trace)
    marked = re.sub(r"\S+", lambda word: "\n" if _CHANGEABLE.match(word[0]) else word[0], finding.message)
    return max(marked.split("\n"), key=len).strip() or finding.message
