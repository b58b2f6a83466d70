"""Check the values of options. Each check returns the value in the form that the code uses, or raises `BadInput`.

`label` is what the error calls the value: a flag, or a key of a suite file. A relative path starts from `base`.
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

LONGEST_SIDE = 8192  # pixels
MOST_PIXELS = 500_000_000  # pixels in all the images of a batch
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
        raise BadInput(f"{label} {value!r} must be 2 or more, since it takes a second input to expose a stale answer")
    if int(value) > _MOST_INPUTS:
        raise BadInput(
            f"{label} {value!r} is more than {_MOST_INPUTS:,}; use fewer, since each input's reference output is "
            "stored in float64"
        )
    return int(value)


def size(label: str, value: object) -> tuple[int, int]:
    sides = re.fullmatch(r"0*([1-9][0-9]{0,99})[xX×]0*([1-9][0-9]{0,99})", str(value).strip())
    if not sides:
        raise BadInput(f"{label} {value!r} is not HEIGHTxWIDTH in pixels, such as 640x640")
    if max(map(int, sides.groups())) > LONGEST_SIDE:
        raise BadInput(f"{label} {value!r} is beyond the limit of {LONGEST_SIDE:,} pixels a side")
    return int(sides[1]), int(sides[2])


def dim_words(value: object) -> list[str]:
    """Return the value of the keyword `dims` as arguments of --dim, such as ["length=16,64"]."""
    if isinstance(value, Mapping):
        return [f"{name}={','.join(map(str, as_list(sizes)))}" for name, sizes in value.items()]
    return list(map(str, as_list(value)))


def dims(label: str, value: object) -> dict[str, list[int]]:
    """Return the sizes of each axis, by the axis's name."""
    sizes_by_axis: dict[str, list[int]] = {}
    for word in dim_words(value):
        name, _, sizes = (part.strip() for part in word.partition("="))
        if not name or "," in name or not re.fullmatch(r"[0-9]{1,20}(\s*,\s*[0-9]{1,20})*", sizes):
            raise BadInput(f"{label} {word!r} is not NAME=SIZE,..., such as length=16,64,256")
        counts = [count(f"{label} {name}", int(size), _LONGEST_AXIS) for size in sizes.split(",")]
        sizes_by_axis[name] = list(dict.fromkeys([*sizes_by_axis.get(name, ()), *counts]))
    return sizes_by_axis


def task(label: str, value: object, base: Path) -> str:
    """Return a name from `TASKS`, or the absolute path of a file that defines `metric`."""
    if callable(value):
        raise BadInput(f"{label} takes a name or a FILE.py; give a function as the task of a Workload")
    if (name := text(label, value)).lower().endswith(".py"):
        return str(spec.require_function(name, "metric", "(expected, actual)", base))
    if name not in TASKS:
        hint = did_you_mean(name, TASKS) or f"give one of {', '.join(TASKS)}, or a FILE.py"
        raise BadInput(f"{label} {name!r} is unknown: {hint}")
    return name


def names(label: str, value: object) -> tuple[str, ...]:
    """Return the distinct names in a list, or in a text that separates them with commas."""
    items = as_list(value)
    listed = [name.strip() for item in items if isinstance(item, str) for name in item.split(",")]
    if not listed or not all(listed) or not all(isinstance(item, str) for item in items):
        raise BadInput(f"{label} {value!r} is not NAME,..., such as logits,boxes")
    return tuple(dict.fromkeys(listed))


def milliseconds(label: str, value: object) -> float:
    """Convert a time such as "20ms" or "1.5s" to milliseconds. A bare number is already in milliseconds."""
    match = re.fullmatch(r"([0-9]{0,30}\.?[0-9]{1,30}) ?(ms|s|us|µs)?", str(value).strip().lower())
    if not match or not float(match[1]):
        raise BadInput(f"{label} {str(value)!r} must be a time above 0, such as 20ms or 1.5s")
    return float(match[1]) * {"s": 1e3, "us": 1e-3, "µs": 1e-3}.get(match[2], 1.0)


def one_of(label: str, value: object, choices: Sequence[str]) -> str:
    if (name := str(value).strip().lower()) not in choices:
        raise BadInput(f"{label} {value!r} is not one of {', '.join(choices)}")
    return name


def switch(label: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput(f"{label} {value!r} must be true or false")
    return value


def share(label: str, value: object, zero: bool = False) -> float:
    """Convert "2%" or 0.02 to the fraction 0.02. The value 0 is accepted only if `zero` is true."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if number == 1 and not text.endswith("%"):
        raise BadInput(f"{label} {text!r} could mean 1% or 100%; write the one that you mean")
    if not (0 < number <= 1 or (zero and number == 0)):
        least = "0 or more" if zero else "above 0"
        raise BadInput(f"{label} {text!r} must be {least} and at most 100%, written like 2% or 0.02")
    return number


def fraction(label: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise BadInput(f"{label} {value!r} must be a number from 0 to 1")
    return float(value)


def seconds(label: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise BadInput(f"{label} {value!r} must be a positive number of seconds")
    return float(value)


def megabytes(label: str, value: object) -> float:
    """Convert a size such as "8GB" or "512MiB" to megabytes. A bare number is already in megabytes."""
    match = re.fullmatch(r"([0-9]{0,30}\.?[0-9]{1,30}) ?(?:([kmgt])(i?)b?)?", str(value).strip().lower())
    if not match or not float(match[1]):
        raise BadInput(f"{label} {str(value)!r} must be a size above 0, such as 8GB or 500MB")
    return float(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2] or "m") + 1) / 1e6)


def address(label: str, value: object) -> str:
    """Return the address of a Ray cluster, which is HOST:PORT or "auto"."""
    head = str(value).strip()
    if head.startswith("ray://"):
        raise BadInput(f"{label} {head}: Ray Client cannot stream results; give the head's HOST:PORT, from any node")
    port = re.fullmatch(r"[\w.:\[\]-]+:([0-9]{1,5})", head)
    if head != "auto" and (not port or int(port[1]) > 65535):
        raise BadInput(f"{label} {head!r} is neither HOST:PORT, such as 10.0.0.5:6379, nor 'auto'")
    return head


def on_each(label: str, value: object) -> bool:
    if value not in ("once", "each"):
        raise BadInput(f"{label} {value!r} is neither 'once' nor 'each'")
    return value == "each"


def text(label: str, value: object) -> str:
    """Return a name or a path as a string, which must not be blank."""
    string = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(string, str) or not string.strip() or "\0" in string:
        raise BadInput(f"{label} {value!r} must be a name or a path")
    return string


def existing(label: str, value: object, base: Path) -> str:
    """Return the absolute path of a file or folder, which must be readable."""
    path = path_from(text(label, value), base)
    if not os.access(path, os.R_OK):
        cause = "no permission to read it" if os.path.lexists(path) else "there is no such file or folder"
        raise BadInput(f"{label} {text(label, value)}: {cause}")
    return str(path)


def weights(label: str, value: object, base: Path) -> str:
    return SYNTHETIC if value == SYNTHETIC else existing(label, value, base)


def writable_folder(label: str, name: Name, base: Path = Path()) -> Path:
    """Return the absolute path of a folder that is writable or could be created. This does not create the folder."""
    folder = path_from(os.fspath(name), base)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise BadInput(f"{label} {name}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"{label} {name}: no permission to write in {nearest}")
    return folder


def writable_file(label: str, name: Name, base: Path) -> Path:
    """Return the absolute path of a file that exists or could be created."""
    path = path_from(os.fspath(name), base)
    if path.is_dir():
        raise BadInput(f"{label} {path} is a folder; name a file")
    if not path.exists():
        writable_folder(label, path.parent)
    return path


def device(value: str | None) -> tuple[str | None, int | None]:
    """Split the value of --device into "cpu" or "cuda" and the GPU's index. A part that was not given is None."""
    if value is None:
        return None, None
    match = re.fullmatch(r"(cpu|cuda)|cuda:([0-9]{1,4})", str(value))
    if not match:
        raise BadInput(f"--device {value!r} is not 'cpu', 'cuda' or 'cuda:N', such as cuda:1")
    if match[1]:
        return match[1], None
    return "cuda", int(match[2])
