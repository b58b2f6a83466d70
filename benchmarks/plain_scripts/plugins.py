"""A FILE.py cannot run at int8, so the scripts for it are registered as backends."""

import os
import sys
from pathlib import Path

from harness.backends.script import Script


class _AtInt8(Script):
    def declines(self, device: str, precision: str, dynamic: bool) -> None:
        return None


def plain_eager_int8() -> Script:
    return _AtInt8(Path(__file__).with_name("plain_eager_int8.py"))


def plain_inductor_int8() -> Script:
    return _AtInt8(Path(__file__).with_name("plain_inductor_int8.py"))


def register(folder: Path) -> None:
    """For this process and its workers."""
    (package := folder.absolute() / "plain_scripts-1.dist-info").mkdir(parents=True, exist_ok=True)
    entries = (f"{make.__name__} = {__name__}:{make.__name__}" for make in (plain_eager_int8, plain_inductor_int8))
    (package / "METADATA").write_text("Name: plain-scripts\nVersion: 1\n")
    (package / "entry_points.txt").write_text("\n".join(["[torchderby.backends]", *entries]))
    sys.path.append(str(package.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), str(package.parent)])
