"""Write a model's bundle. Our own steps go as readable source, and any others as pickles that hold their code."""

import ast
import inspect
import itertools
import json
import pickle
import re
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import cloudpickle
import numpy as np
import torch

from harness.backends.export.files import Flat
from harness.backends.export.graph import OnnxGraph, input_name
from harness.core import digest, user_code
from harness.core.errors import UnsupportedVersion, one_line
from harness.core.tensors import detections, trees
from harness.core.tensors.fixed_size_nms import EndToEnd
from harness.core.workload import Workload
from harness.deploy.bundle import MODULE, Bundle, NamedInput, folder_in
from harness.models import image_loader
from harness.models.job import Job
from harness.models.mixed_precision import ReducedPrecision
from harness.verify import accuracy

# Modules that import nothing of ours but each other, and the name of each one's copy.
_STANDALONE = {
    "harness.data.pictures": "pictures",
    "harness.core.tensors.detections": "detections",
    "suites.fcos.steps": "fcos",
    "suites.yolov7.steps": "yolov7",
}
_OUR_IMPORT = re.compile(r"^from (harness[\w.]*) import (\w+)(.*)$", re.MULTILINE)
_END_TO_END_OUTPUTS = ("count", "boxes", "scores", "classes")


class Steps(NamedTuple):
    preprocess: Callable[..., Any] | None
    postprocess: Callable[..., Any] | None
    listed: bool


def _plain(path: str) -> str:
    """`x['a'][0]` becomes `x_a_0`."""
    return re.sub(r"[\W]+", "_", path).strip("_")


def _distinct(names: Iterable[str], taken: Iterable[str] = ()) -> Iterator[str]:
    seen = set(taken)
    for name in names:
        while name in seen:
            name += "_out"
        seen.add(name)
        yield name


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The user's module, without our wrappers for --end-to-end and --precision."""
    if isinstance(module, EndToEnd):
        module = module.detector
    return module.network if isinstance(module, ReducedPrecision) else module


def _named_inputs(workload: Workload) -> list[NamedInput]:
    """The input tensors under the model's own names, in the order of its `forward`."""
    module = _unwrapped(workload.module)
    parameters = list(inspect.signature(module.forward).parameters.values())
    order = [one.name for one in parameters]
    positional = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    positional += map(input_name, range(len(positional), len(workload.inputs)))
    arguments = [*zip(positional, workload.inputs, strict=False), *(workload.kwargs or {}).items()]
    found = [
        (argument, _plain(path), leaf)
        for argument, value in arguments
        for path, leaf in trees.leaves(value, argument).items()
        if isinstance(leaf, torch.Tensor)
    ]
    names = module.input_names if isinstance(module, OnnxGraph) else _distinct(name for _, name, _ in found)
    inputs = [
        NamedInput(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), position)
        for position, (name, (_, _, tensor)) in enumerate(zip(names, found, strict=True))
    ]

    def rank(one: NamedInput) -> int:
        argument = found[one.position][0]
        return -1 if argument in positional[: len(workload.inputs)] else [*order, argument].index(argument)

    return sorted(inputs, key=rank)


def _output_names(workload: Workload, layout: Any, taken: Sequence[str]) -> list[str]:
    if isinstance(workload.module, EndToEnd):
        return list(_END_TO_END_OUTPUTS)
    if isinstance(workload.module, OnnxGraph):
        return [output.name for output in workload.module.parsed().graph.output]
    paths = trees.results(layout._asdict() if hasattr(layout, "_asdict") else layout)
    names = (_plain(path if re.match(r"output(\[\d|$)", path) else path.removeprefix("output")) for path in paths)
    return list(_distinct((name or "output" for name in names), taken))


def _with_code() -> AbstractContextManager[None]:
    return user_code.with_own_code(import_module("harness"), import_module("suites"))


def _repeatable(seed: str) -> AbstractContextManager[Any]:
    """cloudpickle gives each class a random id. With these, cases that have the same module get the same file."""
    return mock.patch("uuid.uuid4", side_effect=(uuid.UUID(digest.of(seed, number)) for number in itertools.count()))


def _is_literal(value: Any) -> bool:
    with suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def _nested(layout: Any, results: list[torch.Tensor]) -> Any:
    remaining = iter(results)

    def fill(_: str, leaf: Any) -> Any:
        if isinstance(leaf, str | None):
            return leaf
        return next(remaining) if isinstance(leaf, torch.Tensor) else next(remaining).numpy(force=True)[()]

    return trees.map_leaves(fill, layout)


def _expression_for(layout: Any, positions: Iterator[int]) -> str:
    """Source that nests the flat list `results` like `layout`. Raises `TypeError` unless that is plain containers."""
    if isinstance(layout, torch.Tensor):
        return f"results[{next(positions)}]"
    if type(layout) in (list, tuple):
        items = "".join(f"{_expression_for(item, positions)}, " for item in layout)
        return f"[{items[:-2]}]" if isinstance(layout, list) else f"({items[:-1]})"
    if type(layout) is dict and all(map(_is_literal, layout)):
        return "{" + ", ".join(f"{key!r}: {_expression_for(value, positions)}" for key, value in layout.items()) + "}"
    raise TypeError(type(layout))


class _Packer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.modules: list[str] = []

    def copy(self, module: str) -> str:
        name, source = _STANDALONE[module], inspect.getsource(import_module(module))
        for package, needed, _ in _OUR_IMPORT.findall(source):
            self.copy(f"{package}.{needed}")
        (self._folder / f"{name}.py").write_text(_OUR_IMPORT.sub(r"import \2\3", source), encoding="utf-8")
        return name

    def step(self, role: str, step: Callable[..., Any] | None) -> str | None:
        if step is None:
            return None
        function, keywords = (step.func, step.keywords) if isinstance(step, partial) and not step.args else (step, {})
        if getattr(function, "__module__", None) in _STANDALONE and all(map(_is_literal, keywords.values())):
            self.modules.append(module := self.copy(function.__module__))
            words = [f"{module}.{function.__name__}", *(f"{key}={value!r}" for key, value in keywords.items())]
            return f"partial({', '.join(words)})" if keywords else words[0]
        with _with_code():
            (self._folder / f"{role}.pkl").write_bytes(cloudpickle.dumps(step))
        return f'unpickled("{role}.pkl")'

    def output(self, layout: Any) -> str:
        try:
            return _expression_for(layout, itertools.count())
        except TypeError:
            empty = trees.map_tensors(lambda _: torch.empty(0), layout)
            return f"{self.step('nesting', partial(_nested, empty))}(results)"

    def module(self, workload: Workload, seed: str) -> str | None:
        """Why the module cannot be written, if so."""
        if isinstance(workload.module, OnnxGraph):
            return "it is an ONNX file"
        if isinstance(workload.module, EndToEnd):
            return "its NMS needs torchderby"
        try:
            with _with_code(), _repeatable(seed):
                torch.save(Flat(workload).eval(), self._folder / MODULE, pickle_module=cloudpickle)
        except (pickle.PicklingError, TypeError, RuntimeError, AttributeError) as error:
            (self._folder / MODULE).unlink(missing_ok=True)
            return f"its module cannot be pickled ({one_line(error)})"
        return None


def _write_bundle(folder: Path, workload: Workload, steps: Steps, layout: Any, seed: str) -> None:
    """`layout` is an output of the model, of which only the nesting counts. No other model has this `seed`."""
    folder.mkdir()
    packer = _Packer(folder)
    example = [tensor.cpu().contiguous().clone() for tensor in trees.tensors((workload.inputs, workload.kwargs))]
    torch.save(example, folder / "example.pt")
    np.savez(
        folder / "example.npz",
        *(one.float().numpy() if one.dtype == torch.bfloat16 else one.numpy() for one in example),
    )
    inputs = _named_inputs(workload)
    outputs = _output_names(workload, layout, [one.name for one in inputs])
    if not steps.preprocess:  # without pictures, nothing would call it
        steps = steps._replace(postprocess=None)
    else:
        (folder / "names.json").write_text(json.dumps(list(map(str, workload.names or ())), indent=0))
        packer.modules.append(packer.copy("harness.data.pictures"))
    Bundle(
        module_refusal=packer.module(workload, seed),
        preprocess=packer.step("preprocess", steps.preprocess),
        guessed=workload.preprocess is None,
        postprocess=packer.step("postprocess", steps.postprocess),
        output=packer.output(layout) if steps.postprocess else "results",
        listed=steps.listed,
        classifies=accuracy.class_scores(layout) is not None,
        modules=sorted(set(packer.modules)),
        inputs=inputs,
        outputs=outputs,
    ).write(folder)


def pack(job: Job, reference: Path) -> None:
    """Write the model's bundle beside its reference. A model that cannot be packed is still verified and timed."""
    folder = folder_in(reference)
    try:
        workload, layout = job.fresh_workload(), job.layout()
        postprocess = workload.postprocess or (detections.as_found if job.detector_file.exists() else None)
        steps = Steps(image_loader.preprocess_of(workload), postprocess, image_loader.is_listed(workload))
        _write_bundle(
            folder,
            workload,
            steps,
            layout,
            seed=digest.of(str(job.folder.parent), job.spec.name, job.settings.precision),
        )
    except UnsupportedVersion:
        raise
    except Exception as error:
        traceback.print_exc()
        Bundle(refusal=f"its steps cannot be written out ({one_line(error)})").write(folder)
