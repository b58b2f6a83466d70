"""Write a model's bundle. Our own steps go as readable source, and any others as pickles that hold their code."""

import ast
import inspect
import itertools
import json
import pickle
import re
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np
import torch

from harness.backends.export.files import Flat
from harness.backends.export.graph import OnnxGraph
from harness.core import digest, user_code
from harness.core.backend import Shapes
from harness.core.errors import UnsupportedVersion, one_line
from harness.core.job import Job
from harness.core.model_spec import GENERATE
from harness.core.tensors import detections, trees
from harness.core.tensors.fixed_size_nms import EndToEnd
from harness.core.workload import Workload
from harness.deploy.bundle import MODULE, Bundle, Generation, NamedInput, folder_in
from harness.models import inputs
from harness.models.dataset import Dataset
from harness.models.generation import graphs
from harness.models.restoring import fresh_workload, layout_file, read_layout
from harness.verify import task_choice

# Modules that import nothing of ours but each other, and the name of each one's copy.
_STANDALONE = {
    "harness.data.pictures": "pictures",
    "harness.data.texts": "texts",
    "harness.data.sounds": "sounds",
    "harness.core.decoding": "decoding",
    "harness.core.tensors.detections": "detections",
    "suites.fcos.steps": "fcos",
    "suites.yolov7.steps": "yolov7",
}
_OUR_IMPORT = re.compile(r"^from (harness[\w.]*) import (\w+)(.*)$", re.MULTILINE)


def _named_inputs(workload: Workload, served: Sequence[Shapes]) -> list[NamedInput]:
    """The input tensors under the model's own names, in the order of its `forward`. A build has `served` shapes."""
    order = inputs.parameters_of(workload.module)
    found = [(argument, leaf) for argument, _, leaf in inputs.arguments_of(workload) if isinstance(leaf, torch.Tensor)]
    positional = len(trees.tensors(workload.inputs))
    named = []
    for position, (name, (_, tensor)) in enumerate(zip(inputs.input_names(workload), found, strict=True)):
        sizes = list(zip(tensor.shape, *(shapes[position] for shapes in served), strict=True))
        dtype = str(tensor.dtype).removeprefix("torch.")
        named.append(NamedInput(name, dtype, list(tensor.shape), position, [*map(min, sizes)], [*map(max, sizes)]))

    def rank(one: NamedInput) -> int:
        argument = found[one.position][0]
        return -1 if one.position < positional else [*order, argument].index(argument)

    return sorted(named, key=rank)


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


def _reading(workload: Workload, job: Job) -> tuple[Any, Any]:
    """The kind of data that the saved script takes, and the step that makes inputs of it. None is for tensors."""
    has_tensors = job.program.has_dataset and Dataset.read(job).source.kind == "tensors"
    preprocess = workload.preprocess if has_tensors else inputs.preprocess_of(workload)  # which may be a guess
    steps = {"pictures": preprocess, "texts": workload.tokenizer, "sounds": workload.processor}
    return next(((kind, step) for kind, step in steps.items() if step is not None), (None, None))


def _write_example(folder: Path, workload: Workload) -> None:
    example = [tensor.contiguous().clone() for tensor in inputs.example_of(workload)]
    torch.save(example, folder / "example.pt")
    np.savez(
        folder / "example.npz",
        *(one.float().numpy() if one.dtype == torch.bfloat16 else one.numpy() for one in example),
    )


def _seed(job: Job) -> str:
    """No other model has it."""
    return digest.of(str(job.folder.parent), job.spec.name, job.settings.precision)


@torch.no_grad()
def _write_graph(folder: Path, graph: graphs.Graph, seed: str) -> str | None:
    """Returns why its module cannot be written, if so."""
    folder.mkdir()
    workload = graph.workload
    _write_example(folder, workload)
    state = workload.module(*workload.inputs)[1:]
    outputs = ["logits", *(f"state{place}" for place in range(len(state)))]
    Bundle(inputs=_named_inputs(workload, graph.shapes), outputs=outputs).write(folder)
    return _Packer(folder).module(workload, seed)


def _write_generating(folder: Path, job: Job) -> None:
    packer, workload = _Packer(folder), fresh_workload(job)
    if workload.tokenizer is None:
        Bundle(refusal="it has no tokeniser, so its tokens cannot become text").write(folder)
        return
    generator, named = graphs.generator_of(workload), _named_inputs(workload, job.settings.shapes)
    named.sort(key=lambda one: one.position)
    reads, preprocess = "texts", None
    if "input_ids" not in generator.names:
        reads, preprocess = _reading(replace(workload, tokenizer=None), job)
    _write_example(folder, workload)
    found = graphs.of(workload, job.settings.shapes).items()
    refusals = [_write_graph(folder / name, graph, _seed(job) + name) for name, graph in found]
    forced = generator.forced(named[-1].most[1])
    while forced and forced[-1] is None:
        forced.pop()
    Bundle(
        module_refusal=next(filter(None, refusals), None),
        reads=reads,
        preprocess=packer.step("preprocess", preprocess),
        generation=Generation(str(packer.step("tokenizer", workload.tokenizer)), forced, generator.end_tokens()),
        modules=sorted({*packer.modules, packer.copy("harness.core.decoding"), packer.copy(f"harness.data.{reads}")}),
        inputs=named,
    ).write(folder)


def _write_bundle(folder: Path, job: Job) -> None:
    packer, workload, layout = _Packer(folder), fresh_workload(job), read_layout(layout_file(job))
    _write_example(folder, workload)
    named, (reads, preprocess) = _named_inputs(workload, job.settings.shapes), _reading(workload, job)
    postprocess = None
    if reads == "pictures" and job.program.is_detector:  # without pictures, nothing would call it
        postprocess = workload.postprocess or detections.as_found
    if reads:
        (folder / "names.json").write_text(json.dumps(list(map(str, workload.names or ())), indent=0))
        packer.modules.append(packer.copy(f"harness.data.{reads}"))
    if embeds := bool(reads) and job.program.task == "embedding":
        packer.modules.append(packer.copy("harness.data.texts"))
    Bundle(
        module_refusal=packer.module(workload, _seed(job)),
        reads=reads,
        preprocess=packer.step("preprocess", preprocess),
        guessed=reads == "pictures" and workload.preprocess is None,
        postprocess=packer.step("postprocess", postprocess),
        output=packer.output(layout) if postprocess else "results",
        listed=inputs.is_listed(workload),
        classifies=job.program.task in (None, "classification") and task_choice.class_scores(layout) is not None,
        pooling=workload.pooling if embeds else None,
        normalize=workload.normalize,
        gives_values=job.program.task == "regression",
        modules=sorted(set(packer.modules)),
        inputs=named,
        outputs=inputs.output_names(workload, layout, [one.name for one in named]),
    ).write(folder)


def pack(job: Job, reference: Path) -> None:
    """Write the model's bundle beside its reference. A model that cannot be packed is still verified and timed."""
    folder = folder_in(reference)
    try:
        folder.mkdir()
        (_write_generating if job.program.task == GENERATE else _write_bundle)(folder, job)
    except UnsupportedVersion:
        raise
    except Exception as error:
        traceback.print_exc()
        Bundle(refusal=f"its steps cannot be written out ({one_line(error)})").write(folder)
