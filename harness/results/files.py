"""Atomic writes, and file locks that end with their process."""

import fcntl
import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

DRAFTS = ".*.draft"  # what a process that is killed in `write_atomically` leaves
_LARGE = 1 << 20  # bytes


def _bytes(content: bytes | str) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def write_atomically(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        with draft.open("wb") as file:
            file.write(_bytes(content))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_if_changed(path: Path, content: bytes | str) -> bool:
    if path.is_file() and path.read_bytes() == _bytes(content):
        return False
    write_atomically(path, content)
    return True


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Duplicates:
    """Makes large files with the same content one file on disk. None of them may be written to afterwards."""

    def __init__(self) -> None:
        self._latest: dict[str, Path] = {}  # by checksum

    def link(self, path: Path, checksum: str) -> None:
        if path.stat().st_size < _LARGE:
            return
        if earlier := self._latest.get(checksum):
            draft = path.with_name(f".{path.name}.draft")
            with suppress(OSError):  # the earlier one is gone, or the file system has no links
                draft.hardlink_to(earlier)
                draft.replace(path)
        self._latest[checksum] = path


def lock(path: Path, *, shared: bool = False, wait: bool = True) -> int:
    """A descriptor that holds the lock until it is closed. Without `wait`, raises `BlockingIOError` if it is taken.

    The cache needs shared locks whose holder may delete the file. filelock's are SQLite databases, which must stay.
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
        if os.fstat(descriptor).st_nlink:  # or the last holder deleted it while we waited
            return descriptor
        os.close(descriptor)
