"""Keep a machine's folders out of what is stored, since runs get shared."""

import re
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path


def without_folders(text: str, folders: Iterable[Path] = ()) -> str:
    """`text` with paths cut down to what lies below these folders, the libraries, or the working or home folder."""
    libraries = [Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib")]
    ours = Path(__file__).parents[2]
    known = {*folders, *libraries, ours, Path.cwd(), Path.home(), Path(tempfile.gettempdir())}
    prefixes = sorted((str(folder) for folder in known if folder != folder.parent), key=len, reverse=True)
    return re.sub(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, prefixes))})[/\\]", "", text)


def portable(argument: str) -> str:
    """A command-line argument, with an absolute path made relative to the working folder or cut to its name."""
    flag, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    path = Path(value)
    if not path.is_absolute():
        return argument
    return f"{flag}{equals}{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.name}"
