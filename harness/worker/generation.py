"""Any backend as one that generates: it builds and loads the prefill and the step, each in a folder of its name."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.backends.export import files
from harness.core import decoding
from harness.core.backend import Backend, Chained, Runnable, Settings, Shapes
from harness.core.tensors import trees
from harness.deploy.bundle import INTERFACE
from harness.models.generation import graphs

_SHAPES = "shapes.json"  # beside a graph's export: the shapes that it serves


def write_shapes(folder: Path, served: Sequence[Shapes]) -> None:
    (folder / _SHAPES).write_text(json.dumps(served))


def _read_shapes(folder: Path) -> list[Shapes]:
    return [tuple(map(tuple, call)) for call in json.loads((folder / _SHAPES).read_bytes())]


def _copying(runnable: Runnable, device: str, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, list[Any]]:
    runnable.bind((*(torch.tensor(array, device=device) for array in inputs), *state), {})
    runnable()
    first, *others = (torch.as_tensor(output) for output in runnable.outputs())
    return first.numpy(force=True), [output.to(device, copy=True) for output in others]


class Generation(Runnable):
    """A call is a whole generation. Each step takes its argmax, and is then fed the token that was bound.

    `first_token_ns` gets an entry for each call.
    """

    def __init__(self, prefill: Runnable, step: Runnable, device: str) -> None:
        self._runnables, self._step = (prefill, step), step
        self.graphs: list[decoding.Graph] = [
            one.advance if isinstance(one, Chained) else partial(_copying, one, device) for one in self._runnables
        ]
        self._logits = np.empty((0, 0, 0), np.float32)
        self.first_token_ns: list[int] = []

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = trees.tensors((inputs, kwargs))

    def __call__(self) -> None:
        started = time.perf_counter_ns()
        *prompt, tokens = (tensor.numpy(force=True) for tensor in self._inputs)
        prefill, step = self.graphs
        for number, (logits, _) in enumerate(decoding.decode(prefill, step, prompt, list(tokens.T))):
            if not number:
                self.first_token_ns.append(time.perf_counter_ns() - started)
                if self._logits.shape != (shape := (*tokens.shape, logits.shape[-1])):
                    self._logits = np.empty(shape, np.float32)
            self._logits[:, number] = logits

    def outputs(self) -> Any:
        return {"logits": self._logits}

    def effective(self) -> Mapping[str, Any]:
        prefill, step = (one.effective() for one in self._runnables)
        if prefill != step:
            raise RuntimeError(f"the runtime reads back {prefill} for the prefill, and {step} for a step")
        return step

    def note(self) -> str | None:
        notes = {name: graph.note() for name, graph in zip(decoding.GRAPHS, self._runnables, strict=True)}
        if not isinstance(self._step, Chained):
            notes[decoding.STEP] = f"Its cache is copied each time. {notes[decoding.STEP] or ''}".strip()
        if len(set(notes.values())) == 1:
            return self._step.note()
        return " ".join(f"For the {name}: {note}" for name, note in notes.items() if note)

    # These three count for the whole process.
    def compilations(self) -> int:
        return self._step.compilations()

    def recompilations(self) -> int | None:
        return self._step.recompilations()

    def graph_breaks(self) -> int | None:
        return self._step.graph_breaks()


class Generating(Backend):
    def __init__(self, backend: Backend) -> None:
        self._backend, self.reads = backend, backend.reads

    def version(self) -> str:
        return self._backend.version()

    def _graphs(self, source: Any, settings: Settings) -> Iterator[tuple[str, Any, Settings]]:
        """The name, source and settings of each."""
        if self.reads == "module":
            for name, graph in graphs.of(source, settings.shapes).items():
                yield name, graph.workload, graphs.settings_for(settings, graph.shapes)
            return
        for name in decoding.GRAPHS:
            if source is None:  # a saved folder has no export
                yield name, None, graphs.settings_for(settings, ())
            else:
                export = source.parent / name
                yield name, files.path_of(self.reads, export), graphs.settings_for(settings, _read_shapes(export))

    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        for name, own_source, own_settings in self._graphs(source, settings):
            (folder / name).mkdir()
            self._backend.build(own_source, own_settings, folder / name)

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        loaded = []
        for name, own_source, own_settings in self._graphs(source, settings):
            (folder / name).mkdir(exist_ok=True)
            loaded.append(runnable := self._backend.load(own_source, own_settings, folder / name))
            if self.reads == "module":  # it may compile in its first call, with settings that the next load replaces
                runnable.bind(trees.map_tensors(torch.clone, own_source.inputs), {})
                runnable()
                runnable.outputs()
        return Generation(loaded[0], loaded[1], settings.device)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        for name in decoding.GRAPHS:
            interface = json.loads((folder / name / INTERFACE).read_bytes())
            own_inputs = [one["name"] for one in interface["inputs"]]
            self._backend.finish_saving(folder / name, settings, own_inputs, interface["outputs"])
