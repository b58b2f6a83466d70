"""Time our generation against transformers' `generate` and onnxruntime-genai, and the share of the loop in a step.

It needs the hf extra, and `pip install --no-deps onnxruntime-genai`. Each pair takes turns in shuffled rounds.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from scipy import stats

from harness.backends import registry
from harness.backends.export import files
from harness.core.backend import Settings
from harness.core.job import Job
from harness.core.model_spec import GENERATE, NEW_TOKENS, ModelSpec
from harness.core.protocol import Export
from harness.models.restoring import fresh_workload
from harness.programs.generation import graphs
from harness.programs.generation.loop import GenerationLoop
from harness.programs.generation.program import Generation
from harness.runner.host import machine
from harness.worker import load_model

_LENGTH, _NEW = 128, 32
_PAUSE_S = 0.3  # for the other side's threads to stop spinning


def _ours(job: Job, name: str) -> GenerationLoop:
    compiler, workload, folder = registry.create(name), fresh_workload(job), job.folder / name
    backend = Generation.wrap(compiler)
    settings = replace(job.settings, recipe=compiler.recipes(replace(job.settings, chained=True))[0])
    folder.mkdir()
    source: Any = workload
    if backend.reads != "module":
        (export := job.folder / "export").mkdir()
        Generation(job).export(workload, Export(job=job, folder=export, form=backend.reads, dynamic_int8=False))
        backend.build(source := files.path_of(backend.reads, export), settings, folder)
    loaded = backend.load(source, settings, folder)
    assert isinstance(loaded, GenerationLoop)
    loaded.bind((), workload.kwargs)
    return loaded


def _transformers(job: Job) -> Callable[[], list[int]]:
    workload = fresh_workload(job)
    network, prompt = graphs.generator_of(workload).network, dict(workload.kwargs)
    del prompt[NEW_TOKENS]
    options = {"max_new_tokens": _NEW, "do_sample": False, "eos_token_id": None}
    return torch.inference_mode()(lambda: network.generate(**prompt, **options)[0, _LENGTH:].tolist())


def _genai(job: Job) -> Callable[[], list[int]]:
    import onnxruntime_genai as genai

    folder, prompt = job.folder / "genai", fresh_workload(job).kwargs["input_ids"][0].tolist()
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", job.spec.target, "-o", str(folder)]
    builder += ["-p", "fp32", "-e", "cpu", "-c", str(job.folder / "genai-cache")]
    extra = ["--extra_options", "prune_lm_head=true", "hf_token=false", "hf_remote=false"]
    subprocess.run([*builder, *extra], check=True, stdout=sys.stderr)
    config = genai.Config(str(folder))
    threads = {"session_options": {"intra_op_num_threads": job.settings.threads}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=_LENGTH + _NEW, min_length=_LENGTH + _NEW, do_sample=False)

    def generate() -> list[int]:
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return list(map(int, generator.get_sequence(0)[_LENGTH:]))

    return generate


def _seconds(call: Callable[[], object]) -> float:
    time.sleep(_PAUSE_S)
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _ratio(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> str:
    times: dict[Any, list[float]] = {ours: [], theirs: []}
    for _ in range(rounds):
        for side in random.sample(list(times), 2):
            times[side].append(_seconds(side))
    logs = torch.tensor(times[ours]).div(torch.tensor(times[theirs])).log()
    low, high = torch.tensor(stats.ttest_1samp(logs, 0).confidence_interval()).exp()
    medians = " and ".join(f"{1e3 * statistics.median(own):,.0f}" for own in times.values())
    return f"{logs.mean().exp():.3f} ({low:.3f} to {high:.3f}) | {medians}"


def _loop_share(generation: Generation) -> float:
    """The time outside the runtime's own calls, over that of the steps."""
    inside: list[float] = []

    def clocked(advance: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = advance(*arguments)
            inside.append(time.perf_counter() - started)
            return result

        return call

    generation.graphs = list(map(clocked, generation.graphs))
    shares = []
    for _ in range(5):
        inside.clear()
        whole = _seconds(generation)
        shares.append((whole - sum(inside)) / (whole - inside[0]))
    return statistics.median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", action="append", choices=("eager", "onnxruntime"), help="default: both")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    dims = {"length": _LENGTH, NEW_TOKENS: _NEW}
    spec = ModelSpec(arguments.model, "hf", arguments.model, dims=dims, task=GENERATE)
    others = {"eager": _transformers, "onnxruntime": _genai}
    print("| Backend | Our time over theirs (95%) | Median ms, ours and theirs | Same tokens | The loop's share |")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(spec, Settings(device="cpu", threads=machine.usable_threads()), Path(folder), held_out=False)
        job = replace(job, program=load_model.load(job, None).program)
        for name in arguments.backend or others:
            ours, theirs = _ours(job, name), others[name](job)
            ours()
            print(ours.note() or "", file=sys.stderr)
            pairs = zip(ours.outputs()["logits"][0].argmax(1), theirs(), strict=True)
            same = sum(one == other for one, other in pairs)
            ratio = _ratio(ours, theirs, arguments.rounds)
            print(f"| {name} | {ratio} | {same} of {_NEW} | {_loop_share(ours):.2%} |", flush=True)


if __name__ == "__main__":
    main()
