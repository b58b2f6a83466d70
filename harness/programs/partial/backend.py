"""Load the parts that a search has chosen, and run the whole model with those parts swapped in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.backends.pytorch import TorchRunnable
from harness.core import private_api
from harness.core.backend import Backend, Runnable, Settings
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.workload import Workload
from harness.models import outputs
from harness.programs import several_graphs
from harness.programs.partial import builds, files, survey, swapping
from harness.programs.partial.swapping import Call, Part


class _WithParts(TorchRunnable):
    """Runs the model in PyTorch, with its compiled parts.

    If the model itself is the part and has no hooks, its build is called directly, as it is without `--partial`.
    """

    def __init__(self, backend: Backend, job: Job, model: torch.nn.Module, folder: Path) -> None:
        super().__init__(model, job.settings, torch.no_grad)
        modules = survey.modules_by_path(model)
        self._loaded: dict[Part, builds.Loaded] = {}
        served: dict[torch.nn.Module, list[swapping.Served]] = {}
        for part in swapping.read_parts(folder / files.PARTS):
            module = modules[part.module]
            self._loaded[part] = builds.Loaded(backend, job, part, builds.bare(module, part.module, job), folder)
            served.setdefault(module, []).append((part, self._loaded[part]))
        swapping.Swap(served)
        hooks = len(private_api.forward_hooks(model)) + len(private_api.forward_pre_hooks(model))
        has_only_our_hook = hooks == bool(outputs.dropped_paths(job.program.outputs))
        self._whole = [part for part in self._loaded if not part.module and has_only_our_hook]
        self._direct: tuple[builds.Loaded, Runnable] | None = None

    def _runnables(self) -> list[Runnable]:
        return [loaded.runnable for loaded in self._loaded.values() if loaded.runnable]

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().bind(inputs, kwargs)
        call = Call.of(inputs, kwargs)
        self._direct = None
        for part in self._whole if all(tensor.is_contiguous() for tensor in call.tensors) else ():
            if part.signature == call.signature and part.fits(call.shapes):
                self._direct = self._loaded[part], self._loaded[part].bind(call, call.tensors)

    def __call__(self) -> None:
        if self._direct:
            self._direct[1]()
        else:
            super().__call__()

    def outputs(self) -> Any:
        return self._direct[0].output() if self._direct else super().outputs()

    def effective(self) -> Mapping[str, Any]:
        """Return PyTorch's settings, overridden by any setting of a part's runtime that is not as it was asked for."""
        reported = (item for runnable in self._runnables() for item in runnable.effective().items())
        return {
            **super().effective(),
            **{name: value for name, value in reported if value != getattr(self._settings, name)},
        }

    def note(self) -> Note | None:
        return Note.join(dict.fromkeys(runnable.note() for runnable in self._runnables()))

    def compilations(self) -> int:
        return super().compilations() + len(self._runnables())

    def recompilations(self) -> None:
        return None  # Dynamo would count each further part of one class as a recompilation.

    def graph_breaks(self) -> int | None:
        return next((runnable.graph_breaks() for runnable in self._runnables()), None)

    def stream(self) -> None:
        return None

    def replays_graph(self) -> None:
        return None


class InParts(Backend):
    """Presents a backend as one that reads the whole module. `Partial.build` writes the folder that it loads."""

    def __init__(self, backend: Backend, job: Job | None) -> None:
        self._backend = backend
        self._job = job

    def version(self) -> str:
        return self._backend.version()

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        assert self._job is not None
        return _WithParts(self._backend, self._job, source.module, folder)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        several_graphs.finish_saving_each(self._backend, folder, settings)
