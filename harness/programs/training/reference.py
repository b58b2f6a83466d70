"""Compute a few training steps in float64, and the error budget of each gradient, buffer and update.

Each step starts from the weights, buffers and optimiser's state that eager left after the step before, in float64 and
in every backend alike. Separate trajectories would soon differ by more than any fault, as training amplifies rounding.

    error budget = max(10 * eager's error, 2 * eager's error with nudged weights, 1e-4)      in fp32,
                   but at most max(√10 * eager's error, 0.05)

`measures.py` has the error, and each tensor gets its largest error budget over the steps.

The nudge is 100 roundings. It moves many more of a ReLU's inputs across zero than a backend's rounding does, so the
error budget allows for that even where eager has no such input by luck. In a deep network thousands of inputs cross,
and eager is off by a few percent. That error grows with the root of the rounding, which gives the upper limit.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.backends.eager import Eager
from harness.core.job import Job
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models.restoring import configure_torch, fresh_workload
from harness.programs.training import losses, measures
from harness.programs.training.measures import BUFFER, GRADIENT, GROUPS, UPDATE, Effects, Expected
from harness.programs.training.step import State, Step, Stepping
from harness.verify.reference.float64 import Float64, float64_by_default
from harness.verify.reference.reference_calls import run_model
from harness.verify.reference.stored import Reference
from harness.verify.tensors import FP32, BudgetLimits, limits_for

STEPS = 3
IS_RANDOM = "is_random"  # the key in `ProgramInfo.cache_parts` that says whether a step draws random numbers
EXTRA = "training"  # the name under which `Summary` is stored
_NUDGE = 100 * torch.finfo(torch.float32).eps
_NUDGED_MULTIPLE = 2
_LARGE_ERROR = 0.05
_LEAST_BUDGET = 1e-4  # Eager adds up some long sums in float64, where a correct backend may use float32.
# An optimiser such as Adam moves a weight by the sign of its gradient. So an update is compared only where the gradient
# is this many times what it may be off by.
_CERTAIN_SIGN = 10
_SEEDS = 8  # the number of seeds over which the range of a random model's loss is taken


@dataclass
class Summary:
    """What holds for all steps. `budgets` has each tensor's error budget, by its group and its name."""

    steps: int
    budgets: dict[str, dict[str, float]]
    from_the_loss: list[str]  # the parameters, in the order in which the backward pass reaches them
    has_gradients: bool  # whether any gradient is not zero
    in_float64: bool
    tolerance: float | None
    loss_range: float  # how far the loss on the example varies with the seed of the random numbers


class Trainer:
    """Takes steps in eager with its own copy of a workload."""

    def __init__(self, job: Job, workload: Workload, in_float64: bool = False) -> None:
        self._job = job
        self._workload = workload
        self._in_float64 = in_float64
        if in_float64:
            workload.module.double()
        self.step: Step = Stepping(Eager()).load(workload, job.settings, job.folder)

    def run(self, start: State, tensors: Sequence[Tensor]) -> Effects:
        dtype = torch.float64 if self._in_float64 else None
        device = self._job.settings.device
        copies = [tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True) for tensor in tensors]
        configure_torch(self._job.settings)
        self.step.start = start
        self.step.restore()
        self.step.bind(*trees.with_tensors((self._workload.inputs, self._workload.kwargs), copies))
        with ExitStack() as stack:
            for context in (float64_by_default(), Float64()) if self._in_float64 else ():
                stack.enter_context(context)
            self.step()
        return measures.effects_of(self.step)


def _nudged(state: State, seed: int) -> State:
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: weight * (1 + _NUDGE * torch.randn(weight.shape, generator=generator)).to(weight.device)
        for name, weight in state.weights.items()
    }
    return state._replace(weights=weights)


def _budgets(
    expected: dict[str, Expected], eager: dict[str, Tensor], nudged: dict[str, Tensor], limits: BudgetLimits
) -> dict[str, float]:
    def budget(eager_error: float, nudged_error: float) -> float:
        usual = max(limits.multiple * eager_error, _NUDGED_MULTIPLE * nudged_error, limits.floor, _LEAST_BUDGET)
        return min(usual, max(math.sqrt(FP32.multiple) * eager_error, _LARGE_ERROR))

    return {
        name: budget(entry.error(eager.get(name)), entry.error(nudged.get(name))) for name, entry in expected.items()
    }


def _where_certain(
    updates: dict[str, Tensor], gradients: dict[str, Expected], budgets: dict[str, float]
) -> Iterator[tuple[str, Tensor]]:
    """Yield each update with NaN wherever the sign of its gradient is not certain."""
    for name, update in updates.items():
        if (gradient := gradients.get(name)) is not None:
            off_by = budgets[name] * gradient.scale / math.sqrt(update.numel())
            # The largest value is always compared if the gradient is not all rounding, however loose its error budget.
            least = min(
                _CERTAIN_SIGN * off_by,
                max(float(gradient.values.abs().max()), gradient.scale / math.sqrt(update.numel())),
            )
            update = torch.where(gradient.values.abs() >= least, update, torch.nan)
        yield name, update


def _step_file(folder: Path, number: int) -> Path:
    return folder / f"step{number}.pt"


def read_step(folder: Path, number: int) -> tuple[State, dict[str, dict[str, Expected]]]:
    """Return the state that a stored step starts from, and what it should do. The tensors stay on disk until read."""
    start, groups = torch.load(_step_file(folder, number), "cpu", weights_only=True, mmap=True)
    return State(*start), {group: {name: Expected(*entry) for name, entry in groups[group].items()} for group in GROUPS}


def _is_finite(effects: Effects) -> bool:
    return all(tensor.isfinite().all() for tensors in effects.values() for tensor in tensors.values())


def _loss_range(job: Job, tensors: Sequence[Tensor]) -> float:
    if not job.program.cache_parts[IS_RANDOM]:
        return 0.0
    workload = fresh_workload(job)
    losses.part_of(workload).rewinds = False
    values: list[Any] = []
    for seed in range(_SEEDS):
        losses.seed_everything(seed)
        values += run_model(job, workload, tensors).values()
    return float(max(values) - min(values))


def store(job: Job, reference: Reference, tolerance: float | None) -> None:
    """Store the steps beside the reference. Step N takes its input N. A `tolerance` replaces every error budget."""
    limits = limits_for(job.judged_precision, job.settings.device)
    eager = Trainer(job, fresh_workload(job))
    exact = Trainer(job.in_fp32(), fresh_workload(job.in_fp32()), in_float64=True)
    order: dict[str, None] = {}
    for name, weight in eager.step.network.named_parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _, name=name: order.setdefault(name))
    summary = Summary(
        steps=0,
        budgets={group: {} for group in GROUPS},
        from_the_loss=[],
        has_gradients=False,
        in_float64=True,
        tolerance=tolerance,
        loss_range=_loss_range(job, reference.inputs(0)),
    )
    start = eager.step.state()
    for number in range(STEPS):
        tensors = reference.inputs(number % len(reference.descriptions))
        nudged = eager.run(_nudged(start, number), tensors)
        own = eager.run(start, tensors)
        following = eager.step.state()
        if not _is_finite(own):  # Training has diverged.
            break
        try:
            answer = exact.run(start, tensors)
        except Exception:  # Some operators have no float64 kernel.
            exact, summary.in_float64 = Trainer(job.in_fp32(), fresh_workload(job.in_fp32())), False
            answer = exact.run(start, tensors)
        expected = {
            GRADIENT: measures.expected_gradients(answer[GRADIENT], own[GRADIENT]),
            BUFFER: measures.expected_of(answer[BUFFER], following.buffers),
        }
        budgets = {group: _budgets(expected[group], own[group], nudged[group], limits) for group in expected}
        updates = dict(_where_certain(answer[UPDATE], expected[GRADIENT], budgets[GRADIENT]))
        expected[UPDATE] = measures.expected_of(updates, following.weights)
        budgets[UPDATE] = _budgets(expected[UPDATE], own[UPDATE], nudged[UPDATE], limits)
        for group, pooled in summary.budgets.items():
            pooled |= {name: tolerance or max(budget, pooled.get(name, 0)) for name, budget in budgets[group].items()}
        groups: dict[str, Any] = {
            group: {name: tuple(entry) for name, entry in expected[group].items()} for group in GROUPS
        }
        torch.save((tuple(start), groups), _step_file(reference.folder, number))
        summary.steps += 1
        summary.has_gradients |= any(gradient.any() for gradient in answer[GRADIENT].values())
        start = following
    reference.save_extra(EXTRA, replace(summary, from_the_loss=list(order)))
