"""Turn the bytes of a user's file into text: UTF-8, or UTF-16 if the file starts with its byte order mark.

Nothing is guessed from the content, since a wrong guess would change the user's text without an error.
"""

from collections.abc import Iterable, Iterator

import webencodings

from harness.core.errors import BadInput


def decode(data: bytes, file_name: str) -> str:
    """Return the text of a whole file. Raise `BadInput`, with the line's number, if the file has another encoding."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"{file_name}, line {line}, is not in UTF-8; save the file as UTF-8") from error
    if "\0" in text:  # UTF-16 without its mark can be valid UTF-8, in which every second character is null.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(f"{file_name}, line {line}, holds a null character; save the file as plain text in UTF-8")
    return text


def decode_stream(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yield the text of a file that is read in chunks. An invalid byte becomes U+FFFD, and raises no error."""
    return webencodings.iter_decode(chunks, "utf-8", errors="replace")[0]
