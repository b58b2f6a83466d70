"""The `Program` for a model that is compiled in parts. Its reference is that of a forward pass."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from harness.backends.eager import Eager
from harness.core.backend import Backend, Settings
from harness.core.errors import BadInput, did_you_mean, first_few
from harness.core.job import Job
from harness.core.protocol import Build
from harness.core.workload import Workload
from harness.deploy.bundle import MODULE
from harness.models.load_context import LoadContext
from harness.programs.partial import search, survey
from harness.programs.partial.backend import InParts
from harness.programs.partial.inputs import Inputs
from harness.programs.program import Program, SavedModel


class Partial(Program):
    def finish_loading(self, workload: Workload, context: LoadContext) -> dict[str, Any]:
        if not (names := self.job.spec.keep):
            return {}
        paths = list(filter(None, survey.modules_by_path(workload.module)))
        for name in names:
            if not any(search.named(path, name) for path in paths):
                hint = (
                    did_you_mean(name, paths) or f"it has {first_few(sorted(paths, key=lambda path: path.count('.')))}"
                )
                raise BadInput(f"it has no module {name!r} for --keep; {hint}")
        return {"keep": names}

    @classmethod
    def wrap(cls, backend: Backend, job: Job | None = None) -> Backend:
        return backend if type(backend) is Eager else InParts(backend, job)

    def build(
        self, backend: Backend, source: Any, settings: Settings, request: Build, heartbeat: Callable[[], None]
    ) -> None:
        assert request.reference is not None
        inputs = Inputs(self.job, source, request.reference, heartbeat)
        search.Search(backend, self.job, source, inputs, request.folder).run(self.workload)

    @classmethod
    def load_saved(cls, runtime: ModuleType, folder: Path, bundle: Path) -> SavedModel:
        """Swap the saved parts into the copy of the model that the cached bundle holds."""
        flat = torch.load(bundle / MODULE, weights_only=False)  # It holds the model's code, which the run itself ran.
        runtime.swap(flat.module)
        device = next((weight.device for weight in flat.parameters()), "cpu")

        @torch.no_grad()
        def model(inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
            results = flat(*(tensor.to(device, copy=True) for tensor in inputs.values()))
            return {str(position): result for position, result in enumerate(results)}

        return model
