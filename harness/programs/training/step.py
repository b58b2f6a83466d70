"""The runnable whose call is one training step, and the backend that makes it from a backend's forward pass."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.backends.eager import Eager
from harness.backends.inductor import runtime as inductor
from harness.core import private_api
from harness.core.backend import Backend, OnGpu, Restored, Runnable, Settings
from harness.core.clock import Clock
from harness.core.notes import Note
from harness.core.workload import Workload
from harness.programs.training import losses

_LOSS_SCALE = 1024.0  # In fp16 the loss is scaled by this, so that small gradients do not underflow.
# With this option Inductor draws the same random numbers as eager. It changes nothing in a model that draws none.
AS_EAGER_DRAWS = "fallback_random"


class State(NamedTuple):
    """Everything that a step starts from, besides its input and the random numbers."""

    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    optimiser: dict[str, Any] | None  # None leaves the optimiser's state as it is.


def has_drawn(device: str) -> bool:
    """Return whether torch has drawn random numbers since `losses.seed_everything`."""
    state = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
    return not state.equal(torch.Generator(device).manual_seed(losses.SEED).get_state())


class Step(Runnable, Restored, OnGpu):
    """Takes a training step in each call. `forward` computes the loss of the workload's module.

    Every call starts from `start`, which `restore` copies in before the clock starts. `phases_ns` gains the duration of
    each call's forward and backward pass.
    """

    def __init__(self, workload: Workload, forward: Runnable, settings: Settings) -> None:
        module = losses.part_of(workload)
        self.network = module.network
        self._forward = forward
        self._device = settings.device
        self._optimiser = module.make_optimiser([weight for weight in module.parameters() if weight.requires_grad])
        is_fp16 = (settings.precision, settings.device) == ("amp", "cuda")
        self._scaler = torch.amp.GradScaler("cuda", _LOSS_SCALE, growth_interval=2**30, enabled=is_fp16)
        self.start = self.state()._replace(optimiser=None)
        self.phases_ns: list[list[int]] = []
        self.has_drawn = False  # whether a call whose outputs were read has drawn random numbers

    def state(self) -> State:
        """Return a copy of the present state."""
        named = self.network.named_parameters(), self.network.named_buffers()
        weights, buffers = ({name: tensor.detach().clone() for name, tensor in tensors} for tensors in named)
        return State(weights, buffers, copy.deepcopy(self._optimiser.state_dict()))

    def restore(self) -> None:
        losses.copy_into(dict(self.network.named_parameters()), self.start.weights)
        losses.copy_into(dict(self.network.named_buffers()), self.start.buffers)
        if self.start.optimiser is not None:
            self._optimiser.load_state_dict(copy.deepcopy(self.start.optimiser))
        losses.seed_everything()

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._forward.bind(inputs, kwargs)

    def _now_ns(self) -> int:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return Clock.ns()

    def __call__(self) -> None:
        started = Clock.ns()
        self._optimiser.zero_grad()
        self._forward()
        self._loss = loss = self._forward.outputs()
        after_forward = self._now_ns()
        if getattr(loss, "requires_grad", False):  # If a backend loses the graph, its gradients are then missing.
            self._scaler.scale(loss).backward()
        after_backward = self._now_ns()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._now_ns()
        self.phases_ns.append([after_forward - started, after_backward - after_forward])

    def outputs(self) -> Any:
        self.has_drawn = self.has_drawn or has_drawn(self._device)
        return self._loss

    def effective(self) -> Mapping[str, Any]:
        return self._forward.effective()

    def note(self) -> str | Note | None:
        return self._forward.note()

    def compilations(self) -> int:
        return self._forward.compilations()

    def recompilations(self) -> int | None:
        return self._forward.recompilations()

    def graph_breaks(self) -> int | None:
        return self._forward.graph_breaks()

    def stream(self) -> None:
        """Return None, since a step waits for the GPU between its phases, and so has no time on the GPU alone."""
        return

    def replays_graph(self) -> bool | None:
        return self._forward.replays_graph() if isinstance(self._forward, OnGpu) else None


class Stepping(Backend):
    """Builds and loads a backend's forward pass with gradients, and makes a `Step` of it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def version(self) -> str:
        return self._backend.version()

    def _for_training(self, source: Workload, settings: Settings) -> Settings:
        losses.part_of(source).rewinds = False
        if not isinstance(self._backend, Eager):  # A FILE.py backend may call torch.compile too.
            private_api.require_inductor_options([AS_EAGER_DRAWS])
            inductor.configure({AS_EAGER_DRAWS: True})
        return replace(settings, training=True)

    def build(self, source: Workload, settings: Settings, folder: Path) -> None:
        self._backend.build(source, self._for_training(source, settings), folder)

    def load(self, source: Workload, settings: Settings, folder: Path) -> Step:
        forward = self._backend.load(source, self._for_training(source, settings), folder)
        losses.part_of(source).rewind()  # Compiling may have run the model.
        return Step(source, forward, settings)
