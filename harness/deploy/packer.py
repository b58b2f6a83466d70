"""Write the files of a bundle.

A *step* is a function that the saved script calls, such as the preprocessing. torchderby's own steps are copied as
source, and other steps are pickled with their code.
"""

import ast
import inspect
import itertools
import pickle
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import cloudpickle
import jinja2
import numpy as np
import torch

from harness.backends.export.files import Flat
from harness.core import digest, user_code
from harness.core.backend import Shapes
from harness.core.errors import one_line
from harness.core.job import Job
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.data import imaging
from harness.deploy.bundle import (
    MODULE,
    NUMPY_EXAMPLE,
    NUMPY_SCRIPT,
    TORCH_EXAMPLE,
    TORCH_SCRIPT,
    Bundle,
    NamedInput,
)
from harness.models import inputs
from harness.models.dataset import Dataset
from harness.models.readers import MODALITIES, reader
from harness.models.readers.images import Images
from harness.models.readers.reader import Reader

# Steps from these modules are saved as source, under these names. They import no other module of torchderby.
_STEP_MODULES = {
    "harness.data.image_arrays": "image_arrays",
    "harness.data.imaging": "imaging",
    "harness.core.tensors.detections": "detections",
    "suites.fcos.steps": "fcos",
    "suites.yolov7.steps": "yolov7",
}
_OUR_IMPORT = re.compile(r"^from (harness[\w.]*) import (\w+)(.*)$", re.MULTILINE)


def named_inputs(workload: Workload, served: Sequence[Shapes]) -> list[NamedInput]:
    """Describe the input tensors in the order of the model's `forward`. The build takes the `served` shapes."""
    parameters = inputs.parameters_of(workload.module)
    tensors = [
        (argument, leaf) for argument, _, leaf in inputs.arguments_of(workload) if isinstance(leaf, torch.Tensor)
    ]
    positional_count = len(trees.tensors(workload.inputs))
    entries = []
    for position, (name, (_, tensor)) in enumerate(zip(inputs.input_names(workload), tensors, strict=True)):
        sizes = list(zip(tensor.shape, *(shapes[position] for shapes in served), strict=True))
        dtype = str(tensor.dtype).removeprefix("torch.")
        entries.append(NamedInput(name, dtype, list(tensor.shape), position, [*map(min, sizes)], [*map(max, sizes)]))

    def place_in_forward(entry: NamedInput) -> int:
        argument = tensors[entry.position][0]
        return -1 if entry.position < positional_count else [*parameters, argument].index(argument)

    return sorted(entries, key=place_in_forward)


def main_input(entries: Sequence[NamedInput]) -> NamedInput:
    """Return the input that holds the tokens or the sound: `input_ids`, or else the first input."""
    return min(entries, key=lambda entry: (entry.name != "input_ids", entry.position))


def filled_by(reader_class: type[Reader], workload: Workload, entries: Sequence[NamedInput]) -> list[int]:
    """Return the positions of the inputs that hold the images, the tokens or the sound which a saved script reads."""
    if not issubclass(reader_class, Images):
        return [main_input(entries).position]
    return list(range(imaging.capacity(inputs.example_of(workload), True) if inputs.takes_image_list(workload) else 1))


def reader_for(job: Job, workload: Workload) -> tuple[type[Reader] | None, Any]:
    """Return the reader of the saved script's arguments, and the workload's preprocessing step for that reader.

    Both are None if the script takes files of tensors. The preprocessing of images may be a guess, unless the user gave
    tensors as the examples.
    """
    may_guess = not job.program.has_dataset or Dataset.read(job).source.modality != "tensors"
    for reader_class in map(reader.class_of, MODALITIES):
        if (step := reader_class.preprocess_of(workload, may_guess)) is not None:
            return reader_class, step
    return None, None


def _with_code() -> AbstractContextManager[None]:
    """Make cloudpickle store the code of the user's modules and torchderby's, which a saved folder cannot import."""
    return user_code.with_own_code(import_module("harness"), import_module("suites"))


def _with_fixed_class_ids(seed: str) -> AbstractContextManager[Any]:
    """Replace the random id that cloudpickle gives each class, so that equal modules give equal files."""
    return mock.patch("uuid.uuid4", side_effect=(uuid.UUID(digest.of(seed, number)) for number in itertools.count()))


def _is_literal(value: Any) -> bool:
    with suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def _nested(layout: Any, results: list[torch.Tensor]) -> Any:
    """Put a flat list of results into the nesting of `layout`."""
    remaining = iter(results)

    def fill(_: str, leaf: Any) -> Any:
        if isinstance(leaf, str | None):
            return leaf
        return next(remaining) if isinstance(leaf, torch.Tensor) else next(remaining).numpy(force=True)[()]

    return trees.map_leaves(fill, layout)


def _without_values(_: str, leaf: Any) -> Any:
    """Return a leaf of a layout without the values that the model computed from its example."""
    if isinstance(leaf, str | None):
        return leaf
    return torch.empty(0) if isinstance(leaf, torch.Tensor) else 0


def _expression_for(layout: Any, positions: Iterator[int]) -> str:
    """Return an expression that nests the flat list `results` like `layout`.

    This raises `TypeError` unless the layout holds only tensors, lists, tuples and dicts.
    """
    if isinstance(layout, torch.Tensor):
        return f"results[{next(positions)}]"
    if type(layout) in (list, tuple):
        items = "".join(f"{_expression_for(item, positions)}, " for item in layout)
        return f"[{items[:-2]}]" if isinstance(layout, list) else f"({items[:-1]})"
    if type(layout) is dict and all(map(_is_literal, layout)):
        return "{" + ", ".join(f"{key!r}: {_expression_for(value, positions)}" for key, value in layout.items()) + "}"
    raise TypeError(type(layout))


class Packer:
    """Writes one job's files into a bundle's `folder`, and collects the modules and steps that its script needs."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job = job
        self.folder = folder
        self._modules = {"runtime"}
        self._steps: dict[str, str] = {}  # a Python expression for each step, by its name in the script
        folder.mkdir()

    def _copy(self, module: str) -> str:
        """Copy a torchderby module and the torchderby modules that it imports, and return the name of the copy."""
        name = _STEP_MODULES.get(module, module.rpartition(".")[2])
        source = inspect.getsource(import_module(module))
        for package, imported, _ in _OUR_IMPORT.findall(source):
            self._copy(f"{package}.{imported}")
        (self.folder / f"{name}.py").write_text(_OUR_IMPORT.sub(r"import \2\3", source), encoding="utf-8")
        return name

    def add_module(self, module: str) -> str:
        """Copy a torchderby module for the script to import, and return the name of the copy."""
        self._modules.add(name := self._copy(module))
        return name

    def _expression_of(self, name: str, step: Callable[..., Any]) -> str:
        """Store a step as source or as a pickle, and return the expression with which the script gets it."""
        function, keywords = (step.func, step.keywords) if isinstance(step, partial) and not step.args else (step, {})
        if getattr(function, "__module__", None) in _STEP_MODULES and all(map(_is_literal, keywords.values())):
            module = self.add_module(function.__module__)
            words = [f"{module}.{function.__name__}", *(f"{key}={value!r}" for key, value in keywords.items())]
            return f"partial({', '.join(words)})" if keywords else words[0]
        with _with_code():
            (self.folder / f"{name}.pkl").write_bytes(cloudpickle.dumps(step))
        return f'unpickled("{name}.pkl")'

    def add_step(self, name: str, step: Callable[..., Any]) -> None:
        """Store a step, such as the preprocessing, which the script then has as a variable of this name."""
        self._steps[name] = self._expression_of(name, step)

    def output_expression(self, layout: Any) -> str:
        """Return the expression with which the script puts its flat `results` into the model's own nesting."""
        try:
            return _expression_for(layout, itertools.count())
        except TypeError:
            empty = trees.map_leaves(_without_values, layout)
            return f"{self._expression_of('nesting', partial(_nested, empty))}(results)"

    def write_example(self, workload: Workload) -> None:
        example = [tensor.contiguous().clone() for tensor in inputs.example_of(workload)]
        torch.save(example, self.folder / TORCH_EXAMPLE)
        arrays = (tensor.float().numpy() if tensor.dtype == torch.bfloat16 else tensor.numpy() for tensor in example)
        np.savez(self.folder / NUMPY_EXAMPLE, *arrays)

    def write_module(self, workload: Workload) -> str | None:
        """Pickle the module, for backends that load it. Return None, or the reason why pickling failed."""
        job = self._job
        seed = digest.of(str(job.folder.parent), job.spec.name, job.settings.precision, self.folder.name)
        try:
            with _with_code(), _with_fixed_class_ids(seed):
                torch.save(Flat(workload).eval(), self.folder / MODULE, pickle_module=cloudpickle)
        except (pickle.PicklingError, TypeError, RuntimeError, AttributeError) as error:
            (self.folder / MODULE).unlink(missing_ok=True)
            return f"its module cannot be pickled ({one_line(error)})"
        return None

    def write_script(self, template_file: Path, **variables: Any) -> None:
        """Render the script with and without torch. The template extends script_base.py.jinja."""
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader([template_file.parent, Path(__file__).parent]),
            trim_blocks=True,
            keep_trailing_newline=True,
            undefined=jinja2.StrictUndefined,
        )
        template = environment.get_template(template_file.name)
        variables |= {"modules": sorted(self._modules), "steps": self._steps, "quoted": ascii}
        for name, with_torch in ((TORCH_SCRIPT, True), (NUMPY_SCRIPT, False)):
            (self.folder / name).write_text(template.render(variables, with_torch=with_torch), encoding="utf-8")


def bundle_for(reader_class: type[Reader] | None, **fields: Any) -> Bundle:
    """Return a bundle with these fields, whose script reads its arguments with this reader."""
    if reader_class is None:
        return Bundle(**fields)
    packages = list(reader_class.saved_packages)
    return Bundle(
        operand=reader_class.saved_operand, needs_torch=reader_class.saved_needs_torch, packages=packages, **fields
    )
