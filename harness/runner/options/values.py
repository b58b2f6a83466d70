"""Checks of single values. Each returns the value in the form that the code uses, or raises `BadInput`.

`label` is what the error calls the value: a flag, or a key of a suite file. A relative path is taken from `base`.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput, did_you_mean
from harness.core.model_spec import SYNTHETIC
from harness.core.paths import path_from
from harness.models import spec
from harness.programs.registry import TASKS

Name = str | os.PathLike[str]

LONGEST_SIDE = 8192
MOST_PIXELS = 500_000_000  # in one call
MOST_CASES = 10_000
_MOST_INPUTS = 10_000
_LONGEST_AXIS = 10_000_000


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def count(label: str, value: object, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise BadInput(f"{label} {value!r} must be a whole number from 1 to {most:,}")
    return value


def input_count(label: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 2:
        raise BadInput(f"{label} {value!r} must be 2 or more, since the example alone cannot expose a stale answer")
    if int(value) > _MOST_INPUTS:
        raise BadInput(f"{label} {value!r} is more than {_MOST_INPUTS:,}; the answer for each is stored, in float64")
    return int(value)


def size(label: str, value: object) -> tuple[int, int]:
    sides = re.fullmatch(r"0*([1-9][0-9]{0,99})[xX×]0*([1-9][0-9]{0,99})", str(value).strip())
    if not sides:
        raise BadInput(f"{label} {value!r} is not HEIGHTxWIDTH in pixels, such as 640x640")
    if max(map(int, sides.groups())) > LONGEST_SIDE:
        raise BadInput(f"{label} {value!r} is beyond the limit of {LONGEST_SIDE:,} pixels a side")
    return int(sides[1]), int(sides[2])


def dim_words(value: object) -> list[str]:
    """A keyword's value, as the arguments of --dim."""
    if isinstance(value, Mapping):
        return [f"{name}={','.join(map(str, as_list(sizes)))}" for name, sizes in value.items()]
    return list(map(str, as_list(value)))


def dims(label: str, value: object) -> dict[str, list[int]]:
    """The sizes of each axis, by its name."""
    found: dict[str, list[int]] = {}
    for word in dim_words(value):
        name, _, sizes = (part.strip() for part in word.partition("="))
        if not name or "," in name or not re.fullmatch(r"[0-9]{1,20}(\s*,\s*[0-9]{1,20})*", sizes):
            raise BadInput(f"{label} {word!r} is not NAME=SIZE,..., such as length=16,64,256")
        counts = [count(f"{label} {name}", int(size), _LONGEST_AXIS) for size in sizes.split(",")]
        found[name] = list(dict.fromkeys([*found.get(name, ()), *counts]))
    return found


def task(label: str, value: object, base: Path) -> str:
    """One of `TASKS`, or the full path of a file that defines `metric`."""
    if callable(value):
        raise BadInput(f"{label} takes a name or a FILE.py; give a function as the task of a Workload")
    if (name := text(label, value)).lower().endswith(".py"):
        return str(spec.require_function(name, "metric", "(expected, actual)", base))
    if name not in TASKS:
        hint = did_you_mean(name, TASKS) or f"give one of {', '.join(TASKS)}, or a FILE.py"
        raise BadInput(f"{label} {name!r} is unknown: {hint}")
    return name


def milliseconds(label: str, value: object) -> float:
    found = re.fullmatch(r"([0-9]{0,30}\.?[0-9]{1,30}) ?(ms|s|us|µs)?", str(value).strip().lower())
    if not found or not float(found[1]):
        raise BadInput(f"{label} {str(value)!r} must be a time above 0, such as 20ms or 1.5s")
    return float(found[1]) * {"s": 1e3, "us": 1e-3, "µs": 1e-3}.get(found[2], 1.0)


def one_of(label: str, value: object, choices: Sequence[str]) -> str:
    if (name := str(value).strip().lower()) not in choices:
        raise BadInput(f"{label} {value!r} is not one of {', '.join(choices)}")
    return name


def switch(label: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput(f"{label} {value!r} must be true or false")
    return value


def share(label: str, value: object, zero: bool = False) -> float:
    """From 2% or 0.02. `zero` allows 0."""
    text = str(value).strip()
    try:
        found = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        found = math.nan
    if not (0 < found < 1 or (found == 1 and text.endswith("%")) or (zero and found == 0)):
        least = "0 or more" if zero else "above 0"
        raise BadInput(f"{label} {text!r} must be {least} and at most 100%, written like 2% or 0.02")
    return found


def fraction(label: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise BadInput(f"{label} {value!r} must be a number from 0 to 1")
    return float(value)


def seconds(label: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise BadInput(f"{label} {value!r} must be a positive number of seconds")
    return float(value)


def megabytes(label: str, value: object) -> float:
    found = re.fullmatch(r"([0-9]{0,30}\.?[0-9]{1,30}) ?(?:([kmgt])(i?)b?)?", str(value).strip().lower())
    if not found or not float(found[1]):
        raise BadInput(f"{label} {str(value)!r} must be a size above 0, such as 8GB or 500MB")
    return float(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2] or "m") + 1) / 1e6)


def address(label: str, value: object) -> str:
    found = str(value).strip()
    if found.startswith("ray://"):
        raise BadInput(f"{label} {found}: Ray Client cannot stream results; give the head's HOST:PORT, from any node")
    port = re.fullmatch(r"[\w.:\[\]-]+:([0-9]{1,5})", found)
    if found != "auto" and (not port or int(port[1]) > 65535):
        raise BadInput(f"{label} {found!r} is neither HOST:PORT, such as 10.0.0.5:6379, nor 'auto'")
    return found


def on_each(label: str, value: object) -> bool:
    if value not in ("once", "each"):
        raise BadInput(f"{label} {value!r} is neither 'once' nor 'each'")
    return value == "each"


def text(label: str, value: object) -> str:
    found = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(found, str) or not found.strip() or "\0" in found:
        raise BadInput(f"{label} {value!r} must be a name or a path")
    return found


def existing(label: str, value: object, base: Path) -> str:
    """The full path of a file or folder that can be read."""
    path = path_from(text(label, value), base)
    if not os.access(path, os.R_OK):
        cause = "no permission to read it" if os.path.lexists(path) else "there is no such file or folder"
        raise BadInput(f"{label} {text(label, value)}: {cause}")
    return str(path)


def weights(label: str, value: object, base: Path) -> str:
    return SYNTHETIC if value == SYNTHETIC else existing(label, value, base)


def writable_folder(label: str, name: Name, base: Path = Path()) -> Path:
    """The folder's full path, if it could be written to. It is not made yet."""
    folder = path_from(os.fspath(name), base)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise BadInput(f"{label} {name}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"{label} {name}: no permission to write in {nearest}")
    return folder


def writable_file(label: str, name: Name, base: Path) -> Path:
    """The full path of a file that exists or could be made."""
    path = path_from(os.fspath(name), base)
    if path.is_dir():
        raise BadInput(f"{label} {path} is a folder; name a file")
    if not path.exists():
        writable_folder(label, path.parent)
    return path


def device(value: str | None) -> tuple[str | None, int | None]:
    """The kind of device, and the GPU's number if one is given."""
    if value is None:
        return None, None
    found = re.fullmatch(r"(cpu|cuda)|cuda:([0-9]{1,4})", str(value))
    if not found:
        raise BadInput(f"--device {value!r} is not 'cpu', 'cuda' or 'cuda:N', such as cuda:1")
    if found[1]:
        return found[1], None
    return "cuda", int(found[2])
