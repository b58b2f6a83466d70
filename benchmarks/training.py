"""Time eager's training step, as torchderby takes it, against a plain loop. The two take turns in shuffled rounds."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from scipy import stats

from harness.backends.eager import Eager
from harness.core.backend import Settings
from harness.core.job import Job
from harness.core.tensors import trees
from harness.models.restoring import fresh_workload
from harness.programs.registry import program_of
from harness.runner.host import machine
from harness.runner.options import run_options
from harness.worker import load_model
from harness.worker.stopwatch import Stopwatch


def _ours(job: Job) -> Callable[[], float]:
    workload = fresh_workload(job)
    runnable = program_of(job).wrap(Eager(), job).load(workload, job.settings, job.folder)
    stopwatch = Stopwatch(runnable, arguments := (workload.inputs, dict(workload.kwargs)))
    stopwatch.feed([tensor.clone() for tensor in trees.tensors(arguments)])
    return lambda: stopwatch.call()[1] / 1e9


def _plain(job: Job) -> Callable[[], float]:
    """Return a step of the loop that a user would write, with the same loss. It restores nothing."""
    workload = fresh_workload(job)
    network, loss_of = workload.module.network, workload.module.loss
    optimiser = torch.optim.SGD(network.parameters(), lr=1e-6)  # A small rate keeps the weights in their range.

    def step() -> float:
        started = time.perf_counter()
        optimiser.zero_grad()
        loss_of(network, workload.inputs, workload.kwargs).backward()
        optimiser.step()
        return time.perf_counter() - started

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    print("| Model | Our time over the loop's (95%) | Median ms, ours and the loop's |")
    for config in run_options.make(verb="run", suite="training", results="results", reports="reports").configs:
        with tempfile.TemporaryDirectory() as folder:
            job = Job(config.model, Settings(device="cpu", threads=machine.usable_threads()), Path(folder), False)
            job = replace(job, program=load_model.load(job, None).program)
            times: dict[Callable[[], float], list[float]] = {_ours(job): [], _plain(job): []}
            for _ in range(rounds + 2):
                for side in random.sample(list(times), 2):
                    times[side].append(side())
        ours, plain = (torch.tensor(own[2:]) for own in times.values())
        logs = (ours / plain).log()
        low, high = torch.tensor(stats.ttest_1samp(logs, 0).confidence_interval()).exp()
        medians = " and ".join(f"{1e3 * statistics.median(own.tolist()):,.0f}" for own in (ours, plain))
        print(f"| {config.model.name} | {logs.mean().exp():.3f} ({low:.3f} to {high:.3f}) | {medians} |", flush=True)


if __name__ == "__main__":
    main()
