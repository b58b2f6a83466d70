"""Detect a full or read-only disk, so that the failure that it causes is never stored as a compiler's failure."""

import errno
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from harness.core.errors import Failure, one_line

_FULL_BYTES = 16e6  # A disk with less free space than this counts as full.
# A compiler may delete the file that did not fit. So with less free space than this, its "no space" error is believed.
_LOW_BYTES = 4e9
_NO_ROOM = re.compile(r"No space left on device|PytorchStreamWriter failed writing|iostream error")


def require_room(folders: Iterable[Path], failure: Failure) -> None:
    """Raise `OSError` if the failure is due to a disk quota, or to one of these folders being full or read-only."""
    for folder in filter(Path.exists, folders):
        free = shutil.disk_usage(folder).free
        if free < _FULL_BYTES or (free < _LOW_BYTES and _NO_ROOM.search(failure.trace)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from failure
        if os.statvfs(folder).f_flag & os.ST_RDONLY:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(folder)) from failure
    for number in (errno.EDQUOT, errno.EFBIG):
        if os.strerror(number) in failure.trace:
            raise OSError(number, os.strerror(number)) from failure


def advice(error: OSError) -> str:
    """Return a message that says what went wrong and what the user can do about it."""
    path = error.filename or "the cache or the temporary folder"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"there is no room to write {path} ({error.strerror}); free some space ('torchderby cache' may help)"
    if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return f"cannot write {path} ({error.strerror}); make it writable"
    return f"{one_line(error)}; fix that"
