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
from harness.core.workload import Workload
from harness.deploy.bundle import Bundle
from harness.deploy.packer import Packer
from harness.models.load_context import LoadContext
from harness.programs.generation import conversion, decoding, graphs, packing, prompts
from harness.programs.generation.loop import GenerationLoop
from harness.programs.program import SavedModel
from harness.programs.several_graphs import Graph, SeveralGraphs


class Generation(SeveralGraphs):
    input_set = prompts.Prompts

    @classmethod
    def adapt(cls, workload: Workload, context: LoadContext) -> Workload:
        context.axes = None  # The inputs change, so the names of their axes must be found again.
        return super().adapt(conversion.generating(workload, context.spec), context)

    def complete_example(self, workload: Workload) -> Workload:
        return prompts.with_own_tokens(workload)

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
    def combine(cls, loaded: Mapping[str, Runnable], settings: Settings) -> Runnable:
        return GenerationLoop(loaded[decoding.PREFILL], loaded[decoding.STEP], settings.device)

    def first_phase_ns(self, runnable: Runnable, calls: int) -> list[int]:
        assert isinstance(runnable, GenerationLoop)
        return runnable.first_token_ns[-calls:]

    def pack(self, packer: Packer) -> Bundle:
        return packing.write_bundle(self.job, packer, self.workload())

    @classmethod
    def load_saved(cls, runtime: ModuleType, folder: Path, bundle: Path) -> SavedModel:
        """Load the saved graphs as a model that is fed the new tokens, and gives the logits of every step."""
        prefill, step = (decoding.from_saved(runtime.load(folder / name)) for name in decoding.GRAPHS)

        def model(inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
            *prompt, tokens = (tensor.numpy() for tensor in inputs.values())
            steps = decoding.decode(prefill, step, prompt, list(tokens.T))
            return {"logits": np.stack([logits for logits, _ in steps], 1)}

        return model
