"""Read a log as plain text, in pieces, so that a large log is never in memory as a whole."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from harness.core import text_files
from harness.core.errors import BadInput, strip_escapes

_PIECE_BYTES = 1 << 20
_SAMPLE_CHARACTERS = 4096  # how much of the file is examined to tell a log from a binary file
_CONTROL_CHARACTERS = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]|\0\0\0\0")
_MAX_CONTROL_FRACTION = 0.02  # Random bytes reach 0.1, and text in any encoding stays near 0.
# On Windows, ONNX Runtime writes UTF-16 into the middle of a log. Dropping the nulls recovers its ASCII characters.
_REPLACEMENTS = (("\0", ""), ("\r\n", "\n"), ("\r", "\n"), ("\xa0", " "), ("\u2007", " "), ("\u202f", " "))


def plain(text: str) -> str:
    """Remove terminal escapes and nulls, turn every line end into LF, and turn no-break spaces into spaces."""
    for old, new in _REPLACEMENTS:
        text = text.replace(old, new)
    return strip_escapes(text)


def pieces(file: BinaryIO, name: str) -> Iterator[str]:
    """Yield the log as `plain` text, about a megabyte at a time. Raise `BadInput` for a binary file.

    Each piece ends at the end of a line, unless that line is longer than a piece.
    """
    chunks = text_files.decode_stream(iter(lambda: file.read(_PIECE_BYTES), b""))
    text = next(chunks, "")
    sample = text[:_SAMPLE_CHARACTERS]
    if len(_CONTROL_CHARACTERS.findall(sample)) > max(_MAX_CONTROL_FRACTION * len(sample), 2):
        raise BadInput(f"{name} is a binary file, not a log; if it is compressed, unpack it first")
    for chunk in chunks:
        # A CR at the very end is held back, since the next chunk may start with its LF.
        end = max(text.rfind("\n"), text.rfind("\r", 0, -2)) + 1 or len(text)
        yield plain(text[:end])
        text = text[end:] + chunk
    yield plain(text)
