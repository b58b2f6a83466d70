"""Write the in-memory examples that were passed to `harness.run` to files, which the workers read like any `--data`."""

import inspect
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.errors import BadInput, one_line
from harness.data import tables

_MOST_ITEMS = 100_000  # Labelled data is read in full, and is refused if it has more items than this.
# Unlabelled data may have no end, and is copied to the disk. So reading stops at either limit, with a warning.
_MOST_UNLABELLED_ITEMS = 10_000
_MOST_UNLABELLED_BYTES = 1e9
_LABELS = ("label", "labels")  # the keys under which a dict may hold its label


def _parameters(module: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError, AttributeError):  # Not every `forward` has a signature.
        return []


def _input_count(module: Any, example: Any) -> int:
    """Return how many leading parts of a data item are the model's inputs. A part that follows them is the label."""
    if isinstance(example, list | tuple | Mapping) and example:
        return len(example)
    positional = (
        parameter
        for parameter in _parameters(module)
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    )
    return 1 if example is not None else max(sum(parameter.default is parameter.empty for parameter in positional), 1)


def _split(item: Any, input_count: int, number: int) -> tuple[Any, Any]:
    """Split a data item into its inputs, as a dict or a tuple, and its label, which is None if it has no label."""
    if isinstance(item, Mapping):
        label = next((item[name] for name in _LABELS if name in item), None)
        return {name: value for name, value in item.items() if name not in _LABELS}, label
    parts = tuple(item) if isinstance(item, list | tuple) else (item,)
    if len(parts) == 2 and isinstance(parts[0], Mapping):
        return dict(parts[0]), parts[1]
    if len(parts) > input_count + 1:
        raise BadInput(
            f"item {number} of the data has {len(parts)} parts, but at most {input_count + 1} are expected "
            "(the model's inputs and a label); yield dicts that name the inputs instead"
        )
    return parts[:input_count], parts[input_count] if parts[input_count:] else None


def _array(value: Any, name: str, number: int) -> Any:
    """Convert a value to a NumPy array of numbers. `name` and `number` identify the value in errors."""
    try:
        if hasattr(value, "detach"):
            value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(f"{name!r} in item {number} of the data is not a tensor ({one_line(error)})") from error
    if array.dtype.kind not in "biufc":
        raise BadInput(f"{name!r} in item {number} of the data is not a tensor of numbers")
    return array


def _write_texts(file: Path, columns: Mapping[str, list[str]], labels: Any) -> int:
    """Append the texts and their labels to a JSONL file, and return the number of characters written."""
    rows = [dict(zip(columns, texts, strict=True)) for texts in zip(*columns.values(), strict=True)]
    if labels is not None:
        values = np.atleast_1d(labels.numpy(force=True) if hasattr(labels, "detach") else labels).tolist()
        rows = [row | {"label": value} for row, value in zip(rows, values, strict=True)]
    with file.open("a", encoding="utf-8") as lines:
        return sum(lines.write(f"{json.dumps(row)}\n") for row in rows)


def _texts_of(inputs: Any) -> dict[str, list[str]]:
    """Return the texts in an item's inputs by their column, of which a dict may have one for each text of a pair."""
    named = inputs if isinstance(inputs, Mapping) else {"text": next(iter(inputs), None)}
    columns: dict[str, list[Any]] = {
        name: list(value) if isinstance(value, list | tuple) else [value]
        for name, value in named.items()
        if name == "text" or tables.is_half_of_pair(str(name))
    }
    return {name: texts for name, texts in columns.items() if texts and all(isinstance(text, str) for text in texts)}


def write(data: Iterable[Any], module: Any, example: Any, labelled: bool, folder: Path) -> tuple[Path, Any]:
    """Write the data into the folder, holding one item in memory at a time.

    Return the path to pass as `--data`, and the first item's inputs, which are None if the data is texts.
    """
    path = folder / "data"
    first_inputs = None
    written_bytes = 0
    input_count = _input_count(module, example)
    path.mkdir()
    for number, item in enumerate(data):
        if not labelled and (number == _MOST_UNLABELLED_ITEMS or written_bytes >= _MOST_UNLABELLED_BYTES):
            warnings.warn(
                f"Only the first {number:,} items of the data are used; to use more, write them to files "
                "and pass their path as the data.",
                stacklevel=5,
            )
            break
        if number == _MOST_ITEMS:
            raise BadInput(f"the data has more than {_MOST_ITEMS:,} items, which is the limit; pass a subset of it")
        is_batch_of_texts = not labelled and isinstance(item, list) and all(isinstance(part, str) for part in item)
        inputs, label = _split([item] if is_batch_of_texts else item, input_count, number)
        if labelled and label is None:
            raise BadInput(f"item {number} of the data has no label; yield (input, label), or a dict with 'label'")
        if texts := _texts_of(inputs):
            written_bytes += _write_texts(path := folder / "data.jsonl", texts, label if labelled else None)
        else:
            first_inputs = inputs if first_inputs is None else first_inputs
            named = (
                inputs if isinstance(inputs, Mapping) else {f"arr_{index}": value for index, value in enumerate(inputs)}
            )
            named = {**named, "label": label} if labelled else named
            arrays = {name: _array(value, name, number) for name, value in named.items()}
            np.savez(folder / "data" / f"item{number:06}.npz", **arrays)
            written_bytes += sum(array.nbytes for array in arrays.values())
    if not written_bytes:
        raise BadInput("the data has no examples")
    return path, first_inputs
