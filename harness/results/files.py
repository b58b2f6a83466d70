"""Write files atomically, share duplicate files, and take file locks that end with their process."""

import fcntl
import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}\.draft", re.DOTALL)  # the name of a temporary file of `write_atomically`
_MIN_LINKED_BYTES = 1 << 20  # smaller duplicates are not worth a hard link


def _bytes(content: bytes | str) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write the file through a temporary file and a rename, so that no reader sees it half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        with draft.open("wb") as file:
            with suppress(OSError):  # The lock tells `remove_drafts` that the writer is alive.
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(_bytes(content))
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(folder: Path) -> None:
    """Remove the temporary files in and below the folder that were left by a process killed in `write_atomically`."""
    for draft in [path for path in folder.rglob(".*.draft") if _DRAFT.fullmatch(path.name)]:
        with suppress(OSError), draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()


def write_if_changed(path: Path, content: bytes | str) -> bool:
    """Write the file atomically unless it already has this content. Return whether it was written."""
    if path.is_file() and path.read_bytes() == _bytes(content):
        return False
    write_atomically(path, content)
    return True


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Duplicates:
    """Replaces large files that have the same content by hard links. A linked file must not be changed afterwards."""

    def __init__(self) -> None:
        self._latest: dict[str, Path] = {}  # the last file seen with each checksum

    def link(self, path: Path, checksum: str) -> None:
        """Replace the file by a hard link to an earlier file with this checksum, if there is such a file."""
        if path.stat().st_size < _MIN_LINKED_BYTES:
            return
        if earlier := self._latest.get(checksum):
            draft = path.with_name(f".{path.name}.draft")
            with suppress(OSError):  # the earlier file is gone, or the file system has no hard links
                draft.hardlink_to(earlier)
                draft.replace(path)
        self._latest[checksum] = path


def lock(path: Path, *, shared: bool = False, wait: bool = True) -> int:
    """Lock the file, and return a descriptor that holds the lock until it is closed.

    If `wait` is false and the lock is taken, raise `BlockingIOError`.

    The `filelock` package is not used, because the cache needs shared locks whose holder may delete the lock file. That
    package's shared locks are SQLite databases, which must not be deleted.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, operation)
        except BaseException:
            os.close(descriptor)
            raise
        if os.fstat(descriptor).st_nlink:  # zero if the last holder deleted the file while we waited; then try again
            return descriptor
        os.close(descriptor)
