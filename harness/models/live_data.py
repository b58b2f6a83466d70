"""Write the examples that were given to `harness.run` into a folder, from which the workers read them as any other."""

import inspect
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.errors import BadInput, one_line

# Without labels, reading stops at either of these. Verification and calibration use 320 examples at most.
_ENOUGH_ITEMS, _ENOUGH_BYTES = 512, 1e9
_MOST_ITEMS = 100_000
_LABELS = ("label", "labels")


def _parameters(module: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError, AttributeError):  # not every forward has a signature
        return []


def _input_count(module: Any, example: Any) -> int:
    """How many of an item's parts are inputs. One more is its label."""
    if isinstance(example, list | tuple | Mapping) and example:
        return len(example)
    placed = (one for one in _parameters(module) if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD))
    return 1 if example is not None else max(sum(one.default is one.empty for one in placed), 1)


def _split(item: Any, count: int, number: int) -> tuple[Any, Any]:
    """Its inputs, as a dict or a tuple, and its label or None."""
    if isinstance(item, Mapping):
        label = next((item[name] for name in _LABELS if name in item), None)
        return {name: value for name, value in item.items() if name not in _LABELS}, label
    parts = tuple(item) if isinstance(item, list | tuple) else (item,)
    if len(parts) == 2 and isinstance(parts[0], Mapping):
        return dict(parts[0]), parts[1]
    if len(parts) > count + 1:
        raise BadInput(f"item {number} of the data has {len(parts)} parts, for {count} inputs and a label; yield dicts")
    return parts[:count], parts[count] if parts[count:] else None


def _array(value: Any, name: str, number: int) -> Any:
    try:
        if hasattr(value, "detach"):
            value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(f"{name!r} in item {number} of the data is no tensor ({one_line(error)})") from error
    if array.dtype.kind not in "biufc":
        raise BadInput(f"{name!r} in item {number} of the data is no tensor of numbers")
    return array


def _write_texts(file: Path, texts: Iterable[str], labels: Any) -> int:
    rows = [{"text": text} for text in texts]
    if labels is not None:
        values = np.atleast_1d(labels.numpy(force=True) if hasattr(labels, "detach") else labels).tolist()
        rows = [row | {"label": value} for row, value in zip(rows, values, strict=True)]
    with file.open("a", encoding="utf-8") as lines:
        return sum(lines.write(f"{json.dumps(row)}\n") for row in rows)


def _texts_of(inputs: Any) -> list[str] | None:
    first = inputs.get("text") if isinstance(inputs, Mapping) else next(iter(inputs), None)
    texts: list[Any] = list(first) if isinstance(first, list | tuple) else [first]
    return texts if texts and all(isinstance(one, str) for one in texts) else None


def write(data: Iterable[Any], module: Any, example: Any, labelled: bool, folder: Path) -> tuple[Path, Any]:
    """Returns the path for --data, and the first item's inputs. One item is in memory at a time."""
    path, first, written, count = folder / "data", None, 0, _input_count(module, example)
    path.mkdir()
    for number, item in enumerate(data):
        if number == _MOST_ITEMS:
            raise BadInput(f"the data has over {_MOST_ITEMS:,} items, which is the limit; give a part of it")
        is_batch_of_texts = not labelled and isinstance(item, list) and all(isinstance(one, str) for one in item)
        inputs, label = _split([item] if is_batch_of_texts else item, count, number)
        if labelled and label is None:
            raise BadInput(f"item {number} of the data has no label; yield (input, label), or a dict with 'label'")
        if texts := _texts_of(inputs):
            written += _write_texts(path := folder / "data.jsonl", texts, label if labelled else None)
        else:
            first = inputs if first is None else first
            named = inputs if isinstance(inputs, Mapping) else {f"arr_{place}": one for place, one in enumerate(inputs)}
            named = {**named, "label": label} if labelled else named
            arrays = {name: _array(value, name, number) for name, value in named.items()}
            np.savez(folder / "data" / f"item{number:06}.npz", **arrays)
            written += sum(array.nbytes for array in arrays.values())
        if not labelled and (number + 1 >= _ENOUGH_ITEMS or written >= _ENOUGH_BYTES):
            break
    if not written:
        raise BadInput("the data has no examples")
    return path, first
