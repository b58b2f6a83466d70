"""The two graphs that a backend compiles for generation: the prefill, and a step for a cache of any length."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from harness.core.backend import Shapes
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.models.mixed_precision import ReducedPrecision
from harness.programs.generation import decoding
from harness.programs.generation.generators import Generator
from harness.programs.several_graphs import Graph


class _Graph(torch.nn.Module):
    """A module that takes and returns only tensors. The logits are fp32, and the state keeps the network's own type."""

    def __init__(self, generator: Generator, autocast: tuple[str, torch.dtype] | None) -> None:
        super().__init__()
        self.generator = generator
        self.autocast = autocast
        self.dtype = generator.network.dtype

    def _run(self, function: Callable[..., Sequence[Tensor]], *arguments: Any) -> tuple[Tensor, ...]:
        with torch.autocast(*self.autocast) if self.autocast else nullcontext():
            logits, *state = function(*arguments)
        return logits.float(), *state


class Prefill(_Graph):
    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        prompt = [tensor.to(self.dtype) if tensor.is_floating_point() else tensor for tensor in tensors]
        return self._run(self.generator.prefill, dict(zip(self.generator.names, prompt, strict=True)))


class DecodeStep(_Graph):
    def forward(self, token: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        return self._run(self.generator.step, token, state)


def generator_of(workload: Workload) -> Generator:
    module = workload.module.network if isinstance(workload.module, ReducedPrecision) else workload.module
    assert isinstance(module, Generator)
    return module


def _modules(workload: Workload) -> tuple[Prefill, DecodeStep]:
    outer = workload.module
    autocast = (outer.autocast, outer.dtype) if isinstance(outer, ReducedPrecision) and outer.autocast else None
    return Prefill(generator_of(workload), autocast).eval(), DecodeStep(generator_of(workload), autocast).eval()


def _step_shapes(state: Sequence[Tensor], axes: Sequence[int], added: int) -> Shapes:
    """Return the shapes of a step's inputs after the state has grown by `added` tokens."""
    sizes = [list(tensor.shape) for tensor in state]
    for size, axis in zip(sizes, axes, strict=False):
        size[axis] += added
    return (len(state[0]), 1), *map(tuple, sizes)


@torch.no_grad()
def of(workload: Workload, served: Sequence[Shapes] = ()) -> dict[str, Graph]:
    """Return the prefill and the step, by name.

    `served` holds the shapes of the workload's own inputs, if a single build is to serve several.
    """
    prefill, step = _modules(workload)
    example = trees.tensors(workload.kwargs)
    served = served or [tuple(tuple(tensor.shape) for tensor in example)]
    prompts = [tuple(map(shapes.tiled, example, call[:-1])) for call in served]
    states = [prefill(*prompt)[1:] for prompt in prompts]
    axes = generator_of(workload).growing_axes(states[0])
    steps = []
    all_steps = []
    for state, call in zip(states, served, strict=True):
        last = call[-1][1] - 2  # the tokens that the state has gained before the last step
        steps += [_step_shapes(state, axes, added) for added in ((last + 1) // 2, 0, last)]
        all_steps += [_step_shapes(state, axes, added) for added in range(last + 1)]
    step_inputs = map(shapes.tiled, [example[-1], *states[0]], steps[0])
    return {
        decoding.PREFILL: _graph(prefill, prompts[0], [call[:-1] for call in served])._replace(takes_first_inputs=True),
        decoding.STEP: _graph(step, list(step_inputs), steps)._replace(also_verified=all_steps),
    }


def _graph(module: _Graph, inputs: Sequence[Tensor], served: Sequence[Shapes]) -> Graph:
    distinct = tuple(dict.fromkeys(served))
    copies = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
    return Graph(Workload(module=module, inputs=copies), distinct if len(distinct) > 1 else ())


@torch.no_grad()
def run(workload: Workload, tensors: Sequence[Tensor]) -> tuple[Tensor, dict[str, list[list[Tensor]]]]:
    """Generate greedily in eager PyTorch from the prompt in these inputs.

    Return the new tokens, and the inputs of each graph's first and last call, by the graph's name.
    """
    generator = generator_of(workload)
    calls: dict[str, list[list[Tensor]]] = {}

    def recorded(name: str, module: _Graph) -> decoding.Graph:
        def call(inputs: Sequence[Any], state: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
            arguments = [*(torch.tensor(array, device=generator.network.device) for array in inputs), *state]
            calls[name] = [calls[name][0], arguments] if name in calls else [arguments]
            logits, *grown = module(*arguments)
            return logits.numpy(force=True), grown

        return call

    prefill, step = map(recorded, decoding.GRAPHS, _modules(workload))
    prompt = [tensor.numpy(force=True) for tensor in tensors[:-1]]
    decoded = decoding.decode(prefill, step, prompt, [decoding.FREE] * tensors[-1].shape[1], generator.rules)
    return torch.stack([torch.from_numpy(tokens) for _, tokens in decoded], 1), calls
