"""The `Program` for text generation.

The stored workload's module is a `Generator`, whose `forward` computes the logits of every step in a single pass
without a cache. That pass is the reference. A backend compiles the prefill and the step, and is fed the same tokens.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from harness.core.backend import Runnable, Settings, Shapes
from harness.core.job import Job
from harness.core.model_spec import SPEECH
from harness.core.workload import Workload
from harness.deploy.bundle import Bundle
from harness.deploy.packer import Packer
from harness.models.dataset import Dataset
from harness.models.load_context import LoadContext
from harness.programs.generation import conversion, decoding, graphs, packing, prompts
from harness.programs.generation.loop import GenerationLoop
from harness.programs.program import SavedModel
from harness.programs.several_graphs import Graph, SeveralGraphs
from harness.verify.tasks import choice


class Generation(SeveralGraphs):
    input_set = prompts.Prompts

    @classmethod
    def adapt(cls, workload: Workload, context: LoadContext) -> Workload:
        context.axes = None  # The inputs change, so the names of their axes must be found again.
        return super().adapt(conversion.generating(workload, context), context)

    def complete_example(self, workload: Workload) -> Workload:
        return prompts.with_own_tokens(workload)

    def choose_task(self, workload: Workload, output: Any, batch: int | None) -> str | None:
        """Return the task. A model that writes text for the user's recordings is judged by its transcripts."""
        has_recordings = self.job.program.has_dataset and Dataset.read(self.job).source.modality == "sounds"
        if has_recordings and workload.tokenizer is not None:
            return choice.choose(
                replace(self.job, spec=replace(self.job.spec, task=SPEECH)), workload, output, batch, self.tasks
            )
        return super().choose_task(workload, output, batch)

    def finish_loading(self, workload: Workload, context: LoadContext) -> dict[str, Any]:
        """Return the rules for choosing tokens, which the loop needs in a worker that does not load the model."""
        return graphs.generator_of(workload).rules._asdict()

    @classmethod
    def graphs(cls, workload: Workload, served: Sequence[Shapes]) -> dict[str, Graph]:
        return graphs.of(workload, served)

    @classmethod
    def settings_of_graph(cls, settings: Settings, shapes: Sequence[Shapes]) -> Settings:
        return replace(super().settings_of_graph(settings, shapes), chained=True)

    def calibration_calls_of(self, graph: str, workload: Workload) -> Iterator[Sequence[torch.Tensor]]:
        for tensors in self.calibration_calls(workload):
            _, calls_by_graph = graphs.run(workload, tensors)
            yield from calls_by_graph[graph]

    @classmethod
    def combine(cls, loaded: Mapping[str, Runnable], settings: Settings, job: Job | None) -> Runnable:
        rules = decoding.Rules(**job.program.cache_parts) if job else decoding.Rules()
        return GenerationLoop(loaded[decoding.PREFILL], loaded[decoding.STEP], settings.device, rules)

    def phases_ns(self, calls: int) -> list[list[int]]:
        assert isinstance(self.runnable, GenerationLoop)
        return [[duration] for duration in self.runnable.first_token_ns[-calls:]]

    def pack(self, packer: Packer) -> Bundle:
        return packing.write_bundle(self.job, packer, self.workload())

    @classmethod
    def load_saved(cls, runtime: ModuleType, folder: Path, bundle: Path) -> SavedModel:
        """Load the saved graphs as a model that is fed the new tokens, and gives the logits of every step."""
        prefill, step = (decoding.from_saved(runtime.load(folder / name)) for name in decoding.GRAPHS)

        def model(inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
            *prompt, tokens = (tensor.numpy() for tensor in inputs.values())
            steps = decoding.decode(prefill, step, prompt, list(tokens.T), decoding.Rules())
            return {"logits": np.stack([logits for logits, _ in steps], 1)}

        return model
